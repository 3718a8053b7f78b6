"""The user's cache folder."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Where downloads and exported models are kept, and where environments are built."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai-triton"
