"""One case's rows of evaluation.csv."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from monai_triton.cohort.evaluation.metrics import MISSED, compare
from monai_triton.cohort.record.masks import Seen
from monai_triton.cohort.record.records import FORMAT_VERSION, model_report
from monai_triton.cohort.references import Matches, Reference, known_labels, same_name
from monai_triton.cohort.regions import Region, regions_by_value
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.card import CardLabel
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import voxel_ml

# The statuses that have scores, and how a summary says it. docs/study.md has their values.
SCORED = {
    "ok": "",
    "both_empty": "empty in both, scored as perfect",
    "mask_empty": "with an empty mask, scored 0",
    "reference_empty": "with an empty reference, scored 0",
    "no_mask": "without a mask, scored 0",
}
UNSCORED = {
    "no_reference": "without a reference",
    "reference_missing": "whose reference is missing",
    "other_grid": "whose reference lies on another grid",
    "labels_unmatched": "whose reference's labels cannot be matched",
    "unreadable": "whose reference or mask cannot be read",
}
_STATUS_OF_CODE = {
    "missing": "reference_missing",
    "other_grid": "other_grid",
    "unmatched": "labels_unmatched",
}


@dataclass(frozen=True)
class Score:
    """A row. The fields are the columns, in order."""

    case: str
    label: str
    dice: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    volume_error_ml: float | None = None  # the mask's less the reference's
    volume_ml: float | None = None
    reference_ml: float | None = None
    tolerance_mm: float | None = None
    status: str = "ok"
    problem: str | None = None
    edited: bool = False
    reference: str | None = None
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Scorer:
    """The settings of one evaluation."""

    tolerance_mm: float
    matches: Matches
    usual_labels: Sequence[CardLabel]  # for a case that has no report

    def score(self, case: StoredCase, path: str | None) -> tuple[list[Score], Seen]:
        """At least one row, whatever is wrong; and the mask that they are of."""
        report = model_report(case.record)
        labels = self.chosen(report["labels"] if report else self.usual_labels)
        names = [label["name"] for label in labels] or [""]
        rows = [Score(case.name, n, tolerance_mm=self.tolerance_mm, reference=path) for n in names]
        if path is None or (report and not labels):
            return [replace(row, status="no_reference") for row in rows], case.files.seen()
        try:
            return self._compared(case, path, labels, rows), case.mask.seen
        except MonaiTritonError as error:
            return [_failed(row, error) for row in rows], case.files.seen()

    def chosen(self, labels: Sequence[CardLabel]) -> list[CardLabel]:
        """With `matches`, only the labels that they name."""
        return [
            label
            for label in labels
            if not self.matches or any(same_name(name, label["name"]) for name in self.matches)
        ]

    def _compared(
        self, case: StoredCase, path: str, labels: list[CardLabel], rows: list[Score]
    ) -> list[Score]:
        Reference.require(path)
        try:
            mask = case.mask
        except ScanError as error:  # its code must not be taken for one about the reference
            raise ScanError(str(error), "no_mask" if error.code == "no_mask" else "mask") from None
        reference, report = Reference.read(path, case), model_report(case.record)
        assert report
        known = known_labels(report)
        regions = [regions_by_value(channel) for channel in mask.voxels]
        scored = []
        for label, row in zip(labels, rows, strict=True):
            row = replace(row, edited=mask.edited)
            try:
                theirs = reference.region_of(label, known, self.matches)
            except ScanError as error:
                scored.append(_failed(row, error))
            else:
                ours = regions[label["channel"]].get(label["value"])
                scored.append(self._measured(row, ours, theirs, case))
        return scored

    def _measured(
        self, row: Score, mask: Region | None, reference: Region | None, case: StoredCase
    ) -> Score:
        grid, report = case.grid, case.record["report"]
        assert grid.affine is not None and report
        agreement = compare(mask, reference, grid.shape, grid.affine, self.tolerance_mm)
        empty = ("ok", "mask_empty", "reference_empty", "both_empty")[
            (not mask) + 2 * (not reference)
        ]
        row = replace(row, dice=round(agreement.dice, 6), status=empty)
        if report["labels"][0]["volume_ml"] is None:  # a picture, which has no millimetres
            return row
        ours, theirs = (voxel_ml(grid.affine) * (r.count if r else 0) for r in (mask, reference))
        return replace(
            row,
            hd95_mm=round(agreement.hd95_mm, 4),
            surface_dice=round(agreement.surface_dice, 6),
            volume_error_ml=round(ours - theirs, 4) + 0.0,
            volume_ml=round(ours, 4),
            reference_ml=round(theirs, 4),
        )


def _failed(row: Score, error: MonaiTritonError) -> Score:
    if error.code == "no_mask":
        return replace(row, **asdict(MISSED), status="no_mask", problem=str(error))
    return replace(row, status=_STATUS_OF_CODE.get(error.code, "unreadable"), problem=str(error))
