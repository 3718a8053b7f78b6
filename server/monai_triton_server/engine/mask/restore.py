"""Activate, go back to the scan's grid and choose the labels, only where a label can appear."""

import math

import numpy as np
import torch

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, grow
from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.scores import best_label_score
from monai_triton_server.plan.ops.decoding import PaintRegions
from monai_triton_server.plan.plan import StreamedDecode
from monai_triton_server.plan.sampling import Sampling, Taps

_CHUNK_VALUES = 2**24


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
        self._last_rows: torch.Tensor | None = None
        self.mask = mask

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
            inside = (local >= 0) & (local < box[axis].stop - box[axis].start)
            (hits,) = np.nonzero(inside.all(1))
            if len(hits) == 0:
                return
            target.append(slice(hits[0], hits[-1] + 1))
            taps.append(Taps(local[hits], whole.weights[hits]))
        labels, scores = crop(self.mask[0], tuple(target)), crop(scores, box)
        row_values = max(math.prod(labels.shape), math.prod(scores.shape[1:])) / len(labels)
        rows = max(int(_CHUNK_VALUES / (len(scores) * row_values)), 1)
        # In the mask's own axis order, so that the large result needs no transposing.
        order = (0, *(1 + axis for axis in self._back.axes))
        for row in range(0, len(labels), rows):
            some, planes = taps[0].rows(slice(row, row + rows))
            part = scores.narrow(order[1], planes.start, planes.stop - planes.start)
            part = self._how.activation(part) if self._how.activation else part
            sampling = Sampling((0, 1, 2), (some, *taps[1:]))
            labels[row : row + rows] = self._chosen(part.permute(order), sampling)[0]

    def _chosen(self, scores: torch.Tensor, sampling: Sampling) -> torch.Tensor:
        if len(scores) == 2 and not (self._regions or self._how.in_half):
            return resample((scores[1:] - scores[0]).contiguous(), sampling) > 0
        restored = resample(scores.contiguous(), sampling)
        return self._how.choice(restored.half().float() if self._how.in_half else restored)
