"""Paired statistics beside SciPy's, and where there is too little to test."""

from math import inf

import numpy as np
import pytest
from scipy import stats

from monai_triton.cohort.comparing.statistics import PairedDifference, holm


@pytest.mark.parametrize(
    ("count", "decimals"), [(2, 6), (7, 1), (13, 6), (14, 1), (40, 6), (300, 2)]
)
def test_the_interval_and_the_tests_are_scipys_with_ties_and_zeros_too(count, decimals):
    random = np.random.default_rng(count)
    a, b = (random.normal(mean, 0.1, count).round(decimals) for mean in (0.8, 0.83))
    found, theirs = PairedDifference.of(list(zip(a, b, strict=True))), stats.ttest_rel(b, a)
    assert (found.ci_low, found.ci_high) == pytest.approx(tuple(theirs.confidence_interval()))
    assert found.t_p == pytest.approx(theirs.pvalue)
    assert found.wilcoxon_p == pytest.approx(stats.wilcoxon((b - a).round(6)).pvalue)


@pytest.mark.parametrize(
    "moved", [[0, 1], [0, 0, -2], [1, -1], [0, 1, 1, -1, 2], [0, 3, 3, 3, 0, 3]]
)
def test_wilcoxons_p_is_scipys_for_few_cases_with_zeros_and_ties(moved):
    found = PairedDifference.of([(0, value) for value in moved])
    assert found.wilcoxon_p == pytest.approx(stats.wilcoxon(moved).pvalue)


def test_too_few_cases_and_equal_differences_give_no_made_up_figure():
    assert PairedDifference.of([]) == PairedDifference(0, 0, 0, 0, 0)
    one = PairedDifference.of([(0.5, 0.75)])
    assert (one.mean_difference, one.ci_low, one.t_p, one.wilcoxon_p) == (0.25, None, None, None)
    for count in (3, 30):
        same = PairedDifference.of([(n / 50, n / 50) for n in range(count)])
        assert (same.ci_low, same.ci_high, same.t_p, same.wilcoxon_p) == (0, 0, None, 1)
    steady = PairedDifference.of([(0.1, 0.3), (0.2, 0.4), (0.7, 0.9)])
    assert (steady.ci_low, steady.ci_high, steady.t_p, steady.wilcoxon_p) == (0.2, 0.2, None, 0.25)


def test_a_miss_counts_by_its_rank_and_what_has_no_partner_is_counted():
    pairs = [(2, 1), (4, 2), (1, inf), (2, inf), (3, inf), (inf, inf), (1, None), (None, None)]
    found = PairedDifference.of(pairs)
    assert (found.cases, found.mean_difference, found.median_difference) == (2, -1.5, inf)
    assert (found.infinite_a, found.infinite_b, found.only_a, found.only_b) == (1, 4, 1, 0)
    assert found.wilcoxon_p == pytest.approx(stats.wilcoxon([-1, -2, 99, 99, 99]).pvalue)
    assert PairedDifference.of([(inf, 1), (1, inf)]).median_difference is None


def test_holms_correction_steps_down():
    assert holm([0.04, None, 0.01, 0.03, 0.6]) == pytest.approx([0.09, None, 0.04, 0.09, 0.6])
