"""The wire contract: what both the client and the served models must agree on."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError

IMAGE = "INPUT0"
AFFINE = "AFFINE"
MASK = "MASK"
CONTOUR = "CONTOUR"
PROBABILITIES = "PROBABILITIES"
REPORT = "REPORT"
OUTPUT = "OUTPUT0"  # of the models that take a file's bytes
FILE = "FILE"  # the input of a file endpoint
HEADER = "HEADER"  # between a file endpoint's steps
PROGRESS_MODEL = "monai_triton_progress"  # it tells how far a server's runs are
# A parameter of a config: the model's process loads nothing until its first request.
START_ON_REQUEST = "start_on_request"
# The code of a model that cannot run in another model's process, and needs a request of its own.
ASK_ALONE = "ask_alone"


def with_code(message: str, code: str) -> str:
    """Append an error's code to its message, since Triton carries only a status and a text."""
    return f"{message} [code: {code}]"


def split_code(text: str) -> tuple[str, str | None]:
    """Undo `with_code`. Triton's own errors have no code."""
    found = re.fullmatch(r"(.*) \[code: (\w+)\]\s*", text, re.S)
    return (found[1], found[2]) if found else (text, None)


@dataclass(frozen=True)
class Limits:
    """A model's size limits, which it publishes as parameters of its config.pbtxt."""

    max_input_voxels: int = 600_000_000
    max_resampled_voxels: int = 400_000_000
    max_file_bytes: int = 4 * 2**30
    max_memory_bytes: int = 0  # 0: whatever the cgroup, the machine or the GPU has
    min_depth: int = 2  # voxels along the thinnest axis; 1 for a model that takes a 2-D image

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> "Limits":
        """Read the limits from a config's parameters. One that is not stated keeps its default."""
        return cls(**{f.name: int(parameters[f.name]) for f in fields(cls) if f.name in parameters})

    @property
    def takes_2d(self) -> bool:
        """Whether a scan may be one voxel deep."""
        return self.min_depth == 1

    def check_bytes(self, size: int) -> None:
        """Refuse a file that is, or unpacks to, too many bytes."""
        if size > self.max_file_bytes:
            raise ScanError(
                f"it holds {size:,} bytes, over the limit of {self.max_file_bytes:,} (max_file_bytes)",
                "too_large",
            )

    def check_shape(self, shape: Sequence[int]) -> None:
        """Refuse anything but a volume, with or without channels, of an allowed size."""
        sides = sorted(shape[-3:])
        if len(shape) not in (3, 4) or sides[0] < self.min_depth or sides[1] < 2 or shape[0] < 1:
            raise ScanError(
                f"expected a 3-D volume with at least 2 voxels along each axis, got "
                f"{format_shape(shape)}: a 2-D image cannot be segmented by this model",
                "not_a_volume",
            )
        if math.prod(shape) > self.max_input_voxels:
            raise ScanError(
                f"the scan has {math.prod(shape):,} voxels ({format_shape(shape)}), over the "
                f"limit of {self.max_input_voxels:,} (max_input_voxels)",
                "too_large",
            )

    def check_resampled(
        self, shape: Sequence[int], affine: NDArray[np.float64], spacing_mm: Sequence[float]
    ) -> int:
        """Refuse a scan that is too large at `spacing_mm`. Else return about how many voxels it has."""
        steps_mm = np.abs(np.linalg.qr(affine[:3, :3], mode="r"))
        extent_mm = steps_mm @ (np.array(shape[-3:]) - 1)
        order = np.argsort(np.abs(affine[:3, :3]).argmax(axis=0), kind="stable")
        voxels = float(np.prod(extent_mm[order] / np.array(spacing_mm) + 1))
        if voxels > self.max_resampled_voxels:
            raise ScanError(
                f"the affine makes the scan {format_shape(extent_mm)} mm, which is {voxels:,.0f} "
                f"voxels at the model's spacing, over the limit of {self.max_resampled_voxels:,} "
                "(max_resampled_voxels); is the affine in millimetres?",
                "too_large",
            )
        return int(voxels)


def check_affine(affine: NDArray[np.float64]) -> None:
    """Refuse a matrix that does not place voxels in space."""
    problem = None
    if affine.shape != (4, 4):
        problem = f"must be 4 x 4, got {format_shape(affine.shape)}"
    elif not np.isfinite(affine).all():
        problem = "holds NaN or infinite values"
    elif np.abs(affine).max() > 1e7:
        problem = "holds distances of over 10 km; it must be in millimetres"
    elif not np.allclose(affine[3], (0, 0, 0, 1)):
        problem = f"must end in the row 0 0 0 1, got {affine[3].tolist()}; is it transposed?"
    else:
        spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
        if spacing_mm.min() < 1e-6 or abs(np.linalg.det(affine[:3, :3] / spacing_mm)) < 0.05:
            problem = "is singular: its three axes do not span a volume"
    if problem:
        raise ScanError(f"the affine {problem}", "invalid_affine")


def format_shape(sizes: Sequence[float] | NDArray[Any]) -> str:
    """Return a shape as a text such as `512 x 512 x 109`."""
    return " x ".join(f"{size:.6g}" for size in sizes)
