"""Where the slices of a DICOM series lie, and the regular grid that stands for them.

The grid's axes are always: along an image row, down an image column, and along the cross product
of those two. Positions are in DICOM's LPS until `affine` turns them into RAS.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.contract import warning
from monai_triton.errors import ScanError
from monai_triton.formats.files import File
from monai_triton.geometry import Affine, from_lps

_SAME_POSITION_MM = 0.01
# Headers round their positions, often to a tenth of a millimetre.
_JITTER_VOXELS, _JITTER_MM = 0.1, 0.11
_GAP_FACTOR = 1.5


@dataclass(frozen=True)
class Slice:
    file: File
    header: Any  # the file's dataset
    frame: int | None  # within a multi-frame file
    position: NDArray[np.float64]
    orientation: NDArray[np.float64]  # the row's direction, then the column's
    spacing_mm: tuple[float, float]  # along a row, then down a column
    size: tuple[int, int]  # likewise
    slope: float
    intercept: float
    number: int | None

    def parallel_to(self, other: "Slice") -> bool:
        return (
            self.size == other.size
            and bool(np.abs(self.orientation - other.orientation).max() < 2e-3)
            and math.dist(self.spacing_mm, other.spacing_mm) < 1e-3
        )


class Stack:
    """Parallel slices, sorted along their normal."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        across, down = slices[0].orientation
        normal = np.cross(across, down)
        if not abs(np.linalg.norm(normal) - 1) < 0.05:
            raise ScanError("ImageOrientationPatient does not hold two perpendicular directions")
        # Rounded cosines are not quite perpendicular, and ITK refuses what is not.
        axes = np.array([across, np.cross(normal, across), normal])
        self._axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        self.slices = sorted(slices, key=lambda s: float(s.position @ normal))
        self._offsets_mm = (
            np.array([s.position - self.slices[0].position for s in self.slices]) @ self._axes.T
        )
        self._heights_mm = self._offsets_mm[:, 2]
        self._shifts = self._offsets_mm[:, :2] / slices[0].spacing_mm  # in pixels
        self._steps_mm = np.diff(self._heights_mm)
        self._check_positions()

    def _named(self, index: int) -> str:
        found = self.slices[index]
        return f"{found.position @ self._axes[2]:.2f} mm ({found.file.location.name})"

    def _check_positions(self) -> None:
        if self._heights_mm[-1] < _SAME_POSITION_MM:
            raise ScanError(
                f"its {len(self.slices)} image(s) lie at one position, so it is not a volume",
                "not_a_volume",
            )
        problems = []
        if repeated := np.flatnonzero(self._steps_mm < _SAME_POSITION_MM).tolist():
            pairs = [
                f"{self._named(i)} and {self.slices[i + 1].file.location.name}" for i in repeated
            ]
            problems.append(f"duplicate slice positions at {_some(pairs)}")
        if gaps := [i for i in range(len(self._steps_mm)) if self._is_gap(i)]:
            spans = [f"{self._named(i)} and {self._named(i + 1)}" for i in gaps]
            problems.append(f"slices are missing (a gap) between {_some(spans)}")
        if problems:
            raise ScanError("; ".join(problems), "slice_positions")

    def _is_gap(self, index: int) -> bool:
        """A long step is the scanner's own if the slices on its sides are numbered in sequence."""
        steps = self._steps_mm
        beside = [
            steps[i]
            for i in (index - 1, index + 1)
            if 0 <= i < len(steps) and steps[i] >= _SAME_POSITION_MM
        ]
        numbers = [s.number for s in self.slices]
        if beside and None not in numbers and _in_order(numbers):
            skipped = abs(numbers[index + 1] - numbers[index]) > 1  # type: ignore[operator]
            return bool(skipped and steps[index] > _GAP_FACTOR * min(beside))
        return len(beside) == 2 and bool(steps[index] > _GAP_FACTOR * max(beside))

    @cached_property
    def _even(self) -> bool:
        step = self._heights_mm[-1] / len(self._steps_mm)
        off_mm = np.abs(self._heights_mm - step * np.arange(len(self.slices))).max()
        return bool(off_mm <= min(_JITTER_MM, 0.2 * step))

    @cached_property
    def _upright(self) -> bool:
        tolerance = np.maximum(_JITTER_VOXELS, _JITTER_MM / np.array(self.slices[0].spacing_mm))
        return bool((np.abs(self._shifts) <= tolerance).all())

    @property
    def regular(self) -> bool:
        """Whether the slices are the grid's planes, with nothing to resample."""
        return self._even and self._upright

    @cached_property
    def _corner(self) -> NDArray[np.int_]:
        """The grid's first voxel, in the first slice's pixels."""
        return (
            np.zeros(2, int) if self._upright else np.floor(self._shifts.min(0) + 1e-3).astype(int)
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        reach = 0 if self._upright else np.ceil(self._shifts.max(0) - 1e-3).astype(int)
        finest_mm = max(self._steps_mm.min(), np.median(self._steps_mm) / 3)
        planes = len(self.slices) if self._even else round(self._heights_mm[-1] / finest_mm) + 1
        return (*(int(n) for n in reach - self._corner + self.slices[0].size), planes)

    @property
    def step_mm(self) -> float:
        return float(self._heights_mm[-1]) / (self.shape[2] - 1)

    @property
    def affine(self) -> Affine:
        steps = self._axes * np.array([*self.slices[0].spacing_mm, self.step_mm])[:, None]
        return from_lps(steps, self.slices[0].position + self._corner @ steps[:2])

    def warnings(self) -> list[dict[str, str]]:
        if self.regular:
            return []
        tilt = math.degrees(math.atan2(math.hypot(*self._offsets_mm[-1, :2]), self._heights_mm[-1]))
        steps = f"steps of {self._steps_mm.min():.2f} to {self._steps_mm.max():.2f} mm"
        causes = [] if self._upright else [f"a gantry tilt of {tilt:.1f} degrees"]
        message = (
            f"the slices have {' and '.join(causes if self._even else [*causes, steps])}, so the scan was "
            "resampled to a regular grid; NIfTI and NRRD masks lie on that grid, with the resampled scan beside them"
        )
        return [warning("resampled_grid", message)]

    def to_grid(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """From slice, row, column to the grid's X, Y, Z, with each slice at its true position."""
        if self.regular:
            return pixels.T
        grid = np.zeros(self.shape[::-1], np.float32)
        outside = max(float(pixels.min()), -1024.0)
        for index, image in enumerate(pixels):
            own = np.zeros(len(pixels))
            own[index] = 1
            planes = np.arange(self.shape[2]) * self.step_mm
            weights = own if self._even else np.interp(planes, self._heights_mm, own)
            placed = _placed(image, self._place(index), self.shape[:2], outside)
            for plane in np.flatnonzero(weights):
                grid[plane] += np.float32(weights[plane]) * placed
        return (np.rint(grid).astype(pixels.dtype) if pixels.dtype.kind == "i" else grid).T

    def to_slices(self, mask: NDArray[Any]) -> NDArray[Any]:
        """From the grid's X, Y, Z to slice, row, column, by nearest voxel."""
        if self.regular:
            return mask.T
        columns, rows = self.slices[0].size
        images = []
        for index, height_mm in enumerate(self._heights_mm):
            x, y = np.rint(self._place(index)).astype(int)
            images.append(mask[x : x + columns, y : y + rows, round(height_mm / self.step_mm)].T)
        return np.stack(images)

    def _place(self, index: int) -> NDArray[np.float64]:
        return np.zeros(2) if self._upright else np.maximum(self._shifts[index] - self._corner, 0)


def _placed(
    image: NDArray[Any], at: NDArray[np.float64], size: tuple[int, ...], outside: float
) -> NDArray[Any]:
    """`image` on a larger plane, with its first pixel at the fractional position `at`."""
    plane = np.zeros((size[1] + 1, size[0] + 1), np.float32)
    above = image.astype(np.float32) - outside
    (x, y), (right, down) = np.floor(at).astype(int), at % 1
    for dx, dy in np.ndindex(2, 2):
        weight = np.float32((right if dx else 1 - right) * (down if dy else 1 - down))
        plane[y + dy : y + dy + len(image), x + dx : x + dx + image.shape[1]] += weight * above
    return plane[:-1, :-1] + outside


def _in_order(numbers: list[Any]) -> bool:
    steps = np.diff(numbers)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _some(items: list[str], most: int = 4) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
