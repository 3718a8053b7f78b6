"""Scores one case, which gives its rows of evaluation.csv."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from monai_triton.cohort.evaluation.metrics import MISSED, compare
from monai_triton.cohort.record.masks import MaskIdentity
from monai_triton.cohort.references import Reference
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Matches, Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import voxel_ml
from monai_triton.core.scan import Scan
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.drawn.regions import DrawnRegion, common_box, regions_by_value, without

FORMAT_VERSION = 1  # of evaluation.csv
# How a summary says each status but `ok`: first those that count in the means, then the others.
SCORED = {
    "mask_empty": "with an empty mask, scored 0",
    "reference_empty": "with an empty reference, scored 0",
    "no_mask": "without a mask, scored 0",
    "organ_not_found": "whose organ to crop to was not found, scored 0",
}
ABSENT, UNRELATED = "both_empty", "not_in_references"
HELD = ("ok", "mask_empty", "organ_not_found")  # the statuses of a label that the reference has
UNSCORED = {
    ABSENT: "with it in neither mask nor reference",
    UNRELATED: "whose reference is of other models' labels",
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
_Regions = Sequence[DrawnRegion | None]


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
    tolerance_mm: float = 0.0
    status: str = "ok"
    problem: str | None = None
    edited: bool = False  # whether the case has a correction, whichever mask was scored
    reference: str | None = None
    format_version: int = FORMAT_VERSION
    scored_mask: str | None = None  # `model` or `corrected`
    partly_annotated: bool = False  # the reference has the ignore label
    model: str = ""  # only a folder of several models has this column
    rater: str = ""  # only an evaluation with several raters has this column

    def as_row(self, several: bool) -> dict[str, Any]:
        """Return the cells by their columns, for a folder of one model or of `several`."""
        unused = ["model"] * (not several) + ["rater"] * (not self.rater)
        return {name: cell for name, cell in vars(self).items() if name not in unused}


class ScoredCase(NamedTuple):
    """The rows of one case and one model, and which mask they are of."""

    rows: list[Score]
    seen: MaskIdentity
    by_value: bool = False  # whether its reference is a map that names no label


@dataclass(frozen=True)
class Scorer:
    """Scores one case with the settings of an evaluation, against any number of references."""

    tolerance_mm: float
    matches: Matches
    names: Sequence[str]  # of the labels to score, for each of which every case gets a row
    usual: Structures | None  # those of any result, which stand in where a case has no result
    corrected: bool  # whether a correction is scored in place of the model's own mask
    any_scan: bool  # whether a reference may say that it is of another scan
    model: str  # its name, in a folder that has several
    _read: dict[str, Reference] = field(default_factory=dict)  # by path

    def reference(self, case: StoredCase, path: str, structures: Structures) -> Reference:
        """Return a reference on the case's grid. Each is read only once."""
        if path not in self._read:
            _check_there(path)
            self._read[path] = Reference.read(path, case, structures, any_scan=self.any_scan)
        return self._read[path]

    def score(self, case: StoredCase, path: str | None, rater: str) -> ScoredCase:
        """Return a case's rows, even if it cannot be scored. `rater` is "" if there is only one."""
        blank = Score(case.name, "", tolerance_mm=self.tolerance_mm, model=self.model, rater=rater)
        rows = [replace(blank, label=name, reference=path) for name in self.names or [""]]
        if path is None:
            return ScoredCase(
                [replace(r, status="no_reference") for r in rows], case.files.identity()
            )
        by_value = False
        try:
            rows, by_value = self._compared(case, path, rows)
            with contextlib.suppress(ScanError):  # of a correction, which was not scored
                return ScoredCase(rows, case.mask.identity, by_value)
        except MonaiTritonError as error:
            rows = [_failed(row, error) for row in rows]
            if error.code == "no_mask":
                rows = self._missed(case, path, rows)
        return ScoredCase(rows, case.files.identity(), by_value)

    def _compared(self, case: StoredCase, path: str, rows: list[Score]) -> tuple[list[Score], bool]:
        _check_there(path)
        edited = checked_for_edit(case, self.corrected)
        try:
            voxels = case.mask.voxels if self.corrected else case.models_mask
        except ScanError as error:  # nothing is wrong that the user could mend
            return [replace(row, edited=True, status=error.code) for row in rows], False
        structures = Structures(case.record, self.matches)
        reference = self.reference(case, path, structures)
        channels = [regions_by_value(channel) for channel in voxels]
        segmented, ignored = structures.names, reference.ignored()
        whose = "corrected" if self.corrected and edited else "model"

        def scored(row: Score) -> Score:
            row = replace(row, edited=edited, scored_mask=whose, partly_annotated=bool(ignored))
            if row.label not in segmented:
                return replace(row, status="not_segmented")
            try:
                pair = structures.in_mask(row.label, channels), reference.region_of(row.label)
            except ScanError as error:
                return _failed(row, error)
            row = measured(row, pair, ignored, case.grid, case.record.is_picture)
            return _not_looked_for(row) if case.record.lacks_organ and not pair[0] else row

        return list(map(scored, rows)), not reference.drawing.is_named

    def _missed(self, case: StoredCase, path: str, rows: list[Score]) -> list[Score]:
        """Return the rows of a case without a mask, which has missed only what its reference has."""
        absent, missed = [], asdict(MISSED) | {"status": "no_mask"}
        with contextlib.suppress(MonaiTritonError):
            if usual := self.usual:
                reference = Reference.read(
                    path, case, usual, any_scan=self.any_scan, any_grid=not case.record.report
                )
                absent = [n for n in usual.names if n in self.names and not reference.region_of(n)]
        return [replace(r, **{"status": ABSENT} if r.label in absent else missed) for r in rows]


