"""The user's cache folder."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the folder for downloads, exported models and environments that are being built."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai-triton"
