"""Blend overlapping windows as the model's own inferer does, handing on each slab as soon as it is final."""

import functools
import math
from collections.abc import Iterable, Iterator

import torch
from monai.data.utils import compute_importance_map

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.tiling.gaussian import gaussian
from monai_triton_server.engine.tiling.windows import Start, Windows
from monai_triton_server.plan.budgets import SLAB_BYTES

_CPU_SLAB_BYTES = 48 * 2**20  # smaller, since on the CPU no slab has to wait for a device
_CACHED_VALUES = 2**18

# The score that stands for a window that has not run. In any blend it outweighs all real ones.
BLANK = 1e12

_Slab = tuple[int, torch.Tensor]  # its first row along the windows' axis, and its scores


def _row_bytes(windows: Windows, channels: int) -> int:
    return 4 * (channels + 1) * math.prod(windows.shape) // windows.shape[windows.axis]


def slab_depth(windows: Windows, channels: int, budget: int) -> int:
    """Return how many rows to keep at a time: what fits in `budget` bytes, and at least a window."""
    fitting = budget // _row_bytes(windows, channels)
    return min(windows.shape[windows.axis], max(windows.size[windows.axis], fitting))


def slab_fits(windows: Windows, channels: int) -> bool:
    """Whether a slab that is one window deep stays within its budget."""
    return slab_depth(windows, channels, 0) * _row_bytes(windows, channels) <= SLAB_BYTES


def importance(windows: Windows, device: torch.device) -> torch.Tensor | None:
    """Return the weights of a window's voxels, with a channel axis, or None if they are all 1."""
    if windows.tiling.step:
        return gaussian(windows.size, device)
    if windows.tiling.mode != "gaussian":
        return None
    weights = compute_importance_map(windows.size, "gaussian", windows.tiling.sigma_scale)
    return weights[None].to(device, non_blocking=True)


class Weighting:
    """Weighted sums of scores, with one more channel that sums the weights."""

    def __init__(self, windows: Windows, device: torch.device) -> None:
        self._folds = windows.tiling.half_sums
        self.dtype = torch.float16 if self._folds else torch.float32
        self._importance = importance(windows, device)

    def add(self, sums: torch.Tensor, scores: torch.Tensor, part: Box) -> None:
        """Add a part of one window's scores."""
        if self._importance is None:
            sums[:-1].add_(crop(scores, part))
            sums[-1:].add_(1)
        else:
            weights, own = crop(self._importance, part), crop(scores, part)
            if self._folds and sums.is_cpu:
                _add_to_half(sums[:-1], own, weights)
            else:
                sums[:-1].addcmul_(own, weights)
            sums[-1:].add_(weights)

    def mean(self, sums: torch.Tensor) -> torch.Tensor:
        """Return the blended scores in float32, made in place where that is possible."""
        if not self._folds:
            return sums[:-1].div_(sums[-1:].clamp_(min=1e-20))
        total, *others = sums[:-1].div_(sums[-1:]).chunk(self._folds)
        if others:
            functools.reduce(torch.Tensor.add_, others, total).div_(self._folds)
        return total.float().clamp_(-BLANK, BLANK)  # BLANK is infinite in half precision


def _add_to_half(sums: torch.Tensor, scores: torch.Tensor, weights: torch.Tensor) -> None:
    """The CPU adds in a float32 copy, so take pieces whose copies stay in the cache."""
    rows = max(_CACHED_VALUES // weights[:, 0].numel(), 1)
    for totals, values, some in zip(
        *(t.split(rows, 1) for t in (sums, scores, weights)), strict=True
    ):
        own, classes = some.contiguous(), max(_CACHED_VALUES // some.numel(), 1)
        for total, added in zip(totals.split(classes), values.split(classes), strict=True):
            total.copy_(total.float().addcmul_(added, own))


def blend(
    results: Iterable[tuple[Start, torch.Tensor]],
    windows: Windows,
    channels: int,
    device: torch.device,
) -> Iterator[_Slab]:
    """Yield slabs of blended scores, each valid until the next. Outside all windows they are zero."""
    ring = _Ring(windows, channels, device)
    for start, scores in results:
        rows = windows.in_image(start)[windows.axis]
        if rows.stop - ring.done > ring.depth:
            yield from ring.drain(rows.start, clear=True)
        ring.add(start, scores)
        del scores  # so that the network's buffer is free before the next batch needs one
    length = windows.shape[windows.axis]
    yield from ring.drain(length, clear=length - ring.done > ring.depth)


class _Ring:
    """Weighted sums of the rows from `done` on, stored at the row's index modulo `depth`."""

    def __init__(self, windows: Windows, channels: int, device: torch.device) -> None:
        self._windows = windows
        self._dim = 1 + windows.axis
        self.done = 0
        budget = min(SLAB_BYTES, _CPU_SLAB_BYTES) if device.type == "cpu" else SLAB_BYTES
        self.depth = slab_depth(windows, channels, budget)
        shape = [channels + 1, *windows.shape]
        shape[self._dim] = self.depth
        self._weighting = Weighting(windows, device)
        self._sums = torch.zeros(shape, dtype=self._weighting.dtype, device=device)
        # Sums in half precision are handed on as a copy, and so a few rows at a time. So are all
        # sums on the CPU, where each slab is a step of the progress.
        self._piece = max(budget // _row_bytes(windows, channels), 2)

    def _runs(self, first: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        while first < stop:
            count = min(stop - first, self.depth - first % self.depth)
            yield first, self._sums.narrow(self._dim, first % self.depth, count)
            first += count

    def add(self, start: Start, scores: torch.Tensor) -> None:
        axis = self._windows.axis
        box, part = list(self._windows.in_image(start)), list(self._windows.in_window(start))
        rows, box[axis] = box[axis], slice(None)
        for first, run in self._runs(rows.start, rows.stop):
            part[axis] = slice(first - start[axis], first - start[axis] + run.shape[self._dim])
            self._weighting.add(crop(run, tuple(box)), scores, tuple(part))

    def drain(self, stop: int, *, clear: bool) -> Iterator[_Slab]:
        for first, run in self._runs(self.done, stop):
            rows = self._piece if self._windows.tiling.half_sums or run.is_cpu else self.depth
            for number, piece in enumerate(run.split(rows, self._dim)):
                yield first + number * rows, self._weighting.mean(piece)
            if clear:
                run.zero_()
        self.done = stop
