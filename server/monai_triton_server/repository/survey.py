"""The one view of a repository: what kind each model is, what it calls, and what is damaged."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from monai_triton.core.contract import PROGRESS_MODEL, START_ON_REQUEST
from monai_triton.core.digests import Stamp, stamp
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import Export, PipelineSpec
from monai_triton_server.repository import files, integrity, layout
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion, short_name
from monai_triton_server.repository.removed import REMOVED, Removed
from monai_triton_server.runtimes import RUNTIMES

# "other" is a model that monai-triton did not write, and that no command changes.
Kind = Literal["pipeline", "network", "file endpoint", "progress model", "other"]
# The tasks of a file endpoint's models, callers first. Each is named PIPELINE_TASK.
ENDPOINT_TASKS = ("file", "decode", "encode")
_LOAD_ORDER = {"python": 1, "ensemble": 2}  # after the networks, which they call

Stamps = frozenset[tuple[str, Stamp]]
# Why a server could not load a version, by its folder and by the files that it then had.
Failures = Mapping[tuple[Path, Stamps], str]


@dataclass(frozen=True)
class Dependency:
    """A version that a pipeline or an ensemble calls. None stands for what a damaged record hides."""

    caller: Path  # the folder of the pipeline's version, or of the ensemble
    model: str | None
    version: int | None
    is_stage: bool = False  # the network of an earlier stage, which other pipelines may call too

    def may_need(self, model: str, version: int | None = None) -> bool:
        """Whether the caller may need that version of the model or, without one, any version."""
        return self.model in (None, model) and (version is None or self.version in (None, version))


@dataclass
class ModelFolder:
    """One model as found on disk. Two are equal only if none of the model's files has changed."""

    folder: Path
    config: layout.ModelConfig | None = None
    kind: Kind = field(default="other", compare=False)
    stamps: dict[int, Stamps] = field(default_factory=dict)  # of every version
    # The records that can be read, by version, also where the rest of the version is damaged.
    specs: dict[int, PipelineSpec] = field(default_factory=dict, compare=False)
    exports: dict[int, Export] = field(default_factory=dict, compare=False)
    pipelines: dict[int, PipelineVersion] = field(default_factory=dict, compare=False)
    damaged: dict[int, str] = field(default_factory=dict)  # the cause, by version
    fault: str | None = None  # of the model as a whole
    on_request: bool = False  # its config says so or, for a network, that of each of its callers

    @property
    def versions(self) -> tuple[int, ...]:
        """The numbers of the versions that can be served."""
        return () if self.fault else tuple(v for v in self.stamps if v not in self.damaged)

    @property
    def good(self) -> dict[int, PipelineVersion]:
        """A pipeline's versions that can be served, oldest first."""
        return {v: self.pipelines[v] for v in self.versions if v in self.pipelines}

    @property
    def problem(self) -> str | None:
        """Why no version can be served, if none can."""
        return None if self.versions else self.fault or "; ".join(self.damaged.values())

    @property
    def complaints(self) -> list[str]:
        """A line for each thing that is wrong with the model."""
        name = self.folder.name
        if self.problem:
            return [f"{name} cannot be served: {self.problem}"]
        return [f"{name} version {v} is damaged: {why}" for v, why in sorted(self.damaged.items())]

    def rewrites(self, earlier: "ModelFolder") -> bool:
        """Whether a version that was good at an earlier survey has other files now."""
        changes = (self.stamps[v] ^ earlier.stamps[v] for v in earlier.versions if v in self.stamps)
        return any(Path(name).name != layout.CONFIG for change in changes for name, _ in change)

    @property
    def rank(self) -> int:
        """0 for a network, 1 for a pipeline and 2 for an ensemble: each calls lower ranks."""
        return _LOAD_ORDER.get(layout.backend_of(self.config), 0) if self.config else 0

    @property
    def networks(self) -> list[str]:
        """The names of the models that the newest good version calls: its own network comes first."""
        return (
            [spec.network.model for spec in self.good[max(self.good)].spec.chain]
            if self.good
            else []
        )

    @property
    def ensemble_steps(self) -> list[tuple[str, int]]:
        """The model and the version that each step of an ensemble calls. -1 is the newest."""
        steps = self.config.ensemble_scheduling.step if self.config else ()
        return [(step.model_name, step.model_version) for step in steps]

    @property
    def needs(self) -> set[str]:
        """The names of the models without which this one answers nothing."""
        return set(self.networks) or {name for name, _ in self.ensemble_steps}

    @property
    def network_calls(self) -> list[Dependency]:
        """The networks that each of a pipeline's versions calls, as far as its records still tell."""
        calls = []
        for number in self.stamps if self.kind == "pipeline" else self.specs:
            spec, export = self.specs.get(number), self.exports.get(number)
            known = number if export or number in self.pipelines else None
            version = (export.network_version if export else None) or known
            folder, model = self.folder / str(number), spec.network.model if spec else None
            calls.append(Dependency(folder, model, version))
            stages = spec.chain[1:] if spec else []
            recorded = [own.network_version for own in export.chain[1:]] if export else []
            versions = recorded if len(recorded) == len(stages) else [None] * len(stages)
            for stage, version in zip(stages, versions, strict=True):
                calls.append(Dependency(folder, stage.network.model, version, is_stage=True))
        return calls


