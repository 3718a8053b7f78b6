"""Parts of a mask that are small enough for the cache, each with the scores that decide it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.plan.sampling import Taps

_INNERMOST_LONGER = 8  # times the other sides, since sampling works on whole lines
# Scores that are further apart than this stay apart in half precision.
_TIE_SHARE, _TIE_LEAST = 2.0**-8, 2.0**-20


@dataclass(frozen=True)
class Tile:
    """A view of a mask, and the scores that its `taps` read. Both have the mask's axis order."""

    labels: torch.Tensor
    scores: torch.Tensor
    taps: tuple[Taps, ...]
    classes: torch.Tensor | None = None  # of `scores`; None: all
    may_win: torch.Tensor | None = None  # for each score: whether its class may win near it

    def halves(self) -> Iterator["Tile"]:
        """Yield the two halves of a tile that has more than one voxel."""
        sides = np.subtract(self.labels.shape, 1) / (1, 1, _INNERMOST_LONGER)
        axis = int(sides.argmax())
        size, before = self.labels.shape[axis], (slice(None),) * axis
        for rows in (slice(0, size // 2), slice(size // 2, size)):
            some, read = self.taps[axis].rows(rows)
            box = (slice(None), *before, read)
            taps = (*self.taps[:axis], some, *self.taps[axis + 1 :])
            may_win = None if self.may_win is None else self.may_win[box]
            yield Tile(self.labels[(*before, rows)], self.scores[box], taps, self.classes, may_win)

    def with_contenders(self) -> "Tile":
        """Return the tile with a note of where each class may have the highest score.

        A voxel's score lies between those of its neighbours. So its highest score is at least the
        `floor`, which one class has at all of them, and a class that is lower at all of them loses.
        """
        reaches = [int(np.ptp(taps.indices, axis=1).max()) for taps in self.taps]
        floor = _lowest_nearby(self.scores, reaches).amax(0, keepdim=True)
        padding = [reach for reach in reversed(reaches) for _ in range(2)]
        floor = _lowest_nearby(F.pad(floor, padding, value=math.inf), reaches)
        floor = floor - floor.abs() * _TIE_SHARE - _TIE_LEAST
        may_win = (self.scores >= floor).view(torch.uint8)
        may_win[0] = 1  # the background also takes what lies outside the network's grid
        return replace(self, classes=torch.arange(len(may_win)), may_win=may_win)

    def without_losers(self) -> "Tile":
        """Return the tile without the classes that are known to win nowhere in it."""
        if self.may_win is None or self.classes is None:
            return self
        kept = self.may_win.amax((1, 2, 3)).nonzero()[:, 0]
        if len(kept) == len(self.classes):
            return self
        whole = self.scores, self.classes, self.may_win
        scores, classes, may_win = (values.index_select(0, kept) for values in whole)
        return Tile(self.labels, scores, self.taps, classes, may_win)


def _lowest_nearby(values: torch.Tensor, reaches: list[int]) -> torch.Tensor:
    """Return the lowest of each value and those within reach behind it. The sides shrink by that."""
    for dim, reach in enumerate(reaches, 1):
        for _ in range(reach):
            size = values.shape[dim] - 1
            values = torch.minimum(values.narrow(dim, 0, size), values.narrow(dim, 1, size))
    return values
