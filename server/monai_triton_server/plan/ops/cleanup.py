"""TotalSegmentator's clean-ups of a label map. A piece is a set of voxels that share faces."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cc3d
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from typing_extensions import override

from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.base import CleanUp
from monai_triton_server.plan.ops.resizing import header_spacing_mm
from monai_triton_server.plan.stored import LabelValue


class KeepLargestPiece(CleanUp):
    """Erases all of one label but its largest piece."""

    value: LabelValue

    @override
    def __call__(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        pieces = _Pieces(labels == self.value)
        largest = pieces.sizes.argmax() if len(pieces.sizes) else 0
        return pieces.painted(labels, self.value * (np.arange(len(pieces.sizes)) == largest))

    @override
    def sentence(self, names: Mapping[int, str]) -> str:
        return f"Only the largest connected piece of {names[self.value]} was kept."


class RemoveSmallPieces(CleanUp):
    """Erases the small pieces of one label."""

    value: LabelValue
    up_to_mm3: float

    @override
    def __call__(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        pieces = _Pieces(labels == self.value)
        return pieces.painted(labels, self.value * (pieces.volumes_mm3(grid) > self.up_to_mm3))

    @override
    def sentence(self, names: Mapping[int, str]) -> str:
        size = f"{self.up_to_mm3 / 1000:g} ml"
        return f"Pieces of {names[self.value]} of {size} or less were removed."


class RenumberVertebrae(CleanUp):
    """If any two labels touch, gives each piece one label, by its height along the grid's last axis.

    The values run down the spine, from 1 to `lowest`. Counting goes upwards from the lowest label that
    was found, or downwards from 1 if that end of the spine alone is there.
    """

    lowest: LabelValue
    least_mm3: float  # smaller pieces are erased

    @override
    def __call__(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        if not _any_touch(labels):
            return labels
        pieces = _Pieces(labels != 0)
        large, values = pieces.volumes_mm3(grid) >= self.least_mm3, np.zeros_like(pieces.sizes)
        found = np.unique(labels.cpu().numpy().ravel()[pieces.places[large[pieces.numbers]]])
        if len(found):
            heights = np.bincount(pieces.numbers, pieces.places % labels.shape[2]) / pieces.sizes
            downwards = found[0] == 1 and found[-1] != self.lowest
            in_turn = np.argsort(-heights if downwards else heights, kind="stable")
            counted = range(1, self.lowest + 1) if downwards else range(found[-1], 0, -1)
            for number, value in zip(in_turn[large[in_turn]], counted, strict=False):
                values[number] = value
        return pieces.painted(labels, values)

    @override
    def sentence(self, names: Mapping[int, str]) -> str:
        return (
            f"If two labels touched, pieces under {self.least_mm3 / 1000:g} ml were removed, and "
            "the vertebrae were numbered anew by their height."
        )


class GrowLabels(CleanUp):
    """Grows each label into the background. Where several reach a voxel, the lowest value gets it."""

    radius_mm: float = Field(gt=0, le=100)

    @override
    def __call__(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        radii = [self.radius_mm / mm for mm in header_spacing_mm(grid)]
        near, highest = labels[_box(labels, [math.ceil(radius) for radius in radii])], labels.max()
        ranks = torch.where(near != 0, highest - near + 1, 0)  # so that a maximum picks the lowest
        best = torch.zeros_like(ranks)
        for offset in _ball(radii):
            reached = best[_overlap(offset)]
            torch.maximum(reached, ranks[_overlap([-steps for steps in offset])], out=reached)
        near.copy_(torch.where((near == 0) & (best != 0), highest - best + 1, near))
        return labels

    @override
    def sentence(self, names: Mapping[int, str]) -> str:
        return f"Each label was grown by {self.radius_mm:g} mm into the background."


class _Pieces:
    """The pieces of a boolean volume, found on the host and numbered from 0."""

    def __init__(self, inside: torch.Tensor) -> None:
        flags = inside.contiguous().cpu().numpy()
        self.places = np.flatnonzero(flags)
        parts = cc3d.connected_components(flags, connectivity=6)
        self.numbers = parts.ravel()[self.places].astype(np.int32) - 1  # of the piece at each place
        self.sizes = np.bincount(self.numbers)

    def volumes_mm3(self, grid: Grid) -> NDArray[Any]:
        return self.sizes * math.prod(header_spacing_mm(grid))

    def painted(self, labels: torch.Tensor, values: NDArray[Any]) -> torch.Tensor:
        """Return the labels, in which each piece has got its one of the `values`."""
        on_host = labels.contiguous().cpu()
        flat = on_host.view(-1).numpy()
        flat[self.places] = values.astype(flat.dtype)[self.numbers]
        return on_host.to(labels.device)


def _any_touch(labels: torch.Tensor) -> bool:
    pairs = (
        (labels.narrow(a, 0, n - 1), labels.narrow(a, 1, n - 1)) for a, n in enumerate(labels.shape)
    )
    return any(bool(((one != other) & (one != 0) & (other != 0)).any()) for one, other in pairs)


def _box(labels: torch.Tensor, margins: Sequence[int]) -> tuple[slice, ...]:
    """Return the box around all the labels, with margins. It is empty if there are none."""
    lines = (labels.amax([other for other in range(3) if other != axis]) for axis in range(3))
    hits = (np.flatnonzero(line.cpu().numpy()) for line in lines)
    return tuple(
        slice(max(hit[0] - margin, 0), hit[-1] + margin + 1) if len(hit) else slice(0)
        for hit, margin in zip(hits, margins, strict=True)
    )


def _ball(radii: Sequence[float]) -> list[list[int]]:
    """Return the offsets of TotalSegmentator's ellipsoid, whose radii are in voxels.

    It is sampled in whole steps from minus each radius, so it lies off centre unless they are whole.
    """
    lines = [np.arange(math.ceil(2 * radius + 1)) - radius for radius in radii]
    x, y, z = np.ix_(*(line**2 / radius**2 for line, radius in zip(lines, radii, strict=True)))
    offsets = np.argwhere(x + y + z <= 1) - [len(line) // 2 for line in lines]
    return list(offsets.tolist())


def _overlap(offset: Sequence[int]) -> tuple[slice, ...]:
    """Return what a volume covers of its own place, once it is moved by the offset."""
    return tuple(slice(steps, None) if steps >= 0 else slice(steps) for steps in offset)
