"""Tests of every combination of some values."""

import itertools

import pytest


def sweep(**axes):
    """`make test` takes each value at least once, and `make test-full` every combination."""
    axes = {name: list(values) for name, values in axes.items()}
    sizes = [len(values) for values in axes.values()]
    quick = {tuple(turn % size for size in sizes) for turn in range(max(sizes))}
    cases = [
        pytest.param(
            *(values[index] for values, index in zip(axes.values(), at, strict=True)),
            marks=() if at in quick else pytest.mark.slow,
        )
        for at in itertools.product(*map(range, sizes))
    ]
    return pytest.mark.parametrize(list(axes), cases)
