"""A label's separate parts, and their longest axial diameters."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.measuring.runs import AxialGrid, Indices, Runs, firsts, spans

_LATER_ROWS = ((1, 0), (-1, 1), (0, 1), (1, 1))  # the steps in y and z to half of the rows around
_DIRECTIONS = 16
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Parts:
    """A label's runs, part after part. Voxels that share a face, an edge or a corner are of one part."""

    runs: Runs
    numbers: Indices  # of each run's part, from 0

    @classmethod
    def of(cls, runs: Runs, grid: AxialGrid) -> "Parts":
        """Find the parts of a label."""
        from scipy import sparse  # it is slow to import
        from scipy.sparse.csgraph import connected_components

        width, height = grid.shape[0] + 1, grid.shape[1] + 1  # the margins keep the rows apart
        starts = (runs.z * height + runs.y) * width + runs.x
        stops = starts + runs.length
        shifts = np.array([(z * height + y) * width for y, z in _LATER_ROWS])[:, None]
        # For each run and each of those rows, the runs that touch it follow one another.
        low = np.searchsorted(stops, starts + shifts).T.ravel()
        counts = np.searchsorted(starts, stops + shifts, "right").T.ravel() - low
        touched = spans(low, counts).astype(np.int32)
        ends = np.concatenate([[0], counts.cumsum()])[:: len(shifts)].astype(np.int32)
        graph = sparse.csr_array((np.ones(len(touched)), touched, ends), (len(runs),) * 2)
        _, numbers = connected_components(graph, directed=False)
        order = np.argsort(numbers, kind="stable")
        return cls(runs[order], numbers[order].astype(np.intp))

    def __len__(self) -> int:
        return int(self.numbers[-1]) + 1

    def each(self) -> list[Runs]:
        """Return each part's runs."""
        ends = [*firsts(self.numbers), len(self.runs)]
        return [self.runs[a:b] for a, b in pairwise(ends)]

    def diameters_mm(self, grid: AxialGrid) -> NDArray[np.float64]:
        """Return for each part the greatest distance between two of its voxels' centres in a slice.

        Those two are ends of runs, and their line is close to one of a few directions. So along
        that direction they lie nearly as far apart as any two, and only such pairs are compared.
        """
        runs, steps = self.runs, np.linalg.qr(grid.affine[:3, :2])[1]
        x, y = np.column_stack([runs.x, runs.x + runs.length - 1]).ravel(), runs.y.repeat(2)
        u, v = steps[0, 0] * x + steps[0, 1] * y, steps[1, 1] * y  # in mm, within the slice
        # A section is what one part has in one slice.
        starts = 2 * firsts(self.numbers * grid.shape[2] + runs.z)
        sizes, part = np.diff(starts, append=len(u)), self.numbers[starts // 2]
        angles = np.arange(_DIRECTIONS) * math.pi / _DIRECTIONS
        lows, highs = np.empty((2, _DIRECTIONS, len(starts)))
        for index, angle in enumerate(angles):
            along = u * math.cos(angle) + v * math.sin(angle)
            lows[index] = np.minimum.reduceat(along, starts)
            highs[index] = np.maximum.reduceat(along, starts)
        longest = np.maximum.reduceat((highs - lows).max(0), firsts(part))
        needed = longest[part] * math.cos(angles[1] / 2) - _ROUNDING
        for angle, low, high in zip(angles, lows, highs, strict=True):
            if len(wide := np.flatnonzero(high - low >= needed)):
                ends, section = spans(starts[wide], sizes[wide]), wide.repeat(sizes[wide])
                along = u[ends] * math.cos(angle) + v[ends] * math.sin(angle)
                far, near = along >= (low + needed)[section], along <= (high - needed)[section]
                first = np.searchsorted(section[near], section[far])
                counts = np.searchsorted(section[near], section[far], "right") - first
                a, b = ends[far].repeat(counts), ends[near][spans(first, counts)]
                apart = np.sqrt((u[a] - u[b]) ** 2 + (v[a] - v[b]) ** 2)
                np.maximum.at(longest, part[section[far]].repeat(counts), apart)
        return np.asarray(longest)
