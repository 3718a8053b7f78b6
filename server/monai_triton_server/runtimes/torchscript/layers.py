"""Faster layers for networks that normalise each window, all in the channels-last layout."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

# Where Winograd's F(6, 3) samples its polynomials, besides infinity. Small numbers round least.
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _normalised(
    x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    if x.dim() != 5:
        return F.group_norm(x, groups, weight, bias, eps)
    batch, channels, depth, height, width = x.shape
    if x.is_cuda and groups == channels:  # a batch norm of one window, which sums in float32 there
        each = [
            torch.native_batch_norm(one, weight, bias, None, None, True, 0.0, eps)[0]
            for one in x.split(1)
        ]
        return each[0] if batch == 1 else torch.cat(each)
    planes = x.permute(0, 2, 3, 4, 1).reshape(batch, depth, -1)
    # First along the depth alone, so that no running sum gets long enough to lose digits.
    moments = [torch.batch_norm_update_stats(one, None, None, 0.0) for one in planes.unbind()]
    means = torch.stack([moment[0] for moment in moments]).view(batch, -1, channels)
    spreads = torch.stack([moment[1] for moment in moments]).view(batch, -1, channels)
    mean = means.mean(1).view(batch, groups, -1).mean(2).repeat_interleave(channels // groups, 1)
    spread = (spreads + (means - mean[:, None]).square()).mean(1).view(batch, groups, -1).mean(2)
    scale = (spread + eps).rsqrt().repeat_interleave(channels // groups, 1) * weight
    shift = bias - mean * scale
    rows = planes.view(batch, depth * height, width * channels)
    result = torch.addcmul(shift.repeat(1, width)[:, None], rows, scale.repeat(1, width)[:, None])
    return result.view(batch, depth, height, width, channels).permute(0, 4, 1, 2, 3)


class WindowNorm(nn.Module):
    """A group norm, or an instance norm, which has a group for each channel.

    torch's instance norm copies a channels-last input there and back. Its group norm sums one in a
    single run, and loses precision on large windows, which no check on a small one shows.
    """

    def __init__(self, norm: nn.GroupNorm | nn.InstanceNorm3d) -> None:
        super().__init__()
        grouped = isinstance(norm, nn.GroupNorm)
        channels = norm.num_channels if grouped else norm.num_features
        self.groups, self.eps = norm.num_groups if grouped else channels, float(norm.eps)
        weight = torch.ones(channels) if norm.weight is None else norm.weight
        bias = torch.zeros(channels) if norm.bias is None else norm.bias
        self.weight, self.bias = (nn.Parameter(p.detach(), False) for p in (weight, bias))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise each window. The result is channels-last."""
        result: torch.Tensor = _normalised(x, self.groups, self.weight, self.bias, self.eps)
        return result


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _convolved(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    of_input: torch.Tensor,
    of_kernel: torch.Tensor,
    of_products: torch.Tensor,
) -> torch.Tensor:
    batch, channels, depth, height, width = x.shape
    filters = weight.shape[0]
    # So many tiles of six planes at a time: few stay in the cache, but each call has its cost.
    work = height * width * channels * filters
    tiles = min(2 if work > 4_000_000 else 4, (depth + 5) // 6)
    if not x.is_cpu or tiles < 2 or tiles * work < 4_000_000:
        return F.conv3d(x, weight, bias, 1, 1)
    step = 6 * tiles
    spread = of_input[:, :tiles, : step + 2].reshape(8 * tiles, step + 2)
    gather = of_products[:step, :, :tiles].reshape(step, 8 * tiles)
    kernels = of_kernel @ weight.permute(2, 0, 3, 4, 1).reshape(3, -1)
    kernels = kernels.view(8, filters, 3, 3, channels).permute(0, 1, 4, 2, 3)
    planes = x.permute(0, 2, 3, 4, 1).reshape(batch, depth, -1)
    result = x.new_empty([batch, depth, height * width * filters])
    for item in range(batch):
        for first in range(0, depth, step):
            low, high = max(first - 1, 0), min(first + step + 1, depth)
            mixed = spread[:, low - first + 1 : high - first + 1] @ planes[item, low:high]
            mixed = mixed.view(8, tiles, height, width, channels).permute(0, 1, 4, 2, 3)
            # Every plane takes the product at the point 1 exactly once, so that carries the bias.
            products = [
                F.conv2d(mixed[p], kernels[p], bias if p == 1 else None, 1, 1).permute(0, 2, 3, 1)
                for p in range(8)
            ]
            target = result[item, first : first + step]
            target.addmm_(gather[: len(target)], torch.stack(products).view(8 * tiles, -1), beta=0)
    return result.view(batch, depth, height, width, filters).permute(0, 4, 1, 2, 3)


class WinogradConv(nn.Module):
    """A 3 x 3 x 3 convolution that makes six planes from 8 planar convolutions, in place of 18.

    Only on the CPU, and only where a layer is large enough to repay mixing its planes.
    """

    of_input: torch.Tensor
    of_kernel: torch.Tensor
    of_products: torch.Tensor

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

        def sampling(terms: int) -> torch.Tensor:
            finite = np.vander(_POINTS, terms, increasing=True)
            return torch.from_numpy(np.vstack([finite, np.eye(terms)[-1]]))

        of_input, of_products = torch.zeros(8, 4, 26), torch.zeros(24, 8, 4)  # for four tiles
        for tile in range(4):
            of_input[:, tile, 6 * tile : 6 * tile + 8] = sampling(8).inverse().T
            of_products[6 * tile : 6 * tile + 6, :, tile] = sampling(6).T
        self.register_buffer("of_input", of_input)
        self.register_buffer("of_kernel", sampling(3).float())
        self.register_buffer("of_products", of_products)

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        """Whether this can replace the layer. Below 32 channels, mixing costs all that is saved."""
        return (
            type(layer) is nn.Conv3d
            and layer.kernel_size == (3, 3, 3)
            and layer.stride == layer.padding == layer.dilation == (1, 1, 1)
            and (layer.groups, layer.padding_mode) == (1, "zeros")
            and min(layer.in_channels, layer.out_channels) >= 32
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Convolve the windows. The result is channels-last."""
        matrices = (self.of_input, self.of_kernel, self.of_products)
        result: torch.Tensor = _convolved(x, self.weight, self.bias, *matrices)
        return result


class PlanarHead(nn.Module):
    """A last 1 x 1 x 1 convolution as a matrix product, whose scores need no transposing."""

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        bias = (
            torch.zeros(convolution.out_channels) if convolution.bias is None else convolution.bias
        )
        self.weight = nn.Parameter(convolution.weight.detach().flatten(1)[None].contiguous(), False)
        self.bias = nn.Parameter(bias.detach()[:, None], False)

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        """Whether this can replace the layer, and the layer has enough classes to gain by that."""
        return (
            type(layer) is nn.Conv3d
            and layer.kernel_size == layer.stride == (1, 1, 1)
            and (layer.padding, layer.groups) == ((0, 0, 0), 1)
            and layer.out_channels > 4
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the scores, which are contiguous."""
        scores = torch.baddbmm(self.bias, self.weight.expand(x.size(0), -1, -1), x.flatten(2))
        return scores.view(x.size(0), -1, x.size(2), x.size(3), x.size(4))
