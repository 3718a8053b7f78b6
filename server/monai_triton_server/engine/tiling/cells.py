"""Blending for many classes, where even one slab of scores would take gigabytes.

The windows' edges cut the image into cells. A cell's sums are held only from the first window that
covers it to the last.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.tiling.blend import Weighting
from monai_triton_server.engine.tiling.partition import Partition
from monai_triton_server.engine.tiling.windows import Start, Windows

_Cell = tuple[tuple[int, int], ...]  # its first row and its end, along each axis


def in_cell_order(windows: Windows) -> Windows:
    """Reorder the windows, so that an axis' last one runs with the neighbour that it overlaps most."""
    if windows.tiling.half_sums:
        return windows
    axes = sorted(range(3), key=lambda axis: -windows.shape[axis])
    last = {axis: sorted({start[axis] for start in windows.starts})[-2:][0] for axis in axes}
    order = sorted(windows.starts, key=lambda start: [min(start[a], last[a]) for a in axes])
    return replace(windows, starts=tuple(order))


def blend_cells(
    results: Iterable[tuple[Start, torch.Tensor]], windows: Windows, device: torch.device
) -> Iterator[tuple[Box, torch.Tensor]]:
    """Yield each cell's blended scores once they are final. The windows must cover the image."""
    boxes = {start: windows.in_image(start) for start in windows.starts}
    edges = [along.tolist() for along in Partition(windows).edges]

    def cells(start: Start) -> Iterator[_Cell]:
        inside = (
            [edge for edge in along if rows.start <= edge <= rows.stop]
            for along, rows in zip(edges, boxes[start], strict=True)
        )
        return itertools.product(*map(itertools.pairwise, inside))

    waiting = Counter(cell for start in windows.starts for cell in cells(start))
    weighting = Weighting(windows, device)
    sums: dict[_Cell, torch.Tensor] = {}
    for start, scores in results:
        for cell in cells(start):
            part = tuple(slice(a - s, b - s) for (a, b), s in zip(cell, start, strict=True))
            if cell not in sums:
                shape = (len(scores) + 1, *crop(scores, part).shape[1:])
                sums[cell] = scores.new_zeros(shape, dtype=weighting.dtype)
            weighting.add(sums[cell], scores, part)
            waiting[cell] -= 1
            if not waiting[cell]:
                yield tuple(slice(*rows) for rows in cell), weighting.mean(sums.pop(cell))
        del scores  # so that the network's buffer is free before the next batch needs one
