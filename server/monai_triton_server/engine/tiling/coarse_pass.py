"""Focused mode's coarse pass: a first look at the whole body, far cheaper than all the windows."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import bounding_box
from monai_triton_server.engine.tiling.fast import body_box, body_tiles
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.plan.plan import Part

# At 30% of the voxels a network still sees most organs. At half the scale it often does not.
_REDUCED = 2 / 3


def reduced(image: torch.Tensor, window: tuple[int, ...]) -> torch.Tensor:
    """Return the image at a smaller scale, unless that would leave the windows half empty."""
    shape = image.shape[1:]
    if any(size * _REDUCED < side / 2 for size, side in zip(shape, window, strict=True)):
        return image
    sides = [round(size * _REDUCED) for size in shape]
    return F.interpolate(image[None], sides, mode="trilinear")[0]


def coarse_inputs(image: torch.Tensor, part: Part, *, every_part: bool) -> Windows | None:
    """Return tiles or windows that just cover the body; for `every_part`, all that is not air."""
    box = bounding_box((image > image.amin()).any(0)) if every_part else body_box(image)
    if not box:
        return None
    if part.stride:  # smaller than a fast pass's, which leaves memory for the windows' scores
        return body_tiles(image, box, part, share=0.5)
    windows = Windows.over(image.shape[1:], part.tiling)
    along = [sorted({start[axis] for start in windows.starts}) for axis in range(3)]
    starts = itertools.product(*map(_cover, box, windows.size, along))
    return replace(windows, starts=tuple(starts)).in_order()


def _cover(rows: slice, side: int, usual: list[int]) -> list[int]:
    """Return the fewest starts that cover `rows`. The inferer's are preferred, as their scores are reused."""
    chosen: list[int] = []
    while (reached := chosen[-1] + side if chosen else rows.start) < rows.stop:
        chosen.append(max(start for start in usual if start <= reached))
    fewest = math.ceil((rows.stop - rows.start) / side)
    if len(chosen) == fewest:
        return chosen
    return [round(x) for x in np.linspace(rows.start, rows.stop - side, fewest).clip(0)]
