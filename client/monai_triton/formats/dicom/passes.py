"""Whether parallel slices form one pass through the patient, with nothing missing or repeated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.formats.dicom.slices import Slice, SliceTag

SAME_POSITION_MM = 0.01
JITTER_MM = 0.11  # headers round their positions, often to a tenth of a millimetre
GAP_FACTOR = 1.5
_MAX_STEP_CHANGE = 3.05  # between two stretches of slices that are equally thick


class GapError(ScanError):
    """Slices are missing between others."""


class Pass:
    """Parallel slices, sorted along their normal."""

    def __init__(self, slices: Iterable[Slice], normal: NDArray[np.float64]) -> None:
        slices = list(slices)
        heights_mm = np.array([image.position for image in slices]) @ normal
        order = np.argsort(heights_mm, kind="stable")
        self.slices = [slices[index] for index in order]
        self.heights_mm, self.normal = heights_mm[order], normal
        self.steps_mm = np.diff(self.heights_mm)

    def __len__(self) -> int:
        return len(self.slices)

    @cached_property
    def distinct(self) -> NDArray[np.intp]:
        """The index of the first slice at each position."""
        return np.flatnonzero(np.append(True, self.steps_mm >= SAME_POSITION_MM))

    @property
    def repeats(self) -> bool:
        """Whether two slices lie at one position."""
        return len(self.distinct) < len(self)

    @property
    def step_mm(self) -> float:
        """The median step, or 0 if all slices lie at one position."""
        steps_mm = np.diff(self.heights_mm[self.distinct])
        return float(np.median(steps_mm)) if len(steps_mm) else 0.0

    @cached_property
    def even(self) -> bool:
        """Whether the slices lie at several positions that are equally far apart."""
        return self._is_within(0.2, JITTER_MM)

    def _is_within(self, steps: float, most_mm: float = np.inf) -> bool:
        """Return whether each position is within so many mean steps of an even pass's."""
        heights_mm = self.heights_mm[self.distinct]
        mean_step_mm = float(np.ptp(self.heights_mm)) / max(len(heights_mm) - 1, 1)
        tolerance_mm = min(most_mm, steps * mean_step_mm)
        ideal_mm = np.linspace(heights_mm[0], heights_mm[-1], len(heights_mm))
        return len(heights_mm) > 1 and bool(np.abs(heights_mm - ideal_mm).max() <= tolerance_mm)

    def check(self) -> None:
        """Refuse the slices unless they are one volume, and name those at fault."""
        if len(self.distinct) < 2:
            raise ScanError(
                f"its {len(self)} image(s) lie at one position, so it is not a volume",
                "not_a_volume",
            )
        problems, gaps = [], []
        if repeated := np.flatnonzero(self.steps_mm < SAME_POSITION_MM).tolist():
            pairs = [f"{self._named(i)} and {self.slices[i + 1]}" for i in repeated]
            problems.append(f"duplicate slice positions at {some(pairs)}")
        # Positions that only wobble, or are coarsely rounded, have no slice missing.
        if not self._is_within(0.24):
            stretches = self._stretches()
            if gaps := [self._span(step) for step in self._gaps(stretches)]:
                problems.append(f"slices are missing (a gap) between {some(gaps)}")
            elif odd := [a for a, b in pairwise(stretches) if len(a.steps) == len(b.steps) == 1]:
                spans = some([self._span(stretch.steps[0]) for stretch in odd])
                problems.append(f"the slices do not form one regular pass between {spans}")
        if problems:
            raise (GapError if gaps else ScanError)("; ".join(problems), "slice_positions")

    def _named(self, index: int) -> str:
        return f"{self.heights_mm[index]:.2f} mm ({self.slices[index]})"

    def _span(self, step: int) -> str:
        return " and ".join(self._named(index) for index in self.distinct[step : step + 2])

    def _stretches(self) -> list["_Stretch"]:
        steps_mm = np.diff(self.heights_mm[self.distinct]).tolist()
        starts, total_mm = [0], 0.0
        for index, step_mm in enumerate(steps_mm):
            mean_mm = total_mm / (index - starts[-1]) if index else step_mm
            if abs(step_mm - mean_mm) > np.clip(2 * JITTER_MM, 0.2 * mean_mm, 0.4 * mean_mm):
                starts.append(index)
                total_mm = 0.0
            total_mm += step_mm
        return [
            _Stretch(
                range(start, stop),
                sum(steps_mm[start:stop]) / (stop - start),
                [self.slices[index] for index in self.distinct[start : stop + 1]],
            )
            for start, stop in pairwise([*starts, len(steps_mm)])
        ]

    def _gaps(self, stretches: list["_Stretch"]) -> Iterator[int]:
        """Yield the steps that are too long to be the scanner's own."""
        regular = [s for s in stretches if len(s.steps) > 1]
        regular = regular or [min(stretches, key=lambda s: s.step_mm)]
        starts = np.array([s.steps.start for s in regular])
        skips = self._numbers_skip()
        for stretch in stretches:
            before, after = np.searchsorted(starts, [stretch.steps.start, stretch.steps.stop])
            beside = [*regular[max(before - 1, 0) : before], *regular[after : after + 1]]
            finer = [s for s in beside if stretch.step_mm > GAP_FACTOR * s.step_mm]
            at_end = stretch is stretches[0] or stretch is stretches[-1]
            if finer:
                meant = stretch.is_meant(finer, beside, at_end=at_end)
                yield from (step for step in stretch.steps if skips[step] or not meant)

    def _numbers_skip(self) -> NDArray[np.bool_]:
        """Return for each step whether InstanceNumber shows that a file is missing there."""
        numbers = np.array([self.slices[index].number for index in self.distinct], float)
        steps = np.diff(numbers)  # NaN where there is no number
        in_order = max((steps > 0).mean(), (steps < 0).mean()) >= 0.8
        return np.asarray((np.abs(steps) > 1) & in_order)


@dataclass(frozen=True)
class _Stretch:
    """Neighbouring steps of about one length."""

    steps: range
    step_mm: float
    slices: list[Slice]

    @property
    def thickness_mm(self) -> float:
        return float(np.median([image.thickness_mm or 0 for image in self.slices]))

    def is_meant(self, finer: list["_Stretch"], beside: list["_Stretch"], *, at_end: bool) -> bool:
        """Return whether the scanner itself took longer steps here than in the `finer` ones."""
        if len(self.steps) == 1 and not at_end:
            return len(finer) < len(beside)  # the seam between a fine and a coarse stretch
        thicker = all(self.thickness_mm > other.thickness_mm for other in finer)
        if thicker and self.step_mm <= GAP_FACTOR * self.thickness_mm:
            return True
        if len(finer) > 1 or self.step_mm > _MAX_STEP_CHANGE * finer[0].step_mm:
            return False
        acquisitions = {image.tags.get(SliceTag.ACQUISITION) for image in self.slices}
        others = {image.tags.get(SliceTag.ACQUISITION) for image in finer[0].slices[1:-1]}
        return len(self.steps) > 2 or (len(acquisitions) == 1 and acquisitions.isdisjoint(others))
