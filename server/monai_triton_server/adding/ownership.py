"""Which folders of a repository `add` may write into: only those that it made for this name."""

from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository.survey import Kind, ModelFolder, Survey


def check_ownership(models: Survey, folders: list[Path]) -> None:
    """Refuse others' folders. `folders` are the network's, the pipeline's and any endpoint's."""

    def is_a(kind: Kind, folder: Path) -> bool:
        return folder.name in models and models[folder.name].kind == kind

    network, pipeline, *steps = folders
    owner = models.get(pipeline.name, ModelFolder(pipeline))
    if _is_taken(pipeline) and not is_a("pipeline", pipeline):
        raise _refusal(pipeline, "is not a pipeline that `add` wrote", "--name")
    if _is_taken(network) and not _belongs_to(network, owner, models):
        reason = f"is not the network of {pipeline.name}"
        if hidden := [why for number, why in owner.damaged.items() if number not in owner.specs]:
            reason = f"may not be the network of {pipeline.name}, since {hidden[0]}"
        raise _refusal(network, reason, "--network-name")
    for step in filter(_is_taken, steps):
        if not (_is_taken(pipeline) and is_a("file endpoint", step)):
            raise _refusal(step, f"is not part of {pipeline.name}'s file endpoint", "--name")


def _refusal(folder: Path, reason: str, option: str) -> MonaiTritonError:
    return MonaiTritonError(
        f"{folder} exists and {reason}, so nothing was added; choose another {option}, or move "
        "it out of the repository"
    )


def _is_taken(folder: Path) -> bool:
    return any(folder.iterdir()) if folder.is_dir() else folder.exists() or folder.is_symlink()


def _belongs_to(network: Path, pipeline: ModelFolder, models: Survey) -> bool:
    def calls_it(model: ModelFolder) -> bool:
        return any(spec.network.model == network.name for spec in model.specs.values())

    if calls_it(pipeline):
        return True
    # If the pipeline's versions were all removed, an empty network that nothing calls is its own.
    is_empty = network.name in models and not models[network.name].stamps
    emptied = pipeline.kind == "pipeline" and not pipeline.specs and is_empty
    return emptied and not any(map(calls_it, models.values()))
