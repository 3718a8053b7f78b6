"""What a folder stores of its merged masks: the order of the models, and each case's files."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import Field

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json, read_bytes
from monai_triton.core.digests import sha256
from monai_triton.core.errors import OutputError
from monai_triton.formats.outputs.ours import HIDDEN, MERGE_ORDER, MERGED, output_names

FORMAT_VERSION = 1
_case_name = f"{HIDDEN}/{MERGED}/{{}}.json".format
_Stored = TypeVar("_Stored", bound=StoredModel)


class MergeOrder(StoredModel):
    """The content of merged/order.json. Where two models overlap, the later one wins."""

    models: tuple[str, ...] = ()  # none, if the folder does not merge

    @classmethod
    def read(cls, folder: Path) -> "MergeOrder":
        """Return the folder's order."""
        return _read(cls, folder / MERGE_ORDER)

    def write(self, folder: Folder) -> None:
        """Make this the folder's order."""
        earlier, place = MergeOrder.read(folder.path), folder.path / MERGED
        if self.models and os.path.lexists(place) and not place.is_dir():
            raise OutputError(f"{place} is not a folder, and --merge needs one; move it away")
        if self.models != earlier.models:
            content = _encode(self) if self.models else None
            folder.changes.make([Change(MERGE_ORDER, content, sha256(_encode(earlier)))])


class MergedCase(StoredModel):
    """One case's merged files, and what they were made of."""

    made_of: str = ""  # a digest of the models' results, in their order
    digests: dict[str, str] = Field(default_factory=dict)  # of each file as we wrote it, by name

    @classmethod
    def read(cls, folder: Path, stem: str) -> "MergedCase":
        """Return what is stored of the case with this stem, which may be nothing."""
        stored = _read(cls, folder / _case_name(stem))
        own = {f"{MERGED}/{name}" for name in output_names(stem)}
        return stored if stored.digests.keys() <= own else cls()

    def commit(self, folder: Folder, stem: str, files: Mapping[str, bytes] = {}) -> None:
        """Write this with its new files, and remove those that it no longer has.

        A file that the user has changed is set aside.
        """
        earlier = MergedCase.read(folder.path, stem).digests
        names = dict.fromkeys((*files, *(name for name in earlier if name not in self.digests)))
        changes = [Change(name, files.get(name), earlier.get(name, UNKNOWN)) for name in names]
        own = Change(_case_name(stem), _encode(self) if self.digests else None, ANYTHING)
        folder.commit_files([*changes, own])


def merged_stems(folder: Path) -> list[str]:
    """Return the stems of the cases that have merged files."""
    return [file.stem for file in folder.glob(_case_name("*"))]


def _read(kind: type[_Stored], file: Path) -> _Stored:
    """Take a file that is missing or damaged for one that says nothing."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        check_version(stored := parse_json(read_bytes(file)), file, FORMAT_VERSION)
        return kind.model_validate(stored)
    return kind()


def _encode(stored: StoredModel) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **stored.as_json()}, indent=1).encode()
