"""Which models of a repository call which, as far as their records still tell."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.adding.ownership import stored_specs
from monai_triton_server.plan.stored import Export, SpecError
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import EXPORT, PIPELINE, versions
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion


@dataclass(frozen=True)
class Dependency:
    """What a pipeline's version or an ensemble needs. None: the record that would say is damaged."""

    caller: Path  # the version's folder, or the ensemble's
    model: str | None
    version: int | None

    def may_need(self, model: str, version: int | None = None) -> bool:
        """Whether it cannot be ruled out that this calls that version, or any if none is given."""
        return self.model in (None, model) and (version is None or self.version in (None, version))

    def told(self, repository: Path) -> str:
        """Why what it may need has to stay."""
        caller = self.caller.relative_to(repository)
        if self.model is None or self.version is None:
            return f"{caller} is damaged, and may call it"
        return f"{caller} calls it"


def folders_in(repository: Path) -> list[Path]:
    """The models, with those that have lost their config."""
    configured = layout.models_in(repository)
    return sorted({*configured, *(f for f in repository.glob("[!.]*") if f.is_dir())})


def config_of(model: Path) -> layout.ModelConfig | None:
    """None if it is missing or unreadable."""
    with contextlib.suppress(MonaiTritonError):
        return layout.read_config(model)
    return None


def export_of(version: Path) -> Export | None:
    """The record of a version's network, which may be whole where its pipeline.json is not."""
    with contextlib.suppress(OSError, SpecError):
        return Export.parse((version / EXPORT).read_text("utf-8-sig", "replace"), EXPORT)
    return None


def holds_pipeline(model: Path) -> bool:
    """By its config or, if that is damaged, by its versions' files."""
    config = config_of(model)
    return layout.is_pipeline(config) if config else any(model.glob(f"*/{PIPELINE}"))


def calls_in(repository: Path) -> list[Dependency]:
    """Of every pipeline and ensemble. What hand-written Python calls cannot be known."""
    return [c for m in folders_in(repository) for c in (*_of_pipeline(m), *_of_ensemble(m))]


def _of_pipeline(model: Path) -> list[Dependency]:
    specs, calls = stored_specs(model), []
    for number in versions(model) if holds_pipeline(model) else specs:
        folder = model / str(number)
        try:
            version: int | None = PipelineVersion.read(folder).network_version
        except DamagedError:
            export = export_of(folder)
            version = export.network_version or number if export else None
        calls.append(
            Dependency(folder, specs[number].network.model if number in specs else None, version)
        )
    return calls


def _of_ensemble(model: Path) -> list[Dependency]:
    config, calls = config_of(model), []
    for step in config.ensemble_scheduling.step if config else ():
        newest = max(versions(model.parent / step.model_name), default=1)
        version = newest if step.model_version < 0 else step.model_version
        calls.append(Dependency(model, step.model_name, version))
    return calls