Survey = dict[str, ModelFolder]  # by name, in the order in which to load them


def survey(
    repository: Path,
    failures: Failures | None = None,
    only: Collection[str] = (),
    *,
    every_folder: bool = False,
) -> Survey:
    """Read all models, or `only` these and their networks. `every_folder` adds those with no config."""
    folders = layout.models_in(repository, every_folder=every_folder)
    found = [_read(folder, failures or {}) for folder in folders if not only or folder.name in only]
    called = {call.model for model in found for call in model.network_calls if call.model}
    if only:
        found += [_read(folder, failures or {}) for folder in folders if folder.name in called]
    models = {model.folder.name: model for model in sorted(found, key=lambda model: model.rank)}
    for name in (called | _networks_of_removed_pipelines(repository)) & models.keys():
        if _may_be_network(models[name]):
            models[name].kind = "network"
    needed = {c.model for m in found if not m.on_request for c in m.network_calls}
    for name in (called - needed) & models.keys():
        models[name].on_request = models[name].kind == "network"
    for model in models.values():
        for version in (stage for whole in model.pipelines.values() for stage in whole.chain):
            # Without a network that could load, the pipeline itself answers that it is missing.
            if (network := models.get(version.spec.network.model)) and not network.fault:
                _check_pair(model, version, network)
    return models


def check_servable(repository: Path, models: Survey) -> None:
    """Refuse a repository in which nothing could answer a request."""
    if not models:
        raise MonaiTritonError(
            f"{repository} holds no model. Add one with `monai-triton-server add`."
        )
    broken = {name: model for name, model in models.items() if model.problem}
    if all({name, *model.networks} & broken.keys() for name, model in models.items()):
        raise MonaiTritonError("\n".join(c for model in broken.values() for c in model.complaints))


def find_archive(models: Survey) -> Path | None:
    """Return the one real monai.tar.gz, to which the other models link."""
    archives = sorted(m.folder / layout.ARCHIVE for m in models.values() if m.kind != "other")
    return next((file for file in archives if file.is_file() and not file.is_symlink()), None)


def _read(folder: Path, failures: Failures) -> ModelFolder:
    model = ModelFolder(folder)
    for number in files.versions(folder):
        model.stamps[number] = _stamps(folder, number)
        if spec := integrity.read_if_whole(PipelineSpec, folder / str(number) / files.PIPELINE):
            model.specs[number] = spec
        if export := integrity.read_if_whole(Export, folder / str(number) / files.EXPORT):
            model.exports[number] = export
    try:
        model.config = layout.read_config(folder)
    except MonaiTritonError as error:
        has_config = os.path.exists(folder / files.CONFIG)
        model.fault = str(error) if has_config else f"it has no {files.CONFIG}"
        model.kind = "pipeline" if model.specs else "other"
    else:
        model.kind = _kind(folder, model.config)
        model.on_request = layout.parameters(model.config).get(START_ON_REQUEST) == "true"
        _check_versions(model, failures)
    return model


