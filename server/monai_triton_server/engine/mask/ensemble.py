"""Join an ensemble's folds or members, which run one after another so that they share memory."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.geometry.prepare import PreparedImage
from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.ops.decoding import Activate
from monai_triton_server.plan.ops.ensemble import Vote
from monai_triton_server.plan.plan import Part
from monai_triton_server.plan.sampling import Sampling

_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**21, 2**24
_HIGHEST = torch.finfo(torch.float16).max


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


class MemberScores:
    """The scores of one nnU-Net of an ensemble. Add each final box of them.

    They wait on the network's grid and in half precision, as nnU-Net has them. So the probabilities
    of all classes are never on the scan's grid at once.
    """

    def __init__(self, part: Part, prepared: PreparedImage) -> None:
        back, streamed = prepared.linear_way_back(), part.decode.streamed
        assert back and streamed
        self._back, self._in_half = back, streamed.in_half
        self._activation = Activate(softmax=part.decode.has_argmax)
        # In the scan's axis order, so that a few of the scan's rows read memory that lies together.
        shape = (part.classes, *(prepared.grid.shape[axis] for axis in back.axes))
        self._scores = prepared.image.new_empty(shape, dtype=torch.float16)

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Take the scores of any box of the network's grid."""
        axes = self._back.axes
        own = crop(self._scores, tuple(box[axis] for axis in axes))
        own.copy_(scores.permute(0, *(1 + axis for axis in axes))).clamp_(-_HIGHEST, _HIGHEST)

    def probabilities(self, rows: slice) -> torch.Tensor:
        """Return each class's probability in some rows of the scan. What a crop has cut off has 0."""
        first, *others = self._back.taps
        taps, read = first.rows(rows)
        scores = resample(self._scores[:, read].float(), Sampling((0, 1, 2), (taps, *others)))
        shares = self._activation(scores.half() if self._in_half else scores)
        for dim, along in enumerate((taps, *others), 1):
            if len(outside := np.flatnonzero(~along.weights.any(1))):
                shares.index_fill_(dim, torch.from_numpy(outside).to(shares.device), 0)
        return shares


def mean_slabs(
    members: Sequence[MemberScores], classes: int, scan: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the members' mean probabilities, a few of the scan's rows at a time, after the first row."""
    most = _CHUNK_VALUES if scan.is_cpu else _GPU_CHUNK_VALUES
    step = max(most // (classes * scan[0, 0].numel()), 1)
    for first in range(0, scan.shape[1], step):
        each = (member.probabilities(slice(first, first + step)) for member in members)
        yield first, functools.reduce(torch.Tensor.add_, each).div_(len(members))
