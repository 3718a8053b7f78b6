"""Where the slices of a DICOM series lie, the regular grid that stands for them, and its scan.

The grid's axes are always: along an image row, down an image column, and along the cross product
of those two. Positions are in DICOM's LPS until `affine` turns them into RAS.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import Affine, from_lps
from monai_triton.core.report import ReportWarning, warning
from monai_triton.core.scan import Scan
from monai_triton.formats import itk
from monai_triton.formats.dicom.passes import JITTER_MM, Pass
from monai_triton.formats.dicom.slices import Slice

if TYPE_CHECKING:  # it needs pydicom
    from monai_triton.formats.dicom.source import SourceSeries

_JITTER_VOXELS = 0.1


class Stack:
    """Parallel slices that form one pass, sorted along their normal."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        across, down = np.median([s.orientation for s in slices], axis=0).reshape(2, 3)
        normal = np.cross(across, down)
        if not abs(np.linalg.norm(normal) - 1) < 0.05:
            raise ScanError("ImageOrientationPatient does not hold two perpendicular directions")
        # Rounded cosines are not quite perpendicular, and ITK refuses what is not.
        axes = np.array([across, np.cross(normal, across), normal])
        self.axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        whole = Pass(slices, self.axes[2])
        if not (single := len(whole) == 1):
            whole.check()
        self.slices, self._even, self._steps_mm = whole.slices, single or whole.even, whole.steps_mm
        self._positions_mm = np.array([image.position for image in self.slices])
        self._offsets_mm = (self._positions_mm - self._positions_mm[0]) @ self.axes.T
        self._heights_mm = self._offsets_mm[:, 2]
        self._shifts = self._offsets_mm[:, :2] / slices[0].spacing_mm  # in pixels
        tolerance = np.maximum(_JITTER_VOXELS, JITTER_MM / np.array(self.slices[0].spacing_mm))
        self._upright = bool((np.abs(self._shifts) <= tolerance).all())
        self.regular = self._even and self._upright  # the slices are the grid's planes as they are
        self.size = (*self.slices[0].size, len(self.slices))  # in columns, rows and slices

        # The grid's first voxel, in the first slice's pixels.
        lowest = np.zeros(2) if self._upright else self._shifts.min(0) + 1e-3
        self._corner = np.floor(lowest).astype(int)
        self.affine = self._affine_along(self.axes)
        # ITK mends rounded cosines in the first direction, and not in the second.
        down, normal = down / np.linalg.norm(down), self.axes[2]
        self.itk_affine = self._affine_along(np.array([np.cross(down, normal), down, normal]))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The grid's size, which holds every slice however it is shifted."""
        reach = 0 if self._upright else np.ceil(self._shifts.max(0) - 1e-3).astype(int)
        planes = len(self.slices)
        if not self._even:
            finest_mm = max(self._steps_mm.min(), np.median(self._steps_mm) / 3)
            planes = round(self._heights_mm[-1] / finest_mm) + 1
        return (*(int(n) for n in reach - self._corner + self.slices[0].size), planes)

    @property
    def step_mm(self) -> float:
        """The distance between the grid's planes. For a single slice, its thickness."""
        if len(self.slices) == 1:
            return self.slices[0].thickness_mm or 1.0
        return float(self._heights_mm[-1]) / (self.shape[2] - 1)

    def _affine_along(self, axes: NDArray[np.float64]) -> Affine:
        steps = axes * np.array([*self.slices[0].spacing_mm, self.step_mm])[:, None]
        return from_lps(steps, self._positions_mm[0] + self._corner @ steps[:2])

    @cached_property
    def corners_mm(self) -> NDArray[np.float64]:
        """Each slice's first pixel, in LPS. In a regular stack, without the headers' rounding."""
        if not self.regular:
            return self._positions_mm
        heights_mm = self.step_mm * np.arange(len(self.slices))
        return np.asarray(self._positions_mm[0] + np.outer(heights_mm, self.axes[2]))

    def locate(self, points_mm: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return each LPS point's fractional column, row and slice, also beyond the ends."""
        heights_mm, count = (points_mm - self._positions_mm[0]) @ self.axes[2], len(self.slices)
        first_mm, last_mm = self._steps_mm[[0, -1]] if count > 1 else (self.step_mm,) * 2
        depths = np.interp(heights_mm, self._heights_mm, np.arange(count))
        depths += heights_mm.clip(max=0) / first_mm
        depths += (heights_mm - self._heights_mm[-1]).clip(min=0) / last_mm
        corners_mm = self.corners_mm[np.rint(depths).astype(int).clip(0, count - 1)]
        pixels = (points_mm - corners_mm) @ self.axes[:2].T / self.slices[0].spacing_mm
        return np.column_stack([pixels, depths])

    def mask_to_grid(self, inside: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of column, row and slice on the grid's X, Y and Z."""
        return inside if self.regular else self.to_grid(inside.T.astype(np.int8)) > 0

    def warnings(self) -> list[ReportWarning]:
        """Return a warning, with the reason, if the slices have to be resampled."""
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
        """Return pixels of slice, row and column on the grid, each slice where it truly lies."""
        if self.regular:
            return pixels.T
        grid = np.zeros(self.shape[::-1], np.float32)
        outside = max(float(pixels.min()), -1024.0)
        for index, image in enumerate(pixels):
            one_hot = np.zeros(len(pixels))
            one_hot[index] = 1
            planes = np.arange(self.shape[2]) * self.step_mm
            weights = one_hot if self._even else np.interp(planes, self._heights_mm, one_hot)
            placed = _placed(image, self._place(index), self.shape[:2], outside)
            for plane in np.flatnonzero(weights):
                grid[plane] += np.float32(weights[plane]) * placed
        return (np.rint(grid).astype(pixels.dtype) if pixels.dtype.kind == "i" else grid).T

    def to_slices(self, mask: NDArray[Any]) -> NDArray[Any]:
        """Return a mask on the grid as slice, row and column, by nearest voxel."""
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


@dataclass(frozen=True, kw_only=True)
class DicomScan(Scan):
    """A scan with the slices, patient and study to which a SEG or an RTSTRUCT must refer."""

    stack: Stack
    source: "SourceSeries"

    @property
    @override
    def affine_for_model(self) -> Affine:
        """The affine of the NIfTI that SimpleITK makes of the series, so both give one mask."""
        return itk.as_stored_in_nifti(self.stack.itk_affine)


def _placed(
    image: NDArray[Any], at: NDArray[np.float64], size: tuple[int, ...], outside: float
) -> NDArray[Any]:
    """Return the image on a larger plane, with its first pixel at the fractional position `at`."""
    plane = np.zeros((size[1] + 1, size[0] + 1), np.float32)
    above = image.astype(np.float32) - outside
    (x, y), (right, down) = np.floor(at).astype(int), at % 1
    for dx, dy in np.ndindex(2, 2):
        weight = np.float32((right if dx else 1 - right) * (down if dy else 1 - down))
        plane[y + dy : y + dy + len(image), x + dx : x + dx + image.shape[1]] += weight * above
    return plane[:-1, :-1] + outside
