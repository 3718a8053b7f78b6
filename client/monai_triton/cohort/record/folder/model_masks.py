"""The copy of each mask as the model gave it, which lets the user correct the mask in its place.

The copy is held in reserve in the hidden folder, under a name that no glob for masks finds. It
comes out into model_masks/ once the mask is corrected.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import ENDINGS, HIDDEN, MODEL_MASKS

_in_reserve, _in_sight = (HIDDEN + "/masks/{}.copy").format, (MODEL_MASKS + "/{}").format


def possible_copies(stem: str) -> list[str]:
    """Return every name that the copy of a scan's mask may have."""
    return [place(stem + end) for place in (_in_sight, _in_reserve) for end in ENDINGS.values()]


def models_masks(folder: Path, stem: str) -> list[str]:
    """Return the names of the copies of a scan's mask that the folder has."""
    return [name for name in possible_copies(stem) if os.path.exists(folder / name)]


def copy_changes(folder: Path, record: Record, files: Mapping[str, bytes]) -> list[Change]:
    """Return the changes that bring a record's copy up to date. `files` are about to be written."""
    masks = [record.name + ending for ending in ENDINGS.values()]
    there, changes = models_masks(folder, record.name), []
    if record.unedited:
        for name in (name for name in masks if _in_reserve(name) in there):
            changes.append(Change(_in_sight(name), folder / _in_reserve(name), None))
            changes.append(Change(_in_reserve(name), None, ANYTHING))
        return changes
    copies: dict[str, bytes | None] = dict.fromkeys(there)
    digest = UNKNOWN
    for name in (name for name in masks if name in record.last_seen):
        content = files.get(name) or read_bytes(folder / name)
        if content and sha256(content) == record.last_seen[name]:
            copies[_in_reserve(name)], digest = content, record.last_seen[name]
            break
    return [Change(n, c, ANYTHING if n.startswith(HIDDEN) else digest) for n, c in copies.items()]
