"""The colour of each label, which is the same in every output, and the labels in a mask."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN_TURN = 0.381966


def label_colour(index: int) -> tuple[int, int, int]:
    """Return the colour of a report's label, counted from 0. Neighbours get distant hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.06 + index * _GOLDEN_TURN) % 1, 0.85, 1.0)
    return round(255 * red), round(255 * green), round(255 * blue)


def values_in(voxels: NDArray[Any]) -> set[int]:
    """Return the values other than 0, far more quickly than `np.unique` would."""
    flat = voxels.ravel(order="K")
    firsts = np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])  # of each run of one value
    return set(np.flatnonzero(np.bincount(firsts)).tolist()) - {0}
