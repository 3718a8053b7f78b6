"""A mask's file, perhaps as another program saved it, back on its scan's grid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.card import CardLabel
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import same_grid
from monai_triton.core.report import Subset
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.values import values_in
from monai_triton.formats.volumes import read_volume

if TYPE_CHECKING:
    from monai_triton.formats.dicom.reading.drawn import Segments

_MAX_LABEL = 2**16 - 1


@dataclass(frozen=True)
class Mask:
    """A mask on its scan's grid, and what its values mean."""

    voxels: NDArray[Any]  # channel, X, Y, Z
    labels: list[CardLabel]  # the model's, then any that it does not know


def read_mask(
    path: Path,
    scan: Scan,
    labels: Sequence[CardLabel],
    limits: Limits,
    subset: Subset | None = None,
) -> Mask:
    """Where a file names its segments, the names count, since editors number them anew.

    A label that `subset` left out, and that the user has drawn, keeps the model's name and value.
    """
    places = {(label["channel"], label["value"]) for label in labels}  # after an edit, maybe more
    others = subset["left_out"] if subset else []
    left_out = [label for label in others if (label["channel"], label["value"]) not in places]
    channels = subset["mask_channels"] if subset else 1 + max(label["channel"] for label in labels)
    mask = _read(File(path), scan, [*labels, *left_out], channels, limits)
    absent = [each for each in left_out if each["value"] not in mask.voxels[each["channel"]]]
    return Mask(mask.voxels, [label for label in mask.labels if label not in absent])


def read_label(path: Path, scan: Scan, limits: Limits) -> NDArray[np.intp]:
    """The voxels of one label's own file, as flat indices with the first axis fastest."""
    with reading(file := File(path)):
        voxels = onto_grid(_read_volume(file, limits), scan)
        if len(voxels) > 1 or len(values_in(voxels[0])) > 1:
            raise ScanError("it has several labels, and is the file of one", "not_a_mask")
    return np.flatnonzero(voxels[0].T)


def _read_volume(file: File, limits: Limits) -> Scan:
    if (kind := file.kind()) not in VOLUME_FORMATS:
        raise ScanError("the file is empty or damaged", "unreadable")
    return read_volume(file, kind, limits)


def _read(file: File, scan: Scan, labels: list[CardLabel], channels: int, limits: Limits) -> Mask:
    with reading(file):
        if file.kind() == "dicom":
            from monai_triton.formats.dicom.reading.drawn import read_segments

            return _from_segments(read_segments(file, scan), scan, labels, channels)
        stored = _read_volume(file, limits)
        voxels = onto_grid(stored, scan)
        if segments := slicer_segments(stored, voxels):
            return _from_segments(segments, scan, labels, channels)
        if len(voxels) != channels:
            raise ScanError(f"it has {len(voxels)} channel(s), not {channels}", "other_grid")
        known = {(label["channel"], label["value"]) for label in labels}
        new: list[CardLabel] = [
            {"value": value, "name": f"label {value}", "channel": channel}
            for channel, own in enumerate(voxels)
            for value in sorted(values_in(own))
            if (channel, value) not in known
        ]
        return Mask(voxels, [*labels, *new])


