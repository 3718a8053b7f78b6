"""Activate, go back to the scan's grid and choose the labels, only where a label can appear."""

from dataclasses import replace

import numpy as np
import torch

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, grow
from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.mask.tiles import Tile
from monai_triton_server.engine.scores import best_label_score
from monai_triton_server.plan.ops.decoding import PaintRegions
from monai_triton_server.plan.plan import StreamedDecode
from monai_triton_server.plan.sampling import Sampling, Taps

_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**21, 2**24
_WORTH_NARROWING = 3  # from so many of the scan's voxels for each of the network's


class SlabRestore:
    """Fills `mask`, from each slab of scores in turn.

    A voxel of the scan is a weighted sum of a few neighbours on the network's grid, so a label can
    only beat the background there if it does so at one of them. Everywhere else the mask stays zero.
    """

    def __init__(self, back: Sampling, axis: int, how: StreamedDecode, mask: torch.Tensor) -> None:
        self._back, self._axis, self._how = back, axis, how
        self._regions = isinstance(how.choice, PaintRegions)
        # How far apart, at most, the neighbours of one voxel lie.
        self._reach = max(1, *(int(np.ptp(taps.indices, axis=1).max()) for taps in back.taps))
        self._most_values = _CHUNK_VALUES if mask.is_cpu else _GPU_CHUNK_VALUES
        self._last_rows: torch.Tensor | None = None
        self.mask = mask
        self.origin: tuple[int, ...] = (0, 0, 0)  # of the box from which the slabs come

    def add(self, first: int, scores: torch.Tensor) -> None:
        """Take the next slab, which starts at row `first`."""
        dim, reach = 1 + self._axis, self._reach
        rows, latest = scores.shape[dim], scores
        if self._last_rows is not None:  # for the voxels whose neighbours lie in several slabs
            seam = torch.cat([self._last_rows, scores.narrow(dim, 0, min(reach, rows))], dim)
            self._search(first - self._last_rows.shape[dim], seam)
            latest = seam if rows < reach else scores
        self._search(first, scores)
        kept = min(reach, latest.shape[dim])
        self._last_rows = latest.narrow(dim, -kept, kept).clone()

    def _search(self, first: int, scores: torch.Tensor) -> None:
        seen = scores.amax(0) > 0 if self._regions else best_label_score(scores) > scores[0]
        if box := bounding_box(seen):
            self.restore(first, scores, grow(box, self._reach, scores.shape[1:]))

    def restore(self, first: int, scores: torch.Tensor, box: Box) -> None:
        """Label the scan's voxels whose neighbours all lie within `box` of a slab."""
        target, taps = [], []
        for axis, whole in zip(self._back.axes, self._back.taps, strict=True):
            local = whole.indices - (first if axis == self._axis else 0) - box[axis].start
            local -= self.origin[axis]
            inside = (local >= 0) & (local < box[axis].stop - box[axis].start)
            (hits,) = np.nonzero(inside.all(1))
            if len(hits) == 0:
                return
            target.append(slice(hits[0], hits[-1] + 1))
            taps.append(Taps(local[hits], whole.weights[hits]))
        # In the mask's own axis order, so that the large result needs no transposing.
        scores = crop(scores, box).permute(0, *(1 + axis for axis in self._back.axes))
        self._activate(Tile(crop(self.mask[0], tuple(target)), scores, tuple(taps)))

    def _activate(self, tile: Tile) -> None:
        if tile.scores.numel() > self._most_values and tile.labels.numel() > 1:
            for half in tile.halves():
                self._activate(half)
            return
        scores = self._how.activation(tile.scores) if self._how.activation else tile.scores
        tile = replace(tile, scores=scores)
        many = len(scores) > 2 and tile.labels.numel() > _WORTH_NARROWING * scores[0].numel()
        if many and scores.is_cpu and not self._regions:  # a GPU would be waited for in each tile
            tile = replace(tile, scores=scores.contiguous()).with_contenders()
        self._choose(tile)

    def _choose(self, tile: Tile) -> None:
        tile = tile.without_losers()
        if len(tile.scores) * tile.labels.numel() > self._most_values and tile.labels.numel() > 1:
            for half in tile.halves():
                self._choose(half)
            return
        chosen = self._chosen(tile.scores, Sampling((0, 1, 2), tile.taps))[0]
        if tile.classes is not None:
            table = tile.classes.to(tile.labels.dtype)
            chosen = table.index_select(0, chosen.int().reshape(-1)).view_as(chosen)
        tile.labels.copy_(chosen)

    def _chosen(self, scores: torch.Tensor, sampling: Sampling) -> torch.Tensor:
        if len(scores) == 2 and not (self._regions or self._how.in_half):
            return resample((scores[1:] - scores[0]).contiguous(), sampling) > 0
        restored = resample(scores.contiguous(), sampling)
        return self._how.choice(restored.half().float() if self._how.in_half else restored)
