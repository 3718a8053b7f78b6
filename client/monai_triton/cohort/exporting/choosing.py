"""Which of a results folder's cases go into a training set. No scan is read for that."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import by_case, has_several_models
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import ReviewStatus, VerdictFile, verdict_files
from monai_triton.cohort.steps.withdraw import as_now_listed
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some

Status = Literal["exported", "left_out", "failed"]


@dataclass(eq=False)
class Candidate:
    """A case of the results, and what has become of it so far."""

    record: Record  # the one that speaks for its scan
    masks: list[MaskFiles]  # of each chosen model, in their order
    reviews: list[ReviewStatus]  # of each of those
    status: Status = "exported"
    reason: str | None = None

    def drop(self, status: Status, reason: str) -> None:
        """Keep the case out of the set. The first reason stays."""
        if self.status == "exported":
            self.status, self.reason = status, reason


def candidates(folder: Folder, named: Sequence[str], *, accepted: bool) -> list[Candidate]:
    """Return every case, with the masks of the models that are `named`."""
    records = folder.all_records | as_now_listed(folder)[1]
    models, files = _models(folder, named), verdict_files(folder)
    cases = []
    for own in by_case(records[stem] for stem in sorted(records)).values():
        parts = [r for name in models for r in own if r.model.name == name] if models else own
        masks = [folder.masks(record.name) for record in parts]
        reviews = [_review(folder, each, files.get(each.record.name)) for each in masks]
        case = Candidate(own[0], masks, reviews)
        verdicts = set(map(str, case.reviews))  # a stale verdict is another text
        if own[0].is_withdrawn:
            case.drop("left_out", "no longer on the manifest")
        if "rejected" in verdicts:
            case.drop("left_out", "rejected")
        if "disputed" in verdicts:
            case.drop("left_out", "disputed, and not settled")
        if accepted and verdicts != {"accepted"}:
            stale = "accepted (stale)" in verdicts
            case.drop("left_out", "accepted only on an earlier mask" if stale else "not accepted")
        for part, review in zip(masks, case.reviews, strict=True):
            _check(case, part, review)
        for name in (name for name in models if all(r.model.name != name for r in parts)):
            case.drop("failed", own[0].error or f"it has no mask of {name}")
        cases.append(case)
    return cases


def _models(folder: Folder, named: Sequence[str]) -> list[str]:
    """Return the models to take, in order. An empty list stands for each case's only one."""
    held = sorted({record.model.name for record in folder.records.values()})
    for name in (name for name in named if name not in held):
        raise ValueError(f"the results are not of {name}, but of {some(held, 12)}")
    if named or not has_several_models(folder.records.values()):
        return list(dict.fromkeys(named))
    if not (order := MergeOrder.read(folder.path).models) and len(held) > 1:
        raise ValueError(
            f"the results are of {some(held, 12)}; choose one with --model, or repeat --model to "
            "merge their masks"
        )
    return list(order or held)


def _review(folder: Folder, masks: MaskFiles, file: VerdictFile | None) -> ReviewStatus:
    """Return a mask's status. Saving the same voxels again takes no verdict back."""
    status = file.status(masks) if file else ReviewStatus()
    if file and status.stale and masks.changed:
        with contextlib.suppress(MonaiTritonError):  # it fails later, with the cause
            now = StoredCase(folder.path, masks).mask.identity["mask_checksum"]
            if now == masks.record.mask_checksum:
                return file.status(MaskFiles(None, masks.record))
    return status


def _check(case: Candidate, masks: MaskFiles, review: ReviewStatus) -> None:
    record = masks.record
    if not record.has_result or record.is_withheld or record.outdated:
        cause = record.error or record.outdated or "its scan is refused now; run segment again"
        case.drop("failed", cause)
    elif record.lacks_organ and not (
        record.is_edited or masks.changed or str(review) == "accepted"
    ):
        # The empty mask is right if the organ is not in the scan, which only a person can say.
        case.drop("left_out", "not looked at by the model, which did not find its organ")
