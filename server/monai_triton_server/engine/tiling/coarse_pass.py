"""Focused mode's coarse pass: a first look at the whole body, far cheaper than all the windows."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import Box
from monai_triton_server.engine.tiling.fast import body_tiles
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.plan.focus import COARSE_SCALE
from monai_triton_server.plan.plan import Part


def coarse_tiles(windows: Windows, inputs: int, body: Box, part: Part) -> Windows:
    """Return tiles or windows that just cover the body in the reduced image."""
    # The slices that a 2-D network sees all stay.
    scales = [1 if side == 1 else COARSE_SCALE for side in windows.size]
    shape = tuple(math.ceil(n * scale) for n, scale in zip(windows.shape, scales, strict=True))
    box = tuple(
        slice(rows.start * new // old, -(-rows.stop * new // old))
        for rows, new, old in zip(body, shape, windows.shape, strict=True)
    )
    if part.stride:
        least = [max(side // 2, 1) for side in windows.size]
        return body_tiles(shape, inputs, box, part, least, share=0.5)
    starts = itertools.product(*map(_spread, box, windows.size, shape))
    return replace(windows, shape=shape, starts=tuple(starts)).in_order()


def reduced(image: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Return the image with a smaller shape."""
    return F.interpolate(image[None], shape, mode="trilinear")[0]


def _spread(rows: slice, side: int, size: int) -> list[int]:
    """Return the fewest starts that cover `rows`, with no more padding than exact mode would use."""
    if size <= side:
        return [-((side - size) // 2)]
    if (count := math.ceil((rows.stop - rows.start) / side)) == 1:
        return [min(max((rows.start + rows.stop - side) // 2, 0), size - side)]
    return [round(x) for x in np.linspace(rows.start, rows.stop - side, count)]
