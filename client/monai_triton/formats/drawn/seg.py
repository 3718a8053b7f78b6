"""The segments of a DICOM SEG: binary, fractional or a label map."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import LPS_TO_RAS
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.parsing import Dataset, numbers, sequence, text
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.drawn.codes import named
from monai_triton.formats.drawn.regions import DrawnRegion
from monai_triton.formats.drawn.segments import LEAVES_THE_SCAN, DrawnSegment
from monai_triton.formats.labels import values_in

_OFF_VOXELS = 0.3  # headers round their positions
_Frame = tuple[NDArray[np.bool_], list[Dataset]]  # one segment's pixels, and their groups


def segments(seg: Dataset, scan: Scan) -> list[DrawnSegment]:
    """Return the SEG's segments. Raises if any frame lies between the scan's voxels."""
    pixels, shared = _pixels(seg), seg.get("SharedFunctionalGroupsSequence", [])
    groups = [[frame, *shared] for frame in seg.PerFrameFunctionalGroupsSequence]
    if len(groups) != int(seg.get("NumberOfFrames") or 1):
        raise ScanError("the file is damaged: it does not place all its frames", "unreadable")
    if label_map := seg.SegmentationType == "LABELMAP":
        present = [values_in(pixels(index)) for index in range(len(groups))]
    else:
        present = [{_group(g, "SegmentIdentification").ReferencedSegmentNumber} for g in groups]
    full, found = seg.get("MaximumFractionalValue") or 1, []
    is_binary = cache(lambda: all(values_in(pixels(i)) <= {1, full} for i in range(len(groups))))
    for item in (item for item in seg.SegmentSequence if item.SegmentNumber):  # 0: the background
        number = int(item.SegmentNumber)
        indices = [index for index, numbers in enumerate(present) if number in numbers]
        peak = max((int(pixels(index).max()) for index in indices), default=0) if full > 1 else 0
        # Some programs write 1 for a full pixel, whatever maximum they state.
        half = 0 if peak == 1 and is_binary() else full // 2
        planes = (
            (pixels(i) == number if label_map else pixels(i) > half, groups[i]) for i in indices
        )
        segment = _placed([plane for plane in planes if plane[0].any()], scan)
        if 0 < peak <= half:
            cause = f"is fractional, and none of its pixels is over half of {full}"
            segment = DrawnSegment(lambda: None, problem=ScanError(cause, "not_a_mask"))
        coded = sequence(item, "SegmentedPropertyTypeCodeSequence")
        found.append(named(segment, text(item, "SegmentLabel"), number, coded))
    return found


def _pixels(seg: Dataset) -> Callable[[int], NDArray[Any]]:
    """Return a function that unpacks one frame at a time, since a SEG may have thousands."""
    shape, size = (seg.Rows, seg.Columns), seg.Rows * seg.Columns
    syntax = seg.file_meta.TransferSyntaxUID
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


def _in_lps(inside: NDArray[np.bool_], groups: list[Dataset]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the pixels' positions, and the vectors to the next column and to the next row.

    Editors turn and crop frames, so only these millimetres place them.
    """
    cosines = numbers(_group(groups, "PlaneOrientation"), "ImageOrientationPatient", 6)
    spacing_mm = numbers(_group(groups, "PixelMeasures"), "PixelSpacing", 2)
    corner_mm = numbers(_group(groups, "PlanePosition"), "ImagePositionPatient", 3)
    steps_mm = np.array(cosines).reshape(2, 3) * np.array(spacing_mm)[::-1, None]
    rows, columns = np.divmod(np.flatnonzero(inside), inside.shape[1])
    return np.array(corner_mm) + np.column_stack([columns, rows]) @ steps_mm, steps_mm


def _placed(frames: list[_Frame], scan: Scan) -> DrawnSegment:
    """Return the frames as a segment, resampled like the scan if its slices are irregular."""
    assert scan.affine is not None
    stack = scan.stack if isinstance(scan, DicomScan) and not scan.stack.regular else None
    locate = (
        stack.locate if stack else partial(apply_affine, np.linalg.inv(scan.affine) @ LPS_TO_RAS)
    )
    voxels = np.zeros(stack.size if stack else scan.shape, bool, order="F")
    planes, depth, leaves = [], 0.0, False
    for inside, groups in frames:
        points_mm, steps_mm = _in_lps(inside, groups)
        at = locate(points_mm)
        steps = locate(points_mm[0] + steps_mm) - at[0]
        index, across = np.rint(at).astype(int), np.abs(steps).sum(0).argmin()
        same_size = np.allclose(np.sort(np.abs(steps)), (0, 0, 1), atol=0.01)
        if not (same_size and np.abs(at - index).max() < _OFF_VOXELS):
            raise ScanError("it does not lie on the scan's grid", "other_grid")
        planes.append(index[0, across])
        if index.min() < 0 or (index >= voxels.shape).any():
            leaves, index = True, index[((index >= 0) & (index < voxels.shape)).all(1)]
        voxels[tuple(index.T)] = True
        measures = _group(groups, "PixelMeasures")
        stated = (numbers(measures, key, 1) for key in ("SpacingBetweenSlices", "SliceThickness"))
        depth = abs(next((mm[0] for mm in stated if mm), 0)) / voxel_sizes(scan.affine)[across]
    # Planes twice as far apart as the scan's all lie on it, and would give half the mask.
    if depth > 1.5 and np.gcd.reduce(np.diff(planes).astype(int)) > 1:
        raise ScanError("it does not lie on the scan's grid: its slices are thicker", "other_grid")
    region = DrawnRegion.of(stack.mask_to_grid(voxels) if stack else voxels)
    return DrawnSegment(
        lambda: region, empty=not frames, problem=LEAVES_THE_SCAN if leaves else None
    )
