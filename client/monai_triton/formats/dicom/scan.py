"""A scan that was read from DICOM."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from typing_extensions import override

from monai_triton.core.geometry import Affine
from monai_triton.core.scan import Scan
from monai_triton.formats import itk
from monai_triton.formats.dicom.stack import Stack

if TYPE_CHECKING:  # it needs pydicom
    from monai_triton.formats.dicom.source import SourceSeries


@dataclass(frozen=True, kw_only=True)
class DicomScan(Scan):
    """A scan with the slices, patient and study to which a SEG or an RTSTRUCT must refer."""

    stack: Stack
    source: "SourceSeries"

    @property
    @override
    def affine_for_model(self) -> Affine:
        """The affine of the NIfTI that SimpleITK makes of the series, so both give one mask."""
        return itk.as_stored_in_nifti(self.stack.itk_affine)
