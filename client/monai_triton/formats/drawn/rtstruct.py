"""The structures of an RTSTRUCT, filled in on the slices of a series."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import Dataset, numbers, sequence, text
from monai_triton.formats.dicom.stack import Stack
from monai_triton.formats.drawn.codes import named
from monai_triton.formats.drawn.regions import Box, DrawnRegion
from monai_triton.formats.drawn.segments import LEAVES_THE_SCAN, DrawnSegment

_XOR = "CLOSEDPLANAR_XOR"
_CLOSED = {"CLOSED_PLANAR", _XOR, "INTERPOLATED_PLANAR"}  # the last is not in the standard
_MIDWAY, _ONE_PLANE = 0.45, 0.1  # in steps from one slice to the next


class _Contour:
    """A closed contour. Its points are a column, a row and a slice of the scan."""

    def __init__(self, points: NDArray[np.float64], exclusive: bool) -> None:
        self.points, self.exclusive = points, exclusive
        self.depth = float(points[:, 2].mean())

    @cached_property
    def area(self) -> float:
        x, y = self.points[:, :2].T
        return abs(float(x @ np.roll(y, 1) - y @ np.roll(x, 1))) / 2

    def region(self, size: Sequence[int]) -> DrawnRegion | None:
        """Return the pixels inside: those with an odd number of edges left of their centre."""
        polygon = self.points[:, :2]
        low, high = np.ceil([polygon.min(0), polygon.max(0)]).clip(0, size[:2]).astype(int)
        (x0, y0), (x1, y1) = (polygon - low).T, np.roll(polygon - low, -1, 0).T
        width, height = high - low
        heights = np.arange(height)[:, None]
        rows, edges = np.nonzero((y0 <= heights) != (y1 <= heights))
        x = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
        crossings = np.zeros((width + 1, height), np.int32)
        np.add.at(crossings, (np.ceil(x).clip(0, width).astype(int), rows), 1)
        return DrawnRegion.of(crossings.cumsum(0)[:-1] % 2 == 1, low.tolist())


def segments(structures: Dataset, stack: Stack, *, of_this_series: bool) -> list[DrawnSegment]:
    """Return a segment for each structure. Raises if they were drawn on thicker slices."""
    if "ROIContourSequence" not in structures:
        raise ScanError("the file is truncated, or has no contours", "unreadable")
    items: dict[int, list[Dataset]] = defaultdict(list)
    coded = {}
    for roi in structures.ROIContourSequence:
        items[roi.ReferencedROINumber] += roi.get("ContourSequence") or []
    for item in structures.get("RTROIObservationsSequence") or []:
        coded[item.get("ReferencedROINumber")] = sequence(item, "RTROIIdentificationCodeSequence")
    found, steps = [], []
    for roi in structures.StructureSetROISequence:
        number, problem = roi.ROINumber, None
        kinds = [text(item, "ContourGeometricType") for item in items[number]]
        closed = [item for item, kind in zip(items[number], kinds, strict=True) if kind in _CLOSED]
        try:
            contours = [contour for item in closed if (contour := _contour(item, stack))]
        except ScanError as error:
            contours, problem = [], ScanError(f"cannot be read: {error}", "not_a_mask")
        if others := sorted({kind or "unstated" for kind in kinds if kind not in _CLOSED}):
            cause = f"has contours of the type {' and '.join(others)}, which enclose no volume"
            problem = ScanError(cause, "not_a_mask")
        steps += np.diff(sorted(contour.depth for contour in contours)).tolist()
        region, empty = cache(partial(_region, contours, stack)), set(kinds) <= {"POINT"}
        segment = DrawnSegment(
            region, empty=empty, problem=problem or _misfit(contours, stack.size)
        )
        found.append(named(segment, text(roi, "ROIName"), int(number), coded.get(number, [])))
    # Contours on every other slice all lie on the scan, and would give half the mask.
    step = min((step for step in steps if step > _ONE_PLANE), default=1)
    if step > 1 + _ONE_PLANE and not of_this_series:
        raise ScanError(
            f"it was drawn on another series, whose slices are {step:.2g} times as thick",
            "other_scan",
        )
    return found


def _contour(item: Dataset, stack: Stack) -> _Contour | None:
    count = text(item, "ContourData").rstrip("\\").count("\\") + 1
    stated = int(item.get("NumberOfContourPoints") or count // 3)
    if not (values := numbers(item, "ContourData", 3 * stated)):
        return None
    points = stack.locate(np.reshape(values, (-1, 3)))
    return _Contour(points, text(item, "ContourGeometricType") == _XOR)


def _misfit(contours: Sequence[_Contour], size: Sequence[int]) -> ScanError | None:
    """Return the error, if the contours do not lie on the scan's slices or reach outside them.

    A contour may lie off its slice's centre, as long as the next contour lies on the next slice.
    """
    if not contours:
        return None
    depths = np.sort([contour.depth for contour in contours])
    slices = np.rint(depths)
    same = np.diff(slices) == 0
    if (
        any(np.abs(c.points[:, 2] - round(c.depth)).max() > _MIDWAY for c in contours)
        or (np.diff(depths)[same] > _ONE_PLANE / 2).any()
        or (np.diff(slices) != np.rint(np.diff(depths))).any()
    ):
        return ScanError("does not lie on the scan's slices", "other_grid")
    pixels = np.concatenate([contour.points[:, :2] for contour in contours])
    if slices[0] < 0 or slices[-1] >= size[2] or pixels.min() < -1 or (pixels > size[:2]).any():
        return LEAVES_THE_SCAN
    return None


def _region(contours: Sequence[_Contour], stack: Stack) -> DrawnRegion | None:
    voxels, by_slice = np.zeros(stack.size, bool, order="F"), defaultdict(list)
    for contour in contours:
        by_slice[round(contour.depth)].append(contour)
    for index in by_slice.keys() & range(stack.size[2]):
        _fill(voxels[..., index], by_slice[index])
    return DrawnRegion.of(stack.mask_to_grid(voxels))


def _fill(plane: NDArray[np.bool_], contours: Sequence[_Contour]) -> None:
    """Fill a slice. Overlapping contours are joined, and nested ones are holes and islands."""
    ordered = sorted(contours, key=lambda contour: -contour.area)
    filled = [(c.area, region) for c in ordered if (region := c.region(plane.shape))]
    if any(contour.exclusive for contour in contours):
        for _, region in filled:
            plane[region.box] ^= region.inside
        return
    boxes = np.array([_limits(region.box) for _, region in filled])
    is_hole: dict[int, bool] = {}
    solids: dict[int, NDArray[np.bool_]] = {}
    for index, (area, region) in enumerate(filled):
        nearby = np.flatnonzero((boxes[:index] <= boxes[index]).all(1)).tolist()
        around = [n for n in nearby if n in is_hole and filled[n][1].contains(region)]
        if around and np.isclose(filled[around[-1]][0], area):  # it is there twice
            continue
        is_hole[index] = bool(around) and not is_hole[around[-1]]
        if not is_hole[index]:
            solids[index] = region.inside.copy()
            continue
        for n in solids.keys() & around:
            solids[n] &= ~region.within(filled[n][1].box)
    for index, inside in solids.items():
        plane[filled[index][1].box] |= inside


def _limits(box: Box) -> list[int]:
    """Return numbers for a box, none of which exceeds the same number of a box within it."""
    return [limit for side in box for limit in (side.start, -side.stop)]
