"""The segments of a SEG or an RTSTRUCT, back on the grid of the scan that they were drawn on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import LPS_TO_RAS
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.parsing import Dataset, RawDataElement, numbers, read_dataset, text
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.dicom.stack import Stack
from monai_triton.formats.files import File

Segments = Iterator[tuple[str, NDArray[np.bool_]]]
_OFF_VOXELS = 0.3  # headers round their positions


def read_segments(file: File, scan: Scan) -> Segments:
    """Each segment's name, and which voxels of the scan it holds."""
    dataset = read_dataset(file, pixels=True)
    last = dataset.get_item(max(dataset.keys(), default=0))
    cut = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < 0xFFFFFFFF
    if cut or not text(dataset, "Modality"):
        raise ScanError("the file is truncated", "unreadable")
    modality = text(dataset, "Modality")
    stack = scan.stack if isinstance(scan, DicomScan) else None
    if modality == "SEG" and (stack is None or stack.regular):
        yield from _seg_on_grid(dataset, scan)
        return
    read = {"SEG": _seg_on_slices, "RTSTRUCT": _from_rtstruct}.get(modality)
    if read is None or stack is None:
        raise ScanError("it is neither a SEG nor an RTSTRUCT of this scan", "not_a_mask")
    for name, planes in read(dataset, stack):
        yield name, stack.to_grid(planes.astype(np.int8)) > 0


def _blank(stack: Stack) -> NDArray[np.bool_]:
    return np.zeros((len(stack.slices), *stack.slices[0].size[::-1]), bool)


@dataclass(frozen=True)
class _Frame:
    """One segment's pixels in one plane. Editors turn and crop frames, so only LPS places them."""

    inside: NDArray[np.bool_]
    groups: list[Dataset]

    @property
    def steps_mm(self) -> NDArray[np.float64]:
        """To the next column, and to the next row."""
        cosines = _stated(self.groups, "PlaneOrientation", "ImageOrientationPatient", 6)
        spacing_mm = _stated(self.groups, "PixelMeasures", "PixelSpacing", 2)[::-1]
        return cosines.reshape(2, 3) * spacing_mm[:, None]

    @property
    def points_mm(self) -> NDArray[np.float64]:
        corner_mm = _stated(self.groups, "PlanePosition", "ImagePositionPatient", 3)
        rows, columns = np.divmod(np.flatnonzero(self.inside), self.inside.shape[1])
        return np.asarray(corner_mm + np.column_stack([columns, rows]) @ self.steps_mm)

    @property
    def depth_mm(self) -> float:
        """The step to the next plane, as it is stated; else 0."""
        measures = _group(self.groups, "PixelMeasures")
        stated = (numbers(measures, key, 1) for key in ("SpacingBetweenSlices", "SliceThickness"))
        return abs(next((values[0] for values in stated if values), 0))


def _frames(seg: Dataset) -> Iterator[tuple[str, list[_Frame]]]:
    """Each segment's name, and those of its frames that are not empty."""
    pixels = _pixels(seg)
    shared = seg.SharedFunctionalGroupsSequence
    groups = [[own, *shared] for own in seg.PerFrameFunctionalGroupsSequence]
    if len(groups) != int(seg.get("NumberOfFrames") or 1):
        raise ScanError("the file is damaged: it does not place all its frames", "unreadable")
    half, owners = seg.get("MaximumFractionalValue", 1) // 2, []
    if not (label_map := seg.SegmentationType == "LABELMAP"):
        owners = [_group(own, "SegmentIdentification").ReferencedSegmentNumber for own in groups]
    for segment in (segment for segment in seg.SegmentSequence if segment.SegmentNumber):
        number, frames = segment.SegmentNumber, []  # 0 is a label map's background
        for index, own in enumerate(groups):
            if label_map:
                frames.append(_Frame(pixels(index) == number, own))
            elif owners[index] == number:
                frames.append(_Frame(pixels(index) > half, own))
        yield text(segment, "SegmentLabel"), [frame for frame in frames if frame.inside.any()]


