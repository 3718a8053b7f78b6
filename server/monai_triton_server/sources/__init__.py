"""Where models come from. A new kind is a `Source`, and a line in `FINDERS`."""

from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.sources import bundle, nnunet, one_file
from monai_triton_server.sources.base import Finder, Source
from monai_triton_server.sources.bundle import is_weights_file

__all__ = ["FINDERS", "find_source", "is_weights_file"]

# Asked in this order. A bundle takes any folder or file, so other formats come before it.
FINDERS: tuple[Finder, ...] = (bundle.find_recipe, one_file.find, nnunet.find, bundle.find)


def find_source(text: str, scratch: Path, trust: bool = False) -> Source:
    """Return the model that `add`'s SOURCE names. The model's own scripts run only with `trust`."""
    for find in FINDERS:
        if source := find(text, scratch, trust):
            return source
    raise MonaiTritonError(f"{text}: no such file or folder")
