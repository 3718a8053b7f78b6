"""Reads a label map as segments. It may have any voxel order, be cropped, or have layers."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any
from xml.etree import ElementTree

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from monai_triton.core.contract import format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import is_placeholder, same_grid
from monai_triton.core.scan import Scan
from monai_triton.formats import picture
from monai_triton.formats.drawn.regions import DrawnRegion, regions_by_value
from monai_triton.formats.drawn.segments import LEAVES_THE_SCAN, Drawing, DrawnSegment
from monai_triton.formats.files import File
from monai_triton.formats.labels import values_in

_Place = tuple[int, int]  # a channel, and a value in it
_Entries = Iterator[tuple[Any, Any, Any]]  # channel, value and name, as they are stated
_MITK = "org.mitk.multilabel.segmentation.labelgroups"
_MAX_LABEL = 2**16 - 1


def read(file: File, stored: Scan, scan: Scan, *, trusted: bool) -> Drawing:
    """Split `stored`, which is the volume in `file`, into segments on the scan's grid."""
    labels = _whole_numbers(stored)
    present = [values_in(channel) for channel in labels]
    try:
        by_slicer = _slicer_names(stored.fields, present)
        names = by_slicer or _other_names(file, stored)
    except (ElementTree.ParseError, AttributeError, LookupError, TypeError, ValueError):
        raise ScanError("the table of labels in its header is malformed", "not_a_mask") from None
    if any(channel not in range(len(present)) for channel, _ in names):
        raise ScanError(f"its header names more layers than its {len(present)}", "not_a_mask")
    voxels, outside = _onto_grid(labels, stored, scan, may_be_moved=trusted or bool(by_slicer))
    binary_layers = len(present) > 1 and all(len(values) < 2 for values in present)
    one_hot = binary_layers and not names and not picture.is_picture(file)  # those have colours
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
            problem=LEAVES_THE_SCAN if place in outside else None,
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
) -> tuple[NDArray[Any], set[_Place]]:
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


def _slicer_names(fields: Mapping[str, str], present: Sequence[set[int]]) -> dict[_Place, str]:
    """Return the names in a .seg.nrrd's header. `present` has the values found in each layer."""
    names: dict[_Place, str] = {}
    numbers = (re.fullmatch(r"Segment(\d+)_Name", key) for key in fields)
    for number in sorted(int(found[1]) for found in numbers if found):
        # Up to Slicer 4.10 no layer is stated, and segment N is layer N.
        layer = int(fields.get(f"Segment{number}_Layer", number if len(present) > 1 else 0))
        values = present[layer] if layer in range(len(present)) else set()
        only = min(values) if len(values) == 1 else 1
        place = layer, int(fields.get(f"Segment{number}_LabelValue", only))
        name = fields[f"Segment{number}_Name"]
        if place in names and place[1] in values:
            raise ScanError(
                f"its header gives {names[place]!r} and {name!r} the same layer and value",
                "not_a_mask",
            )
        names[place] = name
    return {place: name for place, name in names.items() if name and place[1]}


def _other_names(file: File, stored: Scan) -> dict[_Place, str]:
    """Return the names in MITK's NRRD header, or in the last NIfTI extension that has names."""
    tables = [_mitk(stored.fields), *map(_extension, _extensions(file, stored))]
    for entries in reversed(tables):  # a program that adds its own keeps the earlier ones
        names = {(int(c), int(value)): (name or "").strip() for c, value, name in entries}
        if named := {place: name for place, name in names.items() if name and place[1] > 0}:
            return named
    return {}


def _mitk(fields: Mapping[str, str]) -> _Entries:
    for layer, group in enumerate(json.loads(fields.get(_MITK, "[]"))):
        yield from ((layer, label["value"], label["name"]) for label in group["labels"] or ())


def _extensions(file: File, stored: Scan) -> list[bytes]:
    if stored.header is not None:
        with contextlib.suppress(HeaderDataError, ValueError), file.unpacked() as stream:
            header = stored.header.from_fileobj(stream, check=False)
            return [extension.content for extension in header.extensions]
    return []


def _extension(content: bytes) -> _Entries:
    if table := re.search(rb"(?s)<CaretExtension\b.*", content):  # so no entity can be declared
        for volume in ElementTree.fromstring(table[0]).iter("VolumeInformation"):
            for label in volume.iter("Label"):
                yield volume.get("Index", 0), label.get("Key", label.get("Index")), label.text
    else:
        yield from _json(content)


def _json(content: bytes) -> _Entries:
    """Read `labels` as a report lists them, or as an object from values to names or back."""
    try:
        stated = json.loads(content)
        labels = stated.get("labels", stated)
    except (ValueError, AttributeError, RecursionError):
        return
    if isinstance(labels, list):
        entries = (e for e in labels if isinstance(e, dict) and {"value", "name"} <= e.keys())
        yield from ((e.get("channel", 0), e["value"], e["name"]) for e in entries)
    elif isinstance(labels, dict):
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
            yield from ((0, value, name) for value, name in labels.items())
        elif labels is not stated and all(isinstance(value, int) for value in labels.values()):
            yield from ((0, value, name) for name, value in labels.items())
