"""Boxes of voxels, as one slice per spatial axis."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

Box = tuple[slice, ...]


def bounding_box(inside: torch.Tensor) -> Box | None:
    """Return the smallest box around the true voxels, if any. Waits for the device once."""
    flags = inside.view(torch.uint8)
    plane = flags.amax(0)
    profiles = torch.cat([flags.amax((1, 2)), plane.amax(1), plane.amax(0)]).cpu().numpy()
    hits = [np.flatnonzero(p) for p in np.split(profiles, np.cumsum(inside.shape)[:-1])]
    return tuple(slice(int(h[0]), int(h[-1]) + 1) for h in hits) if len(hits[0]) else None


def maxima(volume: torch.Tensor, boxes: Iterable[Box]) -> torch.Tensor:
    """Return the highest value in each box. Boxes that share their first sides share that work."""
    done: dict[tuple[tuple[int, int], ...], torch.Tensor] = {}
    peaks = []
    for box in boxes:
        rest, sides = volume, tuple((side.start, side.stop) for side in box)
        for count, side in enumerate(box, 1):
            if sides[:count] not in done:
                done[sides[:count]] = rest[side].amax(0)
            rest = done[sides[:count]]
        peaks.append(rest)
    return torch.stack(peaks)


def grow(box: Box, by: int, shape: Sequence[int]) -> Box:
    """Return the box with a margin, as far as `shape` has room for one."""
    return tuple(
        slice(max(s.start - by, 0), min(s.stop + by, n)) for s, n in zip(box, shape, strict=True)
    )


def nested(outer: Box, inner: Box) -> Box:
    """Return where `inner`, a box within the crop `outer`, lies in the whole volume."""
    return tuple(
        slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True)
    )


def crop(volume: torch.Tensor, box: Box) -> torch.Tensor:
    """Return a view of the box, with any leading axes kept."""
    return volume[(slice(None),) * (volume.ndim - len(box)) + box]


def slab_box(axis: int, first: int, slab: torch.Tensor) -> Box:
    """Return the box of a channels-first slab that starts at row `first` of `axis`."""
    starts = [first if along == axis else 0 for along in range(3)]
    return tuple(slice(a, a + size) for a, size in zip(starts, slab.shape[1:], strict=True))
