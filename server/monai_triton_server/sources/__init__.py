"""Where models come from. A new kind is a `Source`, and a line in `FINDERS`.

The kinds need torch, and the catalogue must not wait for that, so each is imported when it is asked.
"""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.core.errors import MonaiTritonError

if TYPE_CHECKING:
    from monai_triton_server.sources.base import Finder, Source


def _finder(name: str) -> "Finder":
    return lambda *arguments: pkgutil.resolve_name(f"{__name__}.{name}")(*arguments)


# Asked in this order. A bundle takes any folder or file, so other formats come before it.
FINDERS: tuple["Finder", ...] = (
    _finder("bundle:find_recipe"),
    _finder("one_file:find"),
    _finder("nnunet:find"),
    _finder("totalsegmentator:find"),
    _finder("bundle:find"),
)


def find_source(text: str, scratch: Path, trust: bool = False) -> "Source":
    """Return the model that `add`'s SOURCE names. The model's own scripts run only with `trust`."""
    from monai_triton_server.sources.bundle import NotInZooError
    from monai_triton_server.sources.catalogue import suggestion

    try:
        for find in FINDERS:
            if source := find(text, scratch, trust):
                return source
    except NotInZooError as error:
        known = "a folder, or a recipe or a task in `monai-triton-server catalogue`"
        raise MonaiTritonError(f"{text} is not {known}{suggestion(text) or '.'} {error}") from error
    raise MonaiTritonError(f"{text}: no such file or folder{suggestion(text)}")


def is_weights_file(text: str) -> bool:
    """Whether the path is a file that is no zipped bundle."""
    from monai_triton_server.sources.bundle.config import CONFIG_NAMES
    from monai_triton_server.sources.checkpoints import names_in_zip

    return Path(text).is_file() and names_in_zip(Path(text)).isdisjoint(CONFIG_NAMES)
