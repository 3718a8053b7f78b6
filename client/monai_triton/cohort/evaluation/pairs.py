"""How well two masks of one label agree, where neither is the reference: two raters', or two models'."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from monai_triton.cohort.evaluation.plots import bland_altman
from monai_triton.cohort.evaluation.scoring import ABSENT, UNSCORED, Score, status_of
from monai_triton.cohort.evaluation.sections import Section
from monai_triton.cohort.evaluation.summary import by_status, statistics_of, table_of, worst_by_dice
from monai_triton.core.errors import MonaiTritonError

# A summary's words for the statuses that count in the means, and for the others.
_SCORED = {
    "empty_a": "where only {b} has it, scored 0",
    "empty_b": "where only {a} has it, scored 0",
    "no_mask_a": "where {a} has no mask, scored 0",
    "no_mask_b": "where {b} has no mask, scored 0",
    "organ_not_found_a": "where {a} found no organ to crop to, scored 0",
    "organ_not_found_b": "where {b} found no organ to crop to, scored 0",
}
_UNSCORED = UNSCORED | {
    ABSENT: "with it in neither mask",
    "no_mask": "that neither has a mask of",
    "no_reference": "without both references",
    "other_grid": "whose masks lie on different grids",
    "unreadable": "with a mask that cannot be read",
}
_OF_SCORE = {"mask_empty": "empty_b", "reference_empty": "empty_a"}


@dataclass(frozen=True, slots=True)
class PairScore:
    """The agreement of the masks A and B of one case and label. The fields are columns."""

    case: str
    label: str
    dice: float | None = None
    hd95_mm: float | None = None
    surface_dice: float | None = None
    volume_a_ml: float | None = None
    volume_b_ml: float | None = None
    volume_difference_ml: float | None = None  # B's less A's
    tolerance_mm: float = 0.0
    status: str = "ok"
    problem: str | None = None

    @classmethod
    def of(cls, score: Score) -> "PairScore":
        """Convert a score whose mask was B, and whose reference was A."""
        agreement = score.dice, score.hd95_mm, score.surface_dice
        volumes = score.reference_ml, score.volume_ml, score.volume_error_ml
        status = _OF_SCORE.get(score.status, score.status)
        return cls(score.case, score.label, *agreement, *volumes, score.tolerance_mm, status)

    def failed(self, error: MonaiTritonError) -> "PairScore":
        """Return the row with this error as its status and its problem."""
        return replace(self, status=status_of(error), problem=str(error))

    def as_row(self) -> dict[str, Any]:
        """Return the cells by their columns."""
        return {column: getattr(self, column) for column in PAIR_COLUMNS}


PAIR_COLUMNS = tuple(field.name for field in fields(PairScore))


def pair_section(
    title: str, a: str, b: str, rows: Sequence[PairScore], *, with_volume: bool = True
) -> Section:
    """Summarise one label's rows. `a` and `b` say whose the masks are."""
    volume = {"volume_difference_ml": (f"Volume, {b} minus {a} (ml)", 2)}
    statistics = statistics_of(rows, volume if with_volume else {})
    scored = {status: words.format(a=a, b=b) for status, words in _SCORED.items()}
    count = f"{sum(row.dice is not None for row in rows)} of {len(rows)} cases compared"
    volumes = [(row.case, row.volume_a_ml, row.volume_b_ml) for row in rows if row.dice is not None]
    dice = statistics.get("dice")
    plots = {
        "dice": replace(dice, title=f"Dice of {a} with {b}").histogram() if dice else None,
        "volume_bland_altman": bland_altman(volumes, "volumes", f"{b} minus {a}", "ml"),
    }
    remarks = [*by_status(rows, scored, _UNSCORED), *worst_by_dice(rows)]
    return Section(title, count, [table_of(statistics)], remarks, plots)
