"""One scan, from whatever `Client.segment` is given."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import ArrayLike

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan, as_channels, is_on_gpu
from monai_triton.finding.discovery import discover
from monai_triton.finding.selection import parse_rules
from monai_triton.formats import nifti


def read_scan(
    source: Any,
    *,
    affine: ArrayLike | None = None,
    series: str | Sequence[str] = (),
    limits: Limits | None = None,
) -> Scan:
    """A path, a nibabel image or an array as a `Scan`; a list of them as one scan's channels."""
    limits = limits or Limits()
    if isinstance(source, list | tuple) and source:
        scans = [read_scan(item, affine=affine, series=series, limits=limits) for item in source]
        return scans[0] if len(scans) == 1 else as_channels(scans)
    if not isinstance(source, str | os.PathLike | nibabel.spatialimages.SpatialImage):
        return _from_array(source, affine)
    if affine is not None:
        raise ValueError("affine= is for arrays; a file or a nibabel image has its own")
    if isinstance(source, nibabel.spatialimages.SpatialImage):
        return nifti.from_image(source, limits)
    rules = parse_rules([series] if isinstance(series, str) else series)
    found = discover(Path(source), rules, limits)
    if len(found) > 1:
        names = ", ".join(item.name for item in found[:3])
        raise ScanError(f"{source} holds {len(found)} scans, not one: {names}", "several_scans")
    return found[0].read(limits)


def _from_array(array: Any, affine: ArrayLike | None) -> Scan:
    if affine is None:
        affine = getattr(array, "affine", None)  # MONAI's MetaTensor
    if hasattr(array, "as_tensor"):
        array = array.as_tensor()
    if not is_on_gpu(array):
        array = np.asarray(array.detach() if hasattr(array, "detach") else array)
        if array.dtype.kind not in "biuf":
            raise ScanError(
                f"expected a path, an image or an array of real numbers, got {array.dtype}"
            )
    flat = array.ndim == 2
    affine = None if affine is None else np.array(np.asarray(affine), dtype=np.float64)
    return Scan(array[..., None] if flat else array, affine, flat=flat)


def read_bytes(file: str | os.PathLike[str] | bytes, limits: Limits) -> bytes:
    """The content of a file that is sent as it is."""
    try:
        size = len(file) if isinstance(file, bytes) else Path(file).stat().st_size
        limits.check_bytes(size)
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except OSError as error:
        raise ScanError(f"{error.filename}: {error.strerror}", "unreadable") from error
