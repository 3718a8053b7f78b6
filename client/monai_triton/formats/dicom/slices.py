"""The images of a series and the files that hold them, as their headers describe them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.patients import Patient, PatientIdentifiers, Visit
from monai_triton.formats.files import File


class NotASlice:
    """What a file may be in place of a slice, in words for the user."""

    LOCALIZER = "a localizer (scout view)"
    COLOUR, UNPLACED = "a colour picture", "an image with no position in space"


class SliceTag(Enum):
    """A tag that may tell a series' volumes apart. Each value is its wording for the user."""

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
    """One image: where it lies, how its values are scaled, and which file holds it."""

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
    tags: Mapping[SliceTag, float | str]

    def __str__(self) -> str:
        name = self.file.location.name
        return name if self.frame is None else f"frame {self.frame + 1} of {name}"

    @property
    def normal(self) -> NDArray[np.float64]:
        """The unit vector across the image's plane, in LPS."""
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return np.asarray(normal / (np.linalg.norm(normal) or 1), np.float64)

    def parallel_to(self, other: "Slice") -> bool:
        """Return whether the two images have the same orientation, size and pixel spacing."""
        cosines = zip(self.orientation, other.orientation, strict=True)
        return (
            self.size == other.size
            and all(abs(a - b) < 2e-3 for a, b in cosines)
            and math.dist(self.spacing_mm, other.spacing_mm) < 1e-3
        )


@dataclass(frozen=True, slots=True)
class FileSummary:
    """The part of a file's header by which it is sorted into a study, a series and a volume."""

    patient: Patient
    identifiers: PatientIdentifiers
    visit: Visit
    study_uid: str
    series_uid: str
    number: str  # of the series
    description: str
    modality: str
    slices: tuple[Slice, ...]
    not_a_slice: str | None  # what the file is, if it has no slices
    problem: ScanError | None  # why its slices cannot be placed
