"""Find the bundle that a SOURCE names: a recipe, a model zoo name, a folder or a zip."""

import json
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ValidationError

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.sources.downloads import Download, cache_folder, fetch, unpack_member

_RECIPES = Path(__file__).parents[1] / "recipes"
_DEMO = Path(__file__).parents[2] / "demo" / "bundle"
_CONFIG_NAMES = ("inference.json", "inference.yaml", "inference.yml")
_MAX_UNPACKED_BYTES = 16 * 2**30


class Recipe(BaseModel, frozen=True, extra="forbid"):
    """`monai_triton` in a recipe's metadata.json: its weights, and any contract it must keep."""

    download: Download | None = None
    demo: bool = False
    name: str | None = None
    network_name: str | None = None
    network_tensors: tuple[str, str] = ("INPUT__0", "OUTPUT__0")
    network_shape: tuple[int, ...] | None = None
    network_batch: int | None = None
    mask_shape: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    scratch: Path

    @property
    def config_file(self) -> Path:
        return next(f for name in _CONFIG_NAMES if (f := self.folder / "configs" / name).is_file())

    @cached_property
    def metadata(self) -> dict[str, Any]:
        file = self.folder / "configs" / "metadata.json"
        try:
            return dict(json.loads(file.read_text("utf-8-sig"))) if file.exists() else {}
        except (ValueError, TypeError) as error:
            raise MonaiTritonError(f"{file} is not a JSON object: {error}") from error

    @cached_property
    def recipe(self) -> Recipe:
        try:
            return Recipe.model_validate(self.metadata.get("monai_triton", {}))
        except ValidationError as error:
            raise MonaiTritonError(f"metadata.json: monai_triton: {error}") from error

    @property
    def scripts(self) -> list[Path]:
        return sorted(self.folder.rglob("*.py"))

    def weights(self, given: Path | None, own: Path) -> Path:
        """The weights file: the one given, else the bundle's `own`, else the published one."""
        download = self.recipe.download
        file = given or (fetch(download, self.scratch) if download and not own.exists() else own)
        if not file.is_file():
            raise MonaiTritonError(
                f"{file}: no such file"
                if given
                else f"{self.name} comes without its weights ({own.name}); pass --weights FILE"
            )
        if download and download.member:
            return unpack_member(file, download.member, self.scratch)
        return file


def recipe_names() -> list[str]:
    return sorted(folder.name for folder in _RECIPES.iterdir() if _is_bundle(folder))


def find_source(source: str, scratch: Path) -> Source:
    path = Path(source).expanduser()
    if source == "demo":
        return Source(source, _DEMO, scratch)
    if source in recipe_names() and not _is_bundle(path):
        return Source(source, _RECIPES / source, scratch)
    if path.is_dir():
        return Source(path.resolve().name, _bundle_in(path, source), scratch)
    if path.is_file():
        return Source(path.stem, _bundle_in(_unzip(path, scratch / "bundle"), source), scratch)
    if match := re.fullmatch(r"(\w+)(?:@([\w.]+))?", source):
        return Source(match[1], _bundle_in(_from_zoo(match[1], match[2]), source), scratch)
    raise MonaiTritonError(f"{source}: no such file or folder")


def is_weights_file(source: str) -> bool:
    """Whether `source` is a file that is no zipped bundle. Torch's own files are zips too."""
    if not Path(source).is_file():
        return False
    if not zipfile.is_zipfile(source):
        return True
    with zipfile.ZipFile(source) as archive:
        return not any(PurePosixPath(name).name in _CONFIG_NAMES for name in archive.namelist())


def _is_bundle(folder: Path) -> bool:
    return any((folder / "configs" / name).is_file() for name in _CONFIG_NAMES)


def _bundle_in(folder: Path, source: str) -> Path:
    found = [folder] if _is_bundle(folder) else [f for f in folder.iterdir() if _is_bundle(f)]
    if len(found) != 1:
        raise MonaiTritonError(
            f"{source} is not one MONAI bundle: expected configs/inference.json or .yaml in it"
        )
    return found[0].resolve()


def _unzip(file: Path, target: Path) -> Path:
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if not (target / name).resolve().is_relative_to(target.resolve()):
                    raise MonaiTritonError(f"{file}: the entry {name!r} lies outside the archive")
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise MonaiTritonError(f"{file} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB")
            target.mkdir()
            archive.extractall(target)
    except zipfile.BadZipFile as error:
        raise MonaiTritonError(f"{file} is not a bundle's zip: {error}") from error
    return target


def _from_zoo(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            f"MONAI/{name}",
            revision=revision,
            local_dir=cache_folder() / "zoo" / f"{name}@{revision or 'main'}",
            ignore_patterns=["docs/*", "*.ts", "*.onnx"],
        )
    except Exception as error:
        raise MonaiTritonError(
            f"{name} is not a folder or a recipe ({', '.join(recipe_names())}), and MONAI/{name} "
            f"could not be downloaded from Hugging Face ({type(error).__name__}). Download the "
            "bundle on another machine, and pass its folder or zip."
        ) from error
    return Path(folder)
