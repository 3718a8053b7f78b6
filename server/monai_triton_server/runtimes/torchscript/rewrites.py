"""Rewrites that make a network faster. Each works in place, and returns whether it changed anything."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from monai.networks.blocks import Convolution, ResidualUnit
from monai.networks.nets import UNet
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from monai_triton_server.runtimes.torchscript.layers import PlanarHead, WindowNorm

_MAX_NARROW_CHANNELS = 4


def _blocks(network: nn.Module) -> list[tuple[Convolution, nn.Module]]:
    """Return MONAI's convolution blocks, each with its norm, dropout and activation."""
    blocks = (m for m in network.modules() if type(m) is Convolution)
    return [(block, block.get_submodule("adn")) for block in blocks if hasattr(block, "adn")]


def _replace(
    network: nn.Module, chosen: Callable[[nn.Module], bool], by: Callable[[Any], nn.Module]
) -> bool:
    """Replace the `chosen` layers, and return whether there were any. A shared layer stays shared."""
    layers = list(network.named_modules(remove_duplicate=False))[1:]
    new = {layer: by(layer) for _, layer in layers if chosen(layer)}
    for name, layer in reversed(layers):  # inner ones first, while their names still hold
        if layer in new:
            parent, _, own = name.rpartition(".")
            setattr(network.get_submodule(parent), own, new[layer])
    return bool(new)


def fold_batch_norm(network: nn.Module) -> bool:
    """Merge each batch norm into the convolution before it."""
    changed = False
    for block, adn in _blocks(network):
        name, norm = next(adn.named_children(), ("", None))
        if isinstance(norm, nn.BatchNorm3d) and norm.track_running_stats:
            block.conv = fuse_conv_bn_eval(block.conv, norm, transpose=block.is_transposed)  # type: ignore[type-var]
            delattr(adn, name)
            changed = True
    return changed


def drop_biases(network: nn.Module) -> bool:
    """Drop the bias of each convolution that an instance norm follows, since the norm cancels it."""
    changed = False
    for chain in (layer for layer in network.modules() if type(layer) is nn.Sequential):
        for first, norm in itertools.pairwise(chain):
            centres = (
                isinstance(norm, nn.InstanceNorm2d | nn.InstanceNorm3d)
                and not norm.track_running_stats
            )
            if centres and isinstance(first, nn.Conv2d | nn.Conv3d) and first.bias is not None:
                first.bias, changed = None, True
    return changed


class _InPlaceResidual(nn.Module):
    def __init__(self, unit: ResidualUnit) -> None:
        super().__init__()
        self.conv, self.residual = unit.conv, unit.residual

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.conv(x)
        return result.add_(self.residual(x))


def work_in_place(network: nn.Module) -> bool:
    """Let activations and residual sums overwrite their input, which saves allocations."""
    changed = False
    for _, adn in _blocks(network):
        activation = getattr(adn, "A", None)
        if isinstance(activation, nn.PReLU) and activation.num_parameters == 1:
            adn.A = nn.LeakyReLU(activation.weight.item(), inplace=True)
            changed = True
    return _replace(network, lambda layer: type(layer) is ResidualUnit, _InPlaceResidual) or changed


