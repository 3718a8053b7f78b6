"""Fast mode: one pass over the body at full resolution, and knowing when not to trust it."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, grow
from monai_triton_server.engine.scores import DOUBT_LOGITS, best_label_score
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.plan.budgets import TILE_BYTES
from monai_triton_server.plan.plan import Part

_TILE_OVERLAP = 32
_CELL = 8
_SOLID_SHARE = 0.5
# The pass is trusted while the voxels in doubt are fewer than this share of those labelled.
_MAX_DOUBT = 0.3


def body_tiles(image: torch.Tensor, box: Box, part: Part, share: float = 1) -> Windows:
    """Return the fewest tiles that cover the body's `box`, each at most a `share` of the usual size."""
    stride, channels, tiling = part.stride, part.classes, part.tiling
    assert stride and tiling.window
    shape = tuple(image.shape[1:])
    firsts, spans = [], []
    for rows, size, window in zip(box, shape, tiling.window, strict=True):
        # Start a whole number of strides from exact mode's windows, or the scores would differ.
        origin = -(max(window - size, 0) // 2)
        first = origin + (rows.start - origin) // stride * stride
        span = max(_round_up(rows.stop - first, stride), _round_up(window, stride))
        firsts.append(max(origin, min(first, _round_up(size, stride) - span)))
        spans.append(span)
    max_voxels = int(share * TILE_BYTES) // (4 * (channels + len(image)))
    tile, offsets = _cut(spans, stride, max_voxels, tiling.window)
    starts = tuple(
        tuple(f + o for f, o in zip(firsts, offset, strict=True))
        for offset in itertools.product(*offsets)
    )
    mode = "constant" if len(starts) == 1 else "gaussian"
    tiled = tiling.model_copy(update={"mode": mode, "sigma_scale": 0.125})
    return Windows(shape, tile, starts, tiled).in_order()


def body_box(image: torch.Tensor) -> Box | None:
    """Return the box around the cells that are mostly not air, as the table's are. Waits for the device."""
    sparse = image[:, ::2, ::2, ::2]
    solid = (sparse > sparse.amin()).any(0, keepdim=True).float()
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
    spans: list[int], stride: int, max_voxels: int, smallest: tuple[int, ...]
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
    """Counts, over a pass's slabs, the voxels that are labelled and those that nearly flip."""

    def __init__(self) -> None:
        self._counts: list[torch.Tensor] = []

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Count one slab."""
        lead = best_label_score(scores) - scores[0]
        # A lead of exactly zero is outside every tile.
        flags = (lead > 0, lead == 0, lead.abs_() < DOUBT_LOGITS)
        self._counts.append(torch.stack([flag.count_nonzero() for flag in flags]))

    def reason(self) -> str | None:
        """Return why the pass should not be trusted, if it should not. Waits for the device once."""
        labelled, outside, close = torch.stack(self._counts).sum(0).cpu().tolist()
        if labelled == 0:
            return "found nothing"
        share = (close - outside) / labelled
        return (
            f"was unsure of {share:.0%} as many voxels as it found" if share > _MAX_DOUBT else None
        )
