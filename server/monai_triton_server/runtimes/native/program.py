"""A network's passes for one shape of window, ready to run."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton_server.runtimes.native.graph import Convolve, Node, Rescale
from monai_triton_server.runtimes.native.jobs import job_for
from monai_triton_server.runtimes.native.layout import JobLayout
from monai_triton_server.runtimes.native.library import KernelJob, Kernels
from monai_triton_server.runtimes.native.lowering import MemoryPass, Reading, lower
from monai_triton_server.runtimes.native.octets import in_octets

_PAST_CACHE_BYTES = 24 * 2**20


@dataclass
class _Norm:
    """Fills a reading's table of scales and shifts, from the moments of what it reads."""

    rescale: Rescale
    voxels: int
    table: NDArray[np.float32]  # [block][scale, shift, slope][lane]

    def update(self, moments: NDArray[np.float64]) -> None:
        weight, bias = self.rescale.scale.numpy(), self.rescale.shift.numpy()
        groups = self.rescale.groups
        assert groups
        sums = moments.sum(0).transpose(1, 0, 2).reshape(2, -1)[:, : len(weight)]
        with np.errstate(all="ignore"):  # the engine refuses scores that are not finite
            mean, square = sums.reshape(2, groups, -1).mean(2, keepdims=True) / self.voxels
            variance = np.maximum(square - mean * mean, 0)
            scale = weight.reshape(groups, -1) / np.sqrt(variance + self.rescale.eps)
            self.table[:, 0].flat[: len(weight)] = scale
            self.table[:, 1].flat[: len(weight)] = bias.reshape(groups, -1) - mean * scale


@dataclass
class _Step:
    """A job, with the places in the working memory that become its addresses."""

    job: KernelJob
    offset: int = 0
    # Rows of `Source`, each with its offset; or if the job is `planar`, its offset in the window.
    sources: NDArray[np.int64] = field(init=False)
    offsets: NDArray[np.int64] = field(init=False)
    moments: NDArray[np.float64] | None = None
    norms: list[_Norm] = field(default_factory=list)


