"""A label's entry in a report, made from sums that the server or the client has taken."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from monai_triton.core.card import CardLabel
from monai_triton.core.geometry import Affine, voxel_ml
from monai_triton.core.report import LabelEntry, SegmentationReport
from monai_triton.core.scan import Scan


@dataclass(frozen=True)
class LabelVoxels:
    """The count, bounding box and means of a label's voxels. An empty label has none."""

    count: int
    box: Sequence[slice]  # the smallest box around the voxels
    centre: Sequence[float]  # their mean index
    mean_intensity: float | None


def drop_units(report: SegmentationReport) -> None:
    """Remove the ml and mm from a picture's report. The server took its affine for millimetres."""
    for entry in report["labels"]:
        entry["volume_ml"] = entry["removed_ml"] = entry["centroid_mm"] = entry["extent_mm"] = None
    for finding in report["warnings"]:
        if finding["code"] == "removed_components":
            finding["message"] = re.sub(r"^[\d.]+ ml of", "some of", finding["message"])


def label_entry(
    label: CardLabel,
    voxels: LabelVoxels | None,
    shape: Sequence[int],
    affine: Affine | None,
    removed_ml: float = 0.0,
) -> LabelEntry:
    """Return the measures of a label in a mask of `shape`. Without an affine, none has a unit."""
    entry: LabelEntry = {
        "value": label["value"],
        "name": label["name"],
        "channel": label["channel"],
        "voxels": voxels.count if voxels else 0,
        "volume_ml": None,
        "mean_intensity": None,
        "centroid_mm": None,
        "extent_mm": None,
        "touches_edge": False,
        "removed_ml": None,
    }
    if affine is not None:
        entry["volume_ml"] = round(entry["voxels"] * voxel_ml(affine), 4)
        entry["removed_ml"] = round(removed_ml, 4)
    if voxels is None:
        return entry
    first, stop = np.array([(side.start, side.stop) for side in voxels.box]).T
    entry["touches_edge"] = touches_edge(voxels.box, shape)
    if voxels.mean_intensity is not None:
        entry["mean_intensity"] = round(voxels.mean_intensity, 3)
    if affine is not None:
        entry["centroid_mm"] = apply_affine(affine, voxels.centre).round(3).tolist()
        entry["extent_mm"] = (abs(affine[:3, :3]) @ (stop - first)).round(3).tolist()
    return entry


def touches_edge(box: Sequence[slice], shape: Sequence[int]) -> bool:
    """Return whether a box reaches a side of the scan. A 2-D image has none above or below it."""
    sides = zip(box, shape, strict=True)
    return any(size > 1 and (side.start == 0 or side.stop == size) for side, size in sides)


def voxels_of(label: CardLabel, voxels: NDArray[Any]) -> NDArray[np.intp]:
    """Return a label's flat indices. The transpose has the order in memory, and so is quicker."""
    return np.flatnonzero(label["value"] == voxels[label["channel"]].T)


def measured(label: CardLabel, at: NDArray[np.intp], scan: Scan) -> LabelEntry:
    """Return the measures of a label that lies at these flat indices, as the server gives them."""
    intensities = scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels
    indices, voxels = np.unravel_index(at, scan.shape, order="F"), None
    if len(at):
        box = [slice(axis.min(), axis.max() + 1) for axis in indices]
        mean = float(intensities[indices].mean(dtype=np.float64))
        voxels = LabelVoxels(len(at), box, [axis.mean() for axis in indices], mean)
    return label_entry(label, voxels, scan.shape, None if scan.picture else scan.affine)


def measure_labels(labels: Sequence[CardLabel], mask: NDArray[Any], scan: Scan) -> list[LabelEntry]:
    """Do as `measured` for all of a mask's labels. One pass finds their boxes, to look only there."""
    from scipy import ndimage  # it is slow to import

    intensities, entries = scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels, []
    boxes = [dict(enumerate(ndimage.find_objects(channel.T), 1)) for channel in mask]
    for label in labels:
        voxels = None
        if box := boxes[label["channel"]].get(label["value"]):
            inside = mask[label["channel"]].T[box] == label["value"]
            values, plane = intensities.T[box][inside], inside.sum(0)
            counts = plane.sum(0), plane.sum(1), np.array([*map(np.count_nonzero, inside)])
            sides = zip(box[::-1], counts, strict=True)
            centre = [np.average(np.arange(s.start, s.stop), weights=n) for s, n in sides]
            voxels = LabelVoxels(
                len(values), box[::-1], centre, float(values.mean(dtype=np.float64))
            )
        entries.append(
            label_entry(label, voxels, scan.shape, None if scan.picture else scan.affine)
        )
    return entries
