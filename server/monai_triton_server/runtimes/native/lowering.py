"""Turn a graph into few passes over memory.

Only convolutions and interpolations take a pass. Norms, activations and concatenations become the
way in which the next pass reads, and a sum becomes part of the pass that makes its later term.
"""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from monai_triton_server.runtimes.native.graph import (
    Activation,
    Add,
    Concatenate,
    Convolve,
    Interpolate,
    Node,
    NoNativeFormError,
    Rescale,
    Triple,
    needed_for,
)


@dataclass(frozen=True, eq=False)
class Reading:
    """What a pass wrote, rescaled and then activated. Without a pass, it is the network's input."""

    of: "MemoryPass | None"
    channels: int
    size: Triple
    rescale: Rescale | None = None
    activation: Activation | None = None


@dataclass(eq=False)
class MemoryPass:
    """Writes the operation's result, rescaled and activated as `finish` says, plus `added`."""

    operation: Convolve | Interpolate
    sources: tuple[Reading, ...]  # joined along their channels
    channels: int
    size: Triple
    finish: Reading | None = None
    added: Reading | None = None

    @property
    def readings(self) -> tuple[Reading, ...]:
        """All that the pass reads."""
        return (*self.sources, self.added) if self.added else self.sources


def lower(output: Node) -> list[MemoryPass]:
    """Return the passes in their order. The last one writes the output."""
    nodes = needed_for(output)
    uses = Counter([output, *(source for node in nodes for source in node.inputs)])
    lowering = _Lowering()
    for node in nodes:
        lowering.add(node, uses[node])
    last = lowering.single(output)
    if last.rescale or last.activation:
        lowering.finished(last)
    return lowering.passes


class _Lowering:
    def __init__(self) -> None:
        self.passes: list[MemoryPass] = []
        self._readings: dict[Node, tuple[Reading, ...]] = {}
        self._shared: set[MemoryPass | None] = set()  # whose results have several readers

    def add(self, node: Node, uses: int) -> None:
        joined = tuple(reading for source in node.inputs for reading in self._readings[source])
        match operation := node.operation:
            case None:
                joined = (Reading(None, node.channels, node.size),)
            case Concatenate():
                joined = tuple(map(_made, joined))
            case Convolve():
                joined = (self._new_pass(operation, joined, node.channels, node.size),)
            case Interpolate():
                source = self.single(node.inputs[0])
                joined = (self._new_pass(operation, (source,), node.channels, node.size),)
            case Rescale():
                source = self.single(node.inputs[0])
                source = self._copy(source) if source.rescale or source.activation else source
                joined = (replace(source, rescale=operation),)
            case Activation():
                source = self.single(node.inputs[0])
                source = self._copy(source) if source.activation else source
                joined = (replace(source, activation=operation),)
            case Add():
                early, late = sorted(map(self.single, node.inputs), key=self._position)
                (last := self.finished(late)).added = early
                joined = (Reading(last, node.channels, node.size),)
        self._readings[node] = joined
        if uses > 1:
            self._shared.update(reading.of for reading in joined)

    def single(self, node: Node) -> Reading:
        """Return the reading of a node that some pass has written whole."""
        first, *others = self._readings[node]
        if others:
            raise NoNativeFormError("a concatenation goes to a layer that is not a convolution")
        return _made(first)

    def finished(self, reading: Reading) -> MemoryPass:
        """Return a pass that writes what is read, and that nothing else reads: if it can, its own."""
        own = reading.of
        needs_moments = reading.rescale and reading.rescale.groups
        if not own or own in self._shared or own.finish or needs_moments:
            reading = self._copy(reading)
            own = self.passes[-1]
        own.finish = reading
        return own

    def _position(self, reading: Reading) -> int:
        assert reading.of
        return self.passes.index(reading.of)

    def _copy(self, reading: Reading) -> Reading:
        same = Interpolate(tuple(map(torch.eye, reading.size)))
        return self._new_pass(same, (reading,), reading.channels, reading.size)

    def _new_pass(
        self,
        operation: Convolve | Interpolate,
        sources: tuple[Reading, ...],
        channels: int,
        size: Triple,
    ) -> Reading:
        self.passes.append(MemoryPass(operation, sources, channels, size))
        return Reading(self.passes[-1], channels, size)


def _made(reading: Reading) -> Reading:
    if reading.of is None:
        raise NoNativeFormError("the input goes to a layer that is not a convolution")
    return reading
