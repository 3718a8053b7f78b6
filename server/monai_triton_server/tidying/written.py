"""Tell the files that `add` and `pack` wrote from those that a user put beside them."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from monai_triton.core.digests import current_digest
from monai_triton_server.plan.stored import Export
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import (
    ABOUT,
    CONFIG,
    EXPORT,
    PIPELINE,
    PROOF,
)
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.tidying.calls import config_of

# The suffix of each model of a file endpoint, and its task. Callers come first.
_ENDPOINT = {"_file": "file", "_decode": "decode", "_encode": "encode"}
_MODEL_PY = re.compile(
    rb'("""[^\n]*"""\s+)?from monai_triton_server\.backend\.model import TritonPythonModel\s+'
    rb'(__all__ = \["TritonPythonModel"\]\s*)?'
)


def endpoint_of(pipeline: Path) -> list[Path]:
    """The models of its file endpoint, callers first."""
    models = (pipeline.with_name(pipeline.name + suffix) for suffix in _ENDPOINT)
    return [model for model in models if endpoints_pipeline(model)]


def endpoints_pipeline(model: Path) -> str | None:
    """The pipeline's name, if this model is a part of its file endpoint."""
    config = config_of(model)
    for suffix, task in _ENDPOINT.items():
        if config and model.name.endswith(suffix) and layout.parameters(config).get("task") == task:
            return model.name.removesuffix(suffix)
    return None


def exported_files(network_version: Path, export: Export) -> list[Path]:
    """The file that this record speaks for, whole or broken; not one that has replaced it."""
    recorded, found = export.network_file, []
    for runtime in RUNTIMES.values():
        file = network_version / runtime.file
        if not file.is_file() or (recorded and recorded.name != file.name):
            continue
        # Format 1 has no digest to check.
        if not recorded or not runtime.looks_whole(file) or current_digest(file) == recorded.sha256:
            found.append(file)
    return found


def strangers_in_model(model: Path, networks: Collection[Path]) -> Iterator[Path]:
    """What is not ours in a model's folder. `networks` are the exported files that are."""
    for path in sorted(model.iterdir()):
        if path.name.isdecimal() and path.is_dir():
            yield from strangers_in_version(path, networks)
        elif path.name not in (CONFIG, layout.ARCHIVE) or path.is_dir():
            yield path


def strangers_in_version(version: Path, networks: Collection[Path]) -> list[Path]:
    """The same for one version's folder."""
    if version.is_symlink():
        return [version]
    return [p for p in sorted(version.iterdir()) if p.is_symlink() or not _is_ours(p, networks)]


def _is_ours(path: Path, networks: Collection[Path]) -> bool:
    if path.is_dir():
        return path.name == "__pycache__" and all(f.suffix == ".pyc" for f in path.iterdir())
    if path.name in ("model.py", ".gitkeep"):
        return not (text := path.read_bytes()) or bool(_MODEL_PY.fullmatch(text))
    return path.name in (PIPELINE, EXPORT, PROOF, ABOUT) or path in networks


def links_into(folders: Collection[Path], repository: Path) -> Iterator[Path]:
    """The links elsewhere in the repository that would lead nowhere without these folders."""
    real = [folder.resolve() for folder in folders]
    for top, subfolders, files in os.walk(repository):
        subfolders[:] = [name for name in subfolders if Path(top, name) not in folders]
        for link in filter(Path.is_symlink, (Path(top, name) for name in (*subfolders, *files))):
            first = link.parent / link.readlink()  # which may be a link in its turn
            places = (Path(os.path.realpath(path)) for path in (first.parent, link))
            if any(place.is_relative_to(folder) for place in places for folder in real):
                yield link