def _kind(folder: Path, config: layout.ModelConfig) -> Kind:
    """A network's folder alone does not show its kind, so `survey` tells that by its callers."""
    task = layout.parameters(config).get("task")
    if task in ENDPOINT_TASKS and folder.name.endswith(f"_{task}"):
        return "file endpoint"
    if folder.name == PROGRESS_MODEL:
        return "progress model"
    # A hand-written model may have a copy of a pipeline's config, but has none of its files.
    versions = [folder / str(number) for number in files.versions(folder)]
    if layout.is_pipeline(config) and (not versions or any(map(_has_pipeline_files, versions))):
        return "pipeline"
    return "other"


def _has_pipeline_files(version: Path) -> bool:
    if any(os.path.exists(version / name) for name in (files.PIPELINE, files.EXPORT)):
        return True
    try:
        return b"monai_triton_server.backend" in (version / "model.py").read_bytes()
    except OSError:
        return False


def _may_be_network(model: ModelFolder) -> bool:
    """An edited pipeline may call a hand-written model, for a backend that `add` never uses."""
    backends = {runtime.backend for runtime in RUNTIMES.values()}
    return layout.backend_of(model.config) in backends if model.config else model.kind == "other"


def _networks_of_removed_pipelines(repository: Path) -> set[str]:
    networks = (integrity.read_if_whole(Removed, repository / REMOVED) or Removed()).networks
    known = (name for name, sha in networks.items() if integrity.has_digest(repository / name, sha))
    return {name.partition("/")[0] for name in known}


def _stamps(model: Path, version: int) -> Stamps:
    """Stamp the files that decide whether a version loads: the config does, the proof does not."""
    folder = model / str(version)
    present = {Path(top, name) for top, _, names in os.walk(folder) for name in names}
    found = [file for file in present - {folder / files.PROOF} if file.suffix != ".pyc"]
    return frozenset((str(file), stamp(file)) for file in (model / layout.CONFIG, *found))


def _check_versions(model: ModelFolder, failures: Failures) -> None:
    name = layout.model_file(model.config)
    if not any((model.folder / str(number) / name).exists() for number in model.stamps):
        cure = "Run ./download_model_repo.sh, or `monai-triton-server add`."
        model.fault = f"it has no weights ({model.folder / '1' / name}). {cure}"
        return
    for number, stamps in model.stamps.items():
        version = model.folder / str(number)
        try:
            _check_file(version / name)
            if model.kind == "pipeline":
                model.pipelines[number] = PipelineVersion.read(version)
            if failure := failures.get((version, stamps)):
                raise DamagedError(failure)
        except DamagedError as error:
            model.damaged[number] = str(error)


def _check_file(file: Path) -> None:
    if not file.exists():
        raise DamagedError(f"{short_name(file)} is missing")
    for runtime in RUNTIMES.values():
        if file.name == runtime.file and not runtime.looks_whole(file):
            raise DamagedError(f"{short_name(file)} is cut short, or is not {runtime.title}")


def _check_pair(pipeline: ModelFolder, version: PipelineVersion, network: ModelFolder) -> None:
    """Damage to a network's version is damage to the pipeline's version that calls it."""
    wanted = version.network_version
    try:
        version.check_network()
    except DamagedError as error:
        network.damaged.setdefault(wanted, str(error))
    if wanted not in network.versions:
        why = network.damaged.get(wanted, f"{network.folder.name}/{wanted} is missing")
        pipeline.damaged.setdefault(int(version.folder.name), why)
