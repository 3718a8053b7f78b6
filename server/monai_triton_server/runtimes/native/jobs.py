"""Choose a pass's kernel, cut its work into boxes, and lay out its weights and tables."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton_server.runtimes.native.graph import Convolve, Interpolate, Triple
from monai_triton_server.runtimes.native.library import (
    DirectJob,
    KernelJob,
    Kernels,
    ResampleJob,
    WinogradJob,
)
from monai_triton_server.runtimes.native.lowering import MemoryPass

_MIX = np.dtype([("first", "i8"), ("second", "i8"), ("first_share", "f4"), ("second_share", "f4")])
_LONGEST_SIDE = 128  # of a box
_CACHE_BYTES = 2**20  # about what a core has to itself
# Laid-out weights, which the programs for all shapes of one network share.
_weights: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

_Grid = NDArray[np.int64]  # a number for each candidate
# From boxes' sides and their blocks of the target, to the cycles for one box and its bytes of scratch.
_Cost = Callable[[Sequence[_Grid], _Grid], tuple[Any, Any]]


@dataclass
class JobMaker:
    """Makes jobs for one machine, and keeps alive the memory that they point to."""

    kernels: Kernels
    threads: int
    _kept: list[object] = field(default_factory=list)

    def pointer(self, array: torch.Tensor | NDArray[Any]) -> int:
        """Return the address of a contiguous array, which is then kept."""
        self._kept.append(array)
        return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data

    def blocks(self, channels: int) -> int:
        """Return how many blocks hold so many channels."""
        return -(-channels // self.kernels.lanes)

    def job(self, step: MemoryPass) -> KernelJob:
        """Return a job with all but the addresses of what the pass reads and writes."""
        if isinstance(layer := step.operation, Interpolate):
            return self._resample(step, layer)
        kernel = layer.weight.shape[2:]
        keeps_size = layer.stride == layer.dilation == (1, 1, 1) and not layer.transposed
        centred = all(
            (k, p) in ((3, 1), (1, 0)) for k, p in zip(kernel, layer.padding, strict=True)
        )
        # A kernel of 1 x 3 x 3 is padded with zeros, and still takes far fewer multiplications.
        if keeps_size and centred and math.prod(kernel) >= 9 and step.sources[0].of:
            return self._winograd(step, layer)
        return self._direct(step, layer)

    def _resample(self, step: MemoryPass, layer: Interpolate) -> ResampleJob:
        job = ResampleJob(box=(2, 8, step.size[2]), blocks_each=1)
        for axis, shares in enumerate(layer.maps):
            largest, positions = F.pad(shares, (0, 1)).topk(2)
            positions = positions.clamp(max=shares.shape[1] - 1)
            columns = [*positions.T.numpy(), *largest.T.numpy()]
            job.mixes[axis] = self.pointer(np.rec.fromarrays(columns, dtype=_MIX))
        return job

    def _winograd(self, step: MemoryPass, layer: Convolve) -> WinogradJob:
        channels, rows = layer.weight.shape[1], self.kernels.rows
        sources = sum(self.blocks(source.channels) for source in step.sources)

        def cost(tiles: Sequence[_Grid], blocks: _Grid) -> tuple[Any, Any]:
            count = math.prod(tiles)
            lines = 6 * tiles[0] * (4 * tiles[1] + 2)
            read = lines * (4 * tiles[2] + 2)
            products = (
                216 * channels * (-(-count // rows) * rows / 2 + 3)
            )  # and sampling the weights
            written = 900 * count + 16 * 40 * tiles[0] * tiles[1]
            cycles = sources * (6 * read + 60 * lines + 500 * count) + blocks * (products + written)
            return cycles, sources * (read + 36 * count) + (96 * blocks + 72) * count

        tiles, blocks = self._cheapest(step, (4, 4, 4), cost)

        def flat() -> torch.Tensor:
            rims = [(3 - k) // 2 for k in reversed(layer.weight.shape[2:]) for _ in range(2)]
            return (F.pad(layer.weight, rims) if any(rims) else layer.weight).flatten(1)

        box = tuple(4 * n for n in tiles)
        return WinogradJob(box=box, blocks_each=blocks, weights=self._laid_out(layer, flat))

    def _direct(self, step: MemoryPass, layer: Convolve) -> DirectJob:
        axes = [_Axis.of(layer, axis) for axis in range(3)]
        planar, lanes, rows = step.sources[0].of is None, self.kernels.lanes, self.kernels.rows
        voxel = 1 if planar else lanes  # floats
        # Where each channel lies among the blocks that are read.
        sizes = [-(-source.channels // voxel) for source in step.sources]
        firsts = itertools.accumulate(sizes, initial=0)
        lane = np.concatenate(
            [
                at * voxel + np.arange(s.channels)
                for at, s in zip(firsts, step.sources, strict=False)
            ]
        )
        spread = tuple(len(axis.phases) for axis in axes)

        def cost(sides: Sequence[_Grid], blocks: _Grid) -> tuple[Any, Any]:
            depth, height, width = (axis.read(n) for axis, n in zip(axes, sides, strict=True))
            read = sum(sizes) * depth * height * width * voxel / lanes
            results = math.prod(sides) * math.prod(spread)
            products = layer.weight[0].numel() * (-(-math.prod(sides) // rows) * rows / 2 + 4)
            written = 4 * results + 40 * results / (sides[2] * spread[2])
            cycles = 6 * read + 60 * sum(sizes) * depth * height + blocks * (products + written)
            return cycles, 2 * (read + self.kernels.panel * results)

        sides, blocks = self._cheapest(step, spread, cost)
        box = tuple(n * s for n, s in zip(sides, spread, strict=True))
        read = tuple(axis.read(n) for axis, n in zip(axes, sides, strict=True))
        in_read, in_box = _steps(read) * voxel, _steps(box)
        channel_starts = lane // voxel * math.prod(read) * voxel + lane % voxel
        taps, phases, chosen = [], [], []
        for phase in itertools.product(*map(range, spread)):
            own = list(itertools.product(*(a.phases[p] for a, p in zip(axes, phase, strict=True))))
            in_kernel, offsets = np.array(own, np.int64).reshape(-1, 3, 2).transpose(2, 0, 1)
            phases.append((sum(map(len, taps)), len(own) * len(lane), phase @ in_box))
            taps.append((channel_starts[:, None] + offsets @ in_read).ravel())
            chosen.append(torch.from_numpy(in_kernel @ _steps(layer.weight.shape[2:])))

        def flat() -> torch.Tensor:
            each = [layer.weight.flatten(2)[:, :, some].flatten(1) for some in chosen]
            return torch.cat(each, 1) if len(each) > 1 else each[0]

        positions = np.indices(sides).reshape(3, -1).T
        positions = np.resize(positions, (-(-len(positions) // rows) * rows, 3))  # repeats some
        stride = tuple(axis.stride for axis in axes)
        return DirectJob(
            box=box,
            blocks_each=blocks,
            planar=planar,
            stride=stride,
            spread=spread,
            padding=tuple(axis.padding for axis in axes),
            read_size=read,
            weights=self._laid_out(layer, flat),
            taps=self.pointer(np.concatenate(taps).astype(np.int32)),
            tap_count=sum(map(len, taps)),
            phases=self.pointer(np.array(phases, np.int64)),
            phase_count=len(phases),
            starts=self.pointer((positions * stride @ in_read).astype(np.int32)),
            places=self.pointer((positions * spread @ in_box).astype(np.int32)),
            row_count=len(positions),
        )

    def _laid_out(self, layer: Convolve, flat: Callable[[], torch.Tensor]) -> int:
        """Return the address of the weights as [block][tap][lane], given them as [channel][tap]."""
        weight, lanes = layer.weight, self.kernels.lanes
        key = (weight.data_ptr(), weight.shape, weight.stride(), lanes, flat.__code__)
        key += (layer.stride, layer.padding, layer.dilation, layer.transposed)  # type: ignore[assignment]
        if (laid_out := _weights.get(key)) is None:
            padded = (
                F.pad(flat(), (0, 0, 0, -len(weight) % lanes)) if len(weight) % lanes else flat()
            )
            blocks = padded.unflatten(0, (-1, lanes)).transpose(1, 2)
            laid_out = _weights[key] = blocks.clone(memory_format=torch.contiguous_format)
        self._kept.append(weight)  # so that no other weights get its address
        return self.pointer(laid_out)

    def _cheapest(self, step: MemoryPass, unit: Triple, cost: _Cost) -> tuple[Triple, int]:
        """Return the sides of a box, in `unit`s, and its blocks, with which the threads end soonest."""
        panel = self.kernels.panel
        wholes = [-(-n // u) for n, u in zip(step.size, unit, strict=True)]
        wholes.append(-(-self.blocks(step.channels) // panel))
        even = [np.unique(-(-n // np.arange(1, n + 1))) for n in wholes]
        short = [
            each[each * u <= max(_LONGEST_SIDE, u)]
            for each, u in zip(even, (*unit, 1), strict=True)
        ]
        *sides, panels = grids = np.ix_(*short)
        blocks = np.minimum(panels * panel, self.blocks(step.channels))
        cycles, vectors = cost(sides, blocks)
        items = math.prod(-(-n // grid) for n, grid in zip(wholes, grids, strict=True))
        spilled = np.maximum(vectors - _CACHE_BYTES / (4 * self.kernels.lanes), 0)
        # Threads do not run evenly, so the last item leaves the others waiting for some of its time.
        turns = -(-items // self.threads) + 0.25 * (self.threads > 1)
        total = turns * (cycles + 6 * spilled * (1 + spilled * self.kernels.lanes / 2**20))
        best = np.unravel_index(total.argmin(), total.shape)
        *box, count = (int(each[index]) for each, index in zip(short, best, strict=True))
        return tuple(box), min(count * panel, self.blocks(step.channels))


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
        phases = [
            [
                (tap, (p + padding - at) // stride)
                for tap, at in taps
                if (p + padding - at) % stride == 0
            ]
            for p in range(stride)
        ]
        lowest = min(at for phase in phases for _, at in phase)
        return cls(1, -lowest, [[(tap, at - lowest) for tap, at in phase] for phase in phases])

    def read(self, rows: Any) -> Any:
        """Return how many of the source's voxels so many rows take."""
        return (rows - 1) * self.stride + max(at for phase in self.phases for _, at in phase) + 1


def _steps(size: Sequence[int]) -> NDArray[np.int64]:
    return np.array([size[1] * size[2], size[2], 1])
