"""A scan in memory, with what it takes to write a result that matches its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.contract import format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import Affine, is_placeholder, same_grid, turned_like
from monai_triton.core.report import ReportWarning, warning


@dataclass(frozen=True)
class Scan:
    """A scan's voxels, their place in the patient, and the files that they came from."""

    voxels: Any  # X, Y, Z, or C, X, Y, Z: a NumPy array, or a torch or CuPy one on a GPU
    affine: Affine | None  # voxel index to RAS+ millimetres
    name: str = "the scan"
    files: tuple[Path, ...] = ()
    warnings: tuple[ReportWarning, ...] = ()
    modality: str | None = None
    header: Any = None  # nibabel's header, if the scan was NIfTI
    fields: Mapping[str, str] = field(default_factory=dict)  # the header of a NRRD or MetaImage
    dicom: bool = False  # if so, our reader chose the voxel order, and no converted file did
    resampled: bool = False  # onto a regular grid, from tilted or uneven slices
    flat: bool = False  # it came with two axes, and was given a third of length 1
    picture: bool = False  # its affine only lays it out, so nothing in it has a size in mm
    opaque: bool = False  # a picture whose file has an alpha of 255 throughout, which is left out

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes along X, Y and Z, without the channels."""
        return tuple(self.voxels.shape[-3:])

    @property
    def channels(self) -> int:
        """The number of channels, which is 1 for a scan with no axis of channels."""
        return int(self.voxels.shape[0]) if self.voxels.ndim == 4 else 1

    @property
    def affine_for_model(self) -> Affine | None:
        """The affine to send. Its last digits decide the voxels that lie midway in a resampling."""
        return self.affine

    def as_given(self, volume: NDArray[Any]) -> NDArray[Any]:
        """Return a volume on the scan's grid, without the third axis that a 2-D image was given."""
        return volume[..., 0] if self.flat else volume

    def as_volume(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an array of the scan's own shape with three axes in space, undoing `as_given`."""
        return array[..., None] if self.flat else array

    @property
    def on_gpu(self) -> bool:
        """Whether the voxels are in a GPU's memory."""
        return is_on_gpu(self.voxels)

    def on_host(self) -> "Scan":
        """Return the scan with a NumPy array for its voxels."""
        if not self.on_gpu:
            return self
        is_torch = hasattr(self.voxels, "detach")
        return replace(
            self, voxels=self.voxels.detach().cpu().numpy() if is_torch else self.voxels.get()
        )


def with_geometry_findings(
    scan: Scan, *, oriented: bool = True, spaced: bool | None = None
) -> Scan:
    """Return the scan with a finding for each part of its geometry that its source did not state.

    `spaced` is None where only the affine can tell. A 2-D image seldom has an orientation, and
    without a pixel size it is a picture. The server refuses that if its model needs either.
    """
    if spaced is None:
        spaced = scan.affine is None or not is_placeholder(scan.affine)
    if 1 in scan.shape:
        return replace(scan, picture=not spaced)
    findings = []
    if not oriented:
        message = "its header states no orientation, so left and right are a guess"
        findings.append(warning("no_orientation", message))
    if not spaced:
        message = "its voxel size is missing, or is the 1 mm of an array that lost its geometry"
        findings.append(warning("assumed_spacing", message))
    return replace(scan, warnings=(*findings, *scan.warnings))


def is_on_gpu(array: Any) -> bool:
    """Return whether a torch or a CuPy array is on a GPU, without importing either library."""
    return bool(getattr(array, "is_cuda", False) or hasattr(array, "__cuda_array_interface__"))


def as_channels(scans: Sequence[Scan]) -> Scan:
    """Join scans on one grid as the channels of one scan, in the first scan's voxel order."""
    first = scans[0]
    return replace(
        first,
        voxels=np.stack([_as_channel_of(first, scan) for scan in scans]),
        files=tuple(file for scan in scans for file in scan.files),
        warnings=tuple(warning for scan in scans for warning in scan.warnings),
    )


def _as_channel_of(first: Scan, scan: Scan) -> NDArray[Any]:
    if scan.channels > 1:
        raise ScanError(f"{scan.name} has {scan.channels} channels of its own", "channels")
    voxels: NDArray[Any] = scan.on_host().voxels.reshape(scan.shape)
    together = True
    if first.affine is not None and scan.affine is not None:
        together = same_grid(first.affine, scan.affine, scan.shape)
        if not together and np.isfinite([first.affine, scan.affine]).all():
            voxels, affine = turned_like(voxels, scan.affine, first.affine)
            together = same_grid(first.affine, affine, voxels.shape)
    if voxels.shape != first.shape or not together:
        raise ScanError(
            f"{scan.name} ({format_shape(scan.shape)}) and {first.name} "
            f"({format_shape(first.shape)}) do not lie on one grid; register and resample "
            "the channels first",
            "channels",
        )
    return voxels
