"""The probabilities of some labels, on the scan's grid."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.geometry.prepare import PreparedImage, require_grid
from monai_triton_server.plan.plan import Probabilities

_CHUNK_VALUES = 2**22


class ProbabilityMaps:
    """Collects a map for each of `sums`, which lists the classes whose probabilities add up to it.

    Add each final box of scores, and then `finish`.
    """

    def __init__(
        self, how: Probabilities, sums: Sequence[Sequence[int]], prepared: PreparedImage
    ) -> None:
        self._how, self._sums, self._prepared = how, sums, prepared
        self._scores: torch.Tensor | None = None
        back = prepared.linear_way_back()
        if how.zero_outside and back and back.only_copies:  # so the other classes need not be kept
            self._how = replace(how, after_restore=False)

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Take the scores of any box of the network's grid."""
        late, scores = self._how.after_restore, scores[: self._how.own_classes]
        if self._scores is None:
            channels = len(scores if late else self._sums)
            self._scores = scores.new_empty((channels, *self._prepared.grid.shape))
        if late:
            crop(self._scores, box).copy_(scores)
        else:
            self._activate(scores, crop(self._scores, box))

    def finish(self) -> torch.Tensor:
        """Return the probabilities on the scan's grid, with a channel for each map."""
        scores, self._scores, scan = self._scores, None, self._prepared.scan_grid
        assert scores is not None
        maps = scores.new_empty((len(self._sums), *scan.shape), dtype=torch.float16)
        if self._how.after_restore:
            self._activate(self._restore(scores), maps)
            if self._how.zero_outside:
                maps.mul_(self._restore(torch.ones_like(scores[:1])) > 0)
        else:
            for target, channel in zip(maps.split(1), scores.split(1), strict=True):
                target.copy_(self._restore(channel))
        return maps.clamp_(0, 1)

    def _restore(self, values: torch.Tensor) -> torch.Tensor:
        values, grid = self._prepared.restore(values, nearest=self._how.nearest)
        require_grid(grid, self._prepared.scan_grid)
        return values

    def _activate(self, scores: torch.Tensor, target: torch.Tensor) -> None:
        rows, activation = max(_CHUNK_VALUES // scores[:, 0].numel(), 1), self._how.activation
        for part, maps in zip(scores.split(rows, 1), target.split(rows, 1), strict=True):
            shares = activation(part) if activation else part
            for channel, (first, *others) in zip(maps, self._sums, strict=True):
                channel.copy_(sum((shares[c] for c in others), shares[first]))
