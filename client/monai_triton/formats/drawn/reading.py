"""The one reader of references, corrected masks and submitted labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

from typing_extensions import override

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats import picture
from monai_triton.formats.drawn import maps
from monai_triton.formats.drawn.regions import DrawnRegion
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.volumes import codec


class LabelMapLimits(Limits):
    """Limits that let a map be one voxel thin, since editors crop it to what was drawn."""

    @override
    def check_shape(self, shape: Sequence[int]) -> None:
        """Refuse a map that is too large."""
        super().check_shape([max(side, 2) for side in shape])


def read_drawing(
    file: File, scan: Scan, limits: Limits, *, trusted: bool = False, any_scan: bool = False
) -> Drawing:
    """Read a mask's file. Raises if it is unreadable, no mask, or of another scan or grid.

    A `trusted` file was accepted as this scan's mask before, so it is not checked again. With
    `any_scan`, the file may say that it is of another patient or study.
    """
    limits = LabelMapLimits(**asdict(limits))
    with reading(file):
        if (kind := file.kind()) == "dicom":
            from monai_triton.formats.drawn import dicom  # it needs the extra

            drawing = dicom.read(file, scan, trusted=trusted, any_scan=any_scan)
        elif kind in VOLUME_FORMATS:
            drawing = maps.read(file, codec(kind).read(file, limits), scan, trusted=trusted)
        elif 1 in scan.shape and picture.is_picture(file):
            drawing = maps.read(file, picture.read(file, limits), scan, trusted=trusted)
        else:
            raise ScanError("it is neither NIfTI, NRRD nor DICOM, or is damaged", "unreadable")
    if trusted:
        return replace(drawing, segments=[replace(s, problem=None) for s in drawing.segments])
    return drawing


def only_region(file: File, drawing: Drawing) -> DrawnRegion | None:
    """Return the voxels in a file that holds one label, under any value or name."""
    with reading(file):
        drawn = [segment for segment in drawing.segments if not segment.empty]
        if len(drawn) > 1:
            raise ScanError("it has several labels, and is the file of one", "not_a_mask")
        drawing.check()
        return drawn[0].region() if drawn else None


def read_folder(names: Mapping[Path, str], read: Callable[[File], Drawing]) -> Drawing:
    """Return a segment for each file. A file is read only when its voxels are asked for."""

    def region(path: Path) -> DrawnRegion | None:
        return only_region(file := File(path), read(file))

    segments = [DrawnSegment(cache(partial(region, path)), name) for path, name in names.items()]
    return Drawing(segments, per_label=True)
