"""The page's section of scores: for each label its table, histograms and a Bland-Altman plot."""

import math
from collections.abc import Sequence

import numpy as np

from monai_triton.cohort.evaluation.scoring import Score
from monai_triton.cohort.evaluation.summary import LabelSummary, Statistic
from monai_triton.cohort.overview import template

_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 268, 10, 160  # of a plot's area, in its SVG
_BINS = 20
_OPEN_LABELS = 3  # with more labels, each one's section starts folded


class _Axis:
    """An axis that runs between round numbers. Calling it turns a value into an SVG coordinate."""

    def __init__(self, values: Sequence[float], start: float, end: float, least: float) -> None:
        """Span these values, with ticks at least `least` apart."""
        self.start, self.end = start, end
        low, high = min(values), max(values)
        rough = max((high - low) / 4, least)
        decade: float = 10 ** math.floor(math.log10(rough))
        step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= rough * 0.999)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        first -= first == last and high == 1  # no Dice is over 1
        self.ticks = [round(n * step, 9) for n in range(first, max(last, first + 1) + 1)]

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def _histogram(statistic: Statistic) -> dict[str, object]:
    x = _Axis(statistic.finite, _LEFT, _RIGHT, 10.0 ** (1 - statistic.decimals))
    counts, edges = np.histogram(statistic.finite, _BINS, (x.ticks[0], x.ticks[-1]))
    y = _Axis([0, counts.max()], _BOTTOM, _TOP, 1)
    bars = [(edges[i], edges[i + 1], count) for i, count in enumerate(counts) if count]
    infinite = len(statistic.values) - len(statistic.finite)
    title = statistic.title + f", and {infinite} infinite" * bool(infinite)
    return {"x": x, "y": y, "x_title": title, "y_title": "Cases", "bars": bars}


def _bland_altman(rows: Sequence[Score]) -> dict[str, object] | None:
    dots = [
        (row.case, (row.volume_ml + row.reference_ml) / 2, row.volume_ml - row.reference_ml)
        for row in rows
        if row.volume_ml is not None and row.reference_ml is not None
    ]
    if not dots:
        return None
    _, means, errors = zip(*dots, strict=True)
    bias = float(np.mean(errors))
    lines, caption = [bias], f"Bland-Altman: bias {bias:.2f} ml"
    if len(dots) > 1:
        reach = 1.96 * float(np.std(errors, ddof=1))
        lines += [bias - reach, bias + reach]
        caption += f", 95% limits of agreement {lines[1]:.2f} to {lines[2]:.2f} ml"
    return {
        "x": _Axis(means, _LEFT, _RIGHT, 0.01),
        "y": _Axis([0, *errors, *lines], _BOTTOM, _TOP, 0.01),
        "x_title": "Mean of the two volumes (ml)",
        "y_title": "Mask less reference (ml)",
        "dots": dots,
        "lines": lines,
        "caption": caption,
    }


def _plots(summary: LabelSummary) -> list[dict[str, object]]:
    shown = [s for column, s in summary.statistics.items() if column != "volume_error_ml"]
    plots = [*(_histogram(s) for s in shown if s.finite), _bland_altman(summary.scored)]
    return [plot for plot in plots if plot]


def render_scores(summaries: Sequence[LabelSummary], introduction: Sequence[str]) -> str:
    """Return the section as HTML with inline SVG, which needs no script."""
    labels = [(summary, _plots(summary)) for summary in summaries]
    return template("evaluation/scores.html").render(
        labels=labels, introduction=introduction, unfolded=len(summaries) <= _OPEN_LABELS
    )
