"""Learn what a network can do by running it on random input."""

from collections.abc import Sequence

import torch

from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.stored import Compiled

_LARGEST_STRIDE = 64
_STRIP_LENGTH = 512
_SAMPLE_SCORES = 32
_GPU_TOLERANCE = 2e-2  # a GPU convolves in half precision, or in TensorFloat-32


def noise(*shape: int) -> torch.Tensor:
    """Return random values from 0 to 1, the same in every call."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def attempt(network: Network, batch: torch.Tensor) -> torch.Tensor | None:
    """Return the network's scores, or None if the network cannot take this input."""
    try:
        return network(batch.clone())
    except Exception:
        return None


def agree(found: torch.Tensor | None, expected: torch.Tensor, tolerance: float = 1e-4) -> bool:
    """Whether scores were `found`, and differ by at most `tolerance` times the largest expected."""
    if found is None or found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def tolerance_on(device: torch.device) -> float:
    """Return the tolerance with which scores from this device must `agree` with the original's."""
    return _GPU_TOLERANCE if device.type == "cuda" else 1e-4


def sample_of(scores: torch.Tensor) -> torch.Tensor:
    """Return the largest magnitude among the scores, and some scores from all over."""
    flat = scores.flatten()
    places = torch.arange(_SAMPLE_SCORES) * (len(flat) - 1) // (_SAMPLE_SCORES - 1)
    return torch.cat([flat.abs().max()[None], flat[places.to(flat.device)]]).cpu()


def agree_at_load(found: torch.Tensor, expected: torch.Tensor, compiled: Compiled) -> bool:
    """Whether compiled code gives the scores of another form, or machine, which rounds otherwise."""
    return agree(found, expected, _GPU_TOLERANCE if compiled.gpu_capability else 1e-3)


def gives_recorded_scores(scores: torch.Tensor, compiled: Compiled) -> bool:
    """Whether these `scores`, for one input of `noise`, are what `add` got from the network."""
    return agree_at_load(sample_of(scores), torch.tensor(compiled.sample_scores), compiled)


def small_input(network: Network, shape: Sequence[int]) -> torch.Tensor:
    """Return a batch that the network takes and that is cheap to run; at worst one of `shape`."""
    for side in (32, 64):
        sizes = (min(side * k, n) for k, n in zip((1, 2, 1), shape[1:], strict=False))
        batch = noise(2, shape[0], *sizes)
        if attempt(network, batch) is not None:
            return batch
    return noise(1, *shape)


def find_stride(network: Network, channels: int, side: int) -> int | None:
    """Return the step by which the input may move and grow, with the scores just moving along.

    None if scores depend on voxels far away, as they do with attention or a norm per window:
    such a network gives other answers on a larger input than it was trained to give.
    """
    stride = 1
    for axis in (2, 3, 4):
        strip = noise(1, channels, _STRIP_LENGTH, side, side).transpose(2, axis).contiguous()
        scores = attempt(network, strip)
        if scores is None or not _follows(network, strip, scores, axis, _LARGEST_STRIDE):
            return None
        while stride < _LARGEST_STRIDE and not _follows(network, strip, scores, axis, stride):
            stride *= 2
    while stride <= _LARGEST_STRIDE:
        odd = noise(1, channels, *[(side // stride | 1) * stride] * 3)
        if (scores := attempt(network, odd)) is not None and scores.shape[2:] == odd.shape[2:]:
            return stride
        stride *= 2
    return None


def _follows(
    network: Network, strip: torch.Tensor, scores: torch.Tensor, axis: int, shift: int
) -> bool:
    moved = strip.roll(shift, axis)
    moved.narrow(axis, 0, shift).fill_(4)
    found, middle = attempt(network, moved), _STRIP_LENGTH // 2
    if found is None or found.shape[2:] != strip.shape[2:]:
        return False
    return agree(found.narrow(axis, middle + 16, 32), scores.narrow(axis, middle + 16 - shift, 32))
