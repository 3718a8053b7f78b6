"""One scan, from whatever `Client.segment` is given."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import LPS_TO_RAS
from monai_triton.core.scan import Scan, as_channels, is_on_gpu, with_geometry_findings
from monai_triton.finding.channels import as_cases, channel_order, only_scan
from monai_triton.finding.discovery import discover
from monai_triton.finding.selection import parse_rules
from monai_triton.formats import itk, nifti
from monai_triton.formats.files import reading

# Images are known by the package that defines their type, so that no package has to be imported.
_ITK = {"SimpleITK": itk.from_simpleitk, "itk": itk.from_itk}
_BARE_ARRAYS = {"builtins", "numpy", "torch", "cupy"}


def read_scan(
    source: Any,
    *,
    affine: ArrayLike | None = None,
    series: str | Sequence[str] = (),
    limits: Limits | None = None,
    channels: Sequence[str] = (),
) -> Scan:
    """Read a path, an image or an array as a scan, or a list of them as one scan's channels.

    With the model's `channels`, a folder or a zip may hold a file for each, named as for nnU-Net.
    """
    limits = limits or Limits()
    if isinstance(source, list | tuple) and source:
        scans = [read_scan(item, affine=affine, series=series, limits=limits) for item in source]
        order = channel_order([scan.name for scan in scans])
        return scans[0] if len(scans) == 1 else as_channels([scans[at] for at in order])
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    has_geometry = isinstance(source, str | os.PathLike | SpatialImage) or libraries & _ITK.keys()
    if isinstance(source, np.ndarray) or not has_geometry:  # ITK has an array type of its own
        return _from_array(source, affine, libraries)
    if affine is not None:
        raise ValueError("affine= is for arrays; a file or an image has its own")
    if isinstance(source, SpatialImage):
        return nifti.from_image(source, limits)
    for library in libraries & _ITK.keys():
        with reading("the image"):
            return _ITK[library](source)
    rules = parse_rules([series] if isinstance(series, str) else series)
    found = discover(Path(source), rules, limits)
    if len(found) > 1 and channels:
        found = as_cases(found, channels, limits)
    return only_scan(str(source), found).read(limits)


def _from_array(array: Any, affine: ArrayLike | None, libraries: set[str]) -> Scan:
    carried = affine is None and bool(libraries & {"monai", "torchio"})
    if carried:
        in_lps = getattr(array, "meta", {}).get("space") == "LPS"
        affine = (LPS_TO_RAS if in_lps else np.eye(4)) @ np.asarray(array.affine)
    elif affine is None and not libraries <= _BARE_ARRAYS:
        raise ScanError(
            f"the geometry of a {type(array).__module__}.{type(array).__name__} would be lost; pass "
            "its file, a nibabel or SimpleITK image, or its array with affine="
        )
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
    scan = Scan(array[..., None] if flat else array, affine, flat=flat)
    return with_geometry_findings(scan) if carried else scan


def read_bytes(file: str | os.PathLike[str] | bytes, limits: Limits) -> bytes:
    """Return the content of a file that is to be sent as it is."""
    try:
        size = len(file) if isinstance(file, bytes) else Path(file).stat().st_size
        limits.check_bytes(size)
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except OSError as error:
        raise ScanError(f"{error.filename}: {error.strerror}", "unreadable") from error
