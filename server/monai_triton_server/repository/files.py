"""A model's version folders and their files. The packed environment runs this too."""

import re
from pathlib import Path

CONFIG = "config.pbtxt"
PIPELINE = "pipeline.json"
EXPORT = "export.json"
PROOF = "proof.json"
ABOUT = "about.json"


def versions(model: Path) -> list[int]:
    """As Triton reads them: a folder named 01 is none."""
    folders = model.iterdir() if model.is_dir() else ()
    return sorted(
        int(f.name) for f in folders if re.fullmatch("0|[1-9][0-9]*", f.name) and f.is_dir()
    )
