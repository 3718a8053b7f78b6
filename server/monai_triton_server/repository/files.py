"""A model's version folders and their files. The packed environment runs this too."""

import contextlib
import os
import re
from pathlib import Path

CONFIG = "config.pbtxt"
PIPELINE = "pipeline.json"
EXPORT = "export.json"
PROOF = "proof.json"
ABOUT = "about.json"


def versions(model: Path) -> list[int]:
    """Return a model's version numbers as Triton reads them: a folder named 01 is no version."""
    folders = model.glob("[0-9]*")
    return sorted(
        int(f.name) for f in folders if re.fullmatch("0|[1-9][0-9]*", f.name) and f.is_dir()
    )


def size_bytes(folder: Path) -> int:
    """Return the size of all files in a folder. A link counts as itself, not as its target."""
    total = 0
    for top, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it may have been removed just now
                total += Path(top, name).lstat().st_size
    return total
