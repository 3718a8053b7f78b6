"""The segments that a mask's file is read into, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.formats.drawn.regions import DrawnRegion

LEAVES_THE_SCAN = ScanError("reaches outside the scan", "other_grid")  # as a segment's problem


@dataclass(frozen=True, eq=False)
class DrawnSegment:
    """One structure that was drawn, with what its file says about it."""

    region: Callable[[], DrawnRegion | None]  # finds its voxels, which may take a while
    name: str | None = None
    number: int | None = None  # what --match may call it; None where an editor may renumber it
    place: tuple[int, int] | None = None  # its channel and value, in a label map
    empty: bool = False  # it is listed, and has no volume anywhere
    problem: ScanError | None = None  # why its region is not all that was drawn
    is_coded_as: Callable[[str], bool] | None = None  # whether its anatomical code means a name

    @property
    def title(self) -> str:
        """The segment's name, or `label N` if it has none."""
        return self.name or f"label {self.place[1] if self.place else self.number}"

    def check(self) -> None:
        """Raise the segment's problem, if it has one."""
        if self.problem:
            raise ScanError(f"its segment {self} {self.problem}", self.problem.code)

    def __str__(self) -> str:
        if self.name is None:
            return self.title if self.number is None else str(self.number)
        return repr(self.name) if self.number is None else f"{self.number} ({self.name!r})"


@dataclass(frozen=True)
class Drawing:
    """The segments of one file, or of a folder that has a file for each label."""

    segments: list[DrawnSegment]
    voxels: NDArray[Any] | None = None  # a label map's: channel, X, Y, Z
    background: int | None = None  # the channel of a one-hot map that holds all the rest
    per_label: bool = False  # each file is one label, so a label without a segment is unknown

    @property
    def is_named(self) -> bool:
        """Whether any segment has a name."""
        return any(segment.name for segment in self.segments)

    def check(self) -> None:
        """Raise the first problem of any segment that is not empty."""
        for segment in self.segments:
            if not segment.empty:
                segment.check()
