"""The warnings of a report: results that are valid, but that a person should look at."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_triton.core.contract import format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import voxel_ml
from monai_triton.core.report import Finding, LabelEntry, cut_by_edge, warning
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Plan

_PLAUSIBLE_SPACING_MM = (0.05, 12.0)
_OTHER_UNIT = 100  # times as large, or as small
_NO_AIR_HU = -300
_ABSURD_HU = 70_000
_BANDS_HU = {
    "padding": (-_ABSURD_HU, -1500),
    "air": (-1150, _NO_AIR_HU),
    "tissue": (-200, 200),
    "bone": (850, 1200),  # where soft tissue lies in a CT that lost its intercept
}
# Removing more than this share of a label, or this volume, is worth a warning.
_MUCH_SHARE = 0.05
_MUCH_ML = 1.0


@dataclass(frozen=True)
class _Values:
    """A scan's range, and the share of its voxels in each band of Hounsfield units."""

    low: float
    high: float
    padding: float
    air: float
    tissue: float
    bone: float

    @classmethod
    def of(cls, scan: torch.Tensor) -> "_Values":
        x, y, z = (max(side // 64, 1) for side in scan.shape[1:])
        sample = scan[0, ::x, ::y, ::z].float()
        shares = [((sample >= a) & (sample <= b)).float().mean() for a, b in _BANDS_HU.values()]
        ends = [end.float() for end in torch.aminmax(scan)]
        values = cls(*torch.stack([*ends, *shares]).cpu().tolist())
        if not (math.isfinite(values.low) and math.isfinite(values.high)):
            raise ScanError("the scan holds NaN or infinite voxels", "not_finite")
        return values

    def unlike_hounsfield(self) -> str | None:
        if max(-self.low, self.high) > _ABSURD_HU:
            return "they are far too large"
        if self.low > _NO_AIR_HU or (self.low < _BANDS_HU["air"][0] and self.air < 0.001):
            return "no air is near -1000"
        if self.bone > max(0.3 * self.tissue, 0.02):
            return "most of the body is near 1000, as when the intercept is lost"
        if self.padding > 0.3 and self.tissue < 0.1 * self.air:
            return "the body is near -1000, as when the intercept is applied twice"
        return None


def about_weights(plan: Plan) -> Iterator[Finding]:
    """That they are the demo's."""
    if plan.weights.demo:
        yield warning("demo_weights", "the demo network knows only phantoms; not for real scans")


def about_scan(plan: Plan, scan: torch.Tensor, grid: Grid, *, placed: bool) -> Iterator[Finding]:
    """Its geometry, which unless `placed` is assumed, and its values. Refuses any that is NaN."""
    values = _Values.of(scan)
    spacing_mm = voxel_sizes(grid.affine)
    if not placed:
        yield warning(
            "assumed_geometry",
            f"no affine was sent, so RAS order and {format_shape(spacing_mm)} mm were assumed",
        )
    elif not np.array_equal(spacing_mm, spacing_mm.clip(*_PLAUSIBLE_SPACING_MM)):
        yield warning(
            "implausible_spacing",
            f"the voxels are {format_shape(spacing_mm)} mm; check the header and its units",
        )
    elif (own_mm := plan.working_spacing_mm) and not _alike(spacing_mm, own_mm):
        yield warning(
            "implausible_spacing",
            f"the voxels are {format_shape(spacing_mm)} mm, and the model's "
            f"{format_shape(own_mm)} mm; check the units of both",
        )
    if plan.input.hounsfield and (cause := values.unlike_hounsfield()):
        yield warning(
            "not_hounsfield",
            f"the values run from {values.low:.6g} to {values.high:.6g}, which does not look like "
            f"Hounsfield units: {cause}",
        )


def _alike(first_mm: Iterable[float], second_mm: Iterable[float]) -> bool:
    """nnU-Net's plans may be in microns, where those were its training set's unit."""
    return abs(math.log(min(first_mm) / min(second_mm))) < math.log(_OTHER_UNIT)


def about_mask(mask: Mask, entries: list[LabelEntry]) -> Iterator[Finding]:
    """Labels that the scan's edge cuts or that lost much, and a mask with none."""
    for entry in entries:
        name, lost_ml = entry["name"], mask.removed_ml.get((entry["channel"], entry["value"]), 0)
        if entry["touches_edge"]:
            yield cut_by_edge(name)
        share = lost_ml and lost_ml / (lost_ml + entry["voxels"] * voxel_ml(mask.grid.affine))
        if share > _MUCH_SHARE or (entry["removed_ml"] or 0) > _MUCH_ML:
            amount = f"{share:.0%}" if entry["removed_ml"] is None else f"{lost_ml:.1f} ml"
            yield warning(
                "removed_components",
                f"{amount} of {name} lay apart from its largest part and was removed",
            )
    if not any(entry["voxels"] for entry in entries):
        yield warning("empty_mask", "nothing was found: the mask is empty")
