"""Histograms and Bland-Altman plots as SVG, which serves both a page and a file for a paper."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monai_triton.cohort.overview import template

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 340, 30, 210  # of a plot's area, in its SVG
_RIGHT_OF_DOTS = 270  # which leaves room for the lines' names
_LINE_HEIGHT = 12
_BINS = 20
_MOST_NAMED = 200  # dots. With more, only the outliers have a name, or a page would be too large
_SD_TO_LIMIT = 1.96
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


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


class _Line(NamedTuple):
    """A horizontal line, and its name in the margin."""

    kind: str
    y: float
    text: str
    text_y: float


@dataclass(frozen=True)
class Plot:
    """One figure. Its marks are in the SVG's coordinates."""

    x: _Axis
    y: _Axis
    x_title: str
    y_title: str
    caption: str = ""
    bars: Sequence[tuple[float, float, int]] = ()  # each bin's edges, as values, and its count
    dots: Sequence[tuple[str, float, float]] = ()  # each with its case's name
    crowd: str = ""  # a path of the dots that have no name
    lines: Sequence[_Line] = ()

    def svg(self, title: str | None = None) -> str:
        """Return the plot for a page, or with a `title` as a file, in which no case is named."""
        text = template("evaluation/plot.svg").render(plot=self, title=title)
        return _NOT_IN_XML.sub(" ", text)


def histogram(values: Sequence[float], title: str, decimals: int) -> Plot | None:
    """Return the histogram of the finite values, if there are any."""
    if not (finite := [value for value in values if math.isfinite(value)]):
        return None
    x = _Axis(finite, _LEFT, _RIGHT, 10.0 ** (1 - decimals))
    counts, edges = np.histogram(finite, _BINS, (x.ticks[0], x.ticks[-1]))
    bars = [(edges[i], edges[i + 1], count) for i, count in enumerate(counts) if count]
    infinite = len(values) - len(finite)
    title += f", and {infinite} infinite" * bool(infinite)
    return Plot(x, _Axis([0, counts.max()], _BOTTOM, _TOP, 1), title, "Cases", bars=bars)


def limits_of_agreement(differences: Sequence[float]) -> tuple[float, float] | None:
    """Return Bland and Altman's 95% limits, which take two differences or more."""
    if len(differences) < 2:
        return None
    bias, reach = float(np.mean(differences)), _SD_TO_LIMIT * float(np.std(differences, ddof=1))
    return bias - reach, bias + reach


def bland_altman(
    pairs: Sequence[tuple[str, float | None, float | None]],
    of: str,
    difference: str,
    unit: str = "",
    decimals: int = 2,
) -> Plot | None:
    """Plot each case's second value less its first. A case that lacks either has no dot."""
    dots = [(case, (a + b) / 2, b - a) for case, a, b in pairs if a is not None and b is not None]
    if not dots:
        return None
    _, means, errors = zip(*dots, strict=True)
    bias, limits = float(np.mean(errors)), limits_of_agreement(errors)
    x = _Axis(means, _LEFT, _RIGHT_OF_DOTS, 10.0**-decimals)
    y = _Axis([0, *errors, *(limits or ())], _BOTTOM, _TOP, 10.0**-decimals)
    after, beside = (f" {unit}", f" ({unit})") if unit else ("", "")

    def text(value: float) -> str:
        return f"{round(value, decimals) + 0.0:.{decimals}f}"

    lines = [_Line("bias", y(bias), f"Bias {text(bias)}", y(bias))]
    caption = f"Bland-Altman: bias {text(bias)}{after}"
    low, high = limits or (bias, bias)
    if limits:
        above, below = min(y(high), y(bias) - _LINE_HEIGHT), max(y(low), y(bias) + _LINE_HEIGHT)
        lines.append(_Line("limit", y(high), f"Upper {text(high)}", above))
        lines.append(_Line("limit", y(low), f"Lower {text(low)}", below))
        caption += f", 95% limits of agreement {text(low)} to {text(high)}{after}"
    named, crowd = [], set()
    for case, mean, error in dots:
        if len(dots) <= _MOST_NAMED or not low <= error <= high:
            named.append((case, x(mean), y(error)))
        else:
            crowd.add(f"M{x(mean):g} {y(error):g}h.1")
    titles = f"Mean of the two {of}{beside}, n = {len(dots)}", difference + beside
    return Plot(x, y, *titles, caption, dots=named, crowd="".join(sorted(crowd)), lines=lines)
