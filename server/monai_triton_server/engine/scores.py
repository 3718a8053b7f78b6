"""A network as a callable, and what its scores say about the run that made them."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from monai_triton.core.errors import ScanError
from monai_triton_server.engine.faults import asks_for_less

Network = Callable[[torch.Tensor], torch.Tensor]  # a batch of inputs to a batch of scores

# A voxel is in doubt when a label wins or loses it by less than so many logits.
DOUBT_LOGITS = 2.0

_SAMPLE, _CACHED_VALUES = 4096, 2**19

_Keep = Callable[[torch.Tensor], torch.Tensor]  # copies scores, and returns the copy


class MirroredNetwork:
    """Averages a network's scores over all flips along `axes`, `most` inputs a call."""

    def __init__(self, network: Network, axes: Sequence[int], most: int) -> None:
        self._network, self._axes, self._most = network, axes, most
        dims = [2 + axis for axis in axes]
        self._flips = [s for n in range(len(dims) + 1) for s in itertools.combinations(dims, n)]

    def __call__(self, batch: torch.Tensor, keep: _Keep = torch.Tensor.clone) -> torch.Tensor:
        """Return the mean. It is summed where `keep` has copied the first scores."""
        total: torch.Tensor | None = None
        together = max(self._most // len(batch), 1)
        for first in range(0, len(self._flips), together):
            some = self._flips[first : first + together]
            try:
                scores = self._network(torch.cat([batch.flip(flip) for flip in some]))
            except (MemoryError, RuntimeError) as error:
                if len(some) == 1 or not asks_for_less(error):
                    raise
                break
            for flip, own in zip(some, scores.split(len(batch)), strict=True):
                total = keep(own) if total is None else _add_flipped(total, own, flip)
            del scores, own  # so that the network's buffer is free before the next call needs one
        else:
            assert total is not None
            return total.div_(len(self._flips))
        return MirroredNetwork(self._network, self._axes, 1)(batch, keep)


def _add_flipped(total: torch.Tensor, scores: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """A flip is a copy, so the CPU takes a few classes at a time, for which it needs no new memory."""
    classes = max(_CACHED_VALUES // scores[:, 0].numel(), 1) if scores.is_cpu else scores.shape[1]
    for sums, some in zip(total.split(classes, 1), scores.split(classes, 1), strict=True):
        sums.add_(some.flip(dims))
    return total


def mirrored(network: Network, axes: Sequence[int], most: int) -> Network:
    """Return the network with its flips, if it has any."""
    return MirroredNetwork(network, axes, most) if axes else network


def averaged(folds: Sequence[Network], shares: Sequence[float] | None = None) -> Network:
    """Return a network that gives the folds' mean score."""

    def mean(batch: torch.Tensor) -> torch.Tensor:
        first, *others = shares or [1 / len(folds)] * len(folds)
        total = folds[0](batch) * first
        for fold, share in zip(folds[1:], others, strict=True):
            total.add_(fold(batch), alpha=share)
        return total

    return mean if len(folds) > 1 else folds[0]


def side_by_side(folds: Sequence[Network]) -> Network:
    """Return a network that gives all the folds' scores, one fold's classes after another's."""

    def joined(batch: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor | None = None

        def keep(number: int, own: torch.Tensor) -> torch.Tensor:
            nonlocal scores
            if scores is None:
                scores = own.new_empty((len(own), len(folds), *own.shape[1:]))
            return scores[:, number].copy_(own)

        for number, fold in enumerate(folds):
            if isinstance(fold, MirroredNetwork):
                fold(batch, functools.partial(keep, number))
            else:
                keep(number, fold(batch))
        assert scores is not None
        return scores.flatten(1, 2)

    return joined if len(folds) > 1 else folds[0]


def on_slices(network: Network, axis: int | None) -> Network:
    """Wrap a 2-D network for windows that are one voxel deep along `axis`, if there is one."""
    if axis is None:
        return network
    return lambda batch: network(batch.squeeze(2 + axis)).unsqueeze(2 + axis)


class FiniteNetwork:
    """Watches a network's scores: an argmax or a threshold would read NaN as background."""

    def __init__(self, network: Network, highest: float | None = None) -> None:
        """A score above `highest` would overflow later, and counts as infinite."""
        self._network, self._highest = network, highest
        self._sums: list[torch.Tensor] = []

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        """Return the network's scores, unchanged."""
        scores = self._network(batch)
        if self._highest:
            lowest, highest = torch.aminmax(scores)  # NaN if any score is
            self._sums.append(lowest + highest.masked_fill(highest > self._highest, torch.inf))
        else:
            self._sums.append(scores.sum())  # finite only if every score is
        return scores

    def check(self) -> None:
        """Raise if any score so far was not finite. Waits for the device once."""
        if self._sums:
            require_finite(torch.stack(self._sums))


def require_finite(scores: torch.Tensor) -> None:
    """Refuse scores that hold NaN or infinity."""
    if not scores.isfinite().all():
        raise ScanError(
            "the network's scores are NaN or infinite, so there is no result: its weights are "
            "damaged, half precision has overflowed, or this image's values are far outside what "
            "it was trained on",
            "scores_not_finite",
        )


def best_label_score(scores: torch.Tensor) -> torch.Tensor:
    """Return the highest score of any class but the background."""
    return scores[1] if len(scores) == 2 else scores[1:].amax(0)


def came_from_half(scores: torch.Tensor) -> torch.Tensor:
    """Whether float32 scores were float16, which leaves their low bits zero. Does not wait."""
    flat = scores.reshape(-1)
    sample = flat[:: max(len(flat) // _SAMPLE, 1)]
    return (sample == sample.half().float()).all()
