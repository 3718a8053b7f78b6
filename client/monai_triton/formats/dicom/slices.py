"""One image of a series, as its header describes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from monai_triton.formats.files import File


class Mark(Enum):
    """What may tell the volumes of one series apart. Each value is its wording for the user."""

    KIND = "{}"  # water or fat, magnitude or phase
    ECHO = "echo {}"
    ECHO_TIME = "echo time {} ms"
    B_VALUE = "b-value {}"
    TIME_POINT = "time point {}"
    KERNEL = "kernel {}"
    STACK = "stack {}"
    ACQUISITION = "acquisition {}"
    INSTANCE = "instance {}"  # of a multi-frame file
    THICKNESS = "thickness {} mm"
    FRAME_OF_REFERENCE = "frame of reference {}"
    TRIGGER = "trigger time {} ms"
    TIME = "acquired at {}"


@dataclass(frozen=True, slots=True)
class Slice:
    """Where it lies, how its values are scaled, and which file holds it."""

    file: File
    uid: str  # of the file
    sop_class: str
    frame: int | None  # within a multi-frame file
    number: int | None  # InstanceNumber, or the frame's index
    position: tuple[float, ...]  # LPS, in millimetres
    orientation: tuple[float, ...]  # the row's direction, then the column's
    spacing_mm: tuple[float, float]  # along a row, then down a column
    size: tuple[int, int]  # likewise
    thickness_mm: float | None
    slope: float | None
    intercept: float | None
    marks: Mapping[Mark, float | str]

    def __str__(self) -> str:
        name = self.file.location.name
        return name if self.frame is None else f"frame {self.frame + 1} of {name}"

    @property
    def normal(self) -> NDArray[np.float64]:
        """The unit vector across its plane, in LPS."""
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return np.asarray(normal / (np.linalg.norm(normal) or 1), np.float64)

    def parallel_to(self, other: "Slice") -> bool:
        """Whether the two have the same orientation, size and pixel spacing."""
        cosines = zip(self.orientation, other.orientation, strict=True)
        return (
            self.size == other.size
            and all(abs(mine - theirs) < 2e-3 for mine, theirs in cosines)
            and math.dist(self.spacing_mm, other.spacing_mm) < 1e-3
        )
