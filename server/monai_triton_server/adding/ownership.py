"""Which folders of a repository `add` may write into: only those that it made for this name."""

import contextlib
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.repository import layout
from monai_triton_server.repository.files import EXPORT, PIPELINE, versions
from monai_triton_server.repository.integrity import DamagedError, read_spec


def stored_specs(pipeline: Path) -> dict[int, PipelineSpec]:
    """Of the versions whose pipeline.json can be read."""
    specs = {}
    for version in versions(pipeline):
        with contextlib.suppress(DamagedError):
            specs[version] = read_spec(pipeline / str(version))
    return specs


def check_ownership(repository: Path, configs: list[layout.ModelConfig]) -> None:
    """Refuse others' folders. `configs` are the network's, the pipeline's and any endpoint's."""
    network, pipeline, *steps = (repository / config.name for config in configs)
    if _is_taken(pipeline) and not _is_pipeline(pipeline):
        raise _taken(pipeline, "is not a pipeline that `add` wrote", "--name")
    if _is_taken(network) and not _belongs_to(network, pipeline):
        for version in versions(pipeline):
            try:
                read_spec(pipeline / str(version))
            except DamagedError as error:
                reason = f"may not be the network of {pipeline.name}, since {error}"
                raise _taken(network, reason, "--network-name") from error
        raise _taken(network, f"is not the network of {pipeline.name}", "--network-name")
    for step, config in zip(steps, configs[2:], strict=True):
        if _is_taken(step) and not (_is_taken(pipeline) and _task(_config(step)) == _task(config)):
            raise _taken(step, f"is not part of {pipeline.name}'s file endpoint", "--name")


def _taken(folder: Path, reason: str, option: str) -> MonaiTritonError:
    return MonaiTritonError(
        f"{folder} exists and {reason}, so nothing was added; choose another {option}, or move "
        "it out of the repository"
    )


def _is_taken(folder: Path) -> bool:
    return any(folder.iterdir()) if folder.is_dir() else folder.exists() or folder.is_symlink()


def _config(folder: Path) -> layout.ModelConfig | None:
    return layout.read_config(folder) if (folder / layout.CONFIG).exists() else None


def _task(config: layout.ModelConfig | None) -> str | None:
    return config and layout.parameters(config).get("task")


def _is_pipeline(folder: Path) -> bool:
    config, numbers = _config(folder), versions(folder)
    if config is None:
        return bool(stored_specs(folder))
    records = (folder / str(v) / name for v in numbers for name in (PIPELINE, EXPORT))
    return layout.is_pipeline(config) and (not numbers or any(f.exists() for f in records))


def _belongs_to(network: Path, pipeline: Path) -> bool:
    def calls(model: Path) -> bool:
        return any(spec.network.model == network.name for spec in stored_specs(model).values())

    if calls(pipeline):
        return True
    # If the pipeline's versions were all removed, an empty network that nothing calls is its own.
    emptied = _is_taken(pipeline) and not stored_specs(pipeline) and not versions(network)
    return emptied and not any(calls(model) for model in layout.models_in(network.parent))
