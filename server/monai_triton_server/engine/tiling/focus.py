"""Focused mode's choice of windows: those that the wanted structures touch, or in doubt all."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton_server.engine.geometry.boxes import crop, grow, maxima
from monai_triton_server.engine.mask.components import components
from monai_triton_server.engine.tiling.label_counts import in_blocks
from monai_triton_server.engine.tiling.windows import Start, Windows
from monai_triton_server.plan.focus import Structure
from monai_triton_server.plan.grid import Grid

# A part is a rival of the largest if, with its doubtful voxels, it has this share of its size.
_RIVAL = 0.1
# A largest part under this share of a window is no larger than the specks that windows leave.
_SPECK = 0.001
# The coarse pass is believed while its Dice with the windows' result is this high,
_AGREEMENT = 0.8
# and, where all parts are kept, while at most this share of the result is new to that pass.
_UNSEEN = 0.0005


def reach(network: Grid, scan: Grid) -> tuple[int, ...]:
    """Return how far apart, on the network's grid, the scores of neighbouring scan voxels lie."""
    steps = np.abs(np.linalg.solve(network.affine, scan.affine)[:3, :3]).sum(1)
    return tuple(math.ceil(step - 1e-3) + 1 for step in steps)


class WindowChoice:
    """Grows the `chosen` windows until no kept part comes within a `block` of any other window.

    A voxel is settled once all of its windows have run. Counts are those of `LabelCounts.counts`.
    """

    def __init__(
        self,
        windows: Windows,
        structures: Sequence[Structure],
        block: Sequence[int],
        coarse: torch.Tensor,
    ) -> None:
        self._windows, self._structures, self._coarse = windows, structures, coarse
        self._boxes = {s: in_blocks(windows.in_image(s), block) for s in windows.starts}
        self.chosen: frozenset[Start] = frozenset()
        self._open = torch.ones_like(coarse[0, 0], dtype=torch.bool)  # the unsettled blocks
        self.widen(torch.zeros_like(coarse), [None] * len(structures))

    @property
    def is_all(self) -> bool:
        """Whether no window is left out."""
        return len(self.chosen) == len(self._boxes)

    def widen(self, exact: torch.Tensor, largest: Sequence[torch.Tensor | int | None]) -> bool:
        """Choose any more windows that the results so far call for, and say if any. Waits for the device."""
        known = torch.where(self._open, torch.maximum(exact, self._coarse), exact)
        assessed = [
            self._assess(n, known[:, n], exact[0, n], size) for n, size in enumerate(largest)
        ]
        kept, lost, wrong = (
            functools.reduce(torch.logical_or, each) for each in zip(*assessed, strict=True)
        )
        kept = kept.view(torch.uint8)  # whose maximum is found far sooner than a boolean's `any`
        touched = maxima(kept, (grow(box, 1, kept.shape) for box in self._boxes.values()))
        *needed, is_lost, is_wrong = torch.cat([touched, lost[None], wrong[None]]).cpu().tolist()
        chosen = self.chosen | frozenset(itertools.compress(self._boxes, needed))
        # The coarse pass is compared with the result only when that is complete.
        if is_lost or (is_wrong and chosen == self.chosen):
            chosen = frozenset(self._boxes)
        grew, self.chosen = chosen != self.chosen, chosen
        self._open.zero_()
        for start in self._boxes.keys() - chosen:
            crop(self._open, self._boxes[start]).fill_(True)
        return grew

    def _assess(
        self,
        number: int,
        known: torch.Tensor,
        exact: torch.Tensor,
        largest: torch.Tensor | int | None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the blocks that matter, whether too little is sure, and whether the coarse pass erred."""
        (labelled, possible), (coarse, hinted) = known, self._coarse[:, number]
        coarse, exact = coarse * ~self._open, exact * ~self._open
        shared = 2 * torch.minimum(coarse, exact).sum()
        wrong = shared <= _AGREEMENT * (coarse.sum() + exact.sum())
        lost = possible.sum() >= 2 * labelled.sum()  # nothing at all, or mostly doubt
        if self._structures[number].largest_of is None:
            near = F.max_pool3d(hinted[None], 3, 1, 1)[0] > 0
            return possible > 0, lost, wrong | ((exact * ~near).sum() > _UNSEEN * exact.sum())
        parts, count = components(possible > 0)
        sizes = [k.new_zeros(count + 1).index_add_(0, parts.flatten(), k.flatten()) for k in known]
        # Blocks join parts that lie close, so the blocks' sum serves only until a part is measured.
        largest = sizes[0].max() if largest is None else largest
        rivals = (sizes[1] >= _RIVAL * largest)[parts] & (possible > 0)
        return rivals, lost | (largest < _SPECK * math.prod(self._windows.size)), wrong

    def left_out(self) -> list[float]:
        """Return each structure's voxels that the coarse pass saw in unsettled blocks. Waits for the device."""
        return (self._coarse[0] * self._open).sum((1, 2, 3)).cpu().tolist()
