"""Dice, HD95 and surface Dice as MONAI defines them, worked out within the masks' bounding box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from monai_triton.core.geometry import Affine
from monai_triton.formats.drawn.regions import DrawnRegion, common_box

_PERCENTILE = 95
_ROUNDING = 1e-6  # an affine is stored in single precision, and a distance may equal the tolerance


@dataclass(frozen=True)
class Agreement:
    """How well one label's mask agrees with its reference."""

    dice: float
    hd95_mm: float
    surface_dice: float


MISSED = Agreement(0.0, math.inf, 0.0)


def compare(
    mask: DrawnRegion | None,
    reference: DrawnRegion | None,
    shape: Sequence[int],
    affine: Affine,
    tolerance_mm: float,
) -> Agreement:
    """Compare two regions on the grid of this shape and affine. An empty region scores as a miss."""
    if mask is None or reference is None:
        return MISSED
    box = common_box([mask, reference])
    first, second = mask.within(box), reference.within(box)
    dice = 2 * np.count_nonzero(first & second) / (mask.count + reference.count)
    axes = [axis for axis, size in enumerate(shape) if size > 1]  # a 2-D image has only an outline
    first, second = _surface(first, axes), _surface(second, axes)
    both_ways = [_distances_mm(*pair, affine) for pair in ((first, second), (second, first))]
    near = np.concatenate(both_ways) <= tolerance_mm * (1 + _ROUNDING)
    hd95_mm = max(float(np.percentile(one_way, _PERCENTILE)) for one_way in both_ways)
    return Agreement(float(dice), hd95_mm, float(near.mean()))


def _surface(inside: NDArray[np.bool_], axes: list[int]) -> NDArray[np.bool_]:
    """Return the voxels that have a face towards the outside. Slices are quicker than an erosion."""
    core = inside.copy(order="K")
    for axis in axes:
        whole, kept = np.moveaxis(inside, axis, 0), np.moveaxis(core, axis, 0)
        kept[1:] &= whole[:-1]
        kept[:-1] &= whole[1:]
        kept[0] = kept[-1] = False
    return inside ^ core


def _distances_mm(start: NDArray[np.bool_], end: NDArray[np.bool_], affine: Affine) -> NDArray[Any]:
    """Return each voxel's distance from one surface to the other. Shared voxels need no search."""
    tree = KDTree(_points_mm(end, affine), leafsize=32, balanced_tree=False)
    apart, _ = tree.query(_points_mm(start & ~end, affine), workers=-1)
    return np.concatenate([apart, np.zeros(np.count_nonzero(start) - len(apart))])


def _points_mm(chosen: NDArray[np.bool_], affine: Affine) -> NDArray[np.float64]:
    index = np.unravel_index(np.flatnonzero(chosen.T), chosen.T.shape)[::-1]  # in memory's order
    return np.asarray(np.einsum("ij,jn->ni", affine[:3, :3], index))
