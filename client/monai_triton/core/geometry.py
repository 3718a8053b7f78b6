"""Affines. Every flip, permutation and change between RAS and LPS follows from one of these."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Affine = NDArray[np.float64]

# DICOM, NRRD and MetaImage measure to the left and the back; the matrix is its own inverse.
LPS_TO_RAS = RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def from_lps(steps: ArrayLike, origin: ArrayLike) -> Affine:
    """Return the RAS affine of a grid given in LPS. `steps[i]` is one voxel's step along axis i."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.transpose(steps), origin
    return np.asarray(LPS_TO_RAS @ affine)


def permuted(affine: Affine, axes: Sequence[int]) -> Affine:
    """Return the affine of `voxels.transpose(axes)`."""
    return affine[:, [*axes, 3]]


def is_oblique(affine: Affine) -> bool:
    """Return whether any axis of the grid strays at all from the patient's axes."""
    return bool(np.count_nonzero(affine[:3, :3]) > 3)


def is_placeholder(affine: Affine) -> bool:
    """Return whether this is the affine that nibabel, MONAI or ITK gives an array with no geometry."""
    return any(np.array_equal(affine, unit) for unit in (np.eye(4), LPS_TO_RAS))


def corners_mm(affine: Affine, shape: Sequence[int]) -> NDArray[np.float64]:
    """Return the positions of the centres of the eight corner voxels."""
    corners = np.array(list(itertools.product(*((0, n - 1) for n in shape), (1,))))
    return np.asarray(corners @ affine[:3].T, dtype=np.float64)


def same_grid(first: Affine, second: Affine, shape: Sequence[int], *, turn_rad: float = 0) -> bool:
    """Return whether no voxel lies more than a tenth of a voxel apart under the two affines.

    `turn_rad` also allows what a turn by that angle about the first voxel would move each corner.
    """
    corners = corners_mm(first, shape)
    apart_mm = np.linalg.norm(corners - corners_mm(second, shape), axis=1)
    turned_mm = turn_rad * np.linalg.norm(corners - corners[0], axis=1)
    return bool((apart_mm - turned_mm).max() <= 0.1 * np.linalg.norm(first[:3, :3], axis=0).min())


def turned_like(voxels: NDArray[Any], affine: Affine, other: Affine) -> tuple[NDArray[Any], Affine]:
    """Return the volume with its axes in the order and directions of `other`, and its new affine."""
    from nibabel import orientations  # it is slow to import, and seldom needed

    axes = orientations.io_orientation(np.linalg.pinv(other) @ affine)
    if np.isnan(axes).any():  # an affine has no volume, which is refused elsewhere
        return voxels, affine
    moved = affine @ orientations.inv_ornt_aff(axes, voxels.shape)
    return orientations.apply_orientation(voxels, axes), moved


def facing(order: str) -> Affine:
    """Return an affine whose axes run in these directions, such as LAS."""
    from nibabel import orientations

    axes, signs = orientations.axcodes2ornt(order).astype(int).T
    return np.asarray(np.eye(4)[:, [*axes, 3]] * (*signs, 1))


def voxel_ml(affine: Affine) -> float:
    """Return the volume of one voxel."""
    return abs(float(np.linalg.det(affine[:3, :3]))) / 1000
