"""What every drawn file becomes once it lies on a scan's grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.formats.drawn.regions import DrawnRegion


@dataclass(frozen=True, eq=False)
class DrawnSegment:
    """One thing that was drawn, with whatever its file says about it."""

    region: Callable[
        [], DrawnRegion | None
    ]  # its voxels in the scan, found when they are first needed
    name: str | None = None
    number: int | None = None  # by which a user may name it; editors renumber named segments
    place: tuple[int, int] | None = None  # its channel and value, in a label map
    empty: bool = False  # it is listed, and has no volume anywhere
    problem: ScanError | None = None  # why its region is not all that was drawn
    is_coded_as: Callable[[str], bool] | None = None  # where its name is only its code's meaning

    @property
    def title(self) -> str:
        """Its name, or one that is made for it."""
        return self.name or f"label {self.place[1] if self.place else self.number}"

    def check(self) -> None:
        """Raise its problem, if it has one."""
        if self.problem:
            raise ScanError(f"its segment {self} {self.problem}", self.problem.code)

    def __str__(self) -> str:
        if self.name is None:
            return self.title if self.number is None else str(self.number)
        return repr(self.name) if self.number is None else f"{self.number} ({self.name!r})"


@dataclass(frozen=True)
class Drawing:
    """The segments of one file, or of one file for each."""

    segments: list[DrawnSegment]
    voxels: NDArray[Any] | None = None  # a label map's: channel, X, Y, Z
    background: int | None = None  # the channel of a one-hot map that holds all the rest
    partial: bool = False  # a label that has no segment here may be drawn elsewhere

    @property
    def is_named(self) -> bool:
        """Whether any segment has a name."""
        return any(segment.name for segment in self.segments)

    def check(self) -> None:
        """Raise the first problem of anything that has a volume."""
        for segment in self.segments:
            if not segment.empty:
                segment.check()


def leaves_the_scan() -> ScanError:
    """A segment's problem."""
    return ScanError("reaches outside the scan", "other_grid")
