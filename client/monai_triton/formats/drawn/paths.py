"""The files that a reference's path stands for."""

import glob
import os
import re
from pathlib import Path

from monai_triton.formats.kinds import VOLUME_FORMATS

LABEL = "{label}"
_VOLUMES = [s for f in VOLUME_FORMATS.values() for s in (*f.writes, *f.suffixes) if s != ".img"]
_SUFFIXES = "|".join(map(re.escape, [*_VOLUMES, ".dcm", ".png"]))
_MASK_NAME = re.compile(rf"([^.].*?)(?:{_SUFFIXES})(?:\.gz)?", re.I | re.S)


def reference_files(path: str) -> dict[Path, str]:
    """Return the file, the folder's masks, or the files that fit `{label}`, each with its name."""
    if os.path.isfile(path):
        named = _MASK_NAME.fullmatch(os.path.basename(path))
        return {Path(path): named[1] if named else Path(path).stem}
    if LABEL in path:
        first, *rest = os.path.normpath(path).split(LABEL)
        fits = re.compile(re.escape(first) + "(.+)" + r"(?:\1)".join(map(re.escape, rest)), re.S)
        found = {file: fits.fullmatch(file) for file in _files([first, *rest])}
    else:
        files = _files([os.path.join(path, ""), ""]) if path else []
        found = {file: _MASK_NAME.fullmatch(os.path.basename(file)) for file in files}
    # Labels that share a name have the files `liver` and `liver~2`.
    return {
        Path(file): re.sub(r"(?<=.)~\d+$", "", named[1]) for file, named in found.items() if named
    }


def is_named_as_mask(path: str) -> bool:
    """Return whether the path ends as a mask's file does, whether or not it exists."""
    return bool(_MASK_NAME.fullmatch(os.path.basename(path)))


def _files(parts: list[str]) -> list[str]:
    """Return the files whose path is these parts with any text between them."""
    try:
        return sorted(filter(os.path.isfile, glob.glob("*".join(map(glob.escape, parts)))))
    except ValueError:  # no path can be spelt so
        return []
