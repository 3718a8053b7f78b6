"""Volumes whose header and voxels lie in different files."""

import functools
import os
import re
from collections import defaultdict
from pathlib import Path

from monai_triton.formats.files import File, open_zip

_HEADER_BYTES = 2**18
_MAX_DATA_FILES = 2**15
_DATA_FILE = re.compile(r"^(?:data ?file\s*:|ElementDataFile\s*=)[ \t]*(.+?)[ \t\r]*$", re.M | re.I)
_NUMBERED = re.compile(r"(.*%\d*d.*?)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(?:\s+\d+)?")


def partner(file: File, suffix: str) -> File | None:
    """Return the other half of a .hdr/.img pair, in upper or lower case, gzipped or not."""
    if file.content is not None:
        return None
    name = file.member or file.path.name
    stem = re.sub(r"(?i)\.gz$", "", name).rpartition(".")[0]
    if not file.member and (exact := file.path.with_name(stem + suffix)).exists():
        return File(exact)
    holder = file.path if file.member else file.path.parent
    found = _names_in(holder, holder.stat().st_mtime_ns).get((stem + suffix).lower(), [])
    # Where only case tells two pairs apart, take the one whose stem matches exactly.
    best = max(found, key=lambda other: other.startswith(stem), default=None)
    if best is None:
        return None
    return File(holder, best) if file.member else File(holder / best)


@functools.lru_cache(maxsize=64)
def _names_in(holder: Path, _changed: int) -> dict[str, list[str]]:
    """Index the names in a folder or a zip, since a listing for each pair would be quadratic."""
    names = defaultdict(list)
    for name in os.listdir(holder) if holder.is_dir() else open_zip(holder).namelist():
        names[name.lower().removesuffix(".gz")].append(name)
    return names


def text_header(file: File) -> str:
    """Return the start of a NRRD or a MetaImage as text, with one character for each byte."""
    with file.open() as stream:
        text = stream.read(_HEADER_BYTES).decode("latin-1")
    return re.split(r"\r?\n\r?\n", text, maxsplit=1)[0] if text.startswith("NRRD") else text


def data_offset(header: str) -> int:
    """Return the offset at which a MetaImage's attached voxels begin."""
    line = _DATA_FILE.search(header)
    return line.end() + 1 if line else 0


def data_names(header: str) -> list[str]:
    """Return the names of the files that hold the voxels of a NRRD or a MetaImage."""
    line = _DATA_FILE.search(header)
    if not line or line[1].upper() == "LOCAL":
        return []
    if re.fullmatch(r"LIST(\s+\dD?)?", line[1]):
        names = [name.strip() for name in header[line.end() :].splitlines() if name.strip()]
    elif numbered := _NUMBERED.fullmatch(line[1]):
        first, last, step = map(int, numbered.groups()[1:])
        names = [
            numbered[1] % n for n in range(first, last + (step > 0 or -1), step)[:_MAX_DATA_FILES]
        ]
    else:
        names = [line[1]]
    return [os.fsdecode(name.encode("latin-1")) for name in names]


def data_files(file: File) -> list[File]:
    """Return the files of `data_names`, or none in a zip, where ITK cannot read them."""
    names = [] if file.member else data_names(text_header(file))
    return [File(file.path.parent / name) for name in names]
