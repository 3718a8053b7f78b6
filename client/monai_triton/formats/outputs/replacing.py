"""The one rule for whether a file may be replaced without keeping a copy."""

import contextlib
import itertools
import os
import re
import stat
from pathlib import Path

from monai_triton.core.digests import current_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.files import File, reading
from monai_triton.formats.outputs import ours

# The DICOM attributes that differ between two writings of one result.
_OF_THE_WRITING = re.compile(
    r"(Content|Contribution|InstanceCreation|Series|StructureSet)(Date|Time)+|DimensionOrganizationUID"
)


def may_replace(path: Path, new: File | None = None, digest: str | None = None) -> bool:
    """Return whether nothing is lost if the file at `path` is replaced by `new`, or removed.

    That is so if there is no file, if the file is as we wrote it, or if `new` says the same.
    `digest` is the one that we recorded for the file. Without a record, its signature is checked.
    """
    now = digest_at(path)
    if now is None or now == digest or (digest is None and ours.is_as_signed(File(path))):
        return True
    return new is not None and (now == new.sha256() or _is_same_dicom(File(path), new))


def digest_at(path: Path | str, *, cached: bool = False) -> str | None:
    """Return a file's SHA-256, or None where there is nothing to lose: no file, or an empty one."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            if not status.st_size:
                return None
            return current_digest(path) if cached else File(Path(path)).sha256()
    return "unreadable" if os.path.lexists(path) else None


def _is_same_dicom(first: File, second: File) -> bool:
    """Return whether two DICOM files differ only as two writings of one result do."""

    def elements(file: File) -> list[object]:
        from monai_triton.formats.dicom.parsing import read_dataset

        values = (e for e in read_dataset(file, pixels=True).iterall() if e.VR != "SQ")
        return [element for element in values if not _OF_THE_WRITING.fullmatch(element.keyword)]

    with contextlib.suppress(MonaiTritonError), reading(first):
        return first.kind() == second.kind() == "dicom" and elements(first) == elements(second)
    return False


def backup_name(path: Path) -> Path:
    """Return the first free name of NAME.~1~, NAME.~2~ and so on, as `cp --backup` has them."""
    names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