def checked_for_edit(case: StoredCase, corrected: bool) -> bool:
    """Return whether a case has a correction. Raises if it has no mask that may be scored."""
    if outdated := case.record.outdated:
        raise ScanError(f"{outdated}; run segment again", "outdated")
    if case.record.is_refused:
        raise ScanError(str(case.record.error), "refused")
    try:
        return case.mask.edited if corrected else case.is_edited
    except ScanError as error:  # its code must not be taken for one about the reference
        raise ScanError(str(error), "no_mask" if error.code == "no_mask" else "mask") from None


def _check_there(path: str) -> None:
    if not reference_files(path):
        raise ScanError(f"{path}: there is no such file", "reference_missing")


def measured(
    row: Score, pair: _Regions, ignored: DrawnRegion | None, grid: Scan, is_picture: bool
) -> Score:
    """Return the row with the scores of a `pair`, which is the mask's region and the reference's."""
    mask, reference = (without(region, ignored) for region in pair)
    assert grid.affine is not None
    mask_ml, drawn_ml = (voxel_ml(grid.affine) * (r.count if r else 0) for r in (mask, reference))
    if not is_picture:
        row = replace(row, volume_ml=round(mask_ml, 4), reference_ml=round(drawn_ml, 4))
    if not (mask or reference):
        return replace(row, status=ABSENT)
    agreement = compare(mask, reference, grid.shape, grid.affine, row.tolerance_mm)
    status = "mask_empty" if not mask else "ok" if reference else "reference_empty"
    row = replace(row, dice=round(agreement.dice, 6), status=status)
    if is_picture:
        return row
    row = replace(row, volume_error_ml=round(mask_ml - drawn_ml, 4) + 0.0)
    if _is_near(ignored, pair):  # the surfaces would be those of the gaps in the annotation
        return row
    return replace(
        row, hd95_mm=round(agreement.hd95_mm, 4), surface_dice=round(agreement.surface_dice, 6)
    )


def _not_looked_for(row: Score) -> Score:
    """Return the row of a label that its model has not looked for: a miss, but no volume of 0."""
    status = "organ_not_found" if row.status == "mask_empty" else row.status
    return replace(row, volume_ml=None, volume_error_ml=None, status=status)


def _is_near(ignored: DrawnRegion | None, regions: _Regions) -> bool:
    """Return whether any ignored voxel lies in the regions' bounding box, or beside it."""
    if not (ignored and (present := [region for region in regions if region])):
        return False
    around = tuple(slice(side.start - 1, side.stop + 1) for side in common_box(present))
    return bool(ignored.within(around).any())


def status_of(error: MonaiTritonError) -> str:
    """Return the status of a row that met this error."""
    return error.code if error.code in UNSCORED else "unreadable"


def _failed(row: Score, error: MonaiTritonError) -> Score:
    return replace(row, status=status_of(error), problem=str(error))
