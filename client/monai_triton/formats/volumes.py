"""Read and write a volume in any format of the table in `kinds`."""

import importlib
from typing import Any, Protocol

from numpy.typing import NDArray

from monai_triton.core.contract import Limits
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File


class Codec(Protocol):
    """What a format's module defines."""

    def read(self, file: File, limits: Limits) -> Scan:
        """The scan, with its affine in RAS+ millimetres. Check the limits before the voxels."""

    def data_files(self, file: File) -> list[File]:
        """The other files that hold its voxels, if its header may lie apart from them."""

    def write(
        self, volume: NDArray[Any], scan: Scan, report: SegmentationReport | None, signature: str
    ) -> bytes:
        """If the format `writes`: a mask's file, or without a report the resampled scan's.

        `signature` must appear as plain text within the first `kinds.HEAD_BYTES`.
        """


def codec(kind: str) -> Codec:
    """The module of a key of `VOLUME_FORMATS`, imported on first use."""
    return importlib.import_module(f"{__package__}.{kind}")


def read_volume(file: File, kind: str, limits: Limits) -> Scan:
    """`kind` is what `file.kind()` gave."""
    return codec(kind).read(file, limits)
