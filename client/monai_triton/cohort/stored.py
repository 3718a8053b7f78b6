"""One case of a results folder, read back with no server: its scan, and its mask as it is now."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity, models_masks
from monai_triton.cohort.record.records import UNUSABLE_EDIT
from monai_triton.cohort.steps.compare import Likeness, compare
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.write import mask_checksum
from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.report import LabelEntry, SegmentationReport, has_warning
from monai_triton.core.scan import Scan, as_channels
from monai_triton.finding.discovery import discover
from monai_triton.finding.found import FoundScan
from monai_triton.finding.selection import Rules
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import WRITTEN_FORMATS
from monai_triton.formats.outputs.masks import read_mask
from monai_triton.formats.outputs.ours import ENDINGS
from monai_triton.formats.volumes import codec

# The model's own limits were met when it ran.
LIMITS = Limits(max_input_voxels=2**32, max_file_bytes=2**34, min_depth=1)


@dataclass(frozen=True)
class StoredMask:
    """A case's mask as it is on disk now, on the case's `grid`."""

    voxels: NDArray[Any]  # channel, X, Y, Z
    report: SegmentationReport  # with no mean intensities, where it was measured without its scan
    edited: bool
    identity: MaskIdentity

    @property
    def labels(self) -> list[LabelEntry]:
        """The mask's labels, with their measures."""
        return self.report["labels"]


class StoredCase:
    """One case's files. Each is read when first asked for, and raises a `ScanError` if it cannot be."""

    def __init__(self, folder: Path, files: MaskFiles, scan: Scan | None = None) -> None:
        """Give the `scan` if it is at hand, and is known to be the one that the mask was made of."""
        if scan:
            self.scan = self.grid = scan
        self._folder, self.files, self.record = folder, files, files.record
        self.stem, self.name = self.record.name, self.record.case_name
        self.doubts: list[str] = []  # after `scan` was read, if the record cannot vouch for it

    def relocated(self, path: str, exists: Callable[[str], object] = os.path.exists) -> str:
        """Return where a recorded path is now, if it was moved or copied along with the folder."""
        return self.record.relocated(self._folder, path, exists)

    @property
    def references(self) -> dict[str, str]:
        """The record's `stated_references`, where they are now."""
        stated = self.record.stated_references
        return {rater: self.relocated(path) for rater, path in stated.items()}

    @property
    def scan_is_missing(self) -> bool:
        """Whether a path of the scan leads nowhere, or to an emptied folder. No file is read."""
        sources = (self.record.source, *self.record.other_channels)
        places = (_on_disk(self.relocated(s, _on_disk)) for s in sources if "://" not in s)
        return not all(place and _has_files(place) for place in places)

    @property
    def resampled(self) -> bool:
        """Whether the mask lies between the scan's slices, so that only they can place a SEG."""
        report = self.record.report
        return bool(report and has_warning(report, "resampled_grid"))

    @cached_property
    def scan(self) -> Scan:
        """The scan that the mask was made of. Raises if that has changed or is missing."""
        record = self.record
        first = self._find(record.source, record.series_uid)
        others = [self._find(source, "") for source in record.other_channels]
        scans = [found.read(LIMITS) for found in (first, *others)]
        scan = as_channels(scans) if others else scans[0]
        likeness = compare(record, first, lambda: scan) if record.has_result else None
        if likeness is Likeness.CHANGED:
            raise ScanError(f"{first.name} has changed since its mask was made", "changed")
        if likeness is Likeness.UNKNOWN:
            self.doubts.append("the scan's files were touched since; run segment to check them")
        return scan

    def _find(self, source: str, uid: str) -> FoundScan:
        if "://" in source:
            raise ScanError(f"the scan is in a PACS: {source}", "no_scan")
        if not source:  # as in the stand-in for a damaged record
            raise ScanError(str(self.record.error), "no_scan")
        source = self.relocated(source, _on_disk)
        if not (place := _on_disk(source)):
            raise ScanError(f"the scan is missing: {source}", "no_scan")
        found = _scans_at(place, os.path.realpath(source), uid)
        distinction = self.record.distinction if uid or len(found) > 1 else None
        matching = [
            each
            for each in found
            if distinction in (None, each.series.distinction if each.series else "")
        ]
        if len(matching) > 1:
            matching = [each for each in matching if each.content == self.record.scan_sha256]
        if len(matching) != 1:
            raise ScanError(f"the scan is no longer in {source}", "no_scan")
        return matching[0]

    @property
    def _volumes(self) -> tuple[list[str], list[str]]:
        """The mask's files that state a grid, and those of them that are as we wrote them."""
        names = [self.stem + ENDINGS[f] for f in self.files.sha256 if f in WRITTEN_FORMATS]
        return names, [n for n in names if n in self.record.digests and n not in self.files.changed]

    @property
    def mask_needs_scan(self) -> bool:
        """Whether reading the mask would read the scan too."""
        return not self._volumes[1] or bool(self.files.changed)

    @cached_property
    def grid(self) -> Scan:
        """The scan's shape and affine. Its voxels are read only where no mask's file can tell."""
        names, whole = self._volumes
        if self.mask_needs_scan:
            try:
                return self.scan
            except MonaiTritonError:
                if not names:
                    raise
        with reading(file := File(self._folder / (whole or names)[0])):
            stored = codec(file.kind() or "nifti").read(file, LIMITS)
        return replace(stored, voxels=np.broadcast_to(np.int8(0), stored.shape))

    @cached_property
    def mask(self) -> StoredMask:
        """The mask with any edit, whether or not a run has seen that yet."""
        record, models = self.record, self.record.model_report
        if not (models and self.files.sha256):
            raise ScanError(record.error or "its mask is gone; run its scan again", "no_mask")
        grid, names = self.grid, [self.stem + ENDINGS[format] for format in self.files.sha256]
        if record.is_unverified and "scan" not in self.__dict__:
            names = [name for name in names if not name.endswith(".dcm")]  # they need the scan
        names += list(self.files.drawn)
        result = EarlierResult(self._folder, record.replace(outputs=names), LIMITS).recover(grid)
        if result is None:
            raise ScanError("its mask is damaged; run its scan again", "no_mask")
        labels, voxels = result.report["labels"], result.voxels
        if voxels is None:  # only DICOM holds it, on slices that were resampled
            voxels = read_mask(self._folder / names[0], grid, labels, LIMITS, trusted=True).voxels
        edited = result.unedited is not None
        if not record.mask_checksum:  # without the scan, only the counts can be compared
            edited = [e["voxels"] for e in labels] != [e["voxels"] for e in models["labels"]]
        checksum = mask_checksum(voxels) if self.files.changed or not result.checksum else None
        report = result.report
        if result.changed and grid is not self.__dict__.get("scan"):
            report = report | {"labels": [entry | {"mean_intensity": None} for entry in labels]}
        return StoredMask(voxels, report, edited, self.files.identity(checksum))

    @cached_property
    def is_edited(self) -> bool:
        """Whether the mask was corrected, even if that is unusable or gone. Raises if it is damaged."""
        try:
            return self.mask.edited
        except ScanError as error:
            if error.code == UNUSABLE_EDIT or self.record.unedited:
                return True
            raise

    @cached_property
    def models_mask(self) -> NDArray[Any]:
        """The voxels that the model gave, whatever was done to the mask since."""
        if not self.is_edited:
            return self.mask.voxels
        record, report = self.record, self.record.model_report
        assert report
        labels, subset = report["labels"], report.get("subset")
        known = record.unedited.checksum if record.unedited else record.mask_checksum
        for name in models_masks(self._folder, self.stem):
            with contextlib.suppress(ScanError):
                path = self._folder / name
                voxels = read_mask(path, self.grid, labels, LIMITS, subset, trusted=True).voxels
                if mask_checksum(voxels) == known or (self.resampled and name.endswith(".dcm")):
                    return voxels
        raise ScanError("the model's own mask was not kept", "no_model_mask")

    def exact_mask(self, *, corrected: bool) -> NDArray[Any]:
        """Return the voxels with or without any correction. Raise if they only come close to those."""
        voxels, record = self.mask.voxels if corrected else self.models_mask, self.record
        if self.resampled and not (corrected and self.mask.edited):
            known = record.unedited.checksum if record.unedited else record.mask_checksum
            if mask_checksum(voxels) != known if known else not self._volumes[0]:
                raise ScanError(
                    "its slices are tilted or uneven, so its DICOM files only come close to the "
                    "model's mask; run segment again with --format nifti",
                    "inexact_mask",
                )
        return voxels


