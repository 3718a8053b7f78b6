"""One scan to one file, as with `-o FILE`. With no record to go by, the file itself is judged."""

import contextlib
import shutil
from pathlib import Path

from monai_triton.cohort.record.changes import backup_name, digest_at
from monai_triton.cohort.record.records import blank_record, failed
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.steps.write import Result, is_as_written
from monai_triton.core import atomic
from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.drawn.reading import read_drawing
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.probabilities import encode_probabilities, holds_probabilities
from monai_triton.formats.outputs.writing import encode_mask, split_name
from monai_triton.formats.volumes import read_volume

_DICOM_CONTENT = (
    *("SOPInstanceUID", "SegmentSequence", "PixelData"),
    *("StructureSetROISequence", "ROIContourSequence", "ApprovalStatus"),
)


def to_file(sender: Sender, found: FoundScan, path: Path) -> Outcome:
    """Read, send and write. An error of any type becomes the outcome."""
    try:
        return _to_file(sender, found, path)
    except Exception as error:
        return sender.outcome_of(found, error)


def _to_file(sender: Sender, found: FoundScan, path: Path) -> Outcome:
    settings = sender.settings
    scan = found.read(settings.limits)
    settings.refuse_input(path)
    if not settings.overwrite:
        _check_replaceable(path, scan, settings.limits)
    result = Result.of(sender.segment(scan, settings), scan)
    triton = {"triton": version} if (version := sender.versions["triton"]) else {}
    report = result.report | {"versions": result.report.get("versions", {}) | triton}
    files = encode_mask(path, settings.formats[0], result.mask, scan, report)
    if settings.preview:
        preview = path.with_name(split_name(path)[0] + ours.PREVIEW_ENDING)
        files[preview] = draw_preview(scan, result.mask, result.report)
    order = list(reversed(files))
    beside = path.with_name(split_name(path)[0] + ours.PROBABILITIES_ENDING)
    if result.probabilities:
        files[beside] = encode_probabilities(beside, result.probabilities[0], scan, result.report)
        order.append(beside)
    for target in files:
        settings.refuse_input(target)
    # The earlier probabilities go first and the new ones last, so none lie beside another mask.
    notices = _clear_probabilities(beside, settings)
    for target in order:
        if not settings.overwrite and (notice := _back_up(target, files[target])):
            notices.append(notice)
        atomic.write_bytes(target, files[target], settings.access)
    record = blank_record(found) | {"report": result.report, "outputs": [f.name for f in files]}
    if settings.store_in and result.mask.any():
        try:
            settings.store_in.store(encode_dicom("dicom-seg", result.mask, scan, result.report))
        except MonaiTritonError as error:
            record = failed(found, error, record)
    return Outcome(record, notices=tuple(notices))


def _clear_probabilities(path: Path, settings: CohortSettings) -> list[str]:
    """Removes those of an earlier run. They are kept, unless new ones take the place of our own."""
    if not holds_probabilities(path):
        return []
    settings.refuse_input(path)
    if settings.overwrite or (settings.probabilities and is_as_written(path)):
        path.unlink()
        return []
    return [f"the earlier {path.name} is kept as {path.rename(backup_name(path))}"]


def _check_replaceable(path: Path, scan: Scan, limits: Limits) -> None:
    """A mask may take the place of a label map of its scan, or of an untouched mask of ours."""
    if not digest_at(path):
        return
    file = File(path)
    with contextlib.suppress(ScanError), reading(file):
        kind = file.kind()
        if kind == "dicom" and _is_segmentation_of(file, scan):
            return
        signature = ours.signature_of(file) or ""
        if " mask " in signature and (is_as_written(path) or _is_damaged(file, limits)):
            return
        if kind in VOLUME_FORMATS:
            drawing = read_drawing(file, scan, limits)
            drawing.check()
            assert drawing.voxels is not None
            if " mask " in signature or ours.looks_drawn(drawing.voxels):
                return
    raise OutputError(
        f"{path} exists and is not a label map of {scan.name}, so it may be a scan; choose "
        "another -o, or pass --overwrite"
    )


def _is_damaged(file: File, limits: Limits) -> bool:
    try:
        read_volume(file, file.kind() or "nifti", limits)
    except ScanError as error:
        return error.code == "unreadable"
    return False


def _is_segmentation_of(file: File, scan: Scan) -> bool:
    from monai_triton.formats.dicom.parsing import read_dataset, text
    from monai_triton.formats.dicom.writing.derivation import PRODUCT

    header = read_dataset(file, pixels=True)
    frame = scan.source.attributes["FrameOfReferenceUID"] if isinstance(scan, DicomScan) else None
    holders = [header, *header.get("ReferencedFrameOfReferenceSequence", [])]
    here = any(text(holder, "FrameOfReferenceUID") == frame for holder in holders)
    drawn = text(header, "Modality") in ("SEG", "RTSTRUCT")
    return drawn and (here or text(header, "Manufacturer") == PRODUCT)


def _says_the_same(path: Path, content: bytes) -> bool:
    if path.read_bytes() == content:
        return True
    with contextlib.suppress(ScanError), reading(path):
        files = File(path), File(path, content=content)
        if all(file.kind() == "dicom" for file in files):
            from monai_triton.formats.dicom.parsing import read_dataset

            old, new = (read_dataset(file, pixels=True) for file in files)
            # The rest differs from one writing to the next, as its date and time do.
            return all(old.get(keyword) == new.get(keyword) for keyword in _DICOM_CONTENT)
    return False


def _back_up(path: Path, content: bytes) -> str | None:
    """Keeps a copy of a file that is about to be replaced, unless that loses nothing."""
    if not digest_at(path) or is_as_written(path) or _says_the_same(path, content):
        return None
    copy = backup_name(path)
    shutil.copy2(path, copy)
    return f"the earlier {path.name} is kept as {copy}"