def onto_grid(stored: Scan, scan: Scan, *, whole: bool = False) -> NDArray[Any]:
    """Its labels by channel, if it has the scan's voxels in any order or, unless `whole`, a box."""
    assert stored.affine is not None and scan.affine is not None
    voxels = stored.voxels if stored.voxels.ndim == 4 else stored.voxels[None]
    if voxels.dtype.kind != "u" or voxels.itemsize > 2:
        rounded = np.rint(voxels)
        if not (
            np.abs(voxels - rounded).max() < 0.01
            and 0 <= rounded.min() <= rounded.max() <= _MAX_LABEL
        ):
            raise ScanError(
                "its values are not labels, which are whole and not negative", "not_a_mask"
            )
        voxels = rounded
    voxels = voxels.astype(np.uint8 if voxels.max() < 256 else np.uint16, copy=False)
    to_scan = np.rint(np.linalg.inv(scan.affine) @ stored.affine).astype(int)
    steps = to_scan[:3, :3]
    if not (steps @ steps.T == np.eye(3)).all() or not same_grid(
        scan.affine @ to_scan, stored.affine, stored.shape
    ):
        raise ScanError("it does not lie on the scan's grid", "other_grid")
    axes, signs = np.abs(steps).argmax(1), steps.sum(1)
    voxels = np.flip(voxels.transpose(0, *(axes + 1)), tuple(np.flatnonzero(signs < 0) + 1))
    start = to_scan[:3, 3] - (signs < 0) * (np.array(voxels.shape[1:]) - 1)
    if not start.any() and voxels.shape[1:] == scan.shape:
        return voxels
    if whole:
        raise ScanError("it covers another part of the scan's grid", "other_grid")
    low, high = start.clip(0, scan.shape), (start + voxels.shape[1:]).clip(0, scan.shape)
    inside = voxels[(slice(None), *map(slice, (low - start).clip(0), (high - start).clip(0)))]
    if np.count_nonzero(inside) < np.count_nonzero(voxels) or not inside.size:
        raise ScanError("it has labels outside the scan", "other_grid")
    placed = np.zeros((len(voxels), *scan.shape), voxels.dtype, order="F")
    placed[(slice(None), *map(slice, low, high))] = inside
    return placed


def slicer_segments(stored: Scan, voxels: NDArray[Any]) -> "Segments | None":
    """The named segments of a .seg.nrrd, whose `voxels` are those of `onto_grid`."""
    labels = slicer_labels(stored, voxels)
    return ((e["name"], voxels[e["channel"]] == e["value"]) for e in labels) if labels else None


def slicer_labels(stored: Scan, voxels: NDArray[Any]) -> list[CardLabel]:
    """Where those segments are. None, if the file is a plain label map."""
    fields = stored.fields
    prefixes = [key[:-4] for key in fields if re.fullmatch(r"Segment\d+_Name", key)]
    places = [
        (fields[f"{p}Name"], int(fields.get(f"{p}Layer", 0)), int(fields.get(f"{p}LabelValue", 1)))
        for p in prefixes
    ]
    # A program that only passes the names on may have drawn with a value that has none.
    named = {place[1:] for place in places}
    for layer, own in enumerate(voxels if places else ()):
        values = sorted(values_in(own))
        places += [(f"label {v}", layer, v) for v in values if (layer, v) not in named]
    return [CardLabel(value=value, name=name, channel=layer) for name, layer, value in places]


def name_key(name: str) -> tuple[str, ...]:
    """The same for `kidney_left` and `Left kidney`, but not for `ER+` and `ER-`."""
    words = re.findall(r"[^\W_]+(?:[+-](?![^\W_]))?", name.casefold()[:60])  # DICOM cuts long ones
    return tuple(sorted(words)) or (name,)


def _from_segments(
    segments: "Segments", scan: Scan, labels: Sequence[CardLabel], channels: int
) -> Mask:
    labels = list(labels)
    unused: dict[tuple[str, ...], list[CardLabel]] = {}
    for label in labels:
        unused.setdefault(name_key(label["name"]), []).append(label)
    voxels = np.zeros((channels, *scan.shape), np.uint16, order="F")
    for name, inside in segments:
        if namesakes := unused.get(name_key(name)):
            label = namesakes.pop(0) if len(namesakes) > 1 else namesakes[0]
        else:
            value = 1 + max(other["value"] for other in labels)
            labels.append(label := CardLabel(value=value, name=name, channel=0))
        channel = voxels[label["channel"]]
        # Indexing by `inside` itself would cross the order in memory, and take 30 times as long.
        at = np.unravel_index(np.flatnonzero(inside.T), scan.shape, order="F")
        if values_in(channel[at]) - {label["value"]}:
            raise ScanError(
                f"its segment {name!r} overlaps another, which this model's masks cannot hold",
                "not_a_mask",
            )
        channel[at] = label["value"]
    return Mask(voxels.astype(np.uint8) if voxels.max() < 256 else voxels, labels)
