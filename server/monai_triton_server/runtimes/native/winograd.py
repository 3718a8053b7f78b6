"""Jobs for the kernel `winograd`, which takes the usual convolutions of up to 3 x 3 x 3."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from monai_triton_server.runtimes.native.graph import Convolve
from monai_triton_server.runtimes.native.layout import Candidates, Cut, JobLayout
from monai_triton_server.runtimes.native.library import WinogradJob
from monai_triton_server.runtimes.native.lowering import MemoryPass


class _Scheme(NamedTuple):
    """One of the schemes in `kernels/schemes.h`."""

    number: int
    inputs: int
    step: int
    points: int
    results: int

    def read(self, tiles: Candidates) -> Candidates:
        return (tiles - 1) * self.step + self.inputs


_FLAT, _FOUR, _SIX = _Scheme(0, 1, 1, 1, 1), _Scheme(1, 6, 4, 6, 4), _Scheme(2, 8, 6, 8, 6)
_HALVING, _DOUBLING = _Scheme(3, 9, 8, 9, 4), _Scheme(4, 5, 4, 9, 8)


class WinogradConvolution:
    """A pass as `winograd` would do it, with these schemes. Its `cut` says at what cost."""

    def __init__(
        self, step: MemoryPass, layer: Convolve, layout: JobLayout, deep: _Scheme, wide: _Scheme
    ) -> None:
        self._step, self._layer, self._layout = step, layer, layout
        self._deep, self._wide = deep, wide
        self._tile = (deep.results, wide.results, wide.results)
        self.cut: Cut = layout.cheapest(step, self._tile, self._cost)

    @classmethod
    def ways(
        cls, step: MemoryPass, layer: Convolve, layout: JobLayout
    ) -> list["WinogradConvolution"]:
        """Return each way in which the kernel can do the pass, if there is any."""
        if step.sources[0].of is None:  # the input is not in blocks
            return []
        deep, high, wide = (_schemes(layer, axis) for axis in range(3))
        both = [s for s in (_FOUR, _HALVING, _DOUBLING) if s in high and s in wide]
        return [cls(step, layer, layout, *schemes) for schemes in itertools.product(deep, both)]

    def _cost(
        self, tiles: Sequence[Candidates], blocks: Candidates
    ) -> tuple[Candidates, Candidates]:
        deep, wide, layout = self._deep, self._wide, self._layout
        sources = sum(layout.blocks(source.channels) for source in self._step.sources)
        count, plane = math.prod(tiles), wide.points**2
        points, results = deep.points * plane, deep.points * wide.results**2 * count
        read_rows = deep.points * tiles[0] * wide.read(tiles[1])
        read = read_rows * wide.read(tiles[2])
        reading = 6 * read + 60 * read_rows + 2.3 * points * count
        # A weight takes three cycles to sample, and half a cycle for each tile.
        products = points * self._layer.weight.shape[1] * (3 + layout.whole_rows(count) / 2)
        written_rows = deep.results * wide.results * tiles[0] * tiles[1]
        writing = 2 * points * count + 5 * results + 40 * written_rows
        scratch = sources * (read + plane * count) + blocks * results + 2 * plane * count
        return sources * reading + blocks * (products + writing), scratch

    def job(self) -> WinogradJob:
        """Return the job."""
        weight, paddings = self._layer.weight, self._layer.padding

        def ordered() -> torch.Tensor:
            """A smaller kernel is padded with zeros."""
            sides = zip(weight.shape[:1:-1], paddings[::-1], strict=True)
            rims = [rim for taps, padding in sides for rim in (1 - padding, 2 + padding - taps)]
            return (F.pad(weight, rims) if any(rims) else weight).flatten(1)

        return WinogradJob(
            box=tuple(n * side for n, side in zip(self.cut.sides, self._tile, strict=True)),
            blocks_each=self.cut.blocks,
            deep=self._deep.number,
            wide=self._wide.number,
            weights=self._layout.weights(self._layer, ordered),
        )


def _schemes(layer: Convolve, axis: int) -> Sequence[_Scheme]:
    """Return the schemes that can run an axis, once its kernel has three taps and a padding of 1."""
    taps, padding, stride = layer.weight.shape[2 + axis], layer.padding[axis], layer.stride[axis]
    if layer.dilation[axis] > 1 or padding > 1 or taps > 2 + padding or stride > 2:
        return ()
    if stride == 2:
        return (_DOUBLING if layer.transposed else _HALVING,)
    if (taps, padding) == (1, 0):
        return (_FLAT, _FOUR)
    return () if layer.transposed else (_FOUR, _SIX)
