"""Join the folds of an ensemble, which are decoded one after another so that they share memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.ops.decoding import Argmax, PaintRegions
from monai_triton_server.plan.ops.ensemble import Vote

_CHUNK_VALUES = 2**21


def mean_of(folds: Iterator[Mask], shares: Sequence[float]) -> Mask:
    """Return the weighted mean of the folds' values."""
    first = next(folds)
    total = first.values.float().mul_(shares[0])
    for share in shares[1:]:
        total.add_(next(folds).values, alpha=share)
    return Mask(total, first.grid)


def vote_of(folds: Iterator[Mask], vote: Vote, classes: int) -> Mask:
    """Return the label that most folds give each voxel."""
    dtype = torch.int16 if classes > 256 else torch.uint8
    masks = list(map(lambda mask: replace(mask, values=mask.values.to(dtype)), folds))  # noqa: C417  # a loop's variable would hold a fold's floats
    first = masks[0].values
    # MONAI counts with a channel for each class and fold.
    rows = max(_CHUNK_VALUES // (first[0, 0].numel() * classes * len(masks)), 1)
    chunks = zip(*(mask.values.split(rows, 1) for mask in masks), strict=True)
    return Mask(torch.cat([vote(votes).to(dtype) for votes in chunks], 1), masks[0].grid)


def chosen_from(mean: torch.Tensor, choice: Argmax | PaintRegions) -> torch.Tensor:
    """Return the labels of an ensemble's mean probabilities. A region needs over one half."""
    rows = max(_CHUNK_VALUES // mean[:, 0].numel(), 1)
    return torch.cat([choice(chunk - 0.5).to(torch.int16) for chunk in mean.split(rows, 1)], 1)
