"""A label's voxels, kept in their bounding box, since an organ fills little of its scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class DrawnRegion:
    """A label's voxels and their bounding box. An empty region is None."""

    box: Box
    inside: NDArray[np.bool_]

    @classmethod
    def of(cls, inside: NDArray[np.bool_], start: Sequence[int] = ()) -> "DrawnRegion | None":
        """Return the region of a binary volume, or of a part that begins at the voxel `start`."""
        if not (box := inside.size and _box_of(inside)):
            return None
        return cls(_moved(box, start) if start else box, inside[box].copy(order="F"))

    @cached_property
    def count(self) -> int:
        """The number of voxels."""
        return int(np.count_nonzero(self.inside))

    def within(self, box: Box) -> NDArray[np.bool_]:
        """Return a binary array that fills `box`, with the region's voxels set."""
        placed = np.zeros([side.stop - side.start for side in box], bool, order="F")
        pairs = zip(self.box, box, strict=True)
        shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if all(side.start < side.stop for side in shared):
            overlap = self.inside[_moved(shared, [-side.start for side in self.box])]
            placed[_moved(shared, [-side.start for side in box])] = overlap
        return placed

    def contains(self, other: "DrawnRegion") -> bool:
        """Whether this region has every voxel of `other`, whose box must lie within this box."""
        part = self.inside[_moved(other.box, [-side.start for side in self.box])]
        return bool(part[other.inside].all())


def regions_by_value(voxels: NDArray[Any]) -> dict[int, DrawnRegion]:
    """Return the region of each value of a label map, other than 0."""
    from scipy import ndimage  # it is slow to import, and most commands never need it

    if not (outer := _box_of(voxels)):
        return {}
    part = np.asfortranarray(voxels[outer])
    whole = tuple(slice(0, size) for size in part.shape)
    boxes = [whole[::-1]] if part.max() == 1 else ndimage.find_objects(part.T)
    starts = [side.start for side in outer]
    return {
        value: DrawnRegion(_moved(box[::-1], starts), part[box[::-1]] == value)
        for value, box in enumerate(boxes, 1)
        if box
    }


def common_box(regions: Sequence[DrawnRegion]) -> Box:
    """Return the smallest box around all the regions."""
    axes = zip(*(region.box for region in regions), strict=True)
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in axes)


def union(parts: Sequence[DrawnRegion | None]) -> DrawnRegion | None:
    """Return the voxels that are in any of the regions."""
    regions = [part for part in parts if part]
    if len(regions) < 2:
        return next(iter(regions), None)
    box = common_box(regions)
    inside = regions[0].within(box)
    for region in regions[1:]:
        inside |= region.within(box)
    return DrawnRegion(box, inside)


def without(region: DrawnRegion | None, other: DrawnRegion | None) -> DrawnRegion | None:
    """Return the voxels of `region` that are not in `other`."""
    if not (region and other):
        return region
    start = [side.start for side in region.box]
    return DrawnRegion.of(region.inside & ~other.within(region.box), start)


def _box_of(voxels: NDArray[Any]) -> Box | None:
    """Return the bounding box of the voxels that are not 0."""
    box = [slice(0, size) for size in voxels.shape]
    # The axis that is slowest in memory goes first, so that only one pass reads every voxel.
    for axis in np.argsort(np.abs(voxels.strides))[::-1]:
        others = tuple(other for other in range(voxels.ndim) if other != axis)
        if not len(filled := np.flatnonzero(voxels[tuple(box)].max(others))):
            return None
        box[axis] = slice(int(filled[0]), int(filled[-1]) + 1)
    return tuple(box)


def _moved(box: Box, by: Sequence[int]) -> Box:
    return tuple(slice(s.start + step, s.stop + step) for s, step in zip(box, by, strict=True))
