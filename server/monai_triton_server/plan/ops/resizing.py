"""nnU-Net's and TotalSegmentator's geometry. Both scale by shapes, where MONAI goes by affines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import from_matvec, voxel_sizes
from numpy.typing import NDArray
from typing_extensions import override

from monai_triton.core.geometry import permuted
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.base import Geometric, Intensity, OwnOp, Voxels
from monai_triton_server.plan.sampling import Move, Sampling, Taps
from monai_triton_server.plan.stored import FrozenModel, Millimetres, Permutation

_AXES = (0, 1, 2)
# Slices that are over this many times as thick as their pixels are resized one by one.
_ANISOTROPY = 3
_CPU_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**19, 2**24
_LEAST_SPREAD = 8  # a standard deviation; below it, whole numbers are too coarse for a scan


class PermuteAxes(OwnOp, Geometric):
    """Axis i becomes what was axis `axes[i]`."""

    axes: Permutation

    @override
    def target(self, grid: Grid) -> Grid:
        return Grid(tuple(grid.shape[a] for a in self.axes), permuted(grid.affine, self.axes))


class CropNonzero(OwnOp, Geometric):
    """Keeps the box around the voxels that are not zero in some channel; all, if there are none."""

    @override
    def target(self, grid: Grid) -> Grid:
        return grid

    @override
    def move(self, grid: Grid, voxels: Voxels) -> Move:
        flags = voxels().bool().view(torch.uint8)
        lines = [flags.amax([d for d in range(4) if d != 1 + axis]) for axis in _AXES]
        hits = [np.flatnonzero(line.cpu().numpy()) for line in lines]
        box = grid.boxed([(h[0], h[-1] + 1) for h in hits]) if len(hits[0]) else grid
        return Move(grid, grid if box.shape == grid.shape else box)


@dataclass(frozen=True)
class _Scaling(Move):
    """A move with ready taps, whose way back is the same for scores and for labels."""

    forth: tuple[Taps, ...] = ()
    home: tuple[Taps, ...] = ()

    @override
    def there(self) -> Sampling:
        return Sampling(_AXES, self.forth)

    @override
    def back(self, *, nearest: bool) -> Sampling:
        return Sampling(_AXES, self.home)


class _Interpolation(FrozenModel):
    """How nnU-Net interpolates in one direction."""

    order: Literal[0, 1, 3]
    # Whether the coarsest axis takes the nearest slice. None: if it is much coarser than the others.
    by_slice: bool | None = None
    rounding: Literal["scipy", "torch"] = "scipy"  # whose choice between two slices equally near

    def slice_axis(self, source_mm: Sequence[float], target_mm: Sequence[float]) -> int | None:
        """Return the coarsest axis, if either spacing calls for resizing slice by slice."""
        for mm in (source_mm, target_mm):
            if self.by_slice or (self.by_slice is None and max(mm) / min(mm) > _ANISOTROPY):
                return mm.index(max(mm)) if mm.count(max(mm)) == 1 else None
        return None

    def taps(self, source: Grid, target: Grid, slice_axis: int | None) -> tuple[Taps, ...]:
        """Return the taps of each axis."""
        sizes = enumerate(zip(source.shape, target.shape, strict=True))
        return tuple(self._along(n, m, 0 if a == slice_axis else self.order) for a, (n, m) in sizes)

    def _along(self, size: int, wanted: int, order: int) -> Taps:
        positions = size / wanted * (np.arange(wanted) + 0.5) - 0.5
        if order and size != wanted:
            return (Taps.linear if order == 1 else Taps.spline)(positions, size)
        if self.rounding == "torch":
            line = F.interpolate(
                torch.arange(float(size))[None, None], wanted, mode="nearest-exact"
            )
            positions = line[0, 0].double().numpy()
        return Taps.nearest(positions, size)


class LowOrderInterpolation(_Interpolation):
    """An interpolation with no negative weights, so that a label wins only near where it did."""

    order: Literal[0, 1]


class ResizeByFaces(OwnOp, Geometric):
    """nnU-Net's resampling, in which the outer faces of the outermost voxels stay in place."""

    spacing_mm: tuple[Millimetres | None, Millimetres | None, Millimetres | None]  # None: as it is
    there: _Interpolation = _Interpolation(order=3)
    back: LowOrderInterpolation = LowOrderInterpolation(order=1)

    def _spacings(self, grid: Grid) -> tuple[list[float], list[float]]:
        own = header_spacing_mm(grid)
        return own, [wanted or mm for wanted, mm in zip(self.spacing_mm, own, strict=True)]

    @override
    def target(self, grid: Grid) -> Grid:
        shape = _scaled_shape(grid, *self._spacings(grid))
        scale = np.divide(grid.shape, shape)
        scaled = Grid(shape, grid.affine @ from_matvec(np.diag(scale), (scale - 1) / 2))
        return grid if shape == grid.shape else scaled

    @override
    def move(self, grid: Grid, voxels: Voxels) -> Move:
        target, (own, wanted) = self.target(grid), self._spacings(grid)
        forth = self.there.taps(grid, target, self.there.slice_axis(own, wanted))
        home = self.back.taps(target, grid, self.back.slice_axis(wanted, own))
        return _Scaling(grid, target, True, None, forth, home)

    @override
    def then(self, move: Move, voxels: Voxels) -> Intensity | None:
        """Clamp a spline's overshoot to the range of the slice or the channel that it read."""
        if self.there.order < 3:
            return None
        axis = self.there.slice_axis(*self._spacings(move.source))
        dims = [1 + other for other in _AXES if other != axis]
        ends = [end(voxels(), dims, keepdim=True) for end in (torch.amin, torch.amax)]
        if axis is not None:
            chosen = torch.from_numpy(move.there().taps[axis].indices[:, 0])
            ends = [end.index_select(1 + axis, chosen.to(end.device)) for end in ends]
        return _Clamp(*ends)


