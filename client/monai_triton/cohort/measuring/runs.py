"""A label's voxels as runs along the rows of its axial slices.

One pass over a mask finds the runs of all its labels. They are far fewer than the voxels, and
every measure of shape follows from them alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from monai_triton.core.geometry import Affine, permuted, same_grid
from monai_triton.core.measures import LabelVoxels
from monai_triton.formats.drawn.regions import DrawnRegion

Indices = NDArray[np.intp]
_BLOCK_VOXELS, _BLOCK_RUNS = 2**20, 2**12  # so that what is worked on stays in the cache


class AxialGrid:
    """A scan's grid, with its axes in an order that puts the one across the axial slices last.

    The axial slices are those of the grid's three sets of planes that face the head most nearly.
    No axis is flipped, so a slice keeps its index.
    """

    def __init__(self, shape: Sequence[int], affine: Affine, *, picture: bool) -> None:
        normals = np.linalg.inv(affine[:3, :3])  # the rows stand upright on the planes
        upward = normals[:, 2] / np.linalg.norm(normals, axis=1)
        across = int(np.abs(upward).argmax())
        self._axes = [*(axis for axis in range(3) if axis != across), across]
        self.shape = tuple(shape[axis] for axis in self._axes)
        self.affine, self.picture = permuted(affine, self._axes), picture
        self.rises = bool(upward[across] > 0)  # whether the next slice is nearer to the head
        self.tilt_deg = float(np.degrees(np.arccos(min(abs(upward[across]), 1))))
        # A coronal or a sagittal 2-D image has only lines where axial slices would be.
        self.has_slices = not picture and min(self.shape[:2]) > 1
        self.pixel_cm2 = float(np.linalg.norm(np.cross(*self.affine[:3, :2].T))) / 100

    def is_like(self, other: "AxialGrid | None") -> bool:
        """Return whether the other is this same grid, but for rounding."""
        return bool(
            other and other.shape == self.shape and same_grid(self.affine, other.affine, self.shape)
        )

    def turned(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Return a volume with this grid's axes, of which the first is the fastest in memory."""
        view = voxels.transpose(self._axes)
        if view.flags.f_contiguous:
            return view
        copy = np.empty(view.shape, view.dtype, order="F")
        for row in range(view.shape[1]):  # plane by plane, since each fits the cache
            copy[:, row] = view[:, row]
        return copy

    def runs_by_value(self, voxels: NDArray[Any]) -> dict[int, "Runs"]:
        """Return the runs of each value of a label map, other than 0."""
        return _runs_by_value(self.turned(voxels))

    def runs_of(self, region: DrawnRegion) -> "Runs":
        """Return the runs of one region."""
        (runs,) = _runs_by_value(self.turned(region.inside)).values()
        x, y, z = (region.box[axis].start for axis in self._axes)
        return Runs(runs.x + x, runs.y + y, runs.z + z, runs.length)

    def heights_mm(self, slices: Indices) -> NDArray[np.float64]:
        """Return how far towards the head the middle of each slice lies."""
        middles = np.column_stack(np.broadcast_arrays(*(np.array(self.shape[:2]) - 1) / 2, slices))
        return np.asarray(apply_affine(self.affine, middles)[:, 2])


@dataclass(frozen=True, eq=False)
class Runs:
    """At least one run: its first voxel, and its length along x. They are sorted by z, y and x."""

    x: Indices
    y: Indices
    z: Indices
    length: Indices

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Runs":
        return Runs(self.x[which], self.y[which], self.z[which], self.length[which])

    @cached_property
    def summary(self) -> LabelVoxels:
        """The count, the box and the centre of the voxels."""
        count = int(self.length.sum())
        lasts = (self.x + self.length - 1, self.y, self.z)
        ends = list(zip((self.x, self.y, self.z), lasts, strict=True))
        box = [slice(int(first.min()), int(last.max()) + 1) for first, last in ends]
        centre = [int(((first + last) * self.length).sum()) / (2 * count) for first, last in ends]
        return LabelVoxels(count, box, centre, None)

    def at_the_side(self, shape: Sequence[int]) -> NDArray[np.bool_]:
        """Return which runs touch the edge of their slice."""
        ends = (self.x == 0) | (self.x + self.length == shape[0])
        return np.asarray(ends | (self.y == 0) | (self.y == shape[1] - 1))

    def values_in(self, volume: NDArray[Any]) -> NDArray[Any]:
        """Return the values under the runs, in their order. The volume has been `turned`."""
        flat = volume.ravel("F")
        return np.concatenate([flat.take(block) for block in self._places(volume.shape)])

    def painted(self) -> NDArray[np.uint8]:
        """Return the box around the runs, with 1 in their voxels."""
        x, y, z = (side.start for side in self.summary.box)
        shape = [side.stop - side.start for side in self.summary.box]
        box = np.zeros(shape, np.uint8, order="F")
        for block in Runs(self.x - x, self.y - y, self.z - z, self.length)._places(shape):
            box.ravel("F")[block] = 1
        return box

    def _places(self, shape: Sequence[int]) -> Iterator[Indices]:
        starts = (self.z * shape[1] + self.y) * shape[0] + self.x
        for first in range(0, len(self), _BLOCK_RUNS):
            block = slice(first, first + _BLOCK_RUNS)
            yield spans(starts[block], self.length[block])


def spans(starts: Indices, lengths: Indices) -> Indices:
    """Return `arange(start, start + length)` for each pair, joined."""
    places = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return places


def firsts(keys: NDArray[Any]) -> Indices:
    """Return where each stretch of equal keys begins."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))


def _runs_by_value(voxels: NDArray[Any]) -> dict[int, Runs]:
    width, height, _ = voxels.shape
    rows, step, found = voxels.T.reshape(-1, width), max(_BLOCK_VOXELS // width, 1), []
    for first in range(0, len(rows), step):
        block = rows[first : first + step]
        begins = np.ones(block.shape, bool)
        np.not_equal(block[:, 1:], block[:, :-1], out=begins[:, 1:])
        starts = np.flatnonzero(begins)
        values, lengths = block.ravel()[starts], np.diff(starts, append=block.size)
        drawn = values != 0
        found.append((values[drawn], starts[drawn] + first * width, lengths[drawn]))
    values, starts, lengths = map(np.concatenate, zip(*found, strict=True))
    if not len(values):
        return {}
    order = np.argsort(values, kind="stable")
    row, x = np.divmod(starts[order], width)
    z, y = np.divmod(row, height)
    runs, values = Runs(x, y, z, lengths[order]), values[order]
    ends = [*firsts(values), len(values)]
    return {int(values[a]): runs[a:b] for a, b in pairwise(ends)}
