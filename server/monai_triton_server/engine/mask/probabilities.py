"""The probabilities of some labels, on the scan's grid."""

from collections.abc import Sequence

import torch

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.geometry.prepare import Prepared, require_grid
from monai_triton_server.plan.plan import Probabilities
from monai_triton_server.plan.stored import Label

_CHUNK_VALUES = 2**22


class ProbabilityMaps:
    """Add each box of scores as it is final, and then `finish`. Holds only the labels asked for."""

    def __init__(self, how: Probabilities, labels: Sequence[Label], prepared: Prepared) -> None:
        self._how, self._labels, self._prepared = how, labels, prepared
        self._held: torch.Tensor | None = None

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Take the scores of any box of the network's grid."""
        late = self._how.after_restore
        if self._held is None:
            channels = len(scores if late else self._labels)
            self._held = scores.new_empty((channels, *self._prepared.grid.shape))
        if late:
            crop(self._held, box).copy_(scores)
        else:
            self._activate(scores, crop(self._held, box))

    def finish(self) -> torch.Tensor:
        """As float16, with a channel for each label."""
        held, self._held, scan = self._held, None, self._prepared.scan_grid
        assert held is not None
        maps = held.new_empty((len(self._labels), *scan.shape), dtype=torch.float16)
        if self._how.after_restore:
            self._activate(self._restore(held), maps)
            if self._how.zero_outside:
                maps.mul_(self._restore(torch.ones_like(held[:1])) > 0)
        else:
            for target, channel in zip(maps.split(1), held.split(1), strict=True):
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
            for channel, label in zip(maps, self._labels, strict=True):
                first, *others = self._how.classes[label]
                channel.copy_(sum((shares[c] for c in others), shares[first]))
