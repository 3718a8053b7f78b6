"""Scans of many kinds, on which the modes are compared."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.subject import resized
from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_scan
from monai_triton_server.demo.phantom import centred_affine, make_phantom

Case = tuple[Scan, NDArray[Any] | None]  # a scan, and its labels if it has any

SECOND_SCAN = "data/scans/abdomen_3mm.nii.gz"
_ZOOMS = ((1, 1, 1), (0.7, 0.7, 0.5), (1.3, 1.3, 1.6))
# Shares of each axis: all of it, a narrow field of view, and either end of the slices cut off.
_FIELDS = (
    ((0, 1), (0, 1), (0, 1)),
    ((0.12, 0.88), (0.15, 0.85), (0, 1)),
    ((0, 1), (0, 1), (0.4, 1)),
    ((0, 1), (0, 1), (0, 0.8)),
)
_SHAPE, _SPACING_MM = (240, 190, 60), (1.6, 1.65, 3.5)


def phantoms() -> Iterator[Case]:
    """Tiny, usual and huge spleens, whole and cut by either end of the scan."""
    for seed, (scale, centre_mm) in enumerate(itertools.product((0.4, 0.7, 1, 1.7), (0, -75, 125))):
        affine = centred_affine(_SHAPE, _SPACING_MM, (0, 0, centre_mm))
        phantom = make_phantom(1000 + seed, _SHAPE, affine, scale)
        yield Scan(phantom.voxels, affine), phantom.spleen


def odd_phantoms() -> Iterator[Case]:
    """With no spleen; and two bodies end to end, whose spleens are of nearly one size."""
    affine = centred_affine(_SHAPE, _SPACING_MM)
    yield Scan(make_phantom(2000, _SHAPE, affine, 0.001).voxels, affine), None
    for scales in ((1, 0.99), (0.99, 1)):
        bodies = [make_phantom(2001, _SHAPE, affine, scale).voxels for scale in scales]
        yield Scan(np.concatenate(bodies, 2), affine), None


def variations(scan: Scan, labels: Scan | None = None) -> Iterator[Case]:
    """At three voxel sizes and four fields of view."""
    for zoom, field in itertools.product(_ZOOMS, _FIELDS):
        shape = tuple(round(n * z) for n, z in zip(scan.shape, zoom, strict=True))
        box = tuple(
            slice(round(a * n), round(b * n)) for (a, b), n in zip(field, shape, strict=True)
        )
        zoomed, shift = resized(scan, shape), np.eye(4)
        shift[:3, 3] = [side.start for side in box]
        truth = resized(labels, shape, "nearest-exact").voxels[box] if labels else None
        yield Scan(zoomed.voxels[box], np.asarray(zoomed.affine) @ shift), truth


def other_scans(data: Path) -> dict[str, Iterator[Case]]:
    """The test data's real scans besides the benchmark's own."""
    labels = read_scan(data / "data/scans/abdomen_3mm_spleen.nii.gz")
    strangers = ("data/dicom/head_tilted_uneven", "data/scans/abdomen_mr.nii.gz")
    return {
        "A model-labelled CT, varied": variations(read_scan(data / SECOND_SCAN), labels),
        "A CT of 20 slices, varied": variations(
            read_scan(data / "data/dicom/abdomen_slab_jpeg2000")
        ),
        "A head CT and an MR": ((read_scan(data / name), None) for name in strangers),
    }
