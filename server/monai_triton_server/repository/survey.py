"""What a repository holds: each model's good versions, and what is wrong with the others."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_triton.core.digests import Stamp, stamp
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import files, layout
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion, short
from monai_triton_server.runtimes import RUNTIMES

_LOAD_ORDER = {"python": 1, "ensemble": 2}  # after the networks, which they call

Stamps = frozenset[tuple[str, Stamp]]
# Why a server could not load a version, by its folder and by the files that it then had.
Failures = Mapping[tuple[Path, Stamps], str]


@dataclass(frozen=True)
class ModelFolder:
    """One model as found on disk. Two entries are equal only if none of its files has changed."""

    folder: Path
    config: layout.ModelConfig | None
    stamps: dict[int, Stamps] = field(default_factory=dict)  # of every version
    pipelines: dict[int, PipelineVersion] = field(default_factory=dict, compare=False)
    damaged: dict[int, str] = field(default_factory=dict)
    fault: str | None = None  # of the model as a whole

    @property
    def versions(self) -> tuple[int, ...]:
        """Those that can be served."""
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
        """A line for each thing that is wrong with it."""
        name = self.folder.name
        if self.problem:
            return [f"{name} cannot be served: {self.problem}"]
        return [f"{name} version {v} is damaged: {why}" for v, why in sorted(self.damaged.items())]

    def rewrites(self, earlier: "ModelFolder") -> bool:
        """Whether one of the earlier entry's good versions has other files now."""
        changes = (self.stamps[v] ^ earlier.stamps[v] for v in earlier.versions if v in self.stamps)
        return any(Path(name).name != layout.CONFIG for change in changes for name, _ in change)

    @property
    def rank(self) -> int:
        """0 for a network, 1 for a pipeline and 2 for an ensemble: each calls lower ones."""
        return _LOAD_ORDER.get(layout.backend_of(self.config), 0) if self.config else 0

    @property
    def network(self) -> str | None:
        """The model that this one's newest good version calls."""
        return self.good[max(self.good)].spec.network.model if self.good else None

    @property
    def needs(self) -> set[str]:
        """The models without which this one answers nothing."""
        steps = self.config.ensemble_scheduling.step if self.config else ()
        return {self.network} if self.network else {step.model_name for step in steps}


def survey(
    repository: Path, failures: Failures | None = None, only: str | None = None
) -> dict[str, ModelFolder]:
    """The models by name, in the order to load them; or `only` one, and the networks it calls."""
    folders = layout.models_in(repository)
    found = [_read(folder, failures or {}) for folder in folders if only in (None, folder.name)]
    if only:
        called = {v.spec.network.model for entry in found for v in entry.pipelines.values()}
        found += [_read(folder, failures or {}) for folder in folders if folder.name in called]
    entries = {entry.folder.name: entry for entry in sorted(found, key=lambda e: e.rank)}
    for name in list(entries):
        for number, version in entries[name].pipelines.items():
            _check_pair(entries, name, number, version)
    return entries


def check_servable(repository: Path, entries: dict[str, ModelFolder]) -> None:
    """Refuse a repository in which nothing could answer a request."""
    if not entries:
        raise MonaiTritonError(
            f"{repository} holds no model. Add one with `monai-triton-server add`."
        )
    broken = {name: entry for name, entry in entries.items() if entry.problem}
    if all(name in broken or entry.network in broken for name, entry in entries.items()):
        raise MonaiTritonError("\n".join(c for e in broken.values() for c in e.complaints))


def _read(folder: Path, failures: Failures) -> ModelFolder:
    try:
        config = layout.read_config(folder)
    except MonaiTritonError as error:
        return ModelFolder(folder, None, fault=str(error))
    name = layout.model_file(config)
    stamps = {v: _stamps(folder, v) for v in files.versions(folder)}
    if not any((folder / str(v) / name).exists() for v in stamps):
        mend = "Run ./download_model_repo.sh, or `monai-triton-server add`."
        fault = f"it has no weights ({folder / '1' / name}). {mend}"
        return ModelFolder(folder, config, stamps, fault=fault)
    pipelines, damaged = {}, {}
    for number in stamps:
        version = folder / str(number)
        try:
            _check_file(version / name)
            if layout.is_pipeline(config):
                pipelines[number] = PipelineVersion.read(version)
            if failure := failures.get((version, stamps[number])):
                raise DamagedError(failure)
        except DamagedError as error:
            damaged[number] = str(error)
    return ModelFolder(folder, config, stamps, pipelines, damaged)


def _stamps(model: Path, version: int) -> Stamps:
    """With the config's, since that too decides whether a version loads. The proof does not."""
    folder = model / str(version)
    present = {Path(top, name) for top, _, names in os.walk(folder) for name in names}
    found = [file for file in present - {folder / files.PROOF} if file.suffix != ".pyc"]
    return frozenset((str(file), stamp(file)) for file in (model / layout.CONFIG, *found))


def _check_file(file: Path) -> None:
    if not file.exists():
        raise DamagedError(f"{short(file)} is missing")
    for runtime in RUNTIMES.values():
        if file.name == runtime.file and not runtime.looks_whole(file):
            raise DamagedError(f"{short(file)} is cut short, or is not {runtime.title}")


def _check_pair(
    entries: dict[str, ModelFolder], name: str, number: int, version: PipelineVersion
) -> None:
    """Damage to a network's version is damage to the pipeline's version that calls it."""

    def mark(model: str, damaged_version: int, why: str) -> None:
        entry = entries[model]
        entries[model] = replace(entry, damaged={damaged_version: why} | entry.damaged)

    called, wanted = version.spec.network.model, version.network_version
    if called not in entries or entries[called].fault:
        return  # the pipeline itself answers that its network is missing
    try:
        version.check_network()
    except DamagedError as error:
        mark(called, wanted, str(error))
    if wanted not in entries[called].versions:
        mark(name, number, entries[called].damaged.get(wanted, f"{called}/{wanted} is missing"))
