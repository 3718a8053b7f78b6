"""Scores one case, which gives its rows of evaluation.csv."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from monai_triton.cohort.evaluation.metrics import MISSED, compare
from monai_triton.cohort.record.masks import MaskIdentity
from monai_triton.cohort.references import Reference
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Matches, Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import voxel_ml
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.drawn.regions import DrawnRegion, common_box, regions_by_value, without

FORMAT_VERSION = 1  # of evaluation.csv
# The statuses that have scores, and how a summary says it. docs/reference/scores.md has their values.
SCORED = {
    "ok": "",
    "mask_empty": "with an empty mask, scored 0",
    "reference_empty": "with an empty reference, scored 0",
    "no_mask": "without a mask, scored 0",
}
ABSENT = "both_empty"
UNSCORED = {
    ABSENT: "with it in neither mask nor reference",
    "no_reference": "without a reference",
    "reference_missing": "whose reference is missing",
    "other_grid": "whose reference lies on another grid",
    "other_scan": "whose reference is of another scan",
    "labels_unmatched": "whose reference's labels cannot be matched",
    "outdated": "whose mask is of an earlier scan",
    "no_model_mask": "corrected with no copy of the model's own mask",
    "refused": "whose scan is now refused",
    "not_segmented": "run without this label",
    "unreadable": "whose reference or mask cannot be read",
}


@dataclass(frozen=True)
class Score:
    """A row of evaluation.csv. The fields are the columns, in order."""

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
    edited: bool = False  # whether the case has a correction, whichever mask was scored
    reference: str | None = None
    format_version: int = FORMAT_VERSION
    scored_mask: str | None = None  # `model` or `corrected`
    partly_annotated: bool = False  # the reference has the ignore label


@dataclass(frozen=True)
class Scorer:
    """Scores cases with the settings of one evaluation."""

    tolerance_mm: float
    matches: Matches
    names: Sequence[str]  # of the labels to score, for each of which every case gets a row
    usual: Structures | None  # those of any result, which stand in where a case has no result
    corrected: bool  # whether a correction is scored in place of the model's own mask
    any_scan: bool  # whether a reference may say that it is of another scan

    def score(self, case: StoredCase, path: str | None) -> tuple[list[Score], MaskIdentity]:
        """Return a case's rows, even if it cannot be scored, and which mask they are of."""
        rows = [
            Score(case.name, name, tolerance_mm=self.tolerance_mm, reference=path)
            for name in self.names or [""]
        ]
        if path is None:
            return [replace(row, status="no_reference") for row in rows], case.files.identity()
        try:
            rows = self._compared(case, path, rows)
        except MonaiTritonError as error:
            rows = [_failed(row, error) for row in rows]
            if error.code == "no_mask":
                rows = self._missed(case, path, rows)
            return rows, case.files.identity()
        try:
            return rows, case.mask.identity
        except ScanError:  # the correction, which was not scored
            return rows, case.files.identity()

    def _compared(self, case: StoredCase, path: str, rows: list[Score]) -> list[Score]:
        if not reference_files(path):
            raise ScanError(f"{path}: there is no such file", "reference_missing")
        if outdated := case.record.outdated:
            raise ScanError(f"{outdated}; run segment again", "outdated")
        if case.record.is_refused:
            raise ScanError(str(case.record.error), "refused")
        try:
            edited = case.mask.edited if self.corrected else case.is_edited
        except ScanError as error:  # its code must not be taken for one about the reference
            raise ScanError(str(error), "no_mask" if error.code == "no_mask" else "mask") from None
        try:
            voxels = case.mask.voxels if self.corrected else case.models_mask
        except ScanError as error:  # nothing is wrong that the user could mend
            return [replace(row, edited=True, status=error.code) for row in rows]
        structures, scored = Structures(case.record, self.matches), []
        reference = Reference.read(path, case, structures, any_scan=self.any_scan)
        channels = [regions_by_value(channel) for channel in voxels]
        segmented, ignored = structures.names, reference.ignored()
        whose = "corrected" if self.corrected and edited else "model"
        for row in rows:
            row = replace(row, edited=edited, scored_mask=whose, partly_annotated=bool(ignored))
            if row.label not in segmented:
                scored.append(replace(row, status="not_segmented"))
                continue
            try:
                drawn = reference.region_of(row.label)
            except ScanError as error:
                scored.append(_failed(row, error))
                continue
            mask = structures.in_mask(row.label, channels)
            scored.append(self._measured(row, mask, drawn, ignored, case))
        return scored

    def _missed(self, case: StoredCase, path: str, rows: list[Score]) -> list[Score]:
        """Return the rows of a case without a mask, which has missed only what its reference has."""
        if not self.usual:
            return rows
        try:
            reference = Reference.read(path, case, self.usual, any_scan=self.any_scan)
            absent = [n for n in self.usual.names if n in self.names and not reference.region_of(n)]
        except MonaiTritonError:
            return rows
        empty: dict[str, Any] = dict.fromkeys(asdict(MISSED))
        return [replace(r, status=ABSENT, **empty) if r.label in absent else r for r in rows]

    def _measured(
        self,
        row: Score,
        mask: DrawnRegion | None,
        reference: DrawnRegion | None,
        ignored: DrawnRegion | None,
        case: StoredCase,
    ) -> Score:
        grid, hidden = case.grid, _is_near(ignored, [mask, reference])
        assert grid.affine is not None
        mask, reference = without(mask, ignored), without(reference, ignored)
        mask_ml, drawn_ml = (
            voxel_ml(grid.affine) * (r.count if r else 0) for r in (mask, reference)
        )
        if not case.record.is_picture:
            row = replace(row, volume_ml=round(mask_ml, 4), reference_ml=round(drawn_ml, 4))
        if not (mask or reference):
            return replace(row, status=ABSENT)
        agreement = compare(mask, reference, grid.shape, grid.affine, self.tolerance_mm)
        status = "mask_empty" if not mask else "ok" if reference else "reference_empty"
        row = replace(row, dice=round(agreement.dice, 6), status=status)
        if case.record.is_picture:
            return row
        row = replace(row, volume_error_ml=round(mask_ml - drawn_ml, 4) + 0.0)
        if hidden:  # the surfaces would be those of the gaps in the annotation
            return row
        return replace(
            row, hd95_mm=round(agreement.hd95_mm, 4), surface_dice=round(agreement.surface_dice, 6)
        )


def _is_near(ignored: DrawnRegion | None, regions: Sequence[DrawnRegion | None]) -> bool:
    """Return whether any ignored voxel lies in the regions' bounding box, or beside it."""
    if not (ignored and (present := [region for region in regions if region])):
        return False
    around = tuple(slice(side.start - 1, side.stop + 1) for side in common_box(present))
    return bool(ignored.within(around).any())


def _failed(row: Score, error: MonaiTritonError) -> Score:
    if error.code == "no_mask":
        return replace(row, **asdict(MISSED), status="no_mask", problem=str(error))
    status = error.code if error.code in UNSCORED else "unreadable"
    return replace(row, status=status, problem=str(error))
