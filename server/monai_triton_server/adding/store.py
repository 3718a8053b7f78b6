"""Put a new version of a pair of models into a repository, all or nothing.

`add` writes only into the folders that it made for this name.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.steps import any_axis_order
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import EXPORT, versions
from monai_triton_server.repository.removed import Removed
from monai_triton_server.repository.survey import ModelFolder, Survey, find_archive, survey
from monai_triton_server.repository.transaction import Content, Transaction


@dataclass
class NewModel:
    """A model as it is to be stored."""

    folder: Path
    config: layout.ModelConfig
    replaces_config: bool = False  # the folder has no config, or one that never served
    files: dict[str, Content] | None = None  # of a new version, if there is one
    version: int = 1
    replaced: dict[Path, Content] = field(default_factory=dict)  # files of an existing version


@dataclass(frozen=True)
class Destination:
    """Where an `add` writes. It is valid only while the repository stays locked."""

    models: list[NewModel]  # the network, the pipeline and any file endpoint
    existing: ModelFolder  # the pipeline as it is on disk now
    version: int  # the number for a new version
    filling: bool  # a checkout has that version's folders already, without weights
    archive: Path | None  # the repository's monai.tar.gz
    found: Survey

    @classmethod
    def of(cls, repository: Path, fresh: list[layout.ModelConfig]) -> "Destination":
        """Find the destination. Raises for a model that `add` did not write, or another signature."""
        found, folders = survey(repository, every_folder=True), [repository / c.name for c in fresh]
        _check_ownership(found, folders)
        network, pipeline = folders[:2]
        existing = found.get(pipeline.name, ModelFolder(pipeline))
        numbers = {*versions(pipeline), *versions(network)}
        called = {network, *(repository / spec.network.model for spec in existing.specs.values())}
        served = any(pipeline.glob(f"*/{EXPORT}")) or any(any(n.glob("*/model.*")) for n in called)
        filling = numbers == {1} and not served
        models = [_with_owners_edits(repository / c.name, c, served=served) for c in fresh]
        if _all_reorient(existing) and not models[1].replaces_config:  # any others were removed
            layout.set_parameters(models[1].config, {"any_axis_order": "true"})
        removed = Removed.read(repository).highest_version  # clients may still pin those
        numbers |= {removed.get(model.name, 0) for model in (pipeline, network)}
        version = 1 if filling else max(numbers | _called_versions(found, network.name)) + 1
        return cls(models, existing, version, filling, find_archive(found), found)

    def stage_network(self, fresh: layout.ModelConfig, files: Mapping[str, Content]) -> NewModel:
        """Return a stage's network as a new version. Its model is there already only after damage."""
        folder = self.existing.folder.with_name(fresh.name)
        if _is_taken(folder) and not (folder / layout.CONFIG).exists():
            raise MonaiTritonError(f"{folder} is in the way, so nothing was added; move it away")
        model = _with_owners_edits(folder, fresh, served=True)
        taken = {0, *versions(folder), *_called_versions(self.found, fresh.name)}
        model.files, model.version = dict(files), max(taken) + 1
        return model

    def store(self, stage_networks: Sequence[NewModel] = ()) -> None:
        """Write what differs from the disk.

        A pipeline's version comes after its networks', so that it is never there without them. In
        a checkout's empty first version the network comes last, as it makes the pair load.
        """
        network, pipeline, *steps = self.models
        changes = Transaction(network.folder.parent)
        present = [model for model in (*stage_networks, *self.models) if model.folder.exists()]
        for model in present:
            if model.replaces_config:
                _fill(changes, model.folder / layout.CONFIG, layout.config_text(model.config))
            else:
                changes.put_config(model.folder, model.config)
            for file, content in model.replaced.items():
                changes.put_file(file, content)
        for model in [
            *stage_networks,
            *([pipeline, network, *steps] if self.filling else self.models),
        ]:
            folder = model.folder / str(model.version)
            if model not in present:
                _put_model(changes, model, self._links(model))
            elif model.files is not None and not folder.is_dir():
                changes.put_folder(folder, model.files, {})
            else:
                for name, content in (model.files or {}).items():
                    _fill(changes, folder / name, content)
        changes.commit()
        for model in present:
            for name, destination in self._links(model).items():
                if not (link := model.folder / name).exists():
                    link.unlink(missing_ok=True)
                    link.symlink_to(destination)

    def _links(self, model: NewModel) -> dict[str, Path]:
        packed = layout.ARCHIVE in layout.parameters(model.config).get(layout.ENVIRONMENT, "")
        return {layout.ARCHIVE: layout.link_to(self.archive)} if packed and self.archive else {}