def _pixels(seg: Dataset) -> Callable[[int], NDArray[Any]]:
    """Gives a frame by its index. Bits stay packed until then, since a SEG may have thousands."""
    shape, size, syntax = (
        (seg.Rows, seg.Columns),
        seg.Rows * seg.Columns,
        seg.file_meta.TransferSyntaxUID,
    )
    if seg.BitsAllocated != 1 or syntax.is_encapsulated or not syntax.is_little_endian:
        frames = seg.pixel_array.reshape(-1, *shape)
        return lambda index: frames[index]
    packed = np.frombuffer(seg.PixelData, np.uint8)

    def unpacked(index: int) -> NDArray[Any]:
        byte, bit = divmod(index * size, 8)
        bits = np.unpackbits(packed[byte : byte + size // 8 + 2], bitorder="little")
        return bits[bit : bit + size].reshape(shape)

    return unpacked


def _group(groups: list[Dataset], group: str) -> Dataset:
    holder: Dataset = next(g[f"{group}Sequence"][0] for g in groups if f"{group}Sequence" in g)
    return holder


def _stated(groups: list[Dataset], group: str, keyword: str, count: int) -> NDArray[np.float64]:
    return np.array(numbers(_group(groups, group), keyword, count))


def _seg_on_grid(seg: Dataset, scan: Scan) -> Segments:
    assert scan.affine is not None
    to_index = np.linalg.inv(scan.affine) @ LPS_TO_RAS
    for name, frames in _frames(seg):
        voxels, planes, depth = np.zeros(scan.shape, bool, order="F"), [], 0.0
        for frame in frames:
            at, steps = apply_affine(to_index, frame.points_mm), frame.steps_mm @ to_index[:3, :3].T
            index, across = np.rint(at).astype(int), np.abs(steps).sum(0).argmin()
            same_size = np.allclose(np.sort(np.abs(steps)), (0, 0, 1), atol=0.01)
            within = index.min() >= 0 and (index < scan.shape).all()
            if not (same_size and within and np.abs(at - index).max() < _OFF_VOXELS):
                raise ScanError("it does not lie on the scan's grid", "other_grid")
            voxels[tuple(index.T)] = True
            planes.append(index[0, across])
            depth = frame.depth_mm / voxel_sizes(scan.affine)[across]
        # Planes twice as far apart as the scan's all lie on it, and would give half the mask.
        if depth > 1.5 and np.gcd.reduce(np.diff(planes).astype(int)) > 1:
            raise ScanError(
                "it does not lie on the scan's grid: its slices are thicker", "other_grid"
            )
        yield name, voxels


def _seg_on_slices(seg: Dataset, stack: Stack) -> Segments:
    first = stack.slices[0]
    for name, frames in _frames(seg):
        planes = _blank(stack)
        for frame in frames:
            plane, at = stack.locate(frame.points_mm)
            pixels, spacing_mm = np.rint(at).astype(int), np.linalg.norm(frame.steps_mm, axis=1)
            same_size = np.allclose(sorted(spacing_mm), sorted(first.spacing_mm), rtol=0.01)
            within = pixels.min() >= 0 and (pixels < first.size).all()
            if not (same_size and within and np.abs(at - pixels).max() < _OFF_VOXELS):
                raise ScanError("it does not lie on the scan's grid", "other_grid")
            planes[plane, pixels[:, 1], pixels[:, 0]] = True
        yield name, planes


def _from_rtstruct(structures: Dataset, stack: Stack) -> Segments:
    if "RTROIObservationsSequence" not in structures:  # it follows the contours
        raise ScanError("the file is truncated", "unreadable")
    names = {roi.ROINumber: text(roi, "ROIName") for roi in structures.StructureSetROISequence}
    for roi in structures.ROIContourSequence:
        planes = _blank(stack)
        for contour in roi.get("ContourSequence", []):
            if text(contour, "ContourGeometricType").startswith("CLOSED"):
                count = 3 * int(contour.NumberOfContourPoints)
                plane, polygon = stack.locate(
                    np.reshape(numbers(contour, "ContourData", count) or (), (-1, 3))
                )
                planes[plane] ^= _inside(polygon, planes.shape[1:])  # a contour within is a hole
        yield names[roi.ReferencedROINumber], planes


def _inside(polygon: NDArray[np.float64], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """The pixels whose centre has an odd number of the polygon's edges to its left."""
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, 0).T
    top, bottom = np.ceil([y0.min(), y0.max()]).astype(int).clip(0, shape[0])
    heights = np.arange(top, bottom)[:, None]
    rows, edges = np.nonzero((y0 <= heights) != (y1 <= heights))
    x = x0[edges] + (top + rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    crossings = np.zeros((len(heights), shape[1] + 1), np.int32)
    np.add.at(crossings, (rows, np.ceil(x).astype(int).clip(0, shape[1])), 1)
    inside = np.zeros(shape, bool)
    inside[top:bottom] = crossings.cumsum(1)[:, :-1] & 1
    return inside
