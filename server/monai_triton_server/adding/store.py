"""Put a new version of a pair of models into a repository, all or nothing."""

from dataclasses import dataclass
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.adding.config_edits import edited
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.transaction import Content, Transaction


@dataclass
class Model:
    config: layout.ModelConfig
    files: dict[str, Content] | None = None  # of a new version; None: there is none
    version: int = 1
    replaces_config: bool = False  # the config on disk is another model's, which never served


def with_owners_edits(repository: Path, fresh: layout.ModelConfig, *, served: bool) -> Model:
    """The model with its existing config, if it has one of the same signature."""
    folder = repository / fresh.name
    if not (folder / layout.CONFIG).exists():
        return Model(fresh)
    existing = layout.read_config(folder)
    if layout.signature(existing) == layout.signature(fresh):
        return Model(existing)
    if served:
        raise MonaiTritonError(
            f"{folder} exists with another signature (tensors, channels, axis order or runtime), "
            "which its clients rely on; choose another --name, or remove it"
        )
    return Model(fresh, replaces_config=True)


def store(repository: Path, models: list[Model], *, filling: bool) -> None:
    """`models` are the network, the pipeline and what else calls them. The caller holds the lock.

    A pipeline's version comes after its network's, so that it is never there without it. When
    `filling` a checkout's empty first version, the network comes last, as it makes the pair load.
    """
    changes = Transaction(repository)
    present = [model for model in models if (repository / model.config.name).exists()]
    for model in present:
        _put_config(changes, repository / model.config.name, model)
    for model in [models[1], models[0], *models[2:]] if filling else models:
        folder = repository / model.config.name
        if model not in present:
            _put_model(changes, folder, model)
        elif model.files is not None and model.version not in versions(folder):
            changes.put_folder(folder / str(model.version), model.files)
        elif model.files:
            for name, content in model.files.items():
                _fill(changes, folder / str(model.version) / name, content)
    changes.commit()
    for model in present:
        for name, destination in _links(repository, model).items():
            if not (link := repository / model.config.name / name).exists():
                link.unlink(missing_ok=True)
                link.symlink_to(destination)


def _put_model(changes: Transaction, folder: Path, model: Model) -> None:
    contents: dict[str, Content | None] = {
        layout.CONFIG: layout.config_text(model.config),
        str(model.version): None,
        **{f"{model.version}/{name}": content for name, content in (model.files or {}).items()},
    }
    changes.put_folder(folder, contents, _links(folder.parent, model))


def _links(repository: Path, model: Model) -> dict[str, Path]:
    packed = layout.ARCHIVE in (layout.parameter(model.config, layout.ENVIRONMENT) or "")
    archive = layout.find_archive(repository) if packed else None
    return {layout.ARCHIVE: layout.link_to(archive)} if archive else {}


def _put_config(changes: Transaction, folder: Path, model: Model) -> None:
    file = folder / layout.CONFIG
    if model.replaces_config or not file.exists():
        _fill(changes, file, layout.config_text(model.config))
    elif layout.read_config(folder) != model.config:
        changes.put_file(file, edited(file.read_bytes().decode(), model.config))


def _fill(changes: Transaction, file: Path, content: Content) -> None:
    """A file that says something else may hold its owner's edits, so it is kept beside."""
    if file.exists():
        if isinstance(content, str) and file.read_text("utf-8", "replace") == content:
            return
        kept = file.with_name(f"{file.name}.orig")
        while kept.exists():
            kept = kept.with_name(f"{kept.name}.orig")
        changes.put_file(kept, file)
    changes.put_file(file, content)
