"""A scan's mask files as they are now, which may no longer be as its record has them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import TypedDict

from monai_triton.cohort.record.records import Record
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import ENDINGS, is_label_path
from monai_triton.formats.outputs.replacing import digest_at


class MaskIdentity(TypedDict):
    """The digests that say which mask, of which scan, a verdict or a score was given on."""

    mask_sha256: dict[str, str]  # of each format's file
    mask_checksum: str | None  # of the voxels, by which the same mask is known in another file
    scan_checksum: str | None  # or why the result did not fit its scan


@dataclass(frozen=True)
class MaskFiles:
    """The digests of a scan's mask files, beside its record. No file is unpacked for them."""

    sha256: dict[str, str]  # by format, of the files that are there
    changed: list[str]  # the names of the files that differ from when a run last saw them
    record: Record
    drawn: dict[str, str]  # by name, the digests of the labels' files that have changed

    @classmethod
    def of(cls, folder: Path, record: Record) -> "MaskFiles":
        """Return the files as they are on disk."""
        return cls._from(record, lambda name: digest_at(f"{folder}/{name}", cached=True))

    @classmethod
    def as_recorded(cls, record: Record) -> "MaskFiles":
        """Return the files as the record has them, without a look at the disk."""
        seen = record.last_seen
        return cls._from(record, lambda name: seen.get(name, "unknown"))

    @classmethod
    def _from(cls, record: Record, digest: Callable[[str], str | None]) -> "MaskFiles":
        stem, seen = record.name, record.last_seen
        names = {f: stem + end for f, end in ENDINGS.items() if stem + end in record.outputs}
        digests = {f: now for f, name in names.items() if (now := digest(name))}
        changed = [names[f] for f, now in digests.items() if now != seen.get(names[f])]
        labels = {name: digest(name) for name in record.outputs if is_label_path(name)}
        drawn = {name: now for name, now in labels.items() if now and now != seen.get(name)}
        return cls(digests, [] if record.is_unverified else [*changed, *drawn], record, drawn)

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
        same_voxels = now["mask_checksum"] and now["mask_checksum"] == then["mask_checksum"]
        same_mask = bool(same_voxels) or now["mask_sha256"] == then["mask_sha256"]
        return same_mask and then["scan_checksum"] in (None, now["scan_checksum"])
