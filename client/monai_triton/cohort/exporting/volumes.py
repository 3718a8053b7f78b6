"""A case's images and mask as NIfTI files: in one voxel order, and with no text of their scan."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from nibabel.orientations import aff2axcodes
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.findings.hounsfield import wrong_scale_of
from monai_triton.core.geometry import Affine, facing, turned_like
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.outputs import ours

CONVERTED_ORDER = "LAS"  # in which dcm2niix stores an axial series


def order_of(affine: Affine) -> str:
    """Return the direction in which each axis runs, such as LAS."""
    return "".join(aff2axcodes(affine))


def usual_order(orders: Iterable[str]) -> str:
    """Return the order that most cases have, so that as few as possible are turned."""
    counts = Counter(orders)
    return max([CONVERTED_ORDER, *sorted(counts)], key=counts.__getitem__)


def channels_of(scan: Scan) -> NDArray[Any]:
    """Return the voxels as channel, X, Y, Z. Raise if nnU-Net could not train on them."""
    if scan.flat or scan.picture:
        raise ScanError("it is a 2-D image, and only 3-D scans are exported", "not_a_volume")
    if scan.voxels.dtype.kind == "f" and not np.isfinite(scan.voxels).all():
        raise ScanError("some of its voxels are NaN or infinite", "invalid_scan")
    return np.asarray(scan.voxels if scan.voxels.ndim == 4 else scan.voxels[None])


def encode(volume: NDArray[Any], scan: Scan, order: str, *, mask: bool = False) -> bytes:
    """Return one volume of the scan's grid in this order. Only the affine is taken from the scan."""
    assert scan.affine is not None
    volume, affine = turned_like(volume, scan.affine, facing(order))
    signature = ours.unsigned("mask") if mask else ""  # an image may well be segmented again
    content = nifti.encode(volume, Scan(volume, affine), packed=False, description=signature)
    return nifti.pack(ours.signed(content) if mask else content)


def modalities_of(scan: Scan) -> list[str | None]:
    """Return each channel's modality: as DICOM states it, or CT if its values are in HU, or None."""
    seen = [None if wrong_scale_of(channel) else "CT" for channel in channels_of(scan)]
    stated = scan.modality if scan.modality in ("CT", "MR", "PT") else None
    return [stated or seen[0], *seen[1:]]


def channel_names(cases: Sequence[list[str | None]], typed: Sequence[str]) -> list[str | None]:
    """Return the names that were `typed`, or else each channel's modality if most cases show it."""
    if len(counts := {len(case) for case in cases}) > 1:
        raise ValueError("the scans differ in their number of channels; export one model's masks")
    if typed:
        if {len(typed)} != counts:
            raise ValueError(f"--channels needs {min(counts)} name(s), got {len(typed)}")
        return list(typed)
    names: list[str | None] = []
    for channel in zip(*cases, strict=True):
        if len(known := set(channel) - {None}) > 1:
            raise ValueError(
                f"the scans mix {' and '.join(sorted(known))}, and nnU-Net normalises them all in "
                "one way; if that is meant, give --channels a name such as zscore"
            )
        names.append(known.pop() if 2 * channel.count(None) <= len(channel) else None)
    return names
