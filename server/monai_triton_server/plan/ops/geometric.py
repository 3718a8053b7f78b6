"""Reorient, Resample, Crop and Pad. Each says which grid it gives; the way back follows from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from monai.utils import get_equivalent_dtype
from typing_extensions import override

from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.base import Geometric, Voxels
from monai_triton_server.plan.ops.exact_resampling import resample_as_monai
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, MonaiStep
from monai_triton_server.plan.sampling import Move

_Ops = Sequence[Geometric | MonaiStep]
_Shape = Sequence[int]
_TRILINEAR = {
    "mode": "bilinear",
    "padding_mode": "border",
    "align_corners": False,
    "diagonal": False,
}


@dataclass(frozen=True)
class Reorient(Geometric):
    """Flips and permutes the axes, so that they point as `axcodes` says."""

    axcodes: str

    @override
    def target(self, grid: Grid) -> Grid:
        return grid.reoriented(self.axcodes)


@dataclass(frozen=True)
class Resample(Geometric):
    """Gives the voxels another spacing."""

    spacing_mm: tuple[float, ...]
    stock: MonaiStep
    rounds_as_monai: bool = False  # slower; for a later step that magnifies rounding

    @override
    def target(self, grid: Grid) -> Grid:
        return grid.respaced(self.spacing_mm)

    @override
    def move(self, grid: Grid, voxels: Voxels) -> Move | MonaiStep:
        if (move := self.sampled(grid)) and self.rounds_as_monai:
            dtype = get_equivalent_dtype(self.stock.transform.dtype[0] or "float32", torch.Tensor)
            carry = partial(resample_as_monai, source=grid, target=move.target, dtype=dtype)
            return replace(move, carry=carry)
        return move or self.stock

    def sampled(self, grid: Grid) -> Move | None:
        """Return the move as a sampling. None for a sheared scan, or an interpolation that is not trilinear."""
        move = Move(grid, self.target(grid), interpolates=True)
        trilinear = self.stock.has_only("pixdim", "dtype", **_TRILINEAR)
        return move if trilinear and move.is_separable else None


@dataclass(frozen=True)
class Crop(Geometric):
    """Keeps the box that `slices` gives for the image's shape."""

    slices: Callable[[_Shape], Sequence[slice]]

    @override
    def target(self, grid: Grid) -> Grid:
        sides = zip(self.slices(grid.shape), grid.shape, strict=True)
        return grid.boxed([side.indices(size)[:2] for side, size in sides])


@dataclass(frozen=True)
class CropForeground(Geometric):
    """Keeps the box around the image's selected voxels, by default the positive ones."""

    stock: MonaiStep

    @override
    def target(self, grid: Grid) -> Grid:
        return grid

    @override
    def move(self, grid: Grid, voxels: Voxels) -> Move | MonaiStep:
        first, stop = self.stock.transform.cropper.compute_bounding_box(voxels())
        inside = (first >= 0).all() and (stop <= grid.shape).all()
        if inside or self.stock.transform.mode[0] == "constant":
            return Move(grid, grid.boxed(list(zip(first.tolist(), stop.tolist(), strict=True))))
        return self.stock


@dataclass(frozen=True)
class Pad(Geometric):
    """Adds zeros. `widths` gives how many before and after each axis, starting with the channels."""

    widths: Callable[[_Shape], Sequence[tuple[int, int]]]

    @override
    def target(self, grid: Grid) -> Grid:
        sides = zip(self.widths(grid.shape)[1:], grid.shape, strict=True)
        return grid.boxed([(-before, size + after) for (before, after), size in sides])


def orientation(step: MonaiStep) -> _Ops:
    """Return the ops for `Orientationd`."""
    return [Reorient(step.arguments["axcodes"]) if step.has_only("axcodes") else step]


def spacing(step: MonaiStep) -> _Ops:
    """Return the ops for `Spacingd`."""
    spacing_mm = fixed_spacing_mm(step)
    return [Resample(spacing_mm, step) if spacing_mm else step]


def fixed_spacing_mm(step: MonaiStep) -> tuple[float, ...] | None:
    """Return the spacing of a `Spacingd`, or None if it keeps the scan's along some axis."""
    sizes = step.transform.spacing_transform.pixdim.tolist()
    spacing_mm = tuple((*sizes, sizes[-1], sizes[-1])[:3])
    return spacing_mm if min(spacing_mm) > 0 else None


def centre_crop(step: MonaiStep) -> _Ops:
    """Return the ops for `CenterSpatialCropd`."""
    return [Crop(step.transform.cropper.compute_slices) if step.has_only("roi_size") else step]


def crop_foreground(step: MonaiStep) -> _Ops:
    """Return the ops for `CropForegroundd`."""
    free = ("margin", "allow_smaller", "k_divisible", "channel_indices", "mode", "select_fn")
    return [CropForeground(step) if step.has_only(*free, source_key=IMAGE_KEY) else step]


def pad(step: MonaiStep) -> _Ops:
    """Return the ops for `SpatialPadd`, `BorderPadd` and `DivisiblePadd`."""
    zeros = step.has_only("spatial_size", "spatial_border", "k", "method", mode="constant")
    return [Pad(step.transform.padder.compute_pad_width) if zeros else step]


def crop_or_pad(step: MonaiStep) -> _Ops:
    """Return the ops for `ResizeWithPadOrCropd`."""
    if not step.has_only("spatial_size", "method", mode="constant"):
        return [step]
    both = step.transform.padder
    return [Crop(both.cropper.compute_slices), Pad(both.padder.compute_pad_width)]
