"""The bundles that come with this package: the folders beside this file, and `demo`."""

from pathlib import Path

from monai_triton_server.sources.bundle.config import config_file
from monai_triton_server.sources.bundle.source import BundleSource

_HERE = Path(__file__).parent
NAMES = sorted(folder.name for folder in _HERE.iterdir() if config_file(folder))


def find(text: str, scratch: Path, trust: bool) -> BundleSource | None:
    """Return the recipe of this name, unless the working directory has a bundle of that name."""
    if text == "demo":
        return BundleSource.at(text, _HERE.parents[1] / "demo" / "bundle", scratch, trust)
    known = text in NAMES and not config_file(Path(text))
    return BundleSource.at(text, _HERE / text, scratch, trust) if known else None
