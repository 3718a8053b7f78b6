"""One scan to one file, as with `-o FILE`. With no record to go by, the file itself is judged."""

import shutil
from pathlib import Path

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.send import Outcome, Sender, result_of
from monai_triton.cohort.steps.write import MaskResult
from monai_triton.core import atomic
from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.formats.drawn.reading import read_drawing
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.replacing import backup_name, digest_at, may_replace
from monai_triton.formats.outputs.writing import encode_mask, encode_probabilities, split_name
from monai_triton.merging import merge


def to_file(sender: Sender, found: FoundScan, path: Path) -> Outcome:
    """Read, send and write one scan, with its models' masks merged. Any error becomes the outcome."""
    try:
        return _to_file(sender, found, path)
    except Exception as error:
        return sender.outcome_of(found, error)


def _to_file(sender: Sender, found: FoundScan, path: Path) -> Outcome:
    settings = sender.settings
    scan = found.read(settings.limits)
    settings.refuse_input(path)
    if not settings.overwrite and digest_at(path) and not _is_a_mask(path, scan, settings.limits):
        raise OutputError(
            f"{path} exists and is not a label map of {scan.name}, so it may be a scan; choose "
            "another -o, or pass --overwrite"
        )
    result = MaskResult.of(merge([*map(result_of, sender.segment(scan, sender.models))]), scan)
    triton = {"triton": version} if (version := sender.versions["triton"]) else {}
    report = result.report | {"versions": result.report.get("versions", {}) | triton}
    files = encode_mask(path, settings.formats[0], result.mask, scan, report)
    if settings.preview:
        preview = path.with_name(split_name(path)[0] + ours.PREVIEW_ENDING)
        files[preview] = draw_preview(scan, result.mask, result.report)
    beside = path.with_name(split_name(path)[0] + ours.PROBABILITIES_ENDING)
    if result.probabilities:
        files[beside] = encode_probabilities(beside, result.probabilities[0], scan, result.report)
    notices = _write(files, beside, settings)
    record = Record.of(found).replace(report=result.report, outputs=[file.name for file in files])
    if settings.store_in and result.mask.any():
        try:
            settings.store_in.store(encode_dicom("dicom-seg", result.mask, scan, result.report))
        except MonaiTritonError as error:
            record = record.failed(found, error)
    return Outcome(record, notices=tuple(notices))


def _write(files: dict[Path, bytes], probabilities: Path, settings: CohortSettings) -> list[str]:
    """Write the files, with a copy of each that would be lost. Return a notice for each copy."""
    stale, notices = ours.role_of(File(probabilities)) == "probabilities", []
    targets = dict.fromkeys([*files, *[probabilities] * stale])
    for path in targets:
        settings.refuse_input(path)
    for path in () if settings.overwrite else targets:
        if path not in files or not may_replace(path, File(path, content=files[path])):
            shutil.copy2(path, copy := backup_name(path))
            notices.append(f"the earlier {path.name} is kept as {copy}")
    # The earlier probabilities go first and the new ones last, so none lie beside another mask.
    if stale:
        probabilities.unlink()
    order = [path for path in reversed(files) if path != probabilities]
    for path in order + [probabilities] * (probabilities in files):
        atomic.write_bytes(path, files[path], settings.access)
    return notices


def _is_a_mask(path: Path, scan: Scan, limits: Limits) -> bool:
    """Return whether the file is a label map of this scan, or cannot be any scan."""
    signed = ours.role_of(file := File(path)) == "mask"
    if signed and ours.is_as_signed(file):
        return True
    try:
        with reading(file):
            if (kind := file.kind()) not in VOLUME_FORMATS:
                return kind == "dicom" and _modality(file) in ("SEG", "RTSTRUCT")
            drawing = read_drawing(file, scan, limits)
            drawing.check()
    except ScanError as error:
        return signed and error.code == "unreadable"
    assert drawing.voxels is not None
    return signed or ours.looks_drawn(drawing.voxels)


def _modality(file: File) -> str:
    from monai_triton.formats.dicom.parsing import read_dataset, text

    return text(read_dataset(file, pixels=True), "Modality")
