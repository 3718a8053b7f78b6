"""One scan to one file."""

from functools import partial
from pathlib import Path

from monai_triton.cohort.records import blank_record, failure
from monai_triton.cohort.replacing import back_up, check_replaceable
from monai_triton.cohort.work import Outcome, Worker
from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError
from monai_triton.finding.found import Found
from monai_triton.formats.outputs.ours import PREVIEW_ENDING
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.writing import encode_dicom, encode_mask, split_name


def to_file(worker: Worker, found: Found, path: Path) -> Outcome:
    return worker.guarded(found, path.parent, partial(_write, worker, found, path))


def _write(worker: Worker, found: Found, path: Path) -> Outcome:
    scan, settings = found.read(worker.limits), worker.settings
    worker.refuse_input(path)
    if not settings.overwrite:
        check_replaceable(path, scan, worker.limits)
    result = worker.segment(scan)
    files = encode_mask(path, settings.formats[0], result.mask, scan, result.report)
    if settings.preview:
        preview = path.with_name(split_name(path)[0] + PREVIEW_ENDING)
        files[preview] = draw_preview(scan, result.mask, result.report)
    for target in files:
        worker.refuse_input(target)
    notices = []
    for target in reversed(files):
        if not settings.overwrite and (notice := back_up(target, files[target])):
            notices.append(notice)
        atomic.write_bytes(target, files[target])
    record = blank_record(found) | {"report": result.report, "outputs": [f.name for f in files]}
    if settings.store_in:
        try:
            settings.store_in.store(encode_dicom("dicom-seg", result.mask, scan, result.report))
        except MonaiTritonError as error:
            record |= failure(found, error)
    return Outcome(record, path.parent, notices=tuple(notices))
