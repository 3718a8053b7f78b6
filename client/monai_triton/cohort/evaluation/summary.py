"""Each label's scores over the cohort: means, their intervals, and all that is not in them."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from monai_triton.cohort.evaluation.plots import Plot, bland_altman, histogram
from monai_triton.cohort.evaluation.scoring import ABSENT, HELD, SCORED, UNSCORED, Score
from monai_triton.cohort.evaluation.sections import Section, TextTable
from monai_triton.core.summary import some

_RESAMPLES = 2000
_WORST = 5


class _Row(Protocol):
    """What a mask's scores and those of a pair of masks have in common."""

    @property
    def case(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def dice(self) -> float | None: ...
    @property
    def tolerance_mm(self) -> float: ...


@dataclass(frozen=True)
class Statistic:
    """One label's values in one column of scores, such as Dice."""

    title: str
    decimals: int
    values: list[float]  # of the scored cases that have one

    @property
    def finite(self) -> list[float]:
        """The values without the infinite HD95 of a miss."""
        return [value for value in self.values if math.isfinite(value)]

    def interval(self) -> tuple[float, float] | None:
        """Return the mean's 95% interval, by a seeded percentile bootstrap over the cases."""
        values, random = np.sort(self.finite), np.random.default_rng(0)
        if len(values) < 2:
            return None
        means = values[random.integers(len(values), size=(_RESAMPLES, len(values)))].mean(1)
        low, high = np.percentile(means, (2.5, 97.5))
        return float(low), float(high)

    def cells(self) -> list[str]:
        """Return the mean, its interval, the median, and how many the mean is of."""
        text, interval = f"{{:.{self.decimals}f}}".format, self.interval()
        infinite = len(self.values) - len(self.finite)
        return [
            text(np.mean(self.finite or math.inf)),
            " to ".join(map(text, interval)) if interval else "-",
            text(np.median(self.values)),
            f"{len(self.finite)}" + f" ({infinite} infinite, only in the median)" * bool(infinite),
        ]

    def histogram(self) -> Plot | None:
        """Return the plot of the values."""
        return histogram(self.values, self.title, self.decimals)


def statistics_of(
    rows: Sequence[_Row], more: Mapping[str, tuple[str, int]]
) -> dict[str, Statistic]:
    """Return the statistic of each column that has any value. `more` has titles and decimals."""
    columns = {
        "dice": ("Dice", 3),
        "hd95_mm": ("HD95 (mm)", 1),
        "surface_dice": (f"Surface Dice at {rows[0].tolerance_mm:g} mm", 3),
        **more,
    }
    found = {c: [v for r in rows if (v := getattr(r, c)) is not None] for c in columns}
    return {c: Statistic(*columns[c], values) for c, values in found.items() if values}


def table_of(statistics: Mapping[str, Statistic]) -> TextTable:
    """Return a header and a line for each statistic, or nothing if no case was scored."""
    lines = [[statistic.title, *statistic.cells()] for statistic in statistics.values()]
    return [["", "mean", "95% CI", "median", "cases"], *lines] if lines else []


def by_status(
    rows: Sequence[_Row], scored: Mapping[str, str], unscored: Mapping[str, str]
) -> Iterator[str]:
    """Yield a remark that counts and names the cases of each status that has words here."""
    statuses = Counter(row.status for row in rows)
    for start, meanings in (("In the means", scored), ("Left out", unscored)):
        for status, meaning in meanings.items():
            if statuses[status]:
                cases = some([row.case for row in rows if row.status == status], 6)
                yield f"{start}: {statuses[status]} {meaning}: {cases}"


def worst_by_dice(rows: Sequence[_Row]) -> Iterator[str]:
    """Yield the remark that names the worst cases, if any was scored."""
    if worst := sorted((r for r in rows if r.dice is not None), key=lambda r: r.dice or 0)[:_WORST]:
        yield "Worst by Dice: " + ", ".join(f"{row.case} ({row.dice:.3f})" for row in worst)


@dataclass(frozen=True)
class LabelSummary:
    """One label's rows of scores, and their statistics."""

    label: str
    rows: Sequence[Score]

    @property
    def scored(self) -> list[Score]:
        """The rows that have a Dice, the worst first."""
        return sorted((r for r in self.rows if r.dice is not None), key=lambda r: r.dice or 0)

    @cached_property
    def statistics(self) -> dict[str, Statistic]:
        """The statistic of each column that has any value."""
        return statistics_of(self.rows, {"volume_error_ml": ("Volume error (ml)", 2)})

    @property
    def in_no_reference(self) -> bool:
        """Whether the model finds the label, and no reference has it."""
        statuses = {row.status for row in self.rows}
        return "reference_empty" in statuses and statuses.isdisjoint(HELD)

    def section(self) -> Section:
        """Return all that is said and shown of the label."""
        first, absent = self.rows[0], sum(row.status == ABSENT for row in self.rows)
        title = (self.label or "no label") + f" ({first.model})" * bool(first.model)
        title += f" against {first.rater}" * bool(first.rater)
        count = f"{len(self.scored)} of {len(self.rows)} cases scored"
        count += f", and absent from {absent}" * bool(absent)
        plots = {c: s.histogram() for c, s in self.statistics.items() if c != "volume_error_ml"}
        volumes = [(row.case, row.reference_ml, row.volume_ml) for row in self.scored]
        plots["volume_bland_altman"] = bland_altman(
            volumes, "volumes", "Mask minus reference", "ml"
        )
        return Section(title, count, [table_of(self.statistics)], list(self._remarks()), plots)

    def _remarks(self) -> Iterator[str]:
        """Yield what a reader of the means must know, such as which cases were left out."""
        yield from by_status(self.rows, SCORED, UNSCORED)
        present = [row.dice or 0 for row in self.scored if row.status != "reference_empty"]
        if 0 < len(present) < len(self.scored):
            yield f"Of the {len(present)} case(s) whose reference has it, the mean Dice is {np.mean(present):.3f}"
        if partly := [row.case for row in self.scored if row.partly_annotated]:
            yield f"Scored only where they were annotated: {len(partly)} case(s): {some(partly, 6)}"
        if edited := [row for row in self.scored if row.edited]:
            of_model = edited[0].scored_mask == "model"
            how = "and scored as the model gave them" if of_model else "so not the model's own"
            yield f"Edited, {how}: {len(edited)} mask(s): {some([r.case for r in edited], 6)}"
        yield from worst_by_dice(self.rows)


def overall(summaries: Sequence[LabelSummary], regions: Container[str], model: str) -> str | None:
    """Return a line with the mean over labels, or as in nnU-Net over a model's `regions`."""
    scored = [summary for summary in summaries if summary.scored]
    of_regions = [summary for summary in scored if summary.label in regions]
    means = [np.mean(summary.statistics["dice"].values) for summary in of_regions or scored]
    what = "regions" if of_regions else "labels"
    if len(means) < 2:
        return None
    start = f"For {model}, the" if model else "The"
    against = f" against {rater}" if (rater := scored[0].rows[0].rater) else ""
    return f"{start} mean of {len(means)} {what}' mean Dice{against} is {np.mean(means):.3f}"
