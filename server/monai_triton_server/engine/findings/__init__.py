"""What the engine notices about a scan and its mask. `core.findings` says which of it refuses a scan."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_triton.core.contract import format_shape
from monai_triton.core.findings.hounsfield import fault
from monai_triton.core.geometry import is_placeholder, voxel_ml
from monai_triton.core.report import LabelEntry, ReportWarning, cut_by_edge, warning
from monai_triton_server.engine.findings import hounsfield
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.geometric import Reorient
from monai_triton_server.plan.plan import Plan

_USUAL_MM = (0.1, 12.0)  # for the finest side of a patient's voxels
_METRES_MM = 0.005  # finer than any micro-CT of an animal, and coarser than a CT's metres
_SCANNERS = ("CT", "MR", "MRI", "PT", "PET")
_SOME_AIR = 0.01  # as a share of a scan
_SAMPLES = 32  # along each side of a slice
_FULL_SHARE = 0.25  # of a slice's samples, which differ from the next: noise, and not a few edges
# Removing more than this share of a label, or this volume, is worth a warning.
_MUCH_SHARE = 0.05
_MUCH_ML = 1.0


def about_weights(plan: Plan) -> Iterator[ReportWarning]:
    """Yield a warning if the weights are the demo's."""
    if plan.weights.demo:
        yield warning("demo_weights", "the demo network knows only phantoms; not for real scans")


def about_scan(
    plan: Plan, scan: torch.Tensor, grid: Grid, *, placed: bool
) -> Iterator[ReportWarning]:
    """Yield warnings of a scan's geometry and values. `placed` says that it came with an affine."""
    values, spacing_mm = hounsfield.summarise(scan), voxel_sizes(grid.affine)
    if not placed and values.low == values.high:
        return  # no scan, but what a load generator sends
    own_mm, volume = plan.working_spacing_mm, 1 not in grid.shape
    if not placed and ((own_mm or plan.any_axis_order) if volume else _needs_placing(plan)):
        yield warning(
            "assumed_geometry",
            f"the array came with no affine, so RAS order and {format_shape(spacing_mm)} mm are a "
            "guess; give its affine, or the file",
        )
    if placed and not volume and is_placeholder(grid.affine) and _needs_placing(plan):
        message = "the image states no pixel size or orientation, and the model needs them"
        yield warning("assumed_spacing", message)
    if placed and _in_another_unit(plan, min(spacing_mm), volume=volume):
        beside = f", and the model's {format_shape(own_mm)} mm" if own_mm else ""
        yield warning(
            "implausible_spacing",
            f"the voxels are {format_shape(spacing_mm)} mm{beside}; check the header's units",
        )
    with_air = plan.input.hounsfield and values.air > _SOME_AIR
    if min(grid.shape) > 2 and _has_blank_slices(scan[0], with_air=with_air):
        yield warning(
            "blank_slices",
            "some of its slices are blank, as after an interrupted copy; convert the "
            "original scan again",
        )
    if plan.input.hounsfield and (cause := fault(values, hounsfield.window_of(plan))):
        yield warning(
            "not_hounsfield",
            f"the model needs Hounsfield units, and the values run from {values.low:.6g} to "
            f"{values.high:.6g}: {cause}; convert the original scan again",
        )


def _needs_placing(plan: Plan) -> bool:
    """Whether a picture, taken for 1 mm pixels in RAS order, would be resampled or turned."""
    own_mm, ops = plan.working_spacing_mm, (*plan.shared, *plan.parts[0].prepare)
    turned = any(isinstance(op, Reorient) and op.axcodes != "RAS" for op in ops)
    return turned or bool(own_mm and np.isclose(own_mm, 1).sum() < 2)


def _has_blank_slices(volume: torch.Tensor, *, with_air: bool) -> bool:
    """Whether blank slices lie between full ones, along any axis, as neither anatomy nor padding does.

    In a CT `with_air`, 0 is water and no background, so zeros at just one end count too.
    """
    gaps, ends_of_zeros = [], []
    for axis in range(3):
        slices = volume.movedim(axis, 0)
        rows, columns = (max(side // _SAMPLES, 1) for side in slices.shape[1:])
        sample = slices[:, ::rows, ::columns]
        changes = (sample[..., 1:] != sample[..., :-1]).sum((1, 2))
        blank = changes == 0
        full = changes > _FULL_SHARE * sample.shape[1] * max(sample.shape[2], _SAMPLES)
        # The slice beside a blank one may be blank in part.
        begun = (blank[2:] & (full[1:-1] | full[:-2])).cumsum(0) > 0
        ended = blank[:-2] & (full[1:-1] | full[2:])
        gaps.append((begun[:-2] & ended[2:]).any())
        ends_of_zeros += [~sample[end].any() for end in (0, -1)]
    return bool(torch.stack(gaps).any() | (with_air & (torch.stack(ends_of_zeros).sum() == 1)))


def _in_another_unit(plan: Plan, finest_mm: float, *, volume: bool) -> bool:
    """Whether the spacing seems not to be in mm. A model's own spacing may be for mice, or cells."""
    if own_mm := plan.working_spacing_mm:
        usual = not volume or _USUAL_MM[0] <= finest_mm <= _USUAL_MM[1]
        return abs(math.log10(finest_mm / min(own_mm))) >= (2 if usual else 1)
    of_scanner = plan.input.hounsfield or (plan.input.modality or "").upper() in _SCANNERS
    return volume and (finest_mm > _USUAL_MM[1] or (of_scanner and finest_mm < _METRES_MM))


def about_mask(
    mask: Mask, entries: list[LabelEntry], not_found: str | None = None
) -> Iterator[ReportWarning]:
    """Yield warnings of labels that the scan's edge cuts or the filter shrank, and of an empty mask."""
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
    if not_found:
        message = f"{not_found}, so the model has not run: its volumes are unknown, and not 0"
        yield warning("organ_not_found", message)
    elif not any(entry["voxels"] for entry in entries):
        yield warning("empty_mask", "nothing was found: the mask is empty")
