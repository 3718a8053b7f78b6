"""The text file of `--list`, and the paths that a list or a manifest holds."""

import os
import re
import unicodedata
from pathlib import Path

from monai_triton.finding.manifest.sheet import SheetError, decode, read_limited
from monai_triton.finding.walk import expand


def read_list(file: Path) -> list[list[str]]:
    """Return the paths of each line. Tabs part the channels of one scan."""
    try:
        text = decode(read_limited(file))
    except SheetError as error:
        raise ValueError(f"{file}: {error}") from error
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell for part in line.split("\t") if (cell := part.strip().strip('"'))]
        if not cells or line.lstrip().startswith("#"):
            continue
        rows.append(paths := [located(file, cell) for cell in cells])
        # A missing file fails later, unless the list itself is at fault.
        for cell in (cell for cell, path in zip(cells, paths, strict=True) if not is_there(path)):
            if cause := unreachable(cell):
                raise ValueError(f"{file} {cause} on line {number}: {cell}")
            fields = filter(None, (field.strip(' "') for field in re.split("[,;]", cell)))
            holds_path = any(is_there(located(file, field)) for field in fields)
            is_id_beside_path = not re.search(r"[./\\]", cell) and any(map(is_there, paths))
            if (holds_path and re.search("[,;]", cell)) or is_id_beside_path:
                raise ValueError(
                    f"{file} has columns (line {number}: {line!r}), but a list takes one path on "
                    "each line; save the column of paths alone"
                )
    return rows


def is_there(path: str) -> bool:
    """Return whether the path exists, or is a glob that matches something."""
    try:
        return os.path.lexists(path) or bool(expand(path))
    except UnicodeError:  # the locale cannot spell it
        return False


def located(file: Path, cell: str) -> str:
    """Return the path in a cell of `file`, relative to that file. Backslashes may part folders.

    macOS stores an accent apart from its letter, so both spellings are tried.
    """
    spelt = (cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell))
    texts = dict.fromkeys(text for form in spelt for text in (form, form.replace("\\", "/")))
    paths = [str(file.parent / os.path.expanduser(text)) for text in texts]
    return next(filter(is_there, paths), paths[0])


def unreachable(cell: str) -> str | None:
    """Return why this machine can have no such path, if the path's text shows that."""
    try:
        os.fsencode(cell)
    except UnicodeError:
        return "has a name outside this locale (set LC_ALL=C.UTF-8)"
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", cell):
        return "has a Windows path (give it as this machine has it, or relative to this file)"
    return None
