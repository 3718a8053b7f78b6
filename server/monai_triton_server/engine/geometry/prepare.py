"""From the scan to the network's input, and the way back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd

from monai_triton_server.engine.geometry.resample import picked, resample, resampled_copy
from monai_triton_server.plan import sampling
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops import Op
from monai_triton_server.plan.ops.base import Geometric
from monai_triton_server.plan.ops.exact_resampling import resample_as_monai
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, MonaiStep, plain
from monai_triton_server.plan.sampling import Move
from monai_triton_server.plan.stored import SpecError


def on_grid(values: torch.Tensor, grid: Grid) -> MetaTensor:
    """Return the values with the grid's affine, as a stock step takes them."""
    return MetaTensor(values, affine=torch.tensor(grid.affine))


def grid_of(values: MetaTensor) -> Grid:
    """Return the grid on which a stock step has left its result."""
    return Grid(tuple(values.shape[1:]), values.affine.numpy())


def require_grid(found: Grid, wanted: Grid) -> None:
    """Raise unless the grids match. MONAI only warns when it skips an inversion."""
    if not wanted.matches(found):
        raise SpecError("the post-transforms do not bring the mask back to the scan's grid")


@dataclass(frozen=True)
class _StockMove:
    """A stock step that gave the image another grid, and what MONAI recorded of that."""

    step: MonaiStep
    record: MetaTensor  # without voxels

    def undo(self, values: torch.Tensor, *, nearest: bool) -> MetaTensor:
        chain, data = Compose([self.step.transform]), {IMAGE_KEY: self.record}
        invert = Invertd(PRED_KEY, chain, IMAGE_KEY, nearest_interp=nearest, device=values.device)
        undone: MetaTensor = self.step(data | {PRED_KEY: MetaTensor(values)}, invert)[PRED_KEY]
        return undone


class PreparedImage:
    """A scan on its way to the network. Moves are queued, and sampled as one when voxels are needed."""

    def __init__(self, scan: torch.Tensor, grid: Grid) -> None:
        self.scan_grid = self.grid = grid
        self._scan = self._image = scan
        self._way: list[Move | _StockMove] = []
        self._waiting: list[Move] = []
        self._other_keys: dict[str, object] = {}  # what stock steps leave for later ones

    @property
    def image(self) -> torch.Tensor:
        """The voxels on `grid`, as float32. They are never the caller's tensor, as ops work in place."""
        if self._waiting:
            self._image = resampled_copy(self._image, sampling.there(self._waiting))
            self._waiting = []
        elif self._image is self._scan:
            self._image = self._scan.clone()
        return self._image

    def apply(self, op: Op) -> None:
        """Apply one op to the image, and remember any move for the way back."""
        action = op.move(self.grid, lambda: self.image) if isinstance(op, Geometric) else op
        if isinstance(action, Move):
            assert isinstance(op, Geometric)
            self._move(op, action)
        elif isinstance(action, MonaiStep):
            data = action(self._other_keys | {IMAGE_KEY: on_grid(self.image, self.grid)})
            image, self._other_keys = data.pop(IMAGE_KEY), data
            if action.moves_voxels or not self.grid.matches(grid_of(image)):
                record = MetaTensor(torch.empty(0)).copy_meta_from(image)
                self._way.append(_StockMove(action, record))
                self.grid = grid_of(image)
            self._image = plain(image).float()
        else:
            self._image = action(self.image)

    def _move(self, op: Geometric, move: Move) -> None:
        if move.target is move.source:
            return
        following = op.then(move, lambda: self.image)
        self._way.append(move)
        if move.carry:
            self._image = move.carry(self.image)
        else:
            self._waiting.append(move)
        self.grid = move.target
        if following:
            self._image = following(self.image)

    @property
    def _own_moves(self) -> list[Move] | None:
        """All the moves so far, or None if a stock step has moved voxels."""
        moves = [move for move in self._way if isinstance(move, Move)]
        return None if len(moves) < len(self._way) else moves or [Move(self.grid, self.grid)]

    def restore_labels(self, labels: torch.Tensor) -> torch.Tensor:
        """Return labels on the scan's grid, from the nearest voxels and in the labels' own type."""
        if moves := self._own_moves:
            return picked(labels, sampling.back(moves, nearest=True))
        return self.restore(labels, nearest=True)[0].to(labels.dtype).contiguous()

    def linear_way_back(self) -> sampling.Sampling | None:
        """Return one sampling back to the scan's grid, or None if a stock step has moved voxels."""
        return sampling.back(moves, nearest=False) if (moves := self._own_moves) else None

    def restore(self, values: torch.Tensor, *, nearest: bool) -> tuple[torch.Tensor, Grid]:
        """Return scores or labels of the network's grid with all moves undone, and their grid."""
        values, grid = values.float(), Grid(tuple(values.shape[1:]), self.grid.affine)
        for _, neighbours in itertools.groupby(reversed(self._way), lambda m: isinstance(m, Move)):
            moves: list[Move] = []
            for move in neighbours:
                if isinstance(move, Move):
                    moves.insert(0, move)
                else:
                    undone = move.undo(values, nearest=nearest)
                    values, grid = plain(undone).float(), grid_of(undone)
            if moves:
                require_grid(grid, moves[-1].target)
                values = _undo(values, sampling.as_tracked(moves), nearest=nearest)
                grid = moves[0].source
        return values, grid


def _undo(values: torch.Tensor, moves: list[Move], *, nearest: bool) -> torch.Tensor:
    """Undo the moves in one sampling, unless MONAI's own arithmetic has to settle ties."""
    if not (nearest and any(move.has_oblique_ties for move in moves)):
        return resample(values, sampling.back(moves, nearest=nearest))
    for move in reversed(moves):
        if move.interpolates:
            values = resample_as_monai(values, move.target, move.source, mode="nearest")
        else:
            values = resample(values, move.back(nearest=True))
    return values


def prepare(ops: Sequence[Op], scan: torch.Tensor, grid: Grid) -> PreparedImage | None:
    """Return the scan after all the ops, or None if a crop leaves nothing, as of a scan of air."""
    prepared = PreparedImage(scan, grid)
    for op in ops:
        prepared.apply(op)
        if 0 in prepared.grid.shape:
            return None
    return prepared if prepared.image.numel() else None