class ResizeByCentres(OwnOp, Geometric):
    """TotalSegmentator's resampling, in which the centres of the outermost voxels stay in place.

    It is linear, and cuts the values to whole numbers, or to finer steps for a scan of small values:
    see `steps_per_unit`. Labels go back from the nearest voxel.
    """

    spacing_mm: tuple[Millimetres, Millimetres, Millimetres]

    @override
    def target(self, grid: Grid) -> Grid:
        """Return a grid with exactly the spacing that was asked for, as later ops are to see it."""
        own = header_spacing_mm(grid)
        if own == list(self.spacing_mm):
            return grid
        affine = grid.affine @ np.diag([*np.divide(self.spacing_mm, own), 1])
        return Grid(_scaled_shape(grid, own, self.spacing_mm), affine)

    @override
    def move(self, grid: Grid, voxels: Voxels) -> Move:
        target = self.target(grid)
        sizes = list(zip(grid.shape, target.shape, strict=True))
        forth = tuple(Taps.linear(_centres(n, m), n) for n, m in sizes)
        home = tuple(Taps.nearest(_centres(m, n), m) for n, m in sizes)
        return _Scaling(grid, target, True, partial(_truncated, target.shape), forth, home)


class WholeNumbers(OwnOp, Intensity):
    """Drops the fractions, as TotalSegmentator does after a crop. See `steps_per_unit`."""

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        steps = steps_per_unit(image)
        return image.trunc_() if steps == 1 else image.mul_(steps).trunc_().div_(steps)


def _centres(size: int, wanted: int) -> NDArray[np.float64]:
    return (np.arange(wanted) * ((size - 1) / max(wanted - 1, 1))).clip(0, size - 1)


def steps_per_unit(image: torch.Tensor) -> float:
    """Return the least power of 1000 by which to scale a scan, so that whole numbers can hold it.

    TotalSegmentator would make zeros of an MR from 0 to 1. Such an MR gets the mask of 1000 times itself.
    """
    spread, steps = float(image.std()), 1.0
    if 0 < spread < _LEAST_SPREAD and image.frac().any():
        while spread * steps < _LEAST_SPREAD:
            steps *= 1000
    return steps


def _truncated(shape: Sequence[int], image: torch.Tensor) -> torch.Tensor:
    """Resize linearly and drop the fractions, with SciPy's order of operations and in float64.

    Between equal voxels, the rounding decides whether a value stays or falls by one.
    """
    taps, steps = [], steps_per_unit(image)
    for axis, (size, wanted) in enumerate(zip(image.shape[1:], shape, strict=True)):
        centres = torch.from_numpy(_centres(size, wanted)).to(image.device)
        below, share = centres.long(), (1 - centres.frac()).view(-1, *[1] * (2 - axis))
        taps.append([(below, share), ((below + 1).clamp_(max=size - 1), 1 - share)])
    target = image.new_empty((len(image), *shape))
    plane = max(image[:, 0].numel(), target[:, 0].numel())
    step = max((_CPU_CHUNK_VALUES if image.is_cpu else _GPU_CHUNK_VALUES) // plane, 1)
    for rows in (slice(first, first + step) for first in range(0, shape[0], step)):
        total = torch.zeros_like(target[:, rows], dtype=torch.float64)
        for x, of_x in taps[0]:
            planes = image.index_select(1, x[rows]).double().mul_(of_x[rows])
            for y, of_y in taps[1]:
                lines = planes.index_select(2, y).mul_(of_y)
                for z, of_z in taps[2]:
                    total += lines.gather(3, z.expand_as(total)).mul_(of_z)
        target[:, rows] = total.trunc_() if steps == 1 else total.mul_(steps).trunc_().div_(steps)
    return target


@dataclass(frozen=True)
class _Clamp(Intensity):
    low: torch.Tensor
    high: torch.Tensor

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        return image.clamp_(self.low, self.high)


def header_spacing_mm(grid: Grid) -> list[float]:
    """Return the spacing as a NIfTI header holds it. Its last digit can decide a resized shape."""
    spacing_mm = voxel_sizes(grid.affine).tolist()
    for axis, mm in enumerate(spacing_mm):
        # An oblique axis' length is known only to the rounding of its three components.
        oblique, short = np.count_nonzero(grid.affine[:3, axis]) > 1, float(f"{mm:.6g}")
        if oblique and math.isclose(mm, short, rel_tol=2e-7):
            spacing_mm[axis] = short
    return [float(np.float32(mm)) for mm in spacing_mm]


def _scaled_shape(grid: Grid, own: Sequence[float], wanted: Sequence[float]) -> tuple[int, ...]:
    return tuple(max(round(a / b * n), 1) for a, b, n in zip(own, wanted, grid.shape, strict=True))
