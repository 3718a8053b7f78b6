"""Boxes of voxels, as one slice per spatial axis."""

from collections.abc import Sequence

import numpy as np
import torch

Box = tuple[slice, ...]


def bounding_box(inside: torch.Tensor) -> Box | None:
    """The smallest box around the true voxels. Waits for the device once."""
    flags = inside.view(torch.uint8)
    plane = flags.amax(0)
    profiles = torch.cat([flags.amax((1, 2)), plane.amax(1), plane.amax(0)]).cpu().numpy()
    hits = [np.flatnonzero(p) for p in np.split(profiles, np.cumsum(inside.shape)[:-1])]
    return tuple(slice(int(h[0]), int(h[-1]) + 1) for h in hits) if len(hits[0]) else None


def grow(box: Box, by: int, shape: Sequence[int]) -> Box:
    """The box with a margin, as far as `shape` has room for one."""
    return tuple(
        slice(max(s.start - by, 0), min(s.stop + by, n)) for s, n in zip(box, shape, strict=True)
    )


def nested(outer: Box, inner: Box) -> Box:
    """Where `inner`, a box of the crop `outer`, lies in the whole."""
    return tuple(
        slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True)
    )


def crop(volume: torch.Tensor, box: Box) -> torch.Tensor:
    """A view of the box, with any leading axes kept."""
    return volume[(slice(None),) * (volume.ndim - len(box)) + box]


def slab_box(axis: int, first: int, slab: torch.Tensor) -> Box:
    """Where a channels-first slab lies that starts at row `first` of `axis`."""
    starts = [first if along == axis else 0 for along in range(3)]
    return tuple(slice(a, a + size) for a, size in zip(starts, slab.shape[1:], strict=True))
