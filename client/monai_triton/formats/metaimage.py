"""MetaImage, as .mha or as .mhd beside its data. It is only read."""

import re
from functools import partial
from pathlib import Path

from monai_triton.core.errors import ScanError
from monai_triton.formats import itk


def _check_whole(path: Path, header: str, voxel_bytes: int) -> None:
    """Refuse a truncated file, about which ITK would print complaints to the terminal."""
    size = sum((path.parent / name).stat().st_size for name in itk.data_names(header))
    last_line = itk.DATA_FILE.search(header)  # attached voxels begin after it
    size = size or path.stat().st_size - (last_line.end() + 1 if last_line else 0)
    stated = re.search(r"(?m)^CompressedDataSize\s*=\s*(\d+)", header)
    unknown = re.search(r"(?m)^(CompressedData\s*=\s*True|BinaryData\s*=\s*False)", header)
    needed = int(stated[1]) if stated else 0 if unknown else voxel_bytes
    if size < needed:
        raise ScanError(f"the file is truncated: it has {size:,} of {needed:,} bytes", "unreadable")


_ORIENTED, _SPACED = r"(TransformMatrix|Orientation|Rotation)\s*=", r"Element(Spacing|Size)\s*="
read = partial(itk.read, dialect=itk.Dialect("MetaImageIO", _ORIENTED, _SPACED, _check_whole))
data_files = itk.data_files
