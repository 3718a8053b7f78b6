"""A scan that was read from DICOM."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.stack import Stack

if TYPE_CHECKING:  # it needs pydicom
    from monai_triton.formats.dicom.source import Source


@dataclass(frozen=True, kw_only=True)
class DicomScan(Scan):
    """It keeps its slices, patient and study, to which a SEG or an RTSTRUCT must refer."""

    stack: Stack
    source: "Source"
