"""Trilinear resampling between grids with parallel axes: one axis at a time, in float32."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton_server.plan.grid import Sampling

_INNERMOST = 2
_CPU_CHUNK_VALUES = 2**22


def resample(volume: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Channels-first `volume` on the target grid. The result may be a view of `volume`."""
    by_axis = dict(zip(sampling.axes, sampling.positions, strict=True))

    def turn(axis: int) -> int:
        # The innermost axis costs the most, so it goes when the volume is at its smallest.
        if axis == _INNERMOST:
            return 1
        return 0 if len(by_axis[axis]) < volume.shape[1 + axis] else 2

    for axis in sorted(by_axis, key=turn):
        volume = _along(volume, axis, by_axis[axis])
    return volume.permute(0, *(1 + axis for axis in sampling.axes))


def resample_into(target: torch.Tensor, volume: torch.Tensor, sampling: Sampling) -> None:
    """On the CPU a few planes at a time, so that the steps between take little memory."""
    along, positions = sampling.axes.index(0), list(sampling.positions)
    chunks = max(volume.numel(), target.numel()) / _CPU_CHUNK_VALUES if volume.is_cpu else 1
    rows = math.ceil(len(positions[along]) / max(chunks, 1))
    for first in range(0, len(sampling.positions[along]), rows):
        wanted = sampling.positions[along][first : first + rows]
        low, high = math.floor(wanted.min()), math.ceil(wanted.max())
        positions[along] = wanted - low
        part = resample(volume[:, low : high + 1], Sampling(sampling.axes, tuple(positions)))
        target.narrow(1 + along, first, len(wanted)).copy_(part)


def _along(volume: torch.Tensor, axis: int, positions: NDArray[np.float64]) -> torch.Tensor:
    dim, size = 1 + axis, volume.shape[1 + axis]
    if np.array_equal(positions, np.arange(size)):
        return volume
    lower = np.floor(positions)
    if axis == _INNERMOST and np.array_equal(positions, lower):
        nearest = _upload(lower.astype(np.int64), volume)
        return volume.gather(dim, nearest.expand(*volume.shape[:dim], -1))
    taps = _upload(np.stack([lower, np.ceil(positions)], 1).astype(np.int64), volume)
    share = _upload((positions - lower).astype(np.float32), volume)
    shape = (*volume.shape[:dim], len(positions), *volume.shape[dim + 1 :])
    if axis == _INNERMOST:
        low, high = (volume.gather(dim, tap.expand(shape)) for tap in taps.T.contiguous())
        return low.lerp_(high, share)
    # A weighted sum of two rows is what embedding_bag does, in one pass over memory.
    outer = math.prod(shape[:dim])
    rows = torch.arange(outer, device=volume.device)[:, None, None] * size + taps
    return F.embedding_bag(
        rows.view(-1, 2),
        volume.contiguous().view(outer * size, -1),
        mode="sum",
        per_sample_weights=torch.stack([1 - share, share], 1).repeat(outer, 1),
    ).view(shape)


def _upload(values: NDArray[np.generic], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=True)
