"""What a call gives back."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core import atomic
from monai_triton.core.errors import OutputError
from monai_triton.core.geometry import Affine
from monai_triton.core.report import ClassificationReport, SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.core.summary import summary
from monai_triton.formats.outputs.access import allowed_mode
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.probabilities import encode_probabilities
from monai_triton.formats.outputs.writing import refuse_input, write_mask


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """A mask on the scan's grid. Where regions overlap, it has a first axis with one for each.

    `probabilities`, if they were asked for, have a first axis that follows `report["labels"]`.
    """

    mask: NDArray[Any]
    report: SegmentationReport
    contour: NDArray[Any] | None
    _scan: Scan = field(repr=False)
    probabilities: NDArray[np.float32] | None = None

    @property
    def affine(self) -> Affine | None:
        """From the mask's voxel index to RAS+ millimetres. None if the scan came without one."""
        return self._scan.affine

    @property
    def _volume(self) -> NDArray[Any]:
        return self._scan.as_volume(self.mask)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> list[Path]:
        """Write the mask as `nifti`, `nrrd`, `dicom-seg` or `rtstruct`; by default as the name says.

        With `per-label`, `path` is a folder, which gets a binary NIfTI file for each label.
        `dicom-sr` writes the labels' volumes, and refers to the file that `dicom-seg` writes.
        Returns the files written: the mask, and the resampled scan if the original's slices were
        tilted or uneven and the format cannot hold that.
        """
        return write_mask(Path(path), format, self._volume, self._scan, self.report)

    def save_probabilities(self, path: str | os.PathLike[str]) -> None:
        """Write the probabilities as a float32 NIfTI: 3-D for one label, else with a fourth axis."""
        if self.probabilities is None:
            raise OutputError(f"{path}: there are no probabilities; pass probabilities=True")
        refuse_input(Path(path), self._scan)
        volume = self._scan.as_volume(self.probabilities)
        content = encode_probabilities(Path(path), volume, self._scan, self.report)
        self._write(Path(path), content)

    def save_preview(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG of three planes through the largest label."""
        refuse_input(Path(path), self._scan)
        self._write(Path(path), self._repr_png_())

    def _write(self, path: Path, content: bytes) -> None:
        atomic.write_bytes(path, content, allowed_mode(self._scan.files, path))

    def _repr_png_(self) -> bytes:
        return draw_preview(self._scan, self._volume, self.report)

    def __repr__(self) -> str:
        return f"<Segmentation {'x'.join(map(str, self.mask.shape))}: {summary(self.report)}>"


@dataclass(frozen=True)
class Classification:
    """The label of an image, and each class's probability."""

    report: ClassificationReport

    @property
    def label(self) -> str:
        """The most probable class."""
        return self.report["label"]

    @property
    def probabilities(self) -> dict[str, float]:
        """By the name of each class."""
        return dict(self.report["probabilities"])