class _PackedHead(nn.Module):
    """A UNet's last two layers at half resolution, with each 2 x 2 x 2 block as channels.

    At full resolution they have so few channels that most vector lanes idle. Block m of the first
    layer holds voxels 2m - 1 and 2m, so the second needs just blocks m and m + 1 for 2m and 2m + 1.
    """

    def __init__(self, up: nn.ConvTranspose3d, activation: nn.Module, last: nn.Conv3d) -> None:
        super().__init__()
        self.classes = classes = last.out_channels
        self.plain_up, self.activation, self.plain_last = up, activation, last
        self.up = nn.Conv3d(up.in_channels, 8 * classes, 2, padding=1).requires_grad_(False)
        self.last = nn.Conv3d(8 * classes, 8 * classes, 2).requires_grad_(False)
        corners = list(itertools.product((0, 1), repeat=3))
        up_weight = self.up.weight.zero_().view(classes, 2, 2, 2, -1, 2, 2, 2)
        last_weight = self.last.weight.zero_().view(classes, 2, 2, 2, classes, 2, 2, 2, 2, 2, 2)
        with_residual = last.weight.clone()
        with_residual[:, :, 1, 1, 1] += torch.eye(classes)
        every: Any = slice(None)
        for phase, block in itertools.product(corners, corners):
            tap = [p + 2 - 2 * b for p, b in zip(phase, block, strict=True)]
            if max(tap) < 3:
                up_weight[(every, *phase, every, *block)] = up.weight[(every, every, *tap)].T
            for source in corners:
                tap = [2 * b + s - p for p, b, s in zip(phase, block, source, strict=True)]
                if min(tap) >= 0 and max(tap) < 3:
                    last_weight[(every, *phase, every, *source, *block)] = with_residual[
                        (every, every, *tap)
                    ]
        for packed, original in ((self.up, up), (self.last, last)):
            bias = torch.zeros(classes) if original.bias is None else original.bias
            packed.bias = nn.Parameter(bias.repeat_interleave(8), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_meta:  # the native form traces the plain layers, and packs them in its own way
            wide: torch.Tensor = self.activation(self.plain_up(x))
            return wide.add(self.plain_last(wide))
        batch, _, depth, height, width = x.shape
        packed = self.activation(self.up(x))
        # The outermost voxels are the last layer's zero padding.
        blocks = packed.unflatten(1, [self.classes, 2, 2, 2])
        for axis in range(3):
            blocks.select(5 + axis, 0).select(2 + axis, 0).zero_()
            blocks.select(5 + axis, -1).select(2 + axis, 1).zero_()
        scores: torch.Tensor = self.last(packed).unflatten(1, [self.classes, 2, 2, 2])
        scores = scores.permute(0, 1, 5, 2, 6, 3, 7, 4)
        return scores.reshape(batch, self.classes, 2 * depth, 2 * height, 2 * width)


def pack_head(network: nn.Module) -> bool:
    """Give a UNet with few classes a `_PackedHead`."""
    if type(network) is not UNet or network.dimensions != 3 or network.num_res_units == 0:
        return False
    kernels = (network.kernel_size, network.up_kernel_size, network.strides[0])
    if kernels != (3, 3, 2) or network.out_channels > _MAX_NARROW_CHANNELS:
        return False
    up, last = (network.model.get_submodule(n) for n in ("2.0.conv", "2.1.conv.unit0.conv"))
    adn = network.model.get_submodule("2.0.adn")
    if list(adn.parameters()) or hasattr(adn, "N"):
        return False
    assert isinstance(up, nn.ConvTranspose3d) and isinstance(last, nn.Conv3d)
    network.model[2] = _PackedHead(up, adn, last)  # type: ignore[operator]
    return True


def channels_last(network: nn.Module) -> bool:
    """Store the convolutions' weights in the layout that has the fastest kernels."""

    def per_window(layer: nn.Module) -> bool:
        instance = type(layer) is nn.InstanceNorm3d and not layer.track_running_stats
        return instance or type(layer) is nn.GroupNorm

    modules = list(network.modules())
    norms = (m for m in modules if isinstance(m, nn.InstanceNorm3d | nn.LayerNorm | nn.GroupNorm))
    convolutions = [m for m in modules if isinstance(m, nn.Conv3d | nn.ConvTranspose3d)]
    if not (convolutions and all(map(per_window, norms))):  # other norms cannot take this layout
        return False
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.to(memory_format=torch.channels_last_3d)
    _replace(network, per_window, WindowNorm)
    return True


def planar_head(network: nn.Module) -> bool:
    """Have the last layer of a network that normalises each window give its scores by class."""
    *layers, last = network.modules()
    normalises = any(isinstance(layer, WindowNorm) for layer in layers)
    return (
        normalises and PlanarHead.suits(last) and _replace(network, lambda m: m is last, PlanarHead)
    )


REWRITES = (
    fold_batch_norm,
    drop_biases,
    work_in_place,
    pack_head,
    channels_last,
    planar_head,
)
