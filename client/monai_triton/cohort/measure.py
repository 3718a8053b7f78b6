"""The measures of a mask that the server has not seen, such as one that was edited."""

from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from monai_triton.core.report import Report, cut_by_edge, warning
from monai_triton.core.scan import Scan
from monai_triton.formats.outputs.masks import Mask

# These spoke of the model's mask.
_OF_THE_MASK = ("touches_edge", "empty_mask", "removed_components", "edited")


def measure(mask: Mask, scan: Scan) -> list[Report]:
    """The `labels` of a report."""
    return [_measure(label, mask.voxels[label["channel"]], scan) for label in mask.labels]


def _measure(label: Report, channel: NDArray[Any], scan: Scan) -> Report:
    assert scan.affine is not None
    entry = {key: label[key] for key in ("value", "name", "channel")}
    indices = np.nonzero(label["value"] == channel.T)[::-1]
    count, steps_mm = len(indices[0]), scan.affine[:3, :3]
    entry |= {"voxels": count, "volume_ml": round(count * abs(np.linalg.det(steps_mm)) / 1000, 4)}
    entry |= {"mean_intensity": None, "centroid_mm": None, "extent_mm": None}
    entry |= {"touches_edge": False, "removed_ml": 0.0}
    if count:
        low, high = (np.array([end(axis) for axis in indices]) for end in (np.min, np.max))
        intensities = (scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels)[indices]
        centre = [axis.mean() for axis in indices]
        entry["mean_intensity"] = round(float(intensities.mean(dtype=np.float64)), 3)
        entry["centroid_mm"] = apply_affine(scan.affine, centre).round(3).tolist()
        entry["extent_mm"] = (abs(steps_mm) @ (high - low + 1)).round(3).tolist()
        entry["touches_edge"] = bool((low == 0).any() or (high + 1 == scan.shape).any())
    return entry


def agree(first: list[Report], second: list[Report]) -> bool:
    """Whether two sets of measures are of one mask on one scan, as far as they can tell."""

    def figures(labels: list[Report]) -> list[float]:
        found = [e for e in labels if e["voxels"]]
        return [
            x
            for e in found
            for x in (e["volume_ml"], e["mean_intensity"], *e["centroid_mm"], *e["extent_mm"])
        ]

    counts = [[(e["channel"], e["value"], e["voxels"]) for e in ls] for ls in (first, second)]
    return counts[0] == counts[1] and np.allclose(figures(first), figures(second), 1e-6, 0.0025)


def edited_report(report: Report, labels: list[Report], name: str) -> Report:
    warnings = [entry for entry in report["warnings"] if entry["code"] not in _OF_THE_MASK]
    message = f"{name} was edited; it is kept, and the measures and other formats are made from it"
    warnings.append(warning("edited", message))
    warnings += [cut_by_edge(entry["name"]) for entry in labels if entry["touches_edge"]]
    if not any(entry["voxels"] for entry in labels):
        warnings.append(warning("empty_mask", "the edited mask is empty"))
    return report | {"labels": labels, "warnings": warnings}
