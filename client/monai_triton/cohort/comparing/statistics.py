"""The difference between paired values, B minus A, with its interval and its tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from monai_triton.cohort.evaluation.plots import limits_of_agreement

_DECIMALS = 6  # those of the scores, so that equal differences tie
_MOST_ENUMERATED = 13  # up to so many cases, SciPy's `wilcoxon` tries every choice of signs

ValuePair = tuple[float | None, float | None]  # one case's value in A, and in B


def difference(a: float | None, b: float | None) -> float | None:
    """Return B minus A. There is none if a value is missing, or if both are infinite."""
    if a is None or b is None or math.isnan(b - a):
        return None
    return round(b - a, _DECIMALS) + 0.0


@dataclass(frozen=True)
class PairedDifference:
    """One score's difference over the cases. The fields are columns of differences.csv.

    An infinite difference counts in the median and in Wilcoxon's test, which go by rank.
    """

    cases: int  # those with two finite values, of which the means and the t-test are
    infinite_a: int
    infinite_b: int
    only_a: int  # cases that have a value in A, and none in B
    only_b: int
    mean_a: float | None = None
    mean_b: float | None = None
    mean_difference: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    t_p: float | None = None
    median_difference: float | None = None
    wilcoxon_p: float | None = None
    lower_limit: float | None = None  # of agreement
    upper_limit: float | None = None

    @classmethod
    def of(cls, pairs: Sequence[ValuePair]) -> "PairedDifference":
        """Work out all that these cases allow."""
        both = [(a, b) for a, b in pairs if a is not None and b is not None]
        finite = [pair for pair in both if all(map(math.isfinite, pair))]
        ranked = np.array([d for pair in both if (d := difference(*pair)) is not None])
        plain = ranked[np.isfinite(ranked)]
        found: dict[str, float] = {}
        if finite:
            found["mean_a"], found["mean_b"] = np.mean(finite, 0)
            found["mean_difference"] = plain.mean()
        if len(ranked):
            with np.errstate(invalid="ignore"):  # midway between the two infinities
                found["median_difference"] = float(np.median(ranked))
        if len(ranked) > 1:
            found["wilcoxon_p"] = _wilcoxon_p(ranked)
        if limits := limits_of_agreement(plain.tolist()):
            found["lower_limit"], found["upper_limit"] = limits
            found["ci_low"] = found["ci_high"] = plain[0]
        if limits and np.ptp(plain):  # t is not defined for differences that are all the same
            test = stats.ttest_1samp(plain, 0)
            found["t_p"], (found["ci_low"], found["ci_high"]) = (
                test.pvalue,
                test.confidence_interval(),
            )
        return cls(
            len(finite),
            sum(math.isinf(a) for a, _ in both),
            sum(math.isinf(b) for _, b in both),
            sum(a is not None and b is None for a, b in pairs),
            sum(a is None and b is not None for a, b in pairs),
            **{k: float(f"{v:.10g}") + 0.0 for k, v in found.items() if not math.isnan(v)},
        )


def _wilcoxon_p(differences: NDArray[Any]) -> float:
    """Return the two-sided p-value of `scipy.stats.wilcoxon`, which leaves out differences of 0."""
    others = differences[differences != 0]
    if len(differences) > _MOST_ENUMERATED and len(others):
        return float(stats.wilcoxon(differences).pvalue)
    if len(others) < 2:
        return 1.0
    # `wilcoxon` runs this test if there are ties, but ranks anew for each choice of signs, which
    # takes up to two seconds for one score of one label.
    ranks = np.sign(others) * stats.rankdata(np.abs(others))
    return float(stats.permutation_test([ranks], np.sum, permutation_type="samples").pvalue)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return the p-values with Holm's correction for their number."""
    order = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected, highest = list(p_values), 0.0
    for place, (p, index) in enumerate(order):
        corrected[index] = highest = min(1.0, max(highest, (len(order) - place) * p))
    return corrected
