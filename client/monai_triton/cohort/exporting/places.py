"""Where a training set and its key may lie."""

import os
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import OutputError
from monai_triton.formats.outputs import ours

_OF_THE_RESULTS = (*ours.PRIVATE_FOLDERS, ours.REPORTS, ours.VERDICTS, ours.MERGED)


def check_places(folder: Folder, out: Path, key: Path | None) -> None:
    """Raise if an export would mix with the results or their inputs, or would carry its key."""
    target, results = _real(out), _real(folder.path)
    if key and any(place.is_relative_to(target) for place in (_real(key), _real(key.parent))):
        raise OutputError(f"{key} would be passed on with the set; keep the key outside {out}")
    if key and any((place / ours.EXPORTED).is_dir() for place in _real(key).parents):
        raise OutputError(f"{key} would be passed on with another set; keep the key outside that")
    below = target.relative_to(results).parts if target.is_relative_to(results) else ()
    taken = below and (below[0] in _OF_THE_RESULTS or below[0].endswith((*ours.LABEL_FOLDERS,)))
    if taken or results.is_relative_to(target):
        raise OutputError(f"{out} holds results; give the training set a folder of its own")
    for stem, record in folder.records.items():
        case = StoredCase(folder.path, MaskFiles(None, record))
        scans = [_real(case.relocated(path)) for path in (record.source, *record.other_channels)]
        inputs = (*scans, *map(_real, case.references.values()))
        if any(path.is_relative_to(target) for path in inputs):
            raise OutputError(
                f"{out} holds the scan or a reference of {stem}; give the training set a folder of "
                "its own"
            )


def _real(path: Path | str) -> Path:
    return Path(os.path.realpath(path))
