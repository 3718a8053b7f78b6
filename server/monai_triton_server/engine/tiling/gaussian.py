"""nnU-Net's weights for blending, and what its sums in half precision make of them."""

import functools

import numpy as np
import torch

from monai_triton_server.engine.scores import Network

_PEAK, _SIGMA_SHARE = 10, 1 / 8
HIGHEST_IN_HALF = 65504 / _PEAK  # of the scores that can be weighted in half precision
_FINEST_HALF = 2.0**-24  # the step between the smallest numbers of half precision


@functools.lru_cache(maxsize=8)
def gaussian(size: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return a window's weights, with a channel axis. No weight is zero."""
    lines = [np.exp(-(((np.arange(n) - n // 2) / (n * _SIGMA_SHARE)) ** 2) / 2) for n in size]
    weights = (_PEAK * functools.reduce(np.multiply.outer, lines)).astype(np.float16)
    return torch.from_numpy(weights.clip(weights[weights > 0].min())[None]).float().to(device)


def rounded_as_nnunet(fold: Network) -> Network:
    """Wrap a fold to round its scores as nnU-Net's weighted sums in half precision would.

    Towards a window's corners a weighted score keeps few digits. Where no other window overlaps, that
    decides nnU-Net's labels, so it must be repeated for folds that are averaged before the blend.
    """

    def rounded(batch: torch.Tensor) -> torch.Tensor:
        steps = gaussian(tuple(batch.shape[2:]), batch.device) / _FINEST_HALF
        return fold(batch).mul_(steps).round_().div_(steps)

    return rounded
