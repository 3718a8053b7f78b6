"""Corrections that no run has seen yet, measured with no server."""

import contextlib
import os
from collections.abc import Container
from functools import lru_cache
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import (
    UNUSABLE_EDIT,
    has_digests,
    has_result,
    is_refused,
    stated_reference,
)
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.read import Earlier
from monai_triton.cohort.steps.write import PROBABILITIES, Outputs, kinds_of
from monai_triton.cohort.stored import LIMITS, StoredCase
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.report import SegmentationReport
from monai_triton.formats.drawn.paths import reference_files


def take_edits(folder: Folder, skip: Container[str | None] = ()) -> bool:
    """Record each edit, and make the case's other files from it. True if there was any."""
    taken = False
    for stem in list(folder.records):
        folder.keep_models_mask(stem)  # first, since another format may still hold it
        if stem not in skip and has_changed(folder, stem):
            with contextlib.suppress(ScanError):  # its row is flagged, and `segment` says why
                taken |= _take(folder, stem)
    return taken


def has_changed(folder: Folder, stem: str) -> bool:
    """Whether a case's masks are no longer as its record has them."""
    masks = folder.masks(stem)
    if not has_result(masks.record) or has_digests(masks.record):
        return bool(masks.changed)
    return measured_now(folder.path, stem, masks) not in (None, masks.record["report"])


def is_edited(folder: Folder, stem: str) -> bool:
    """Whether or not a run has seen that."""
    return "unedited" in folder.records[stem] or has_changed(folder, stem)


def measured_now(path: Path, stem: str, masks: MaskFiles) -> SegmentationReport | None:
    """The report of the masks as they are, if they can be read. That needs no scan."""
    known = _known(path, stem, masks.state, str(masks.record.get("mask_checksum")))
    if not known:
        try:
            known.append(StoredCase(path, stem, masks).mask.report)
        except MonaiTritonError:
            return None
    return known[0]


@lru_cache(maxsize=2**12)
def _known(*_: object) -> list[SegmentationReport]:
    """A place for what was measured, since a review writes the table after every verdict."""
    return []


def _take(folder: Folder, stem: str) -> bool:
    case = StoredCase(folder.path, stem, folder.masks(stem))
    record, scan = case.record, case.scan
    earlier = Earlier(folder.path, stem, record, LIMITS)
    result = earlier.recover(scan)
    # A file that looks damaged may be one that an editor is just saving.
    if result is None or result.voxels is None or earlier.damaged or case.doubts:
        return False
    stated = filter(None, (case.reference, stated_reference(record)))
    references = (file for path in stated for file in reference_files(path))
    settings = CohortSettings(inputs=frozenset(Path(os.path.realpath(path)) for path in references))
    outputs = Outputs(settings, folder.path / stem, scan, result, record["outputs"])
    outputs.add(kind for kind in kinds_of(record) if kind != PROBABILITIES)
    if outputs.problems:
        return False
    new = outputs.entered(record, record.get("digests", {}), earlier.digests)
    if result.changed:
        new["stored"] = []
    if record["error_code"] == UNUSABLE_EDIT and not is_refused(new):
        new |= {"error": None, "error_code": None, "transient": False}
    folder.commit(stem, new, outputs.files, outputs.thumbnail() if result.changed else None)
    return True
