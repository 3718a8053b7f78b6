"""Put a new version of some models into a repository, each one whole or not at all."""

import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.atomic import atomic_write
from monai_triton.errors import MonaiTritonError
from monai_triton_server.repository import layout


@dataclass
class Model:
    config: layout.ModelConfig
    files: dict[str, str | Path] = field(default_factory=dict)  # a text, or a file to copy
    version: int = 1


def current_config(
    repository: Path, fresh: layout.ModelConfig, *, served: bool
) -> layout.ModelConfig:
    """The model's existing config, with its owner's edits, if it has one of the same signature."""
    folder = repository / fresh.name
    if not (folder / layout.CONFIG).exists():
        return fresh
    existing = layout.read_config(folder)
    if layout.signature(existing) == layout.signature(fresh):
        return existing
    if served:
        raise MonaiTritonError(
            f"{folder} exists with another signature (tensors, channels, axis order or runtime), "
            "which its clients rely on; choose another --name, or remove it"
        )
    return fresh


def store(repository: Path, models: list[Model]) -> None:
    """Models are stored in the order given, so put those that others call first."""
    created = not repository.exists()
    repository.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".adding-", dir=repository) as staging:
            # Whatever can fill the disk happens before the repository changes.
            staged = [_stage(Path(staging), model) for model in models]
            for folder, model in zip(staged, models, strict=True):
                _move_in(folder, repository / folder.name, str(model.version))
        layout.share_archive(repository)
    except OSError as error:
        if created:
            shutil.rmtree(repository, ignore_errors=True)
        raise MonaiTritonError(f"{repository} cannot be written: {error.strerror}") from error


def _stage(staging: Path, model: Model) -> Path:
    folder: Path = staging / model.config.name
    (folder / str(model.version)).mkdir(parents=True)
    (folder / layout.CONFIG).write_text(layout.config_text(model.config))
    for name, content in model.files.items():
        if isinstance(content, Path):
            shutil.copyfile(content, folder / str(model.version) / name)
        else:
            (folder / str(model.version) / name).write_text(content)
    return folder


def _move_in(staged: Path, target: Path, version: str) -> None:
    if not target.exists():
        staged.rename(target)
        return
    known = (target / layout.CONFIG).exists()
    # An unchanged config keeps its comments.
    if not known or layout.read_config(target) != layout.read_config(staged):
        with atomic_write(target / layout.CONFIG) as partial:
            shutil.copyfile(staged / layout.CONFIG, partial)
    if not (target / version).exists():
        (staged / version).rename(target / version)
        return
    for file in (staged / version).iterdir():
        os.replace(file, target / version / file.name)
