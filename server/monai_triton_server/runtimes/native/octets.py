"""Run a network's narrow last layers at half resolution, with each 2 x 2 x 2 voxels as channels.

MONAI's UNet ends in layers with only as many channels as it has classes, which would leave most of
a vector's lanes idle. Channel c then becomes the channels 8c to 8c + 7.
"""

from dataclasses import replace

import torch

from monai_triton_server.runtimes.native.graph import (
    Activation,
    Add,
    Convolve,
    Node,
    Operation,
    Rescale,
    needed_for,
)

_MOST_CHANNELS = 4


def in_octets(output: Node) -> Node | None:
    """Return the output in octets, if all its last layers can run so."""
    if any(side % 2 for side in output.size):
        return None
    packed: dict[Node, Node] = {}
    for node in needed_for(output):
        operation, size = node.operation, tuple(side // 2 for side in output.size)
        if node.size != output.size or node.channels > _MOST_CHANNELS or operation is None:
            continue
        if all(source in packed for source in node.inputs):
            if new := _on_octets(operation):
                inputs = tuple(packed[source] for source in node.inputs)
                packed[node] = Node(8 * node.channels, size, new, inputs)
        elif isinstance(operation, Convolve) and (new := _making_octets(operation)):
            packed[node] = Node(8 * node.channels, size, new, node.inputs)
    return packed.get(output)


def _eightfold(values: torch.Tensor) -> torch.Tensor:
    return values.repeat_interleave(8)


def _is_plain(layer: Convolve, stride: int) -> bool:
    usual = (layer.weight.shape[2:], layer.padding, layer.dilation) == (
        (3,) * 3,
        (1,) * 3,
        (1,) * 3,
    )
    return usual and layer.stride == (stride,) * 3 and layer.transposed == (stride == 2)


def _making_octets(layer: Convolve) -> Convolve | None:
    """In a transposed convolution, voxel 2m + p takes the voxel m + b with the tap p + 1 - 2b."""
    if not _is_plain(layer, 2):
        return None
    p, b, tap = torch.meshgrid(*map(torch.arange, (2, 2, 3)), indexing="ij")
    takes = (tap == p + 1 - 2 * b).float()
    weight = torch.einsum("kcxyz,pax,qby,rdz->kpqrcabd", layer.weight, takes, takes, takes)
    return Convolve(weight.flatten(0, 3), None if layer.bias is None else _eightfold(layer.bias))


def _on_octets(operation: Operation) -> Operation | None:
    match operation:
        case Convolve(weight=weight, bias=bias) if _is_plain(operation, 1):
            # Voxel 2m + p takes the voxel 2(m + b - 1) + s with the tap that is their distance + 1.
            p, s, b, tap = torch.meshgrid(*map(torch.arange, (2, 2, 3, 3)), indexing="ij")
            takes = (tap == 2 * (b - 1) + s - p + 1).float()
            weight = torch.einsum("kcxyz,psax,qtby,rudz->kpqrcstuabd", weight, takes, takes, takes)
            bias = None if bias is None else _eightfold(bias)
            return replace(operation, weight=weight.flatten(4, 7).flatten(0, 3), bias=bias)
        case Rescale(scale=scale, shift=shift):
            return replace(operation, scale=_eightfold(scale), shift=_eightfold(shift))
        case Activation(slopes=slopes):
            return operation if slopes is None else Activation(_eightfold(slopes))
        case Add():
            return operation
    return None
