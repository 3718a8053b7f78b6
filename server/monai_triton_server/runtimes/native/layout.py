"""What the kernels' jobs share: the memory that they point to, and the cutting of work into boxes."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton_server.runtimes.native.graph import Convolve, Triple
from monai_triton_server.runtimes.native.library import Kernels
from monai_triton_server.runtimes.native.lowering import MemoryPass

_LONGEST_SIDE = 128  # of a box
_CACHE_BYTES = 2**20  # about what a core has to itself
# Weights in the kernels' order, which the programs for all shapes of one network share.
_weights: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()

Candidates = Any  # an array with a number for each way to cut the work
# From a box's sides and its blocks of the target, to its cycles and its vectors of scratch. The
# cycles are a rough model, which only chooses among boxes and kernels.
BoxCost = Callable[[Sequence[Candidates], Candidates], tuple[Candidates, Candidates]]


class Cut(NamedTuple):
    """A way to cut a pass into items of work."""

    cycles: float  # for one thread, so that a kernel's choice does not depend on their number
    sides: Triple
    blocks: int


@dataclass
class JobLayout:
    """Lays jobs out for one machine, and keeps alive the memory that they point to."""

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

    def whole_rows(self, count: Candidates) -> Candidates:
        """Round up to what a matrix product computes."""
        return -(-count // self.kernels.rows) * self.kernels.rows

    def weights(self, layer: Convolve, ordered: Callable[[], torch.Tensor]) -> int:
        """Return the address of the weights as [block][tap][lane]. They are `ordered` [channel][tap]."""
        weight, lanes = layer.weight, self.kernels.lanes
        geometry = (layer.stride, layer.padding, layer.dilation, layer.transposed)
        key = (weight.data_ptr(), weight.shape, weight.stride(), geometry, lanes, ordered.__code__)
        if (laid_out := _weights.get(key)) is None:
            blocks = F.pad(ordered(), (0, 0, 0, -len(weight) % lanes)).unflatten(0, (-1, lanes))
            laid_out = _weights[key] = blocks.transpose(1, 2).contiguous()
        self._kept.append(weight)  # so that no other weights get its address
        return self.pointer(laid_out)

    def cheapest(self, step: MemoryPass, unit: Triple, cost: BoxCost) -> Cut:
        """Return the cut, with its sides in `unit`s, with which the threads end soonest."""
        panel, all_blocks = self.kernels.panel, self.blocks(step.channels)
        wholes = [-(-n // u) for n, u in zip((*step.size, all_blocks), (*unit, panel), strict=True)]
        even = [np.unique(-(-n // np.arange(1, n + 1))) for n in wholes]
        short = [
            n[(n * u <= _LONGEST_SIDE) | (n == 1)] for n, u in zip(even, (*unit, 1), strict=True)
        ]
        *sides, panels = grids = np.ix_(*short)
        cycles, vectors = cost(sides, np.minimum(panels * panel, all_blocks))
        items = math.prod(-(-n // grid) for n, grid in zip(wholes, grids, strict=True))
        spilled = np.maximum(vectors - _CACHE_BYTES / (4 * self.kernels.lanes), 0)
        cycles = cycles + 3 * spilled * (1 + spilled * self.kernels.lanes / 2**20)
        # Threads do not run evenly, so the last item leaves the others waiting for some of its time.
        total = cycles * (-(-items // self.threads) + 0.25 * (self.threads > 1))
        best = np.unravel_index(total.argmin(), total.shape)
        *box, count = (int(each[index]) for each, index in zip(short, best, strict=True))
        return Cut((cycles * items).min(), tuple(box), min(count * panel, all_blocks))