def _scans_at(place: Path, source: str, uid: str) -> list[FoundScan]:
    """Return the scans of a file, a folder or a zip that have this source, and any UID given.

    A zip or a flat folder may hold a whole export, so one search serves all its unchanged scans.
    """
    with reading(place):
        known = _searched(place.absolute(), place.stat().st_ctime_ns)
    own = [
        (replace(scan), stamp)  # a copy looks at its files anew
        for scan, stamp in known
        if scan.source == source and uid in ("", scan.series and scan.series.uid)
    ]
    if own and all(scan.stamp == stamp and not scan.error for scan, stamp in own):
        return [scan for scan, _ in own]
    found = discover(place, Rules(frozenset({uid} - {""}), several=True), LIMITS)
    return [scan for scan in found if scan.source == source]


@lru_cache(maxsize=8)
def _searched(place: Path, _changed: int) -> list[tuple[FoundScan, str]]:
    """Return all the scans of a place, each with its stamp at the time of the search."""
    return [(scan, scan.stamp) for scan in discover(place, Rules(several=True), LIMITS)]


def _has_files(place: Path) -> bool:
    """Return whether the place is a file, or a folder with a file that is not hidden."""
    try:
        with os.scandir(place) as entries:
            return any(not e.name.startswith(".") and _has_files(Path(e)) for e in entries)
    except OSError as error:
        return isinstance(error, NotADirectoryError)


def _on_disk(source: str) -> Path | None:
    """Return the path itself, or the zip that it leads into, or None if neither is there."""
    with contextlib.suppress(OSError):
        place = next(path for path in (Path(source), *Path(source).parents) if path.exists())
        return place if place == Path(source) or place.is_file() else None
    return None
