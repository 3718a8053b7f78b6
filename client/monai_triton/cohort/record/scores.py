"""What the page and the review know of the last evaluation, without scoring anything."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import in_cohort
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json
from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, RATER_AGREEMENT
from monai_triton.formats.outputs.replacing import digest_at
from monai_triton.formats.volumes import codec

FORMAT_VERSION = 1
_FILE = f"{HIDDEN}/evaluation.json"
_HEADERS = (".hdr", ".mhd", ".nhdr")
_PLAIN_RATER = "reference"  # the name of a manifest's column `reference`, beside other raters


class ScoredReference(NamedTuple):
    """A reference as it was when it was scored. In JSON it is a list."""

    path: str
    digest: str | None  # from `reference_digest`; None if it was missing


class StoredScores(StoredModel):
    """An evaluation's results and what they were of, by stem. With no evaluation, all is empty."""

    seen: dict[str, MaskIdentity] = Field(default_factory=dict)  # every case's mask
    lowest_dice: dict[str, float] = Field(default_factory=dict)  # that of a case's worst label
    references: dict[str, str | None] = Field(default_factory=dict)
    by_pattern: bool = False  # or else the references are as the manifest stated them
    matches: dict[str, list[str]] = Field(default_factory=dict)  # by label, from `--match`
    html: str = ""  # the page's section of scores
    digests: dict[str, str | None] = Field(default_factory=dict)  # from `reference_digest`
    corrected: bool = False  # whether corrections were scored in place of the model's masks
    any_scan: bool = False  # whether `other_scan` was accepted
    models: list[str] = Field(default_factory=list)  # from `--model`
    unrelated: dict[str, list[str]] = Field(default_factory=dict)  # by model, labels not in them
    # Only with several raters. `references` and `digests` are then those of the `worst_rater`.
    raters: dict[str, dict[str, ScoredReference]] = Field(default_factory=dict)  # by stem and rater
    worst_rater: dict[str, str] = Field(default_factory=dict)  # with whom Dice was the lowest

    @classmethod
    def read(cls, folder: Folder) -> "StoredScores":
        """Return the last evaluation. It no longer counts once the user has deleted its table."""
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
            stored = parse_json((file := folder.path / _FILE).read_bytes())
            check_version(stored, file, FORMAT_VERSION)
            if (folder.path / EVALUATION).exists():
                scores = cls.model_validate(stored["scores"])
                return scores if "digests" in stored["scores"] else scores._upgraded(folder)
        return cls()

    def _upgraded(self, folder: Folder) -> "StoredScores":
        """Convert an evaluation of 0.2.0, which scored the corrections and kept no digests."""
        scored_at, digests = os.path.getmtime(folder.path / _FILE), {}
        for stem in self.seen.keys() & folder.records.keys():
            record, then = folder.records[stem], self.references.get(stem)
            if then and self._paths_now(record) == {"": then}:
                path = record.relocated(folder.path, then, reference_files)
                if all(os.path.getmtime(file) <= scored_at for file in reference_files(path)):
                    digests[stem] = reference_digest(path)
        return self.replace(digests=digests, corrected=True)

    def publish(self, folder: Folder, table: bytes) -> None:
        """Write these with evaluation.csv. The last table is kept if it scored something else."""
        if difference := StoredScores.read(folder)._difference(self):
            for name in (EVALUATION, RATER_AGREEMENT):
                folder.changes.copy_aside(name)
            folder.notices.append(
                f"the last evaluation was {difference}; its table is kept as "
                f"{folder.changes.aside / EVALUATION}"
            )
        stored = {"format_version": FORMAT_VERSION, "scores": self.as_json()}
        folder.shared.publish(EVALUATION, table, {_FILE: json.dumps(stored).encode()})

    def _difference(self, new: "StoredScores") -> str | None:
        if self.seen and self.corrected != new.corrected:
            return "of the corrected masks" if self.corrected else "of the model's own masks"
        if self.seen and new.models and new.models != self.models:
            return "of other models"
        digests = {stem: self._digests_of(stem) or {"unknown"} for stem in self.lowest_dice}
        if any(not digests[stem] <= new._digests_of(stem) for stem in digests if stem in new.seen):
            return "against other references"
        if not set().union(*digests.values()) <= set().union(*map(new._digests_of, new.seen)):
            return "of other cases"  # a case that was only renamed has its reference still
        return "with another --match" if digests and self.matches != new.matches else None

    def against(self, stem: str) -> dict[str, ScoredReference]:
        """Return a case's references by rater. An evaluation's only rater is called ""."""
        if self.raters:
            return self.raters.get(stem, {})
        path = self.references.get(stem)
        return {"": ScoredReference(path, self.digests.get(stem))} if path else {}

    def _digests_of(self, stem: str) -> set[str]:
        return {reference.digest for reference in self.against(stem).values() if reference.digest}

    def hold_for(self, folder: Path, masks: MaskFiles) -> bool:
        """Return whether a case was scored with the mask and the references that it has now."""
        record = masks.record
        if (stem := record.name) not in self.seen or not masks.match(self.seen[stem]):
            return False

        def is_same(path: str, then: ScoredReference) -> bool:
            digest = reference_digest(record.relocated(folder, path, reference_files))
            # A reference that is out of reach, as when the folder was passed on, has not changed.
            return digest == then.digest if digest else path == then.path

        now, then = self._paths_now(record), self.against(stem)
        return now.keys() == then.keys() and all(is_same(now[r], then[r]) for r in now)

    def _paths_now(self, record: Record) -> dict[str, str]:
        """Return the paths that a case's references have now, with the keys of `against`."""
        if self.by_pattern:
            return {rater: then.path for rater, then in self.against(record.name).items()}
        return stated_by_rater(record, several=bool(self.raters))

    def to_show(self, record: Record) -> tuple[str, str | None]:
        """Return the rater and the path of the reference that a case's lowest Dice is against."""
        paths = self._paths_now(record) or record.stated_references
        rater = self.worst_rater.get(record.name, "")
        rater = rater if rater in paths else min(paths, default="")
        return rater, paths.get(rater)

    def outdated(self, folder: Folder) -> list[str]:
        """Return the stems of the cases that have changed, come or gone since the evaluation."""
        stems = in_cohort(folder.all_records).keys() if self.seen else set()
        changed = [stem for stem in stems if not self.hold_for(folder.path, folder.masks(stem))]
        return sorted([*changed, *self.seen.keys() - stems])


def stated_by_rater(record: Record, *, several: bool) -> dict[str, str]:
    """Return the references of a case's manifest, in an evaluation with one rater or `several`."""
    stated = record.stated_references
    if len(stated) == 1 and not several:
        return dict.fromkeys([""], *stated.values())
    return {rater or _PLAIN_RATER: path for rater, path in stated.items()}


def reference_digest(path: str) -> str | None:
    """Return a digest of a reference's files, and of their names if it has several files."""
    files = reference_files(path)
    digests = sorted((name * (len(files) > 1), _digest(f)) for f, name in files.items())
    return sha256(repr(digests).encode()) if files else None


def _digest(path: Path) -> str:
    """A header counts with the files that hold its voxels: two raters' headers may be equal."""
    files = [file := File(path)]
    with contextlib.suppress(MonaiTritonError), reading(file):
        if path.suffix.lower() in _HEADERS and (kind := file.kind()) in VOLUME_FORMATS:
            files += codec(str(kind)).data_files(file)
    return "".join(str(digest_at(part.path, cached=True)) for part in files)
