"""The warnings of a report: results that are valid, but that a person should look at."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes

from monai_triton.contract import format_shape, warning
from monai_triton_server.pipeline.grid import Grid
from monai_triton_server.pipeline.spec import Export, PipelineSpec

Finding = dict[str, str]

_PLAUSIBLE_SPACING_MM = (0.05, 12.0)
_NO_AIR_HU = -300
_ABSURD_HU = 70_000
# Removing more than this share of a label, or this volume, is worth a warning.
_MUCH_SHARE = 0.05
_MUCH_ML = 1.0


def about_weights(export: Export) -> Iterator[Finding]:
    if export.weights.demo:
        yield warning("demo_weights", "the demo network knows only phantoms; not for real scans")


def about_scan(
    spec: PipelineSpec, grid: Grid, value_range: tuple[float, float], *, placed: bool
) -> Iterator[Finding]:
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
    if not spec.any_axis_order and not spec.mask_shape:
        yield warning("voxel_order", "this model does not reorient, so it depends on voxel order")
    low, high = value_range
    if spec.input.hounsfield and (low > _NO_AIR_HU or max(-low, high) > _ABSURD_HU):
        yield warning(
            "not_hounsfield",
            f"the values run from {low:.6g} to {high:.6g}, which does not look like Hounsfield "
            "units (air is -1000)",
        )


def about_label(entry: dict[str, Any], removed_share: float) -> Iterator[Finding]:
    name, removed_ml = entry["name"], entry["removed_ml"]
    if entry["touches_edge"]:
        yield warning("touches_edge", f"{name} is cut by the scan's edge; its volume is too low")
    if removed_share > _MUCH_SHARE or (removed_ml or 0) > _MUCH_ML:
        amount = f"{removed_share:.0%}" if removed_ml is None else f"{removed_ml:.1f} ml"
        yield warning(
            "removed_components",
            f"{amount} of {name} lay apart from its largest part and was removed",
        )


def about_mask(entries: list[dict[str, Any]]) -> Iterator[Finding]:
    if not any(entry["voxels"] for entry in entries):
        yield warning("empty_mask", "nothing was found: the mask is empty")


def about_fallbacks(notes: Iterable[str]) -> Iterator[Finding]:
    for note in notes:
        yield warning("gpu_fallback", note)
