"""Corrections of a mask, on disk or in review, measured and recorded with no server."""

import contextlib
import os
from collections.abc import Container, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import UNUSABLE_EDIT, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.write import MaskResult, Outputs, kinds_of
from monai_triton.cohort.stored import LIMITS, StoredCase
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError, cause_of
from monai_triton.core.report import SegmentationReport
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.kinds import WRITTEN_FORMATS
from monai_triton.formats.outputs.masks import OutputMask
from monai_triton.formats.outputs.ours import ENDINGS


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
    earlier = EarlierResult(folder.path, case.record, LIMITS)
    result = earlier.recover(case.scan)
    # A file that looks damaged may be one that an editor is just saving.
    if result is None or result.voxels is None or earlier.damaged or case.doubts:
        return "its files cannot all be made from its mask; run its scan again"
    outputs = _outputs(folder, case, result, more)
    if outputs.problems:
        return cause_of(outputs.problems[0])
    folder.commit(
        _finished(outputs), outputs.files, outputs.thumbnail() if result.changed else None
    )
    return None


def why_not_editable(case: StoredCase) -> str | None:
    """Return why `save` would refuse this case, whose scan and mask can be read."""
    if case.doubts or case.record.outdated:
        return "its mask may be of another scan; run segment again first"
    if case.resampled and not case.files.sha256.keys() & WRITTEN_FORMATS:
        return (
            "its slices are tilted or uneven, so its DICOM files cannot hold an edit exactly; "
            "run segment again with --format nifti"
        )
    return None


def save(folder: Folder, case: StoredCase, voxels: NDArray[Any], reader: str) -> None:
    """Make these voxels the case's mask in all its files at once, as an edit on disk would."""
    if cause := why_not_editable(case):
        raise MonaiTritonError(cause, "parameter")
    if case.record.is_unverified:  # only a file whose digest is on record is kept as the model's
        take(folder, case.stem)
    record, mask = folder.records[case.stem], OutputMask(voxels, list(case.mask.labels))
    name = case.stem + ENDINGS[next(iter(case.files.sha256))]
    result = EarlierResult(folder.path, record, LIMITS).corrected(mask, case.scan, name)
    outputs = _outputs(folder, case, result)
    if outputs.problems:
        raise OutputError(cause_of(outputs.problems[0])) from outputs.problems[0]
    new = _finished(outputs).with_edit(reader, record.mask_checksum, result.checksum)
    if new.is_edited:  # one file counts as the reader's own, so whatever replaces it sets it aside
        digests = dict(new.digests)
        new = new.replace(kept=new.kept | {name: digests.pop(name)}, digests=digests)
    folder.keep_models_mask(case.stem)
    folder.commit(new, outputs.files, outputs.thumbnail())


def _outputs(
    folder: Folder, case: StoredCase, result: MaskResult, more: Sequence[str] = ()
) -> Outputs:
    stated = (*case.references.values(), *case.record.stated_references.values())
    references = (file for path in stated for file in reference_files(path))
    settings = CohortSettings(inputs=frozenset(Path(os.path.realpath(path)) for path in references))
    outputs = Outputs(settings, folder.path, case.record, case.scan, result)
    return outputs.add([*kinds_of(case.record), *more])


def _finished(outputs: Outputs) -> Record:
    new = outputs.finish()
    return new.without_error() if new.error_code == UNUSABLE_EDIT and not new.is_refused else new
