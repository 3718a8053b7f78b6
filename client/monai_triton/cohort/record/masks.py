"""A scan's mask files as they are now, and the copy of its mask as the model gave it.

The copy lets the user correct the mask in its place. It is held in reserve under a hidden name
that no glob for masks finds, and comes out into model_masks/ once the mask is corrected.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from typing_extensions import TypedDict

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import ENDINGS, HIDDEN, MODEL_MASKS, is_label_path
from monai_triton.formats.outputs.replacing import digest_at

_in_reserve, _in_sight = (HIDDEN + "/masks/{}.copy").format, (MODEL_MASKS + "/{}").format


class MaskIdentity(TypedDict):
    """The digests that say which mask, of which scan, a verdict or a score was given on."""

    mask_sha256: dict[str, str]  # of each format's file
    mask_checksum: str | None  # of the voxels, by which the same mask is known in another file
    scan_checksum: str | None  # or why the result did not fit its scan


class MaskFiles:
    """The digests of a scan's mask files, beside its record. No file is unpacked for them."""

    def __init__(self, folder: Path | None, record: Record) -> None:
        """With no folder to look in, the files are taken to be as the record has them."""
        self.record, seen = record, record.last_seen
        formats = {record.name + ending: format for format, ending in ENDINGS.items()}
        masks = [name for name in formats if name in record.outputs]
        digests = {
            name: digest_at(f"{folder}/{name}", cached=True)
            if folder
            else seen.get(name, "unknown")
            for name in (*masks, *filter(is_label_path, record.outputs))
        }
        changed = {name: now for name, now in digests.items() if now and now != seen.get(name)}
        self.changed = [] if record.is_unverified else list(changed)  # since a run last saw them
        self.drawn = {name: now for name, now in changed.items() if is_label_path(name)}
        self.sha256 = {formats[name]: now for name in masks if (now := digests[name])}  # by format

    @property
    def state(self) -> str:
        """A token that differs whenever the mask or its scan may differ."""
        now = self.identity()
        return sha256(f"{now['mask_sha256']}|{now['scan_checksum']}".encode())[:16]

    def identity(self, checksum: str | None = None) -> MaskIdentity:
        """Return which mask this is. `checksum` is that of its voxels, if they were read."""
        recorded = self.record.mask_checksum if self.sha256 and not self.changed else None
        return {
            "mask_sha256": self.sha256 | self.drawn,
            "mask_checksum": recorded or checksum,
            "scan_checksum": self.record.outdated or self.record.scan_checksum,
        }

    def match(self, then: MaskIdentity) -> bool:
        """Return whether the files still hold that same mask, of that same scan."""
        now = self.identity()
        return is_same_mask(then, now) and then["scan_checksum"] in (None, now["scan_checksum"])


def is_same_mask(one: MaskIdentity, other: MaskIdentity) -> bool:
    """Return whether both are of one mask, and of one scan as far as they say."""
    same_voxels = one["mask_checksum"] and one["mask_checksum"] == other["mask_checksum"]
    same_mask = bool(same_voxels) or one["mask_sha256"] == other["mask_sha256"]
    return same_mask and len({one["scan_checksum"], other["scan_checksum"]} - {None}) < 2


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
