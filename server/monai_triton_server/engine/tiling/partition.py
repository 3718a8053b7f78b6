"""An image as its windows' edges cut it: into cells, and those into blocks of a few voxels."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from monai_triton_server.engine.geometry.boxes import Box
from monai_triton_server.engine.tiling.windows import Start, Windows

Cells = NDArray[Any]  # a value for each cell


class Partition:
    """All the voxels of a cell lie in the same windows. A cell is settled once those have all run."""

    def __init__(self, windows: Windows) -> None:
        boxes = {start: windows.in_image(start) for start in windows.starts}
        self.edges = [
            np.unique([(box[axis].start, box[axis].stop) for box in boxes.values()])
            for axis in range(3)
        ]
        self._cells_of = {start: among(self.edges, box) for start, box in boxes.items()}
        self.shape = tuple(len(edges) - 1 for edges in self.edges)

    def block_edges(self, sides: Sequence[int]) -> list[NDArray[np.int64]]:
        """Return the edges of blocks that have at least these sides, unless their cell is thinner."""
        return [
            np.unique(
                np.concatenate(
                    [
                        np.linspace(a, b, max((b - a) // side, 1) + 1).round().astype(np.int64)
                        for a, b in itertools.pairwise(edges)
                    ]
                )
            )
            for edges, side in zip(self.edges, sides, strict=True)
        ]

    def under(self, starts: Iterable[Start]) -> Cells:
        """Return which cells lie in any of these windows."""
        cells = np.zeros(self.shape, bool)
        for start in starts:
            cells[self._cells_of[start]] = True
        return cells

    def settled_by(self, starts: Collection[Start]) -> Cells:
        """Return which cells lie in no other windows than these."""
        return ~self.under(start for start in self._cells_of if start not in starts)

    def over(self, amounts: Cells) -> list[Start]:
        """Return the windows that hold any of the cells' amounts, the fullest first."""
        held = {start: float(amounts[cells].sum()) for start, cells in self._cells_of.items()}
        return sorted((start for start in held if held[start]), key=lambda start: -held[start])

    def box_of(self, cells: Cells) -> Box:
        """Return the smallest box of voxels around some cells."""
        return tuple(
            slice(int(edges[rows.min()]), int(edges[rows.max() + 1]))
            for edges, rows in zip(self.edges, cells.nonzero(), strict=True)
        )

    def within(self, box: Box) -> Cells:
        """Return which cells make up a box."""
        cells = np.zeros(self.shape, bool)
        cells[among(self.edges, box)] = True
        return cells

    def cover(self, box: Box, ran: Iterable[Start]) -> list[Start]:
        """Return few windows that, with those that `ran`, leave no voxel of the box unseen."""
        sides = (
            np.diff(edges.clip(rows.start, rows.stop))
            for edges, rows in zip(self.edges, box, strict=True)
        )
        unseen, cover = np.einsum("i,j,k->ijk", *sides) * ~self.under(ran), []
        sides_of = np.array([[(s.start, s.stop) for s in c] for c in self._cells_of.values()])
        while unseen.any():
            # The first unseen cell is a corner of what is left, so its best window wastes little.
            corner = np.argwhere(unseen)[0]
            holds = ((sides_of[..., 0] <= corner) & (corner < sides_of[..., 1])).all(1)
            holding = itertools.compress(self._cells_of, holds)
            cover.append(max(holding, key=lambda start: unseen[self._cells_of[start]].sum()))
            unseen[self._cells_of[cover[-1]]] = 0
        return cover


def among(edges: Sequence[NDArray[np.int64]], box: Box) -> Box:
    """Return the cells or blocks that make up a box of voxels, whose sides are among their edges."""
    return tuple(
        slice(*map(int, along.searchsorted((rows.start, rows.stop))))
        for along, rows in zip(edges, box, strict=True)
    )


@dataclass(frozen=True)
class BoxWindows(Windows):
    """The windows that reach into a box, as if the box were the image."""

    origin: Start
    whole_axis: int

    @classmethod
    def of(cls, windows: Windows, box: Box) -> "BoxWindows":
        """Keep the windows' order and their axis, on which the rounding of their sums depends."""
        origin, shape = tuple(s.start for s in box), tuple(s.stop - s.start for s in box)
        moved = (
            tuple(a - b for a, b in zip(start, origin, strict=True)) for start in windows.starts
        )
        starts = tuple(
            start
            for start in moved
            if all(-side < a < n for a, side, n in zip(start, windows.size, shape, strict=True))
        )
        return cls(shape, windows.size, starts, windows.tiling, origin, windows.axis)

    @property
    @override
    def axis(self) -> int:
        return self.whole_axis

    def in_whole(self, start: Start) -> Start:
        """Return where a window starts in the whole image."""
        return tuple(a + b for a, b in zip(start, self.origin, strict=True))
