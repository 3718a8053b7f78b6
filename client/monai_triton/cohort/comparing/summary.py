"""What the page and the terminal say of a comparison."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from monai_triton.cohort.comparing.evaluated import DICE
from monai_triton.cohort.comparing.scores import LEFT_OUT, OVERALL, ScoreGroup
from monai_triton.cohort.comparing.sides import Unpaired
from monai_triton.cohort.comparing.statistics import PairedDifference, difference
from monai_triton.cohort.comparing.tables import VOLUME, ModelComparison, Tested
from monai_triton.cohort.evaluation.pairs import pair_section
from monai_triton.cohort.evaluation.plots import Plot, bland_altman
from monai_triton.cohort.evaluation.sections import Section, TextTable
from monai_triton.cohort.evaluation.summary import Statistic, table_of
from monai_triton.core.summary import some

_TITLES = {
    VOLUME: ("Volume (ml)", 2),
    "dice": ("Dice", 3),
    "hd95_mm": ("HD95 (mm)", 1),
    "surface_dice": ("Surface Dice", 3),
    "volume_error_ml": ("Volume error (ml)", 2),
}
_NAMED = 6  # cases in a remark
_MISSES = ("mask_empty", "reference_empty", "no_mask", "organ_not_found")


class ComparisonSummary:
    """The sections of two models. `marked` says whether their titles must name the models."""

    def __init__(self, compared: ModelComparison, *, marked: bool) -> None:
        self._compared, models = compared, compared.models
        self._mark = f" ({models.a.name} and {models.b.name})" * marked
        distinct = models.a.name != models.b.name
        self._names = (models.a.name, models.b.name) if distinct else ("A", "B")  # for the plots
        self._tests: dict[tuple[str, str] | None, list[Tested]] = defaultdict(list)
        for test in compared.tested:
            is_overall = test.group and test.group.is_overall
            self._tests[None if is_overall else (test.label, test.label_b)].append(test)
        names = dict.fromkeys((*compared.by_label, *filter(None, self._tests)))
        self.labels = [self._label(pair) for pair in names]
        self.overall = [self._overall()] if len(names) > 1 else []

    def _label(self, names: tuple[str, str]) -> Section:
        title = " = ".join(dict.fromkeys(names)) + self._mark
        section = Section(title, "a region that only the evaluations have", [], [])
        if rows := self._compared.by_label.get(names):
            section = pair_section(title, *self._names, rows, with_volume=False)
        return _with_differences(section, self._tests[names], self._names)

    def _overall(self) -> Section:
        rows = self._compared.most_different
        means = [row["mean_dice"] for row in rows if row["mean_dice"] is not None]
        statistic = Statistic("Dice, a case's mean over its labels", 3, means)
        tables, plots = (
            [table_of({"": statistic} if means else {})],
            {"dice": statistic.histogram()},
        )
        count = f"{len(means)} of {len(rows)} cases compared"
        section = Section(OVERALL + self._mark, count, tables, [], plots)
        return _with_differences(section, self._tests[None], self._names)

    def overview(self, most: int) -> Section:
        """Return a line for each of the labels on which the masks agree least."""
        lines = []
        for names, rows in self._compared.by_label.items():
            if dice := [row.dice for row in rows if row.dice is not None]:
                first = {test.score: test for test in reversed(self._tests[names])}
                cells = [names[0], str(len(dice)), f"{fmean(dice):.3f}"]
                cells += [_with_interval(first.get(score)) for score in (VOLUME, "dice")]
                cells.append(_p(first["dice"].wilcoxon_p_holm) if "dice" in first else "-")
                lines.append((fmean(dice), cells))
        header = ["", "cases", "Dice of A with B", "volume, B minus A (ml)"]
        if groups := self._compared.groups:
            header += [f"Dice{_against(groups[0])}, B minus A", "Wilcoxon p (Holm)"]
        table = [header, *(cells[: len(header)] for _, cells in sorted(lines)[:most])]
        count = f"{len(table) - 1} of {len(self._compared.by_label)}, the least alike first"
        return Section(f"Labels{self._mark}", count, [table] * bool(lines), [])

    def cases(self, most: int) -> Section:
        """Return a line for each of the cases whose masks differ most."""
        rows = [row for row in self._compared.most_different if row["mean_dice"] is not None]
        table = [["", "mean Dice", "lowest Dice", "largest difference, B minus A"]]
        for row in rows[:most]:
            name = " = ".join(dict.fromkeys((row["case"], row["case_b"])))
            lowest = f"{row['lowest_dice']:.3f} ({row['lowest_dice_label']})"
            ml, label = row["largest_difference_ml"], row["largest_difference_label"]
            largest = "-" if ml is None else f"{ml:+.2f} ml ({label})"
            table.append([name, f"{row['mean_dice']:.3f}", lowest, largest])
        count = f"{len(table) - 1} of {len(rows)}"
        return Section(f"Cases that differ most{self._mark}", count, [table] * bool(rows), [])


def _with_differences(section: Section, tests: Sequence[Tested], names: tuple[str, str]) -> Section:
    """Add the table of paired differences to a section, with their remarks and plots."""
    header = ["", "A", "B", "B minus A", "95% CI", "t-test p", "Wilcoxon p", "cases"]
    table: TextTable = [header, *map(_line, tests)] if tests else []
    remarks, plots = list(section.remarks), dict(section.plots)
    groups = {test.group.rater: test.group for test in tests if test.group}
    for rater, group in groups.items():
        remarks += _remarks(group)
        plots[f"against_{rater}_" * bool(rater) + "dice_bland_altman"] = _plot(group, *names)
    tables = [[["A with B", *own[0][1:]], *own[1:]] for own in section.tables if own]
    return replace(section, tables=[*tables, table], remarks=remarks, plots=plots)


def _against(group: ScoreGroup | None) -> str:
    return f" against {group.rater or 'the reference'}" if group else ""


def _line(test: Tested) -> list[str]:
    found, (title, decimals) = test.found, _TITLES[test.score]
    means = (_number(mean, decimals) for mean in (found.mean_a, found.mean_b))
    others = {
        "infinite in A": found.infinite_a,
        "infinite in B": found.infinite_b,
        "only in A": found.only_a,
        "only in B": found.only_b,
    }
    beside = ", ".join(f"{count} {words}" for words, count in others.items() if count)
    return [
        title + _against(test.group),
        *means,
        _number(found.mean_difference, decimals, "+"),
        _interval(found, decimals),
        _p(found.t_p),
        _p(found.wilcoxon_p),
        f"{found.cases}" + f" (and {beside})" * bool(beside),
    ]


def _number(value: float | None, decimals: int, sign: str = "") -> str:
    return "-" if value is None else f"{round(value, decimals) + 0.0:{sign}.{decimals}f}"


def _interval(found: PairedDifference, decimals: int) -> str:
    ends = (_number(end, decimals) for end in (found.ci_low, found.ci_high))
    return "-" if found.ci_low is None else " to ".join(ends)


def _with_interval(test: Tested | None) -> str:
    if not test or test.found.mean_difference is None:
        return "-"
    _, decimals = _TITLES[test.score]
    interval = f" ({_interval(test.found, decimals)})" * (test.found.ci_low is not None)
    return _number(test.found.mean_difference, decimals, "+") + interval


def _p(value: float | None) -> str:
    return "-" if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"


def _remarks(group: ScoreGroup) -> Iterator[str]:
    """Yield which cases are missed or missing in the scores, and in which the Dice differs most."""
    start, named = f"Scores{_against(group)}", defaultdict(list)
    for row in group.rows:
        statuses = f"{row.status_a} in A and {row.status_b} in B"
        if row.left_out:
            named["left out", LEFT_OUT[row.left_out]].append(row.case)
        elif row.status_a and (row.a[DICE] is None or row.b[DICE] is None):
            named["left out", f"with the status {statuses}"].append(row.case)
        elif row.status_a in _MISSES or row.status_b in _MISSES:
            named["in the means with a Dice of 0", f"with the status {statuses}"].append(row.case)
    for (fate, why), cases in named.items():
        yield f"{start}, {fate}: {len(cases)} {why}: {some(cases, _NAMED)}"
    if group.lone:
        yield f"{start}, left out: {group.lone} label(s) of these cases with a Dice on one side only"
    moved = [(row.case, d) for row in group.rows if (d := difference(row.a[DICE], row.b[DICE]))]
    if moved := sorted(moved, key=lambda pair: -abs(pair[1]))[:_NAMED]:
        largest = ", ".join(f"{case} ({by:+.3f})" for case, by in moved)
        yield f"Dice{_against(group)} differs most in {largest}"


def _plot(group: ScoreGroup, a: str, b: str) -> Plot | None:
    against = _against(group) * bool(group.rater)
    pairs = [(row.case, row.a[DICE], row.b[DICE]) for row in group.rows]
    return bland_altman(pairs, "Dice scores", f"Dice{against}, {b} minus {a}", decimals=3)


def unpaired_lines(unpaired: Sequence[Unpaired], most: int) -> Iterator[str]:
    """Yield a line for each reason why something is in no figure."""
    groups = defaultdict(list)
    for item in unpaired:
        # Only the table has the cause after a colon, which differs from case to case.
        groups[item.folder, item.kind, item.model, item.reason.partition(": ")[0]].append(item.name)
    for (folder, kind, model, reason), names in groups.items():
        of = f"{model} in {folder}" if model else folder
        yield f"{len(names)} unpaired {kind}(s) of {of} ({reason}): {some(names, most)}"
