"""Carry out a sampling on the device: one axis at a time, in float32."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton_server.plan.sampling import Sampling, Taps

_INNERMOST = 2
_CPU_CHUNK_VALUES = 2**22
_MOST_TAPS, _MATRIX_ROWS = 8, 64


def resample(volume: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Return a channels-first volume on the target grid. The result may be a view of `volume`."""
    by_axis = dict(zip(sampling.axes, sampling.taps, strict=True))

    def turn(axis: int) -> int:
        # The innermost axis costs the most, so it goes when the volume is at its smallest.
        if axis == _INNERMOST:
            return 1
        return 0 if len(by_axis[axis]) < volume.shape[1 + axis] else 2

    for axis in sorted(by_axis, key=turn):
        volume = _along(volume, axis, by_axis[axis])
    return volume.permute(0, *(1 + axis for axis in sampling.axes))


def resampled_copy(volume: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Resample into a new tensor; on the CPU a few planes at a time, to save memory."""
    target = torch.empty((len(volume), *map(len, sampling.taps)), device=volume.device)
    along, taps = sampling.axes.index(0), list(sampling.taps)
    chunks = max(volume.numel(), target.numel()) / _CPU_CHUNK_VALUES if volume.is_cpu else 1
    rows = math.ceil(len(taps[along]) / max(chunks, 1))
    for first in range(0, len(sampling.taps[along]), rows):
        taps[along], planes = sampling.taps[along].rows(slice(first, first + rows))
        part = resample(volume[:, planes], Sampling(sampling.axes, tuple(taps)))
        target.narrow(1 + along, first, len(taps[along])).copy_(part)
    return target


def picked(volume: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Resample into a new tensor of the same type. The sampling must only copy voxels."""
    volume = volume.permute(0, *(1 + axis for axis in sampling.axes)).contiguous()
    for dim, taps in reversed(list(enumerate(sampling.taps, 1))):
        indices = _upload(taps.indices[:, 0], volume)
        if dim == 1 + _INNERMOST:  # where `index_select` would copy one value at a time
            volume = volume.gather(dim, indices.expand(*volume.shape[:-1], -1))
        else:
            volume = volume.index_select(dim, indices)
        if not taps.weights.all():
            volume.index_fill_(dim, _upload(np.flatnonzero(taps.weights == 0), volume), 0)
    return volume


def _by_matrix(volume: torch.Tensor, dim: int, taps: Taps) -> torch.Tensor:
    """Apply many taps along an axis, as matrix products with just the rows that are read."""
    outer = math.prod(volume.shape[:dim])
    source = volume.reshape(outer, volume.shape[dim], -1)
    target = source.new_empty((outer, len(taps), source.shape[2]))
    step = _MATRIX_ROWS if volume.is_cpu else len(taps)
    for rows in (slice(first, first + step) for first in range(0, len(taps), step)):
        some, read = taps.rows(rows)
        weights = np.zeros((len(some), read.stop - read.start), np.float32)
        np.add.at(weights, (np.arange(len(some))[:, None], some.indices), some.weights)
        matrix = _upload(weights, volume)
        if source.shape[2] == 1:
            target[:, rows, 0] = source[:, read, 0] @ matrix.T
        else:
            target[:, rows] = matrix.expand(outer, -1, -1).bmm(source[:, read])
    return target.view(*volume.shape[:dim], len(taps), *volume.shape[dim + 1 :])


def _along(volume: torch.Tensor, axis: int, taps: Taps) -> torch.Tensor:
    dim, size, count = 1 + axis, volume.shape[1 + axis], taps.indices.shape[1]
    if count > _MOST_TAPS:
        return _by_matrix(volume, dim, taps)
    weights = taps.weights.astype(np.float32)
    # The weights of an interpolation add up to one, and should in float32 too.
    interpolates = count <= 2 and np.allclose(taps.weights.sum(1), 1, rtol=0, atol=1e-12)
    if interpolates:
        weights[:, 0] = 1 - weights[:, 1:].sum(1)
        if count == 1 and np.array_equal(taps.indices[:, 0], np.arange(size)):
            return volume
    indices = _upload(taps.indices, volume)
    shape = (*volume.shape[:dim], len(taps), *volume.shape[dim + 1 :])
    if axis == _INNERMOST:
        columns = (volume.gather(dim, tap.expand(shape)) for tap in indices.T.contiguous())
        result, shares = next(columns), _upload(weights.T, volume)
        if interpolates:
            return result.lerp_(next(columns), shares[1]) if count == 2 else result
        result.mul_(shares[0])
        for column, share in zip(columns, shares[1:], strict=True):
            result.addcmul_(column, share)
        return result
    # A weighted sum of a few rows is what embedding_bag does, in one pass over memory.
    outer = math.prod(shape[:dim])
    rows = torch.arange(outer, device=volume.device)[:, None, None] * size + indices
    return F.embedding_bag(
        rows.view(-1, count),
        volume.contiguous().view(outer * size, -1),
        mode="sum",
        per_sample_weights=_upload(weights, volume).repeat(outer, 1),
    ).view(shape)


def _upload(values: NDArray[np.generic], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like.device, non_blocking=True)
