"""Fast mode: one pass over the body at full resolution, and knowing when not to trust it."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, grow
from monai_triton_server.engine.scores import DOUBT_LOGITS
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.plan.budgets import TILE_BYTES
from monai_triton_server.plan.plan import Part

_TILE_OVERLAP = 32
_CELL = 8
_SOLID_SHARE = 0.5
# The pass is trusted while the voxels in doubt are fewer than this share of those labelled.
_MAX_DOUBT = 0.3


def body_tiles(
    shape: tuple[int, ...], inputs: int, box: Box, part: Part, least: Sequence[int], share: float
) -> Windows:
    """Return the fewest tiles that cover the body's `box`, with sides of at `least` so many voxels.

    A tile may take a `share` of the usual memory.
    """
    stride, channels, tiling = part.stride, part.classes, part.tiling
    assert stride
    firsts, spans = [], []
    for rows, size, window in zip(box, shape, least, strict=True):
        # Start a whole number of strides from exact mode's windows, or the scores would differ.
        origin = -(max(window - size, 0) // 2)
        first = origin + (rows.start - origin) // stride * stride
        span = max(_round_up(rows.stop - first, stride), _round_up(window, stride))
        firsts.append(max(origin, min(first, _round_up(size, stride) - span)))
        spans.append(span)
    max_voxels = int(share * TILE_BYTES) // (4 * (channels + inputs))
    tile, offsets = _cut(spans, stride, max_voxels, least)
    starts = tuple(
        tuple(f + o for f, o in zip(firsts, offset, strict=True))
        for offset in itertools.product(*offsets)
    )
    mode = "constant" if len(starts) == 1 else "gaussian"
    tiled = tiling.model_copy(update={"mode": mode, "sigma_scale": 0.125})
    return Windows(shape, tile, starts, tiled).in_order()


def body_box(image: torch.Tensor) -> Box | None:
    """Return the box around the cells that are mostly not air, as the table's are. Waits for the device."""
    sparse = image[:, ::2, ::2, ::2].contiguous()
    # A little above the lowest value, since air is noisy unless the steps have clipped it.
    air = torch.lerp(sparse.amin(), sparse.mean(), 0.25)
    solid = (sparse > air).any(0, keepdim=True).float()
    side = [min(_CELL // 2, n) for n in solid.shape[1:]]
    cells = bounding_box(F.avg_pool3d(solid, side, ceil_mode=True)[0] > _SOLID_SHARE)
    if cells is None:
        return None
    return grow(
        tuple(slice(s.start * _CELL, s.stop * _CELL) for s in cells), _CELL // 2, image.shape[1:]
    )


def _round_up(size: float, stride: int) -> int:
    return math.ceil(size / stride) * stride


def _cut(
    spans: list[int], stride: int, max_voxels: int, smallest: Sequence[int]
) -> tuple[tuple[int, ...], list[list[int]]]:
    """Return a tile size under `max_voxels`, but no less than a window, and the tiles' offsets."""
    counts, size = [1, 1, 1], list(spans)
    least = [_round_up(side, stride) for side in smallest]
    while math.prod(size) > max_voxels and size != least:
        axis = max(range(3), key=lambda a: size[a] / least[a])
        counts[axis] += 1
        overlap = min(_TILE_OVERLAP, least[axis] // 2)
        side = _round_up((spans[axis] - overlap) / counts[axis] + overlap, stride)
        size[axis] = max(side, least[axis])
    offsets = [
        sorted({round(x / stride) * stride for x in np.linspace(0, span - side, count)})
        for span, side, count in zip(spans, size, counts, strict=True)
    ]
    return tuple(size), offsets


class DoubtCounter:
    """Counts, over a pass's tiles, the voxels that each class gets and those that nearly flip."""

    def __init__(self, classes: Sequence[int]) -> None:
        self._classes = list(classes)
        self._counts: list[torch.Tensor] = []

    def add(self, scores: torch.Tensor) -> None:
        """Count one voxel in eight of a tile."""
        sample = scores[:, ::2, ::2, ::2].contiguous()
        behind = sample - sample.amax(0)
        near = behind > -DOUBT_LOGITS
        flags = (behind == 0, near & (near.sum(0, dtype=torch.int16) > 1))
        self._counts.append(torch.stack([flag.flatten(1).sum(1) for flag in flags]))

    def reason(self) -> str | None:
        """Return why the pass should not be trusted, if it should not. Waits for the device once."""
        labelled, close = torch.stack(self._counts).sum(0).cpu().numpy()[:, self._classes]
        if not labelled.any():
            return "found nothing"
        if (share := close.sum() / labelled.sum()) > _MAX_DOUBT:
            return f"was unsure of {share:.0%} as many voxels as it found"
        # Large organs would hide the doubt about a small one.
        return "nearly lost a label" if (close > labelled).any() else None
