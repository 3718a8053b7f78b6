"""Activate, invert and argmax in one pass, only where a label can appear."""

import math

import numpy as np
import torch
from monai.transforms import Transform
from numpy.typing import NDArray

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, grow
from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.tiling.blend import Slab
from monai_triton_server.plan.grid import Sampling

_CHUNK_VALUES = 2**24


class FusedRestore(Transform):
    """`Activations`, a linear `Invert` and `AsDiscrete(argmax)`. Call it with each slab in turn.

    An interpolated voxel is a weighted mean of eight neighbours, so a label can only beat the
    background there if it does so at one of them. Everywhere else the mask stays zero.
    """

    def __init__(
        self, back: Sampling, axis: int, activation: str | None, mask: torch.Tensor
    ) -> None:
        self._back = back
        self._axis = axis
        self._activation = activation
        self._last_row: torch.Tensor | None = None
        self.result = mask

    def __call__(self, data: Slab) -> None:
        first, scores = data
        dim = 1 + self._axis
        if self._last_row is not None:
            self._search(first - 1, torch.cat([self._last_row, scores.narrow(dim, 0, 1)], dim))
        self._search(first, scores)
        self._last_row = scores.narrow(dim, -1, 1).clone()

    def _search(self, first: int, scores: torch.Tensor) -> None:
        if box := bounding_box(best_label_score(scores) > scores[0]):
            self.restore(first, scores, grow(box, 1, scores.shape[1:]))

    def restore(self, first: int, scores: torch.Tensor, box: Box) -> None:
        """Label the scan's voxels that lie within `box` of a slab that starts at row `first`."""
        target, positions = [], []
        for axis, all_positions in zip(self._back.axes, self._back.positions, strict=True):
            local = all_positions - (first if axis == self._axis else 0) - box[axis].start
            (hits,) = np.nonzero((local >= 0) & (local <= box[axis].stop - box[axis].start - 1))
            if len(hits) == 0:
                return
            target.append(slice(hits[0], hits[-1] + 1))
            positions.append(local[hits])
        labels, scores = crop(self.result[0], tuple(target)), crop(scores, box)
        row_values = max(math.prod(labels.shape), math.prod(scores.shape[1:])) / len(labels)
        rows = max(int(_CHUNK_VALUES / (len(scores) * row_values)), 1)
        for row in range(0, len(labels), rows):
            chunk = slice(row, row + rows)
            self._label(labels[chunk], scores, [positions[0][chunk], *positions[1:]])

    def _label(
        self, labels: torch.Tensor, scores: torch.Tensor, positions: list[NDArray[np.float64]]
    ) -> None:
        low, high = math.floor(positions[0].min()), math.ceil(positions[0].max())
        scores = scores.narrow(1 + self._back.axes[0], low, high - low + 1)
        if self._activation:
            scores = scores.softmax(0) if self._activation == "softmax" else scores.sigmoid()
        # In the mask's own axis order, so that the large result needs no transposing.
        leads = (scores[1:] - scores[0]).permute(0, *(1 + axis for axis in self._back.axes))
        leads = resample(
            leads.contiguous(), Sampling((0, 1, 2), (positions[0] - low, *positions[1:]))
        )
        labels.copy_(leads[0] > 0)
        best = leads[0]
        for index in range(1, len(leads)):
            labels.masked_fill_(leads[index] > best.clamp_(min=0), index + 1)
            torch.maximum(best, leads[index], out=best)


def best_label_score(scores: torch.Tensor) -> torch.Tensor:
    """The highest score of any class but the background."""
    return scores[1] if len(scores) == 2 else scores[1:].amax(0)