def _called_versions(models: Survey, network: str) -> set[int]:
    """Return the versions that pipelines call. Another file in a lost one's place would be damage."""
    calls = (call for model in models.values() for call in model.network_calls)
    return {call.version for call in calls if call.model == network and call.version}


def _with_owners_edits(folder: Path, fresh: layout.ModelConfig, *, served: bool) -> NewModel:
    """Return the model with its existing config, if that has the same signature as `fresh`."""
    existing = layout.read_config(folder) if (folder / layout.CONFIG).exists() else None
    if existing and layout.signature(existing) == layout.signature(fresh):
        return NewModel(folder, existing)
    if existing and served:
        raise MonaiTritonError(
            f"{folder} exists with another signature (tensors, channels or runtime), "
            "which its clients rely on; choose another --name, or take it out with "
            "`monai-triton-server remove`"
        )
    return NewModel(folder, copy.deepcopy(fresh), replaces_config=True)


def _all_reorient(pipeline: ModelFolder) -> bool:
    specs = pipeline.specs.values()
    return 0 < len(specs) == len(pipeline.stamps) and all(map(any_axis_order, specs))


def _put_model(changes: Transaction, model: NewModel, links: dict[str, Path]) -> None:
    contents: dict[str, Content | None] = {
        layout.CONFIG: layout.config_text(model.config),
        str(model.version): None,
        **{f"{model.version}/{name}": content for name, content in (model.files or {}).items()},
    }
    changes.put_folder(model.folder, contents, links)


def _fill(changes: Transaction, file: Path, content: Content) -> None:
    """Write a file. An existing one that differs may hold its owner's edits, so it becomes .orig."""
    if file.exists():
        if isinstance(content, str) and file.read_text("utf-8", "replace") == content:
            return
        kept = file.with_name(f"{file.name}.orig")
        while kept.exists():
            kept = kept.with_name(f"{kept.name}.orig")
        changes.put_file(kept, file)
    changes.put_file(file, content)


def _check_ownership(models: Survey, folders: list[Path]) -> None:
    """Refuse others' folders. `folders` are the network's, the pipeline's and any endpoint's."""
    network, pipeline, *steps = folders
    owner = models.get(pipeline.name, ModelFolder(pipeline))
    if _is_taken(pipeline) and owner.kind != "pipeline":
        raise _refusal(pipeline, "is not a pipeline that `add` wrote", "--name")
    if _is_taken(network) and not _belongs_to(network.name, owner, models):
        reason = f"is not the network of {pipeline.name}"
        if hidden := [why for number, why in owner.damaged.items() if number not in owner.specs]:
            reason = f"may not be the network of {pipeline.name}, since {hidden[0]}"
        raise _refusal(network, reason, "--network-name")
    for step in filter(_is_taken, steps):
        kind = models.get(step.name, ModelFolder(step)).kind
        if not (_is_taken(pipeline) and kind == "file endpoint"):
            raise _refusal(step, f"is not part of {pipeline.name}'s file endpoint", "--name")


def _refusal(folder: Path, reason: str, option: str) -> MonaiTritonError:
    return MonaiTritonError(
        f"{folder} exists and {reason}, so nothing was added; choose another {option}, or move "
        "it out of the repository"
    )


def _is_taken(folder: Path) -> bool:
    return any(folder.iterdir()) if folder.is_dir() else folder.exists() or folder.is_symlink()


def _belongs_to(network: str, pipeline: ModelFolder, models: Survey) -> bool:
    calls = [c for model in models.values() for c in model.network_calls if c.model == network]
    if callers := {call.caller.parent for call in calls if not call.is_stage}:
        return pipeline.folder in callers
    if calls:  # the pipeline was removed, and its network stayed as the stage of another
        specs = (own for model in models.values() for s in model.specs.values() for own in s.chain)
        stages = (stage for spec in specs for stage in spec.stages)
        return any(
            (s.name, s.pipeline.network.model) == (pipeline.folder.name, network) for s in stages
        )
    # If the pipeline's versions were all removed, an empty network that nothing calls is its own.
    is_empty = network in models and not models[network].stamps
    return pipeline.kind == "pipeline" and not pipeline.specs and is_empty
