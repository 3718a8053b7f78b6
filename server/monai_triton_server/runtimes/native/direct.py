"""Jobs for the kernel `direct`, which takes any convolution."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from monai_triton_server.runtimes.native.graph import Convolve
from monai_triton_server.runtimes.native.layout import Candidates, Cut, JobLayout
from monai_triton_server.runtimes.native.library import DirectJob
from monai_triton_server.runtimes.native.lowering import MemoryPass


@dataclass(frozen=True)
class _Axis:
    """A convolution along one axis, as one plain convolution for each phase of the target."""

    stride: int
    padding: int
    phases: list[list[tuple[int, int]]]  # each tap's place in the kernel, and in what is read

    @classmethod
    def of(cls, layer: Convolve, axis: int) -> "_Axis":
        stride, padding = layer.stride[axis], layer.padding[axis]
        taps = [(tap, tap * layer.dilation[axis]) for tap in range(layer.weight.shape[2 + axis])]
        if not layer.transposed:
            return cls(stride, padding, [taps])
        # The target's voxel m * stride + p takes the source's voxel m + (p + padding - at) / stride.
        distances = [[(tap, p + padding - at) for tap, at in taps] for p in range(stride)]
        phases = [[(tap, n // stride) for tap, n in each if n % stride == 0] for each in distances]
        lowest = min(at for phase in phases for _, at in phase)
        return cls(1, -lowest, [[(tap, at - lowest) for tap, at in phase] for phase in phases])

    def read(self, rows: Candidates) -> Candidates:
        """Return how many of the source's voxels so many rows take."""
        return (rows - 1) * self.stride + max(at for phase in self.phases for _, at in phase) + 1


class DirectConvolution:
    """A pass as `direct` would do it. Its `cut` says at what cost."""

    def __init__(self, step: MemoryPass, layer: Convolve, layout: JobLayout) -> None:
        self._step, self._layer, self._layout = step, layer, layout
        self._axes = [_Axis.of(layer, axis) for axis in range(3)]
        self._spread = tuple(len(axis.phases) for axis in self._axes)
        self._planar = step.sources[0].of is None
        self._voxel = 1 if self._planar else layout.kernels.lanes  # floats
        self._sources = [-(-source.channels // self._voxel) for source in step.sources]
        self.cut: Cut = layout.cheapest(step, self._spread, self._cost)

    def _cost(
        self, sides: Sequence[Candidates], blocks: Candidates
    ) -> tuple[Candidates, Candidates]:
        kernels, rows = self._layout.kernels, math.prod(sides)
        depth, height, width = (axis.read(n) for axis, n in zip(self._axes, sides, strict=True))
        read_rows = sum(self._sources) * depth * height
        read, results = (
            read_rows * width * self._voxel / kernels.lanes,
            rows * math.prod(self._spread),
        )
        products = self._layer.weight[0].numel() * (self._layout.whole_rows(rows) / 2 + 4)
        writing = 4 * results + 40 * results / (sides[2] * self._spread[2])
        cycles = 6 * read + 60 * read_rows + blocks * (products + writing)
        return cycles, 3 * (read + kernels.panel * results)  # it has more to gain from the cache

    def job(self) -> DirectJob:
        """Return the job, with its tables."""
        layer, layout, axes, spread = self._layer, self._layout, self._axes, self._spread
        _, sides, blocks = self.cut
        box = tuple(n * s for n, s in zip(sides, spread, strict=True))
        read = tuple(axis.read(n) for axis, n in zip(axes, sides, strict=True))
        in_read, in_box = _steps(read) * self._voxel, _steps(box)
        channels = self._channel_starts(math.prod(read))
        taps: list[NDArray[np.int64]] = []
        phases, chosen = [], []
        for phase in itertools.product(*map(range, spread)):
            own = list(itertools.product(*(a.phases[p] for a, p in zip(axes, phase, strict=True))))
            in_kernel, offsets = np.array(own, np.int64).reshape(-1, 3, 2).transpose(2, 0, 1)
            phases.append((sum(map(len, taps)), len(own) * len(channels), phase @ in_box))
            taps.append((channels[:, None] + offsets @ in_read).ravel())
            chosen.append(torch.from_numpy(in_kernel @ _steps(layer.weight.shape[2:])))

        def ordered() -> torch.Tensor:
            return torch.cat([layer.weight.flatten(2)[:, :, some].flatten(1) for some in chosen], 1)

        rows = np.indices(sides).reshape(3, -1).T
        rows = np.resize(rows, (layout.whole_rows(len(rows)), 3))  # some are computed twice
        stride = tuple(axis.stride for axis in axes)
        return DirectJob(
            box=box,
            blocks_each=blocks,
            planar=self._planar,
            stride=stride,
            spread=spread,
            padding=tuple(axis.padding for axis in axes),
            read_size=read,
            weights=layout.weights(layer, ordered),
            taps=layout.pointer(np.concatenate(taps).astype(np.int32)),
            tap_count=sum(map(len, taps)),
            phases=layout.pointer(np.array(phases, np.int64)),
            phase_count=len(phases),
            starts=layout.pointer((rows * stride @ in_read).astype(np.int32)),
            places=layout.pointer((rows * spread @ in_box).astype(np.int32)),
            row_count=len(rows),
        )

    def _channel_starts(self, voxels: int) -> NDArray[np.int64]:
        """Return where each channel starts in what is read. A source's last block may have idle lanes."""
        firsts, voxel = itertools.accumulate(self._sources, initial=0), self._voxel
        each = zip(firsts, self._step.sources, strict=False)
        lanes = np.concatenate(
            [first * voxel + np.arange(source.channels) for first, source in each]
        )
        return np.asarray(lanes // voxel * voxels * voxel + lanes % voxel)


def _steps(size: Sequence[int]) -> NDArray[np.int64]:
    return np.array([size[1] * size[2], size[2], 1])