class Program:
    """Computes `output` for a window, in `memory_bytes` of working memory that the caller owns."""

    def __init__(self, output: Node, kernels: Kernels, threads: int) -> None:
        self.output_shape = (output.channels, *output.size)
        self._layout, self._vector = JobLayout(kernels, threads), 4 * kernels.lanes
        packed = in_octets(output)
        passes = lower(packed or output)
        self._steps = {each: _Step(job_for(each, self._layout)) for each in passes}
        self._scratch = self._place(passes)
        self._tables: dict[Reading, int] = {}
        for each in passes:
            self._connect(each)
        self._write_planes(self._steps[passes[-1]].job, 2 if packed else 1)
        most = max(step.job.scratch_each for step in self._steps.values())
        self.memory_bytes = self._scratch + threads * most * self._vector

    def run(self, window: torch.Tensor, scores: torch.Tensor, memory: torch.Tensor) -> None:
        """Write the window's scores. Both are contiguous float32, and `memory` is a new tensor's."""
        base, last = memory.data_ptr(), next(reversed(self._steps.values()))
        for step in self._steps.values():
            job, count = step.job, step.job.source_count
            step.sources[:, 0] = step.offsets + base
            if getattr(job, "planar", False):
                step.sources[:count, 0] += window.data_ptr() - base
            job.target = scores.data_ptr() if step is last else base + step.offset
            job.scratch = base + self._scratch
            if step.moments is not None:
                step.moments.fill(0)
            self._layout.kernels.run(job, self._layout.threads)
            for norm in step.norms:
                assert step.moments is not None
                norm.update(step.moments)

    def _bytes(self, written: MemoryPass) -> int:
        return self._layout.blocks(written.channels) * math.prod(written.size) * self._vector

    def _place(self, passes: list[MemoryPass]) -> int:
        """Put each result in the lowest gap that is free while it lives, largest first. Return the end."""
        first = {each: number for number, each in enumerate(passes)}
        last = {r.of: number for number, each in enumerate(passes) for r in each.readings}
        placed: dict[MemoryPass, range] = {}
        for own in sorted(passes[:-1], key=self._bytes, reverse=True):
            alive = (o for o in placed if first[o] <= last[own] and first[own] <= last[o])
            start = 0
            for taken in sorted((placed[o] for o in alive), key=lambda at: at.start):
                if start + self._bytes(own) > taken.start:
                    start = max(start, taken.stop)
            placed[own], self._steps[own].offset = range(start, start + self._bytes(own)), start
        return max((at.stop for at in placed.values()), default=0)

    def _connect(self, own: MemoryPass) -> None:
        step, layout = self._steps[own], self._layout
        job = step.job
        sources = [row for reading in own.sources for row in self._sources(reading)]
        step.sources = np.array(sources + (self._sources(own.added) if own.added else []), np.int64)
        step.offsets = step.sources[:, 0].copy()
        job.sources, job.source_count = layout.pointer(step.sources), len(sources)
        job.added = layout.pointer(step.sources[len(sources) :]) if own.added else None
        job.source_size, job.target_size = own.sources[0].size, own.size
        job.target_channels = own.channels
        job.past_cache = self._bytes(own) > _PAST_CACHE_BYTES
        job.scratch_each = layout.kernels.scratch_vectors(job)
        finish = own.finish or Reading(own, own.channels, own.size)
        bias = own.operation.bias if isinstance(own.operation, Convolve) else None
        job.finish, job.finish_mish = layout.pointer(self._table(finish, bias)), _is_mish(finish)

    def _sources(self, reading: Reading) -> list[tuple[int, int, int, int]]:
        voxels, lanes = math.prod(reading.size), self._layout.kernels.lanes
        if reading.of is None:
            return [(4 * voxels * channel, 0, 0, 1) for channel in range(reading.channels)]
        if reading not in self._tables:
            self._tables[reading] = self._layout.pointer(table := self._table(reading, None))
            if reading.rescale and reading.rescale.groups:
                norm = _Norm(reading.rescale, voxels, table.numpy())
                self._gather_moments(reading.of).norms.append(norm)
        offset, table_at = self._steps[reading.of].offset, self._tables[reading]
        return [
            (
                offset + block * voxels * self._vector,
                table_at + block * 3 * self._vector,
                _is_mish(reading),
                min(lanes, reading.channels - block * lanes),
            )
            for block in range(self._layout.blocks(reading.channels))
        ]

    def _gather_moments(self, own: MemoryPass) -> _Step:
        """Each box has its own sums, so that the result does not depend on which thread took it."""
        step = self._steps[own]
        if step.moments is None:
            boxes = math.prod(-(-n // side) for n, side in zip(own.size, step.job.box, strict=True))
            shape = (boxes, self._layout.blocks(own.channels), 2, self._layout.kernels.lanes)
            step.moments = np.zeros(shape)
            step.job.moments = self._layout.pointer(step.moments)
        return step

    def _table(self, reading: Reading, bias: torch.Tensor | None) -> torch.Tensor:
        """Return a `Pointwise` for each block, which first adds any `bias`."""
        lanes, channels = self._layout.kernels.lanes, reading.channels
        table = torch.ones(3, channels, dtype=torch.float64)
        table[1] = 0 if bias is None else bias.detach()
        if rescale := reading.rescale:
            table[0], table[1] = rescale.scale, table[1] * rescale.scale + rescale.shift
        if reading.activation and reading.activation.slopes is not None:
            table[2] = reading.activation.slopes
        blocks: torch.Tensor = F.pad(table, (0, -channels % lanes)).unflatten(1, (-1, lanes))
        return blocks.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)

    def _write_planes(self, job: KernelJob, spread: int) -> None:
        """Have the last job write as torch stores a tensor, each `spread`³ channels as voxels of one."""
        channels, depth, height, width = self.output_shape
        steps = np.array([depth * height * width, height * width, width, 1])
        corners = np.array(list(itertools.product(range(channels), *[range(spread)] * 3)))
        job.planes = self._layout.pointer(corners @ steps)
        job.plane_steps = tuple(spread * steps[1:])


def _is_mish(reading: Reading) -> bool:
    return bool(reading.activation and reading.activation.slopes is None)
