"""The segments of a SEG or an RTSTRUCT, back on the grid of the series that they were drawn on."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.parsing import Dataset, RawDataElement, numbers, read_dataset, text
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.dicom.stack import Stack
from monai_triton.formats.files import File

Segments = Iterator[tuple[str, NDArray[np.bool_]]]


def read_segments(file: File, scan: Scan) -> Segments:
    """Each segment's name, and which voxels of the scan it holds."""
    dataset = read_dataset(file, pixels=True)
    last = dataset.get_item(max(dataset.keys(), default=0))
    cut = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < 0xFFFFFFFF
    if cut or not text(dataset, "Modality"):
        raise ScanError("the file is truncated", "unreadable")
    read = {"SEG": _from_seg, "RTSTRUCT": _from_rtstruct}.get(text(dataset, "Modality"))
    if read is None or not isinstance(scan, DicomScan):
        raise ScanError("it is neither a SEG nor an RTSTRUCT of this scan", "not_a_mask")
    for name, planes in read(dataset, scan.stack):
        yield name, scan.stack.to_grid(planes.astype(np.int8)) > 0


def _blank(stack: Stack) -> NDArray[np.bool_]:
    return np.zeros((len(stack.slices), *stack.slices[0].size[::-1]), bool)


def _from_seg(seg: Dataset, stack: Stack) -> Segments:
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    shared = seg.SharedFunctionalGroupsSequence
    groups = [[own, *shared] for own in seg.PerFrameFunctionalGroupsSequence]
    half = seg.get("MaximumFractionalValue", 1) / 2
    for segment in seg.SegmentSequence:
        number, planes = segment.SegmentNumber, _blank(stack)
        for frame, own in zip(frames, groups, strict=True):
            if seg.SegmentationType == "LABELMAP":
                _place(frame == number, own, stack, planes)
            elif _stated(own, "SegmentIdentification", "ReferencedSegmentNumber", 1) == number:
                _place(frame > half, own, stack, planes)
        if number:  # 0 is a label map's background
            yield text(segment, "SegmentLabel"), planes


def _stated(groups: list[Dataset], group: str, keyword: str, count: int) -> NDArray[np.float64]:
    holder = next(item[f"{group}Sequence"][0] for item in groups if f"{group}Sequence" in item)
    return np.array(numbers(holder, keyword, count))


def _place(
    inside: NDArray[np.bool_], groups: list[Dataset], stack: Stack, planes: NDArray[np.bool_]
) -> None:
    """By patient coordinates, since an editor may turn or crop the frames."""
    if not inside.any():
        return
    cosines = _stated(groups, "PlaneOrientation", "ImageOrientationPatient", 6).reshape(2, 3)
    spacing_mm = _stated(groups, "PixelMeasures", "PixelSpacing", 2)[::-1]
    corner_mm = _stated(groups, "PlanePosition", "ImagePositionPatient", 3)
    plane, at = stack.locate(corner_mm + (np.argwhere(inside.T) * spacing_mm) @ cosines)
    pixels, first = np.rint(at).astype(int), stack.slices[0]
    same_size = np.allclose(sorted(spacing_mm), sorted(first.spacing_mm), rtol=0.01)
    within = pixels.min() >= 0 and (pixels < first.size).all()
    if not (same_size and within and np.abs(at - pixels).max() < 0.3):
        raise ScanError("it does not lie on the scan's grid", "other_grid")
    planes[plane, pixels[:, 1], pixels[:, 0]] = True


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
    heights = np.arange(shape[0])[:, None]
    rows, edges = np.nonzero((y0 <= heights) != (y1 <= heights))
    x = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    crossings = np.zeros((shape[0], shape[1] + 1), np.int32)
    np.add.at(crossings, (rows, np.ceil(x).astype(int).clip(0, shape[1])), 1)
    return np.asarray(crossings.cumsum(1)[:, :-1] % 2 == 1)
