"""A label's voxels, held in their smallest box, since an organ fills little of its scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class DrawnRegion:
    """It has at least one voxel."""

    box: Box
    inside: NDArray[np.bool_]

    @classmethod
    def of(cls, inside: NDArray[np.bool_], start: Sequence[int] = ()) -> "DrawnRegion | None":
        """From a whole volume, or from the part of one at `start`. None if that is empty."""
        if not (box := inside.size and _box_of(inside)):
            return None
        return cls(_moved(box, start) if start else box, inside[box].copy(order="F"))

    @cached_property
    def count(self) -> int:
        """Of its voxels."""
        return int(np.count_nonzero(self.inside))

    def within(self, box: Box) -> NDArray[np.bool_]:
        """Those of its voxels that lie in a box."""
        placed = np.zeros([side.stop - side.start for side in box], bool, order="F")
        pairs = zip(self.box, box, strict=True)
        shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if all(side.start < side.stop for side in shared):
            own = self.inside[_moved(shared, [-side.start for side in self.box])]
            placed[_moved(shared, [-side.start for side in box])] = own
        return placed

    def holds(self, other: "DrawnRegion") -> bool:
        """Whether it has every voxel of a region whose box lies in its own."""
        part = self.inside[_moved(other.box, [-side.start for side in self.box])]
        return bool(part[other.inside].all())


def regions_by_value(voxels: NDArray[Any]) -> dict[int, DrawnRegion]:
    """Of a label map: each value that it holds, other than 0."""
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
    """The smallest that holds them all."""
    axes = zip(*(region.box for region in regions), strict=True)
    return tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in axes)


def union(parts: Sequence[DrawnRegion | None]) -> DrawnRegion | None:
    """None is an empty region."""
    regions = [part for part in parts if part]
    if len(regions) < 2:
        return next(iter(regions), None)
    box = common_box(regions)
    inside = regions[0].within(box)
    for region in regions[1:]:
        inside |= region.within(box)
    return DrawnRegion(box, inside)


def without(region: DrawnRegion | None, other: DrawnRegion | None) -> DrawnRegion | None:
    """The voxels of the first that the second lacks."""
    if not (region and other):
        return region
    rest = DrawnRegion.of(region.inside & ~other.within(region.box))
    return rest and DrawnRegion(_moved(rest.box, [side.start for side in region.box]), rest.inside)


def _box_of(voxels: NDArray[Any]) -> Box | None:
    """The axis that is slowest in memory goes first, so that only one pass reads it all."""
    box = [slice(0, size) for size in voxels.shape]
    for axis in np.argsort(np.abs(voxels.strides))[::-1]:
        others = tuple(other for other in range(voxels.ndim) if other != axis)
        if not len(held := np.flatnonzero(voxels[tuple(box)].max(others))):
            return None
        box[axis] = slice(int(held[0]), int(held[-1]) + 1)
    return tuple(box)


def _moved(box: Box, by: Sequence[int]) -> Box:
    return tuple(slice(s.start + step, s.stop + step) for s, step in zip(box, by, strict=True))
