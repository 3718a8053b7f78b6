"""Reads a label map as segments. It may have any voxel order, be cropped, or have layers."""

from functools import cache, partial
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray

from monai_triton.core.contract import format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import is_placeholder, same_grid
from monai_triton.core.scan import Scan
from monai_triton.formats import picture
from monai_triton.formats.drawn import headers
from monai_triton.formats.drawn.regions import DrawnRegion, regions_by_value
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment, leaves_the_scan
from monai_triton.formats.files import File
from monai_triton.formats.values import values_in

_MAX_LABEL = 2**16 - 1


def read(file: File, stored: Scan, scan: Scan, *, trusted: bool) -> Drawing:
    """Split `stored`, which is the volume in `file`, into segments on the scan's grid."""
    labels = _whole_numbers(stored)
    present = [values_in(channel) for channel in labels]
    by_slicer = headers.slicer_names(stored.fields, present)
    names = by_slicer or headers.other_names(file, stored)
    if any(channel not in range(len(present)) for channel, _ in names):
        raise ScanError(f"its header names more layers than its {len(present)}", "not_a_mask")
    voxels, outside = _onto_grid(labels, stored, scan, may_be_moved=trusted or bool(by_slicer))
    binary_layers = len(present) > 1 and all(len(values) < 2 for values in present)
    one_hot = (
        binary_layers and not names and not picture.is_picture(file)
    )  # a picture's are colours
    background = _background(voxels, labels) if one_hot else None
    regions = cache(lambda channel: regions_by_value(voxels[channel]))

    def region(channel: int, value: int) -> DrawnRegion | None:
        return regions(channel).get(value) if value in present[channel] else None

    def number(channel: int, value: int) -> int | None:
        if one_hot:
            return None if channel == background else channel + (background != 0)
        return None if by_slicer or len(present) > 1 else value

    drawn = [(c, v) for c, values in enumerate(present) for v in sorted(values) or [1] * one_hot]
    segments = [
        DrawnSegment(
            partial(region, *place),
            names.get(place),
            number(*place),
            place,
            empty=place[1] not in present[place[0]],
            problem=leaves_the_scan() if place in outside else None,
        )
        for place in dict.fromkeys([*names, *drawn])
    ]
    return Drawing(segments, voxels, background)


def _whole_numbers(stored: Scan) -> NDArray[Any]:
    """Return the voxels as integers, channel first. Raises if the values are not labels."""
    voxels = stored.voxels if stored.voxels.ndim == 4 else stored.voxels[None]
    if voxels.dtype.kind != "u" or voxels.itemsize > 2:
        # A NIfTI that scales integers can only come within half of its step of each label.
        scaled = stored.header is not None and stored.header.get_data_dtype().kind in "iu"
        step = abs(stored.header.get_slope_inter()[0] or 1) if scaled else 1
        rounded = np.rint(voxels) if voxels.dtype.kind == "f" else voxels
        if not (
            np.abs(voxels - rounded).max() < 0.01 + (step / 2 if step < 1 else 0)
            and 0 <= rounded.min() <= rounded.max() <= _MAX_LABEL
        ):
            raise ScanError(
                "its values are not labels, which are whole and not negative", "not_a_mask"
            )
        voxels = rounded
    return np.asarray(voxels.astype(np.uint8 if voxels.max() < 256 else np.uint16, copy=False))


def _onto_grid(
    voxels: NDArray[Any], stored: Scan, scan: Scan, *, may_be_moved: bool
) -> tuple[NDArray[Any], set[headers.Place]]:
    """Return the voxels on the scan's grid, and the labels that reach outside the scan."""
    assert stored.affine is not None and scan.affine is not None
    to_scan = np.rint(np.linalg.inv(scan.affine) @ stored.affine).astype(int)
    steps = to_scan[:3, :3]
    if not (steps @ steps.T == np.eye(3)).all() or not same_grid(
        scan.affine @ to_scan, stored.affine, stored.shape
    ):
        raise _other_grid(stored, scan)
    axes, signs = np.abs(steps).argmax(1), steps.sum(1)
    voxels = np.flip(voxels.transpose(0, *(axes + 1)), tuple(np.flatnonzero(signs < 0) + 1))
    start = to_scan[:3, 3] - (signs < 0) * (np.array(voxels.shape[1:]) - 1)
    same_size = voxels.shape[1:] == scan.shape
    if same_size and not start.any():
        return voxels, set()
    low, high = start.clip(0, scan.shape), (start + voxels.shape[1:]).clip(0, scan.shape)
    # Neither a map of the scan's own size nor one that states no position was cropped from it.
    if (high <= low).any() or (not may_be_moved and (same_size or is_placeholder(stored.affine))):
        raise _other_grid(stored, scan)
    within = (slice(None), *map(slice, low - start, high - start))
    placed = np.zeros((len(voxels), *scan.shape), voxels.dtype, order="F")
    placed[(slice(None), *map(slice, low, high))] = voxels[within]
    beyond = voxels.copy(order="K")
    beyond[within] = 0
    return placed, {(c, value) for c, layer in enumerate(beyond) for value in values_in(layer)}


def _background(voxels: NDArray[Any], stored: NDArray[Any]) -> int | None:
    """Return the background's channel, first or last, if each voxel is in exactly one channel."""
    counts = np.count_nonzero(voxels, axis=0)
    covered = counts.all() or np.count_nonzero(stored, axis=0).all()
    if counts.max() > 1 or not covered:
        return None
    # An organ may fill most of a small image, but it leaves a corner to the background.
    corners = voxels[0][np.ix_(*[(0, -1)] * counts.ndim)]
    is_last = np.count_nonzero(voxels[-1]) > counts.size / 2 and not corners.any()
    return len(voxels) - 1 if is_last else 0


def _other_grid(stored: Scan, scan: Scan) -> ScanError:
    return ScanError(
        f"it does not lie on the scan's grid: it has {_grid_text(stored)}, and the scan has "
        f"{_grid_text(scan)}",
        "other_grid",
    )


def _grid_text(scan: Scan) -> str:
    assert scan.affine is not None
    origin = ", ".join(f"{mm:.1f}" for mm in scan.affine[:3, 3])
    sizes = format_shape(voxel_sizes(scan.affine).round(3))
    return f"{format_shape(scan.shape)} voxels of {sizes} mm from ({origin})"
