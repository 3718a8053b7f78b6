"""Read one case for a training set: first what its masks hold, and later its voxels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from monai_triton.cohort.exporting import volumes
from monai_triton.cohort.exporting.choosing import Candidate
from monai_triton.cohort.exporting.classes import Classes, Mixture, count_mixtures, keyed
from monai_triton.cohort.exporting.folder import DatasetFolder
from monai_triton.cohort.exporting.folds import patient_of
from monai_triton.cohort.exporting.lists import MaskOrigin, TrainingCase, image_name, mask_name
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.verdicts import ReviewStatus
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import ScanError
from monai_triton.core.report import SegmentationReport
from monai_triton.formats.outputs.access import allowed_mode


@dataclass(frozen=True)
class CaseOutline:
    """What must be known of every case before any is written."""

    made: list[SegmentationReport]  # by each model
    now: list[SegmentationReport]  # of each mask, with any correction
    order: str  # of its voxels
    mixtures: list[Counter[Mixture]]  # of each mask


def outline(results: Path, case: Candidate) -> CaseOutline:
    """Return a case's labels and voxel order. That seldom takes more than its mask's file."""
    parts = [StoredCase(results, masks) for masks in case.masks]
    made = [report for part in parts if (report := part.record.model_report)]
    now = [
        part.record.report if part.files.identity()["mask_checksum"] else part.mask.report
        for part in parts
    ]
    affine = None if case.record.series_uid else parts[0].grid.affine
    order = volumes.CONVERTED_ORDER if affine is None else volumes.order_of(affine)
    reports = [report for report in now if report]
    return CaseOutline(made, reports, order, list(map(_mixtures, parts, reports)))


def _mixtures(part: StoredCase, report: SegmentationReport) -> Counter[Mixture]:
    """Labels can overlap only in a mask with several channels, so no other is read."""
    if any(label["channel"] for label in part.record.known_labels):
        return count_mixtures(part.mask)
    return Counter(Mixture([key]) for key in keyed(report))


def stage(
    results: Path, case: Candidate, name: str, classes: Classes, order: str, out: DatasetFolder
) -> TrainingCase:
    """Make a case's files ready in the folder. Raise if its masks may not be of its scan."""
    first, *others = parts = [StoredCase(results, masks) for masks in case.masks]
    channels = volumes.channels_of(scan := first.scan)
    for part in others:
        if part.record.scan_checksum and part.record.scan_checksum == first.record.scan_checksum:
            part.scan = scan
    for part in parts:
        part.grid = part.scan  # and not the grid that the mask's own file states
        _check(results, part)
    classes.check([part.mask.report for part in parts])
    mask, access = classes.paint([part.mask for part in parts]), allowed_mode(scan.files, out.path)
    out.stage(mask_name(name), volumes.encode(mask, scan, order, mask=True), access)
    for index, channel in enumerate(channels):
        out.stage(image_name(name, index), volumes.encode(channel, scan, order), access)
    origins = list(map(_origin, parts, case.reviews))
    return TrainingCase(name, origins, volumes.modalities_of(scan), patient_of(case.record, scan))


def _check(results: Path, part: StoredCase) -> None:
    mask, voxels = part.mask, part.exact_mask(corrected=True)
    # A record with no digest of its scan still vouches for one that gives the recorded measures.
    if part.doubts and not (mask.report == part.record.report and voxels.any()):
        raise ScanError(part.doubts[0], "changed")
    if MaskFiles(results, part.record).state != part.files.state:  # a verdict may not hold for it
        raise ScanError("its mask was saved during the export; export again", "changed")


def _origin(part: StoredCase, review: ReviewStatus) -> MaskOrigin:
    model = part.record.model
    return MaskOrigin(
        model=model.name,
        model_version=model.version,
        weights_sha256=model.weights_sha256,
        mode=part.mask.report["mode"],
        corrected=part.mask.edited,
        accepted=str(review) == "accepted",
    )
