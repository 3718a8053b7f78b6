"""MONAI bundles, and where they are found: among our recipes, at a path, or in the model zoo."""

import re
import zipfile
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.sources.bundle.config import config_file, read_bundle
from monai_triton_server.sources.bundle.source import BundleSource
from monai_triton_server.sources.recipes import RECIPES
from monai_triton_server.user_cache import cache_folder

_MAX_UNPACKED_BYTES = 16 * 2**30


class NotInZooError(MonaiTritonError):
    """MONAI's model zoo has no bundle of some name, or cannot be reached."""


def find_recipe(text: str, scratch: Path, trust: bool) -> BundleSource | None:
    """Return the recipe of this name, unless the working directory has a bundle of that name."""
    known = text == "demo" or (text in RECIPES and not config_file(Path(text)))
    return _source(text, RECIPES[text], scratch, trust) if known else None


def find(text: str, scratch: Path, trust: bool) -> BundleSource | None:
    """Return the bundle in the folder or zip at this path, or else the zoo's `NAME[@REVISION]`."""
    path = Path(text).expanduser()
    if path.is_dir():
        return _source(path.resolve().name, path, scratch, trust)
    if path.is_file():
        return _source(path.stem, _unzip(path, scratch / "bundle"), scratch, trust)
    named = re.fullmatch(r"(\w+)(?:@([\w.]+))?", text)
    return _source(named[1], _from_zoo(*named.groups()), scratch, trust) if named else None


def _source(name: str, folder: Path, scratch: Path, trust: bool) -> BundleSource:
    """Return the bundle that the folder is, or else the one bundle in the folder."""
    found = [folder] if config_file(folder) else [f for f in folder.iterdir() if config_file(f)]
    if len(found) != 1:
        raise MonaiTritonError(
            f"{name} is not one MONAI bundle: expected configs/inference.json or .yaml in it, or "
            "else nnU-Net's plans.json and fold_0"
        )
    return BundleSource(read_bundle(name, found[0].resolve(), trust), scratch)


def _unzip(file: Path, target: Path) -> Path:
    with explained(f"{file} cannot be unpacked as a bundle's zip"), zipfile.ZipFile(file) as packed:
        for name in packed.namelist():
            if not (target / name).resolve().is_relative_to(target.resolve()):
                raise MonaiTritonError(f"{file}: the entry {name!r} lies outside the archive")
        if sum(entry.file_size for entry in packed.infolist()) > _MAX_UNPACKED_BYTES:
            raise MonaiTritonError(f"{file} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB")
        target.mkdir()
        packed.extractall(target)
    return target


def _from_zoo(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    folder = cache_folder() / "zoo" / f"{name}@{revision or 'main'}"
    unused = ["docs/*", "*.ts", "*.onnx"]
    try:
        found = snapshot_download(
            f"MONAI/{name}", revision=revision, local_dir=folder, ignore_patterns=unused
        )
    except Exception as error:
        raise NotInZooError(
            f"MONAI/{name} could not be downloaded from Hugging Face ({type(error).__name__}). "
            "Download such a bundle on another machine, and pass its folder or zip."
        ) from error
    return Path(found)
