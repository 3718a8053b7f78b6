"""Put a new version of a pair of models into a repository, all or nothing."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.adding.ownership import check_ownership, stored_specs
from monai_triton_server.plan.steps import any_axis_order
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import EXPORT, versions
from monai_triton_server.repository.removed import Removed
from monai_triton_server.repository.transaction import Content, Transaction


@dataclass
class NewModel:
    """A model as it is to be stored."""

    folder: Path
    config: layout.ModelConfig
    replaces_config: bool = False  # there is none on disk, or another that never served
    files: dict[str, Content] | None = None  # of a new version; None: there is none
    version: int = 1
    replaced: dict[Path, Content] = field(default_factory=dict)  # files of a version that it has


@dataclass(frozen=True)
class Destination:
    """Where an `add` writes. It holds only for as long as the repository stays locked."""

    models: list[NewModel]  # the network, the pipeline and any file endpoint
    version: int  # for a new one
    filling: bool  # a checkout has that version's folders already, without weights

    @classmethod
    def of(cls, repository: Path, fresh: list[layout.ModelConfig]) -> "Destination":
        """Raises if a model on disk is not ours, or has served with another signature."""
        check_ownership(repository, fresh)
        network, pipeline = (repository / config.name for config in fresh[:2])
        numbers = {*versions(pipeline), *versions(network)}
        called = {network, *(repository / s.network.model for s in stored_specs(pipeline).values())}
        served = any(pipeline.glob(f"*/{EXPORT}")) or any(any(n.glob("*/model.*")) for n in called)
        filling = numbers == {1} and not served
        models = [_with_owners_edits(repository / c.name, c, served=served) for c in fresh]
        removed = Removed.read(repository).highest_version  # clients may still pin those
        numbers |= {removed.get(model.name, 0) for model in (pipeline, network)}
        return cls(models, 1 if filling else max(numbers) + 1, filling)

    def store(self) -> None:
        """Write what differs from the disk.

        A pipeline's version comes after its network's, so that it is never there without it. In
        a checkout's empty first version the network comes last, as it makes the pair load.
        """
        network, pipeline, *steps = self.models
        changes = Transaction(network.folder.parent)
        present = [model for model in self.models if model.folder.exists()]
        for model in present:
            _put_config(changes, model)
            for file, content in model.replaced.items():
                changes.put_file(file, content)
        for model in [pipeline, network, *steps] if self.filling else self.models:
            folder = model.folder / str(model.version)
            if model not in present:
                _put_model(changes, model)
            elif model.files is not None and not folder.is_dir():
                changes.put_folder(folder, model.files, {})
            else:
                for name, content in (model.files or {}).items():
                    _fill(changes, folder / name, content)
        changes.commit()
        for model in present:
            for name, destination in _links(model).items():
                if not (link := model.folder / name).exists():
                    link.unlink(missing_ok=True)
                    link.symlink_to(destination)


def _with_owners_edits(folder: Path, fresh: layout.ModelConfig, *, served: bool) -> NewModel:
    """The model with its existing config, if it has one of the same signature."""
    existing = layout.read_config(folder) if (folder / layout.CONFIG).exists() else None
    if existing and layout.signature(existing) == layout.signature(fresh):
        if _all_reorient(folder):  # the others were removed, or 0.1.0 saw only a first step
            layout.set_parameters(existing, {"any_axis_order": "true"})
        return NewModel(folder, existing)
    if existing and served:
        raise MonaiTritonError(
            f"{folder} exists with another signature (tensors, channels or runtime), "
            "which its clients rely on; choose another --name, or take it out with "
            "`monai-triton-server remove`"
        )
    return NewModel(folder, copy.deepcopy(fresh), replaces_config=True)


def _all_reorient(pipeline: Path) -> bool:
    specs = stored_specs(pipeline).values()
    return 0 < len(specs) == len(versions(pipeline)) and all(map(any_axis_order, specs))


def _put_model(changes: Transaction, model: NewModel) -> None:
    contents: dict[str, Content | None] = {
        layout.CONFIG: layout.config_text(model.config),
        str(model.version): None,
        **{f"{model.version}/{name}": content for name, content in (model.files or {}).items()},
    }
    changes.put_folder(model.folder, contents, _links(model))


def _links(model: NewModel) -> dict[str, Path]:
    packed = layout.ARCHIVE in layout.parameters(model.config).get(layout.ENVIRONMENT, "")
    archive = layout.find_archive(model.folder.parent) if packed else None
    return {layout.ARCHIVE: layout.link_to(archive)} if archive else {}


def _put_config(changes: Transaction, model: NewModel) -> None:
    file = model.folder / layout.CONFIG
    if model.replaces_config:
        _fill(changes, file, layout.config_text(model.config))
    else:
        changes.put_config(model.folder, model.config)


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
