"""measures.json: how the last `measure` ran, which masks it saw, and which files it wrote."""

import contextlib
import json
from pathlib import Path

from pydantic import Field

from monai_triton.cohort.record.changes import UNKNOWN, Change
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import in_cohort
from monai_triton.cohort.record.masks import MaskIdentity
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json, read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import MEASURES_RECORD, MEASURES_TABLES

FORMAT_VERSION = 1


class StoredMeasures(StoredModel):
    """The record of one run of `measure`. With none, all is empty."""

    format_version: int = FORMAT_VERSION
    methods: str = ""  # the sentences for a paper
    identified: bool = False  # whether the tables name the patients
    files: dict[str, str] = Field(default_factory=dict)  # each one's digest, by its name
    seen: dict[str, MaskIdentity] = Field(default_factory=dict)  # every case's mask, by its stem

    @classmethod
    def read(cls, folder: Path) -> "StoredMeasures":
        """Return a folder's record. It has seen no mask once the user has deleted its tables."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            stored = parse_json(read_bytes(file := folder / MEASURES_RECORD))
            check_version(stored, file, FORMAT_VERSION)
            record = cls.model_validate(stored)
            kept = any((folder / name).exists() for name in record.files)
            return record if kept else record.replace(methods=None, seen=None)
        return cls()

    def render(self) -> bytes:
        """Return the file."""
        return json.dumps(self.model_dump(), indent=1).encode()

    def change(self, name: str, content: bytes | Path | None) -> Change:
        """Return the change to one of this run's files, which sets it aside if the user changed it."""
        if name == MEASURES_RECORD:
            return Change(name, content, sha256(self.render()))
        return Change(name, content, self.files.get(name, UNKNOWN))

    def outdated(self, folder: Folder) -> list[str]:
        """Return the stems of the cases that have changed, come or gone since they were measured."""
        stems = in_cohort(folder.all_records).keys() if self.seen else set()
        same = {s for s in stems & self.seen.keys() if folder.masks(s).match(self.seen[s])}
        return sorted((stems | self.seen.keys()) - same)

    def said(self, folder: Folder) -> str:
        """Return the sentences for the folder's methods, unless the measures are outdated."""
        return "" if self.outdated(folder) else self.methods


def follow_identify(folder: Folder, *, identify: bool) -> StoredMeasures:
    """Return a results folder's record. Tables that name patients go when results.csv no longer does."""
    measured = StoredMeasures.read(folder.path)
    if identify or not measured.identified:
        return measured
    folder.commit_files([measured.change(n, None) for n in (*MEASURES_TABLES, MEASURES_RECORD)])
    folder.notices.append("the measures named patients, and were removed; run measure again")
    return StoredMeasures()
