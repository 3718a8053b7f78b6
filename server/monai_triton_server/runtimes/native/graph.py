"""A network's layers for one window, in the few kinds that the native form has."""

from dataclasses import dataclass

import torch

Triple = tuple[int, ...]  # depth, height and width


class NoNativeFormError(Exception):
    """The native form cannot run this network, or not on this machine."""


@dataclass(frozen=True, eq=False)
class Convolve:
    """A convolution. Even if `transposed`, its weights are [target's channel][source's channel]."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)  # before each axis; the target's size says how much lies after it
    dilation: Triple = (1, 1, 1)
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Interpolate:
    """A linear map along each axis, as [target's position][source's position]."""

    maps: tuple[torch.Tensor, ...]


@dataclass(frozen=True, eq=False)
class Rescale:
    """A scale and a shift for each channel. With `groups`, they follow a group norm of the window."""

    scale: torch.Tensor
    shift: torch.Tensor
    groups: int | None = None
    eps: float = 0


@dataclass(frozen=True, eq=False)
class Activation:
    """A leaky ReLU with a slope for each channel, or without slopes Mish."""

    slopes: torch.Tensor | None


class Add:
    """The sum of two tensors of one shape."""


class Concatenate:
    """Tensors joined along their channels."""


Operation = Convolve | Interpolate | Rescale | Activation | Add | Concatenate


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor, and the operation that makes it. The network's input has none."""

    channels: int
    size: Triple
    operation: Operation | None = None
    inputs: tuple["Node", ...] = ()


def needed_for(output: Node) -> list[Node]:
    """Return the nodes that the output depends on, each after its inputs."""
    ordered: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if missing := [node for node in waiting[-1].inputs if node not in ordered]:
            waiting.append(missing[0])
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
