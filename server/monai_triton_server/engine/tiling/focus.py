"""Focused mode's choice of windows: follow what is kept, see the rest, and rule out any rival."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from monai_triton_server.engine.tiling.partition import Cells, Partition
from monai_triton_server.engine.tiling.survey import Sighting, Survey
from monai_triton_server.engine.tiling.windows import Start, Windows
from monai_triton_server.plan.focus import BLOCK_SIDE, Structure
from monai_triton_server.plan.grid import Grid

# As shares of a window. A largest part under the first is no larger than the specks that windows
# leave. One under the second may have a larger rival that only the full scale shows.
_SPECK, _SMALL = 0.002, 0.015
# The coarse pass is borne out while its Dice with what is kept is this high.
_AGREEMENT = 0.7
# A fast pass cannot tell which part is the largest if another has this share of its size.
_CLOSE = 0.5


def reach(network: Grid, scan: Grid) -> tuple[int, ...]:
    """Return how far apart, on the network's grid, the scores of neighbouring scan voxels lie."""
    steps = np.abs(np.linalg.solve(network.affine, scan.affine)[:3, :3]).sum(1)
    return tuple(math.ceil(step - 1e-3) + 1 for step in steps)


@dataclass(frozen=True)
class Step:
    """What is to be done next."""

    cells: Cells  # those that the mask needs, as far as is known
    windows: list[Start]  # those to run, the most telling first; none: the cells are settled
    is_cover: bool = False  # the windows only look at what no window has seen
    for_rivals: bool = False  # and that look is only for rivals of parts that are settled


class WindowChoice:
    """Says, each time the survey has learnt more, which windows to run next."""

    def __init__(
        self, windows: Windows, cells: Partition, survey: Survey, structures: Sequence[Structure]
    ) -> None:
        self._cells, self._survey, self._structures = cells, survey, structures
        self._window = math.prod(windows.size)

    def next(self, covering: Callable[[], list[Start]]) -> Step | None:
        """Return the next step, or None if only all the windows will do. Waits for the device.

        `covering` gives the windows that it takes to see the rest of the body.
        """
        survey, sightings = self._survey, self._survey.sightings()
        found = all(map(self._is_found, self._structures, sightings))
        kept = np.sum([sighting.kept for sighting in sightings], 0)
        # Even a poor coarse pass says where to begin, so that is judged by the first windows.
        believed = not survey.ran or all(map(self._bears_out, self._structures, sightings))
        if survey.has_coarse_pass and not (found and believed):
            survey.forget_coarse_pass()
            return self.next(covering)
        if found and (windows := self._to_run(kept)):
            return Step(kept, windows)
        if not survey.has_coarse_pass and (cover := covering()):
            filtered = all(structure.largest_of for structure in self._structures)
            return Step(kept, cover, is_cover=True, for_rivals=found and filtered)
        if not found:
            return None
        needed = kept + np.sum([sighting.rivals for sighting in sightings], 0)
        return Step(needed, self._to_run(needed))

    def _to_run(self, amounts: Cells) -> list[Start]:
        return [start for start in self._cells.over(amounts) if start not in self._survey.ran]

    def _is_found(self, structure: Structure, sighting: Sighting) -> bool:
        may_be_speck = structure.largest_of and self._survey.ran
        speck = max(_SPECK * self._window, 4 * BLOCK_SIDE**3)  # a few blocks measure nothing
        return sighting.size > (speck if may_be_speck else 0)

    def _bears_out(self, structure: Structure, sighting: Sighting) -> bool:
        if structure.largest_of and self._survey.coarse_at_full_scale:
            return True
        if structure.largest_of:
            return sighting.agreement >= _AGREEMENT and sighting.size >= _SMALL * self._window
        return structure.is_organs and sighting.agreement >= _AGREEMENT and not sighting.missed

    def doubt(self) -> str | None:
        """Return why the coarse pass alone may have kept the wrong part. Waits for the device."""
        for sighting in self._survey.sightings():
            if sighting.rivals.any() and sighting.size < _SMALL * self._window:
                return "found only a small part"
            if sighting.runner_up > _CLOSE * sighting.size:
                return "found two parts of about one size"
        return None
