"""Faster layers for networks that normalise each window, all in the channels-last layout.

On a `meta` tensor, each runs the plain operator that it replaces, for the native form to trace.
"""

import torch
import torch.nn.functional as F
from torch import nn


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _normalised(
    x: torch.Tensor, groups: int, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    if x.dim() != 5 or x.is_meta:
        return torch.group_norm(x, groups, weight, bias, eps)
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
def _by_class(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    if x.is_meta:
        return F.conv3d(x, weight[0, :, :, None, None, None], bias[:, 0])
    scores = torch.baddbmm(bias, weight.expand(x.size(0), -1, -1), x.flatten(2))
    return scores.view(x.size(0), -1, x.size(2), x.size(3), x.size(4))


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
        scores: torch.Tensor = _by_class(x, self.weight, self.bias)
        return scores
