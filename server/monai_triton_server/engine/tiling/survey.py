"""Where the wanted structures may lie, by all that the network has shown so far."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.mask.components import components
from monai_triton_server.engine.scores import DOUBT_LOGITS
from monai_triton_server.engine.tiling.blend import importance
from monai_triton_server.engine.tiling.partition import Cells, Partition, among
from monai_triton_server.engine.tiling.windows import Start, Windows
from monai_triton_server.plan.focus import BLOCK_SIDE, Structure

# A part is a rival of the largest if, at its utmost, it has this share of the largest at its least.
_RIVAL = 0.25
# The share of a block that a part is taken to fill, if it passes by the block's middle.
_THIN = 1 / 16

_Rows = NDArray[np.int64]
_Spans = Sequence[tuple[_Rows, _Rows]]  # along each axis, each block's first row and its last


@dataclass(frozen=True)
class Sighting:
    """What is known of one structure. Sizes are in voxels."""

    kept: (
        Cells  # how much of its largest part, or of all parts if all are kept, lies in or by a cell
    )
    rivals: Cells  # the same of the parts that may prove the largest, if only that is kept
    size: float  # of what is kept
    agreement: float  # the Dice of that with the coarse pass
    missed: float  # the labelled blocks in kept parts of which the coarse pass saw nothing
    runner_up: float  # the size of the second part, if only the largest is kept


class Survey:
    """Sums up, block by block, each structure's lead: by how many logits it wins a voxel.

    A block has four sums over its windows, each of which says something if it is above zero:
    - `high`: one of its voxels may get the label. This says where parts may reach.
    - `near`, `middle`: its middle voxel may get the label, or does. These give fair sizes.
    - `sure`: all its voxels get the label. Where all parts are kept, one voxel is enough.
    """

    def __init__(
        self,
        windows: Windows,
        cells: Partition,
        structures: Sequence[Structure],
        threshold: float | None,
        reach: Sequence[int],
        device: torch.device,
    ) -> None:
        self._windows, self._cells, self._device = windows, cells, device
        self._structures, self._threshold = structures, threshold
        self._edges = cells.block_edges([max(n, BLOCK_SIDE) for n in reach])
        self._voxels = torch.einsum(
            "i,j,k->ijk", *(self._tensor(np.diff(edges)).float() for edges in self._edges)
        ).contiguous()
        pairs = list(zip(cells.edges, self._edges, strict=True))
        self._cell_of = [self._tensor(c.searchsorted(b[:-1], "right") - 1) for c, b in pairs]
        self._near = [
            self._tensor((b[1:] > c[:-1, None] - n) & (b[:-1] < c[1:, None] + n)).float()
            for (c, b), n in zip(pairs, reach, strict=True)
        ]
        self._weights = importance(windows, device)
        self._sums = self._voxels.new_zeros((len(structures), 4, *self._voxels.shape))
        self._coarse: torch.Tensor | None = None  # a block's highest lead, and its middle one
        self.coarse_at_full_scale = False
        self.ran: set[Start] = set()

    @property
    def has_coarse_pass(self) -> bool:
        """Whether a coarse pass stands in for the windows that have not run."""
        return self._coarse is not None

    def forget_coarse_pass(self) -> None:
        """Go by the windows alone from now on."""
        self._coarse = None

    def add_coarse(self, tiles: Windows, start: Start, scores: torch.Tensor) -> None:
        """Read a tile of a pass over the image at any scale."""
        if self._coarse is None:
            self._coarse = torch.full_like(self._sums[:, :2], -DOUBT_LOGITS)
        self.coarse_at_full_scale = tiles.shape == self._windows.shape
        blocks, spans = [], []
        for edges, rows, size in zip(self._edges, tiles.in_image(start), tiles.shape, strict=True):
            scaled = edges * size / edges[-1]
            first, last = np.floor(scaled[:-1]).astype(int), np.ceil(scaled[1:]).astype(int) - 1
            own = slice(int(last.searchsorted(rows.start)), int(first.searchsorted(rows.stop)))
            blocks.append(own)
            first, last = (
                n[own].clip(rows.start, rows.stop - 1) - rows.start for n in (first, last)
            )
            spans.append((first, last))
        leads = self._leads(crop(scores, tiles.in_window(start)))
        for lead, (high, middle) in zip(leads, crop(self._coarse, tuple(blocks)), strict=True):
            high.clamp_(min=self._pooled(lead, spans, torch.maximum))
            middle.clamp_(min=self._middles(lead, spans))

    def add_window(self, start: Start, scores: torch.Tensor) -> None:
        """Read one of exact mode's windows, unless it has been read."""
        if start in self.ran:
            return
        self.ran.add(start)
        part = self._windows.in_window(start)
        blocks, spans = among(self._edges, self._windows.in_image(start)), []
        for edges, rows in zip(self._edges, blocks, strict=True):
            own = edges[rows.start : rows.stop + 1] - edges[rows.start]
            spans.append((own[:-1], own[1:] - 1))
        weights = None if self._weights is None else crop(self._weights[0], part)
        one_bar = self._threshold is not None or len(scores) == 2
        leads, sums = self._leads(crop(scores, part)), crop(self._sums, blocks)
        for structure, lead, (high, near, middle, sure) in zip(
            self._structures, leads, sums, strict=True
        ):
            weighted = lead if weights is None else lead * weights
            middle += self._middles(weighted, spans)
            if structure.largest_of or structure.is_organs:
                join = torch.minimum if structure.largest_of else torch.maximum
                sure += self._pooled(weighted, spans, join)
            # Leads add up as scores do only where one class stands against one bar. Only there can
            # a window refute what another saw, and only a part that would be removed is given up.
            refutes = one_bar and len(structure.classes) == 1 and structure.largest_of
            doubt = DOUBT_LOGITS
            if refutes and weights is not None:
                lead, doubt = weighted.add(weights, alpha=DOUBT_LOGITS), 0
            least = -torch.inf if refutes else 0
            high += (self._pooled(lead, spans, torch.maximum) + doubt).clamp_(min=least)
            near += (self._middles(lead, spans) + doubt).clamp_(min=least)

    def sightings(self) -> list[Sighting]:
        """Return what is known of each structure. Waits for the device once."""
        settled = self._in_blocks(self._cells.settled_by(self.ran))
        rows = [self._assess(n, settled) for n in range(len(self._structures))]
        count = int(np.prod(self._cells.shape))
        return [
            Sighting(
                *row[: 2 * count].reshape(2, *self._cells.shape), *map(float, row[2 * count :])
            )
            for row in torch.stack(rows).cpu().numpy()
        ]

    def voxels_in(self, cells: Cells) -> list[float]:
        """Estimate each structure's voxels in some cells. Waits for the device."""
        inside = self._in_blocks(cells)
        sizes = [(self._labelled(n) * inside).sum() for n in range(len(self._structures))]
        return torch.stack(sizes).cpu().tolist()

    def _labelled(self, number: int) -> torch.Tensor:
        """Estimate the voxels that a structure has in each block."""
        middle = self._sums[number, 2]
        if self._coarse is not None:
            middle = torch.where(middle == 0, self._coarse[number, 1], middle)
        return self._voxels * (middle > 0)

    def _assess(self, number: int, settled: torch.Tensor) -> torch.Tensor:
        """Return the fields of a `Sighting` in one row."""
        high, near, _, sure = self._sums[number]
        labelled = self._labelled(number)
        hinted = coarse = torch.zeros_like(labelled)
        if self._coarse is not None:
            # It counts as one more window until a block is settled, and never against a part.
            hinted, coarse = self._coarse[number, 0] + DOUBT_LOGITS, self._coarse[number, 1]
            high, near = high + hinted * ~settled, near + (coarse + DOUBT_LOGITS) * ~settled
            coarse = self._voxels * (coarse > 0)
        possible = high > 0
        parts, count = components(possible)
        sizes = _sums_by(parts, count, labelled)
        missed = runner_up = sizes[0]  # which is zero
        if self._structures[number].largest_of:
            kept = possible & (parts == sizes.argmax())
            # Blocks join parts that lie close. Blocks that are wholly labelled never do.
            least = _sums_by(*components((sure > 0) & settled), self._voxels).amax()
            utmost = _sums_by(parts, count, self._voxels * torch.where(near > 0, 1, _THIN))
            rivals = possible & (utmost >= _RIVAL * least)[parts]
            runner_up = sizes.topk(min(count + 1, 2)).values[-1]
        else:
            kept, rivals = possible, torch.zeros_like(possible)
            is_new = _sums_by(parts, count, hinted) == 0
            missed = (_sums_by(parts, count, ((sure > 0) & settled).float()) * is_new).sum()
        size = (labelled * kept).sum()
        coarse = coarse * kept
        agreement = 2 * torch.minimum(coarse, labelled).sum() / (coarse.sum() + size).clamp(min=1)
        numbers = torch.stack([size, agreement, missed, runner_up])
        return torch.cat([self._by_cell(kept), self._by_cell(rivals), numbers])

    def _leads(self, scores: torch.Tensor) -> list[torch.Tensor]:
        own = [_best(scores, structure.classes) for structure in self._structures]
        if self._threshold is not None:
            return [best - self._threshold for best in own]
        followed = {c for structure in self._structures for c in structure.classes}
        rest = _best(scores, [c for c in range(len(scores)) if c not in followed])
        return [
            best - functools.reduce(torch.maximum, own[:n] + own[n + 1 :], rest)
            for n, best in enumerate(own)
        ]

    def _pooled(
        self,
        values: torch.Tensor,
        spans: _Spans,
        join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        for axis, (first, last) in enumerate(spans):
            rows = (np.minimum(first + n, last) for n in range((last - first).max() + 1))
            values = functools.reduce(join, [self._rows(values, axis, each) for each in rows])
        return values

    def _middles(self, values: torch.Tensor, spans: _Spans) -> torch.Tensor:
        for axis, (first, last) in enumerate(spans):
            values = self._rows(values, axis, (first + last) // 2)
        return values

    def _rows(self, values: torch.Tensor, axis: int, rows: _Rows) -> torch.Tensor:
        steps = np.diff(rows)
        if len(steps) and 0 < steps.min() == steps.max():  # a view, which costs nothing
            return values[(slice(None),) * axis + (slice(rows[0], rows[-1] + 1, steps[0]),)]
        return values.index_select(axis, self._tensor(rows))

    def _in_blocks(self, cells: Cells) -> torch.Tensor:
        blocks = self._tensor(cells)
        for axis in reversed(range(3)):
            blocks = blocks.index_select(axis, self._cell_of[axis])
        return blocks

    def _by_cell(self, blocks: torch.Tensor) -> torch.Tensor:
        counts = blocks.float()
        for near in self._near:
            counts = torch.tensordot(counts, near, ([0], [1]))
        return counts.flatten()

    def _tensor(self, values: Cells) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)


def _best(scores: torch.Tensor, classes: Sequence[int]) -> torch.Tensor:
    """Return the highest score of some classes. Neighbouring classes are read in one pass."""
    runs = itertools.groupby(enumerate(sorted(classes)), lambda pair: pair[1] - pair[0])
    spans = ([c for _, c in run] for _, run in runs)
    each = (scores[s[0] : s[-1] + 1].amax(0) if s[1:] else scores[s[0]] for s in spans)
    return functools.reduce(torch.maximum, each)


def _sums_by(parts: torch.Tensor, count: int, values: torch.Tensor) -> torch.Tensor:
    """Return the sum of the values in each part, after a zero for all that is in no part."""
    sums = values.new_zeros(count + 1).index_add_(0, parts.flatten(), values.flatten())
    sums[:1].zero_()
    return sums
