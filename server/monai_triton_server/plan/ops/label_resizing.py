"""How a cascade resamples its first stage's labels: each voxel gets the one with most weight there."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.resizing import LowOrderInterpolation, ResizeByFaces
from monai_triton_server.plan.stored import Permutation

_CPU_CHUNK_VOXELS, _GPU_CHUNK_VOXELS = 2**19, 2**22
_TORCH_SCALE = 1000  # nnU-Net's resampling in torch compares the weights times this, as halves


class _Tap(NamedTuple):
    """For each new voxel along one axis, a voxel of the source and its weight."""

    indices: torch.Tensor
    weights: torch.Tensor


class ResizeWithLabels(ResizeByFaces):
    """nnU-Net's resampling of an image, and of an earlier stage's labels beside it."""

    labels: LowOrderInterpolation = LowOrderInterpolation(order=1)
    # The order in which nnU-Net holds the axes, and so multiplies and adds the weights.
    axes: Permutation = (2, 1, 0)

    def resized_labels(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Return a label map, which has no axis of channels, on the target of its `grid`."""
        target, how = self.target(grid), self.labels
        nearest = how.model_copy(update={"order": 0}).taps(grid, target, None)
        near = [torch.from_numpy(taps.indices[:, 0]).to(labels.device) for taps in nearest]
        slice_axis = how.slice_axis(*self._spacings(grid))
        taps = [
            _linear(size, wanted, labels.device)
            if how.order and size != wanted and axis != slice_axis
            else [_Tap(near[axis], torch.ones_like(near[axis], dtype=torch.float64))]
            for axis, (size, wanted) in enumerate(zip(grid.shape, target.shape, strict=True))
        ]
        resized = labels.new_empty(target.shape)
        plane = max(labels[0].numel(), resized[0].numel())
        step = max((_CPU_CHUNK_VOXELS if labels.is_cpu else _GPU_CHUNK_VOXELS) // plane, 1)
        for rows in (slice(first, first + step) for first in range(0, len(resized), step)):
            resized[rows] = _picked(labels, near[0][rows], near[1], near[2])
            own = [_Tap(tap.indices[rows], tap.weights[rows]) for tap in taps[0]]
            self._settle_borders(resized[rows], labels, [own, *taps[1:]])
        return resized

    def _settle_borders(
        self, nearest: torch.Tensor, labels: torch.Tensor, taps: Sequence[Sequence[_Tap]]
    ) -> None:
        """Where a voxel's neighbours differ, put their winner in place of the `nearest` label.

        Equal weights are common, so the arithmetic is SciPy's to the last bit.
        """
        ordered = itertools.product(*(taps[axis] for axis in self.axes))
        corners = [dict(zip(self.axes, corner, strict=True)) for corner in ordered]
        around = [_picked(labels, *(corner[a].indices for a in range(3))) for corner in corners]
        border = torch.stack([own != nearest for own in around]).any(0).nonzero(as_tuple=True)
        values = torch.stack([own[border] for own in around])
        shares = torch.zeros_like(values, dtype=torch.float64)  # of each neighbour's label
        for corner, value in zip(corners, values, strict=True):
            weight = math.prod(tap.weights[border[axis]] for axis, tap in corner.items())
            shares += (values == value) * weight
        if self.labels.rounding == "torch":
            shares = (shares * _TORCH_SCALE).half()
        tied, near = shares == shares.amax(0), nearest[border]
        winner = values.masked_fill(~tied, torch.iinfo(values.dtype).max).amin(0)
        if self.labels.rounding == "scipy":  # as in batchgenerators from 0.25.4
            winner = torch.where((tied & (values == near)).any(0), near, winner)
        nearest[border] = winner


def _linear(size: int, wanted: int, device: torch.device) -> list[_Tap]:
    positions = size / wanted * (np.arange(wanted) + 0.5) - 0.5
    below = np.floor(positions)
    share = 1 - (positions - below)
    return [
        _Tap(
            *(torch.from_numpy(own).to(device) for own in (at.clip(0, size - 1).astype(int), part))
        )
        for at, part in ((below, share), (below + 1, 1 - share))
    ]


def _picked(
    labels: torch.Tensor, x: torch.Tensor, y: torch.Tensor, z: torch.Tensor
) -> torch.Tensor:
    return labels.index_select(0, x).index_select(1, y).gather(2, z.expand(len(x), len(y), -1))
