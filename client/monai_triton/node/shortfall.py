"""Why a series may be only a part: it was cut off, or its own headers show it to be short."""

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import hint, numbers, read_dataset, text
from monai_triton.formats.dicom.passes import GAP_FACTOR
from monai_triton.formats.files import File, reading
from monai_triton.node.entries import SpoolEntry

_CUT = "its sender was cut off, or sent an image that could not be taken"
# Numbers that start later than this many times the series' length were counted on from elsewhere.
_LATEST_START = 5


@dataclass(frozen=True)
class _Image:
    number: int | None
    position: tuple[float, ...] | None
    frames: int
    derived: bool
    acquisition: str
    in_series: int  # the stated counts; 0 where there is none
    in_acquisition: int


_Others = Callable[[], list[list[_Image]]]  # the rest of the study, which is read only if need be


def shortfall(
    entry: SpoolEntry, folder: Path, study: Iterable[Path], *, by_numbers: bool = True
) -> str | None:
    """Return why the series in `folder` may be only a part, or None if nothing suggests that."""
    images = _images(folder)
    others = cache(lambda: [_images(other) for other in study if other != folder])
    if short := _by_count(images, others):
        return short
    if _meets_its_count(images):
        return None
    if entry.cut or set(entry.awaited) - {image.number for image in images}:
        return _CUT
    return _by_numbers(images, others) if by_numbers else None


def _images(folder: Path) -> list[_Image]:
    images = []
    for path in folder.glob("*.dcm"):
        with contextlib.suppress(ScanError), reading(path):  # the reader names what is damaged
            images.append(_image(File(path)))
    return images


def _image(file: File) -> _Image:
    header = read_dataset(file)

    def count(keyword: str) -> int:
        return int(hint(header, keyword) or 0)

    number, derived = hint(header, "InstanceNumber"), "DERIVED" in text(header, "ImageType")
    slices = count("NumberOfSlices") if text(header, "Modality") == "PT" else 0
    return _Image(
        number=None if number is None else int(number),
        position=numbers(header, "ImagePositionPatient", 3),
        frames=count("NumberOfFrames") or 1,
        derived=derived,
        acquisition=text(header, "AcquisitionNumber"),
        in_series=count("NumberOfSeriesRelatedInstances") or count("InConcatenationTotalNumber"),
        # A reformat inherits these from the series that it was made of.
        in_acquisition=0 if derived else count("ImagesInAcquisition") or slices,
    )


def _frames(images: Iterable[_Image]) -> int:
    return sum(image.frames for image in images)


def _meets_its_count(images: list[_Image]) -> bool:
    in_series, in_acquisition = {i.in_series for i in images}, {i.in_acquisition for i in images}
    return in_series == {len(images)} or in_acquisition == {_frames(images)}


def _by_count(images: list[_Image], others: _Others) -> str | None:
    """Compare with the headers' counts. An acquisition may be a series, a pass, or several series."""
    stated = max((image.in_series for image in images), default=0)
    if len(images) < stated:
        return f"it has {len(images)} of the {stated} images that its headers state"
    if _meets_its_count(images):
        return None
    groups = Counter[tuple[str, int]]()
    for image in images:
        groups[image.acquisition, image.in_acquisition] += image.frames
    for_each = any(had == stated for (_, stated), had in groups.items())
    for group, frames in groups.items():
        had, stated = frames if for_each else _frames(images), group[1]
        if had < stated:
            kin = (i for other in others() for i in other)
            elsewhere = _frames(i for i in kin if (i.acquisition, i.in_acquisition) == group)
            if had + elsewhere != stated:
                return f"it has {had} of the {stated} images that its headers state"
    return None


def _by_numbers(images: list[_Image], others: _Others) -> str | None:
    """Look for a late start or a hole in the images' numbers, if the numbering is orderly."""
    by_number = {i.number: i for i in images if i.number is not None and i.frames == 1}
    if len(ordered := sorted(by_number)) < 2:
        return None
    steps = [after - before for before, after in pairwise(ordered)]
    if steps.count(step := statistics.mode(steps)) < 0.8 * len(steps):
        return None

    def begins(number: int) -> bool:
        """Return whether a count may start there: at a round number, or where another series' ends."""
        ends = (max((i.number or 0 for i in other), default=0) for other in others())
        return (number >= 100 and number % 100 < 2) or number - step in ends

    def apart_mm(*pair: int) -> float:
        before, after = (by_number[number].position for number in pair)
        return math.dist(before, after) if before and after else 0

    first = ordered[0]
    # A reformat's first image is often a picture of where its slices lie, which routers drop.
    missing = (first - 1) // step - by_number[first].derived
    if 0 < missing <= _LATEST_START * len(ordered) and not begins(first):
        return f"its images' numbers start at {first}"
    lengths = {len(list(run)) for even, run in groupby(steps, lambda taken: taken == step) if even}
    usual_mm = statistics.median(apart_mm(*pair) for pair in pairwise(ordered))
    for before, after in pairwise(ordered) if len(lengths) > 1 else ():
        # Where the slices lie side by side, only the numbers have a hole.
        hole = after - before > step and apart_mm(before, after) > GAP_FACTOR * usual_mm
        if hole and not begins(after):
            return f"its images' numbers skip from {before} to {after}"
    return None
