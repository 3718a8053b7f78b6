"""Corrections that no run has seen yet, measured with no server."""

import contextlib
import os
from collections.abc import Container, Sequence
from functools import lru_cache
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import UNUSABLE_EDIT
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.write import Outputs, kinds_of
from monai_triton.cohort.stored import LIMITS, StoredCase
from monai_triton.core.errors import MonaiTritonError, ScanError, cause_of
from monai_triton.core.report import SegmentationReport
from monai_triton.formats.drawn.paths import reference_files


def take_edits(folder: Folder, skip: Container[str | None] = ()) -> bool:
    """Record each edit, and make the case's other files from it. Return whether there was any."""
    taken = False
    for stem in folder.unclaimed:
        folder.keep_models_mask(stem)  # first, since another format may still hold it
        if stem not in skip and has_changed(folder, stem):
            with contextlib.suppress(ScanError):  # its row is flagged, and `segment` says why
                taken |= not take(folder, stem)
    return taken


def has_changed(folder: Folder, stem: str) -> bool:
    """Return whether a case's masks are no longer as its record has them."""
    masks = folder.masks(stem)
    if masks.record.is_unverified:
        return measured_now(folder.path, masks) not in (None, masks.record.report)
    return bool(masks.changed)


def measured_now(path: Path, masks: MaskFiles) -> SegmentationReport | None:
    """Return the report of the masks as they are, if they can be read. That needs no scan."""
    cached = _cache_slot(path, masks.record.name, masks.state, masks.record.mask_checksum)
    if not cached:
        try:
            cached.append(StoredCase(path, masks).mask.report)
        except MonaiTritonError:
            return None
    return cached[0]


@lru_cache(maxsize=2**12)
def _cache_slot(*_: object) -> list[SegmentationReport]:
    """Return a place for what was measured, since a review writes the table after every verdict."""
    return []


def take(folder: Folder, stem: str, more: Sequence[str] = ()) -> str | None:
    """Record a case's mask as it is now, with `more` kinds of output. Return why not, if it fails."""
    case = StoredCase(folder.path, folder.masks(stem))
    record, scan = case.record, case.scan
    earlier = EarlierResult(folder.path, record, LIMITS)
    result = earlier.recover(scan)
    # A file that looks damaged may be one that an editor is just saving.
    if result is None or result.voxels is None or earlier.damaged or case.doubts:
        return "its files cannot all be made from its mask; run its scan again"
    stated = (*case.references.values(), *record.stated_references.values())
    references = (file for path in stated for file in reference_files(path))
    settings = CohortSettings(inputs=frozenset(Path(os.path.realpath(path)) for path in references))
    outputs = Outputs(settings, folder.path, record, scan, result).add([*kinds_of(record), *more])
    if outputs.problems:
        return cause_of(outputs.problems[0])
    new = outputs.finish()
    if record.error_code == UNUSABLE_EDIT and not new.is_refused:
        new = new.without_error()
    folder.commit(new, outputs.files, outputs.thumbnail() if result.changed else None)
    return None
