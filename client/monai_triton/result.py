"""The results that `Client` returns."""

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
from monai_triton.formats.outputs.writing import encode_probabilities, refuse_input, write_mask


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """The result of `Client.segment`: a mask on the scan's grid, and its report.

    In a Jupyter notebook, a result shows itself as a picture.

    Attributes:
        mask: The label of each voxel, in NIfTI index order. For a model whose regions overlap, it
            has a first axis with a channel for each region.
        report: A dictionary that says how the mask was made. Its `labels` list each label's volume
            and other measures, and its `warnings` what a person may want to know.
        contour: The mask's outline in the mask's shape, if `contour=True` was passed.
        probabilities: Each label's probabilities, if `probabilities=True` was passed. The first
            axis follows `report["labels"]`.
    """

    mask: NDArray[Any]
    report: SegmentationReport
    contour: NDArray[Any] | None
    _scan: Scan = field(repr=False)
    probabilities: NDArray[np.float32] | None = None

    @property
    def affine(self) -> Affine | None:
        """The 4 x 4 matrix from the mask's voxel index to RAS+ millimetres, if the scan had one."""
        return self._scan.affine

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> list[Path]:
        """Write the mask to a file.

        Args:
            path: The file to write, or for `per-label` and `stl` a folder.
            format: `nifti`, `nrrd`, `dicom-seg` or `rtstruct`; by default, as the file's name says.
                `per-label` writes a binary NIfTI file for each label, and `stl` a mesh. `dicom-sr`
                writes the labels' volumes, and refers to the file that `dicom-seg` writes.

        Returns:
            The files written: the mask, and the resampled scan if the original's slices were tilted
            or uneven and the format cannot hold that.

        Raises:
            OutputError: The file cannot be written, is the scan's own, or cannot hold this mask.
        """
        return write_mask(
            Path(path), format, self._scan.as_volume(self.mask), self._scan, self.report
        )

    def save_probabilities(self, path: str | os.PathLike[str]) -> None:
        """Write the probabilities as float32: 3-D for one label, else with a fourth axis.

        Args:
            path: The NIfTI file to write.

        Raises:
            OutputError: The result has no probabilities, or the file cannot be written.
        """
        if self.probabilities is None:
            raise OutputError(f"{path}: there are no probabilities; pass probabilities=True")
        volume = self._scan.as_volume(self.probabilities)
        content = encode_probabilities(Path(path), volume, self._scan, self.report)
        self._write(Path(path), content)

    def save_preview(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of three planes through the largest label.

        Args:
            path: The PNG file to write.

        Raises:
            OutputError: The file cannot be written.
        """
        self._write(Path(path), self._repr_png_())

    def _write(self, path: Path, content: bytes) -> None:
        refuse_input(path, self._scan)
        atomic.write_bytes(path, content, allowed_mode(self._scan.files, path))

    def _repr_png_(self) -> bytes:
        return draw_preview(self._scan, self._scan.as_volume(self.mask), self.report)

    def __repr__(self) -> str:
        return f"<Segmentation {'x'.join(map(str, self.mask.shape))}: {summary(self.report)}>"


@dataclass(frozen=True)
class Classification:
    """The result of `Client.classify`.

    Attributes:
        report: A dictionary with the label, the probabilities, and the model that gave them.
    """

    report: ClassificationReport

    @property
    def label(self) -> str:
        """The name of the most probable class."""
        return self.report["label"]

    @property
    def probabilities(self) -> dict[str, float]:
        """The probability of each class, by its name."""
        return dict(self.report["probabilities"])
