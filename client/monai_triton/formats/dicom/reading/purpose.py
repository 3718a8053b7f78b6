"""Tell a series that was never meant as a volume from a volume that is broken."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import hint, read_dataset, text
from monai_triton.formats.dicom.reading.header import summarise_header
from monai_triton.formats.dicom.slices import Slice, SliceTag
from monai_triton.formats.files import File, reading

_RENDERED = re.compile(r"(?<![A-Z])(MIP|MINIP|MNIP|MAX_IP|MIN_IP|VRT)(?![A-Z])")  # in ImageType
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"  # also the start of its multi-frame classes
_MOST_POSITIONS = 4  # the most that a monitoring series has, or a survey in each of its planes
_LEAST_REPEATS = 3
_TURNED_COSINE = 0.985  # 10 degrees; a volume's damaged headers stray by less

_Planes = dict[tuple[float, ...], Counter[tuple[float | None, ...]]]  # the images at each position


def other_than_volume(files: Iterable[File]) -> str | None:
    """Return what a series is instead of a volume, or None as soon as it may be one."""
    planes: _Planes = defaultdict(Counter)
    slices: list[Slice] = []
    rendered, captures, unplaced = True, True, 0
    for file in files:
        try:
            with reading(file):
                summary = summarise_header(file, header := read_dataset(file))
                location = hint(header, "SliceLocation")  # anonymisers may erase only positions
                kind, frames = text(header, "SOPClassUID"), hint(header, "NumberOfFrames") or 1
        except ScanError:
            return None
        if summary.problem:
            unplaced += int(frames)
            captures &= f"{kind}.".startswith(f"{_SECONDARY_CAPTURE}.")
        for image in summary.slices:
            slices.append(image)
            rendered &= bool(_RENDERED.search(str(image.tags.get(SliceTag.KIND, "")).upper()))
            plane = planes[tuple(np.round(image.orientation, 2))]
            plane[(*np.round(image.position, 1), location)] += 1
            if len(plane) > _MOST_POSITIONS and not rendered:
                return None
    if unplaced:
        return "pictures" if not slices and (captures or unplaced == 1) else None
    if len(slices) < 2:
        return None
    return "projections, such as a MIP" if rendered else _by_planes(planes, slices)


def _by_planes(planes: _Planes, slices: list[Slice]) -> str | None:
    most = max(map(len, planes.values()))
    if len(planes) > 1:
        turned = any(abs(image.normal @ slices[0].normal) < _TURNED_COSINE for image in slices)
        few = most <= (_MOST_POSITIONS if len(planes) > 2 else 1)
        return f"views in {len(planes)} planes" if turned and few else None
    (positions,) = planes.values()
    if most == 1:
        erased = not any(slices[0].position)  # as by an anonymiser
        return None if erased else f"{len(slices)} images at one position"
    watched = most <= _MOST_POSITIONS and min(positions.values()) >= _LEAST_REPEATS
    return f"{len(slices)} images at {most} positions" if watched else None
