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
    """`configs` are those of the network, the pipeline and any file endpoint."""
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
        if _is_taken(step) and not (
            _is_taken(pipeline) and _task(step) == layout.parameter(config, "task")
        ):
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


def _task(folder: Path) -> str | None:
    config = _config(folder)
    return config and layout.parameter(config, "task")


def _is_pipeline(folder: Path) -> bool:
    config, numbers = _config(folder), versions(folder)
    if config is None:
        return bool(stored_specs(folder))
    described = any(
        (folder / str(v) / name).exists() for v in numbers for name in (PIPELINE, EXPORT)
    )
    return layout.is_pipeline(config) and (described or not numbers)


def _belongs_to(network: Path, pipeline: Path) -> bool:
    def calls(model: Path) -> bool:
        return any(spec.network.model == network.name for spec in stored_specs(model).values())

    if calls(pipeline):
        return True
    # With no version left to say so, it is the one that no other pipeline calls, and that is empty.
    emptied = _is_taken(pipeline) and not stored_specs(pipeline) and not versions(network)
    return emptied and not any(calls(model) for model in layout.models_in(network.parent))
