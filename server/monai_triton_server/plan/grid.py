"""Grids in RAS+ space, and how the voxels of one read those of another."""

from dataclasses import dataclass

import nibabel.orientations
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import compute_shape_offset, zoom_affine
from monai.transforms import SpatialResample
from monai.utils.misc import ensure_tuple
from numpy.typing import NDArray

# Headers store affines in float32, so no real pair of grids is exactly aligned.
_ALIGNED_VOXELS = 2e-3
# MONAI does not resample when the grids are this close.
_MONAI_SAME_GRID = 1e-3


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    affine: NDArray[np.float64]

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def reoriented(self, axcodes: str) -> "Grid":
        """The grid that MONAI's `Orientation` gives."""
        turn = nibabel.orientations.ornt_transform(
            nibabel.orientations.io_orientation(self.affine),
            nibabel.orientations.axcodes2ornt(axcodes),
        )
        shape = tuple(self.shape[axis] for axis in np.argsort(turn[:, 0]))
        return Grid(shape, self.affine @ nibabel.orientations.inv_ornt_aff(turn, self.shape))

    def respaced(self, spacing_mm: tuple[float, ...]) -> "Grid":
        """The grid that MONAI's `Spacing` gives."""
        affine = zoom_affine(self.affine, spacing_mm, diagonal=False)
        shape, affine[:3, 3] = compute_shape_offset(self.shape, self.affine, affine)
        respaced = Grid(ensure_tuple(shape.tolist()), affine)
        same = respaced.shape == self.shape and (
            np.allclose(self.affine, affine, atol=_MONAI_SAME_GRID)
            or np.allclose(np.linalg.solve(self.affine, affine), np.eye(4), atol=_MONAI_SAME_GRID)
        )
        return self if same else respaced


@dataclass(frozen=True)
class Sampling:
    """Target axis t runs along source axis `axes[t]`, and reads it at `positions[t]`."""

    axes: tuple[int, ...]
    positions: tuple[NDArray[np.float64], ...]

    @classmethod
    def between(cls, source: Grid, target: Grid) -> "Sampling | None":
        """None if the grids' axes are not parallel, as with a sheared scan."""
        target_to_source = np.linalg.solve(source.affine, target.affine)
        linear = target_to_source[:3, :3]
        axes = tuple(int(axis) for axis in np.abs(linear).argmax(axis=0))
        drift = linear.copy()
        drift[axes, range(3)] = 0
        middle = (np.array(target.shape) - 1) / 2
        if len(set(axes)) < 3 or (np.abs(drift) @ middle).max() > _ALIGNED_VOXELS:
            return None
        offsets = target_to_source[:3, 3] + drift @ middle
        return cls(
            axes,
            tuple(
                # Clipping is MONAI's border padding. Rounding keeps whole positions whole.
                (linear[a, t] * np.arange(size) + offsets[a]).clip(0, source.shape[a] - 1).round(9)
                for t, (a, size) in enumerate(zip(axes, target.shape, strict=True))
            ),
        )

    def nearest(self, source: Grid, aligned: Grid) -> "Sampling":
        """Whole positions. `aligned` is the target's grid with its axes in the source's order.

        Between common spacings whole planes lie exactly half-way, and rounding noise decides them.
        To get MONAI's choice, MONAI resamples one line of indices along each axis.
        """
        tracked = aligned.affine @ np.linalg.solve(aligned.affine, source.affine)
        resampler = SpatialResample(mode="nearest")
        positions = []
        for axis, exact in zip(self.axes, self.positions, strict=True):
            line, size = [1, 1, 1], [1, 1, 1]
            line[axis], size[axis] = source.shape[axis], aligned.shape[axis]
            indices = MetaTensor(
                torch.arange(line[axis]).view(1, *line), affine=torch.tensor(tracked)
            )
            chosen = resampler(indices, torch.tensor(aligned.affine), size).numpy().ravel()
            chosen = chosen if exact[0] <= exact[-1] else chosen[::-1]
            positions.append(np.where(abs(chosen - exact) < 0.5 + 1e-6, chosen, np.rint(exact)))
        return Sampling(self.axes, tuple(positions))
