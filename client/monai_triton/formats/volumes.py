"""Read and write a volume in any format of the table in `kinds`."""

import importlib
from typing import Any, Protocol

from numpy.typing import NDArray

from monai_triton.core.contract import Limits
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File


class Codec(Protocol):
    """The functions that each format's module defines."""

    def read(self, file: File, limits: Limits) -> Scan:
        """Return the scan, with its affine in RAS+ mm. Check the limits before any voxel."""

    def data_files(self, file: File) -> list[File]:
        """Return the other files that hold the voxels, if the header may lie apart from them."""

    def write(
        self, volume: NDArray[Any], scan: Scan, report: SegmentationReport | None, signature: str
    ) -> bytes:
        """Return a mask's file, or without a report a resampled scan's, if the format `writes`.

        `signature` must appear as plain text within the first `kinds.HEAD_BYTES`.
        """


def codec(kind: str) -> Codec:
    """Return the module for a key of `VOLUME_FORMATS`, which is imported on first use."""
    return importlib.import_module(f"{__package__}.{kind}")
