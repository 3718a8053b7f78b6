"""Grids in RAS+ space, and the grids that MONAI's transforms make of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import nibabel.orientations
import numpy as np
from monai.data.utils import affine_to_spacing, compute_shape_offset, zoom_affine
from nibabel.affines import from_matvec

from monai_triton.core.geometry import Affine

# MONAI keeps a spacing that is this close to the one asked for, and likewise a whole grid.
_MONAI_SAME_GRID = 1e-3


@dataclass(frozen=True, eq=False)
class Grid:
    """How many voxels there are along each axis, and where they lie."""

    shape: tuple[int, ...]
    affine: Affine

    def matches(self, other: "Grid") -> bool:
        """Whether both grids have one shape, and place each voxel within half a voxel of each other."""
        if (self.shape, self.affine.shape) != (other.shape, other.affine.shape):
            return False
        drift = np.linalg.solve(self.affine, other.affine) - np.eye(len(self.affine))
        return bool((abs(drift) @ (*self.shape, 1, 1, 1)[: len(drift)]).max() <= 0.5)

    def reoriented(self, axcodes: str) -> "Grid":
        """Return the grid that MONAI's `Orientation` gives."""
        turn = nibabel.orientations.ornt_transform(
            nibabel.orientations.io_orientation(self.affine),
            nibabel.orientations.axcodes2ornt(axcodes),
        )
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        return Grid(shape, self.affine @ nibabel.orientations.inv_ornt_aff(turn, self.shape))

    def respaced(self, spacing_mm: tuple[float, ...]) -> "Grid":
        """Return the grid that MONAI's `Spacing` gives."""
        own_mm = affine_to_spacing(self.affine)
        kept = np.abs(own_mm - spacing_mm) <= _MONAI_SAME_GRID
        affine = zoom_affine(self.affine, np.where(kept, own_mm, spacing_mm), diagonal=False)
        shape, affine[:3, 3] = compute_shape_offset(self.shape, self.affine, affine)
        respaced = Grid(tuple(int(size) for size in shape), affine)
        same = respaced.shape == self.shape and (
            np.allclose(self.affine, affine, atol=_MONAI_SAME_GRID)
            or np.allclose(np.linalg.solve(self.affine, affine), np.eye(4), atol=_MONAI_SAME_GRID)
        )
        return self if same else respaced

    def boxed(self, spans: Sequence[tuple[int, int]]) -> "Grid":
        """Return the grid of a box with a (first, stop) for each axis. The box may reach outside."""
        shape = tuple(max(int(stop - first), 0) for first, stop in spans)
        return Grid(shape, self.affine @ from_matvec(np.eye(3), [first for first, _ in spans]))
