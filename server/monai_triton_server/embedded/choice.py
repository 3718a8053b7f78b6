"""Which of a repository's models the `run` command takes."""

from collections.abc import Sequence
from pathlib import Path

from monai_triton.client import DEFAULT_MODEL
from monai_triton.cohort.memory import FolderMemory
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.repository import layout
from monai_triton_server.repository.survey import survey


def choose_models(
    repository: Path | None, named: Sequence[str], memory: FolderMemory | None
) -> tuple[str, ...]:
    """Return the named models, or else the results folder's. No repository means the spleen model."""
    for model in (model for model in memory.models if model.is_bound) if memory else ():
        if not repository and model.name != DEFAULT_MODEL:
            raise model.refusal("which needs the --repository that holds it")
        if repository and not (repository / model.name).is_dir():
            raise model.refusal(f"which {repository} does not hold")
    if not repository:
        return (DEFAULT_MODEL,)
    remembered = [name for name in memory.names if (repository / name).is_dir()] if memory else []
    return tuple(_chosen(repository, name) for name in named or remembered or [""])


def _chosen(repository: Path, name: str) -> str:
    """Return the name of this segmentation model or, with none, spleen_seg or the only one."""
    folders = {folder.name: folder for folder in layout.models_in(repository)}
    wanted = name or DEFAULT_MODEL
    if wanted in folders and _segments(layout.read_config(folders[wanted])):
        return wanted
    found = [n for n, e in survey(repository).items() if e.config and _segments(e.config)]
    if len(found) == 1 and not name:
        return found[0]
    if not found:
        raise MonaiTritonError(
            f"{repository} holds no segmentation model. Add one with `monai-triton-server add`."
        )
    lacks = f"no segmentation model {name!r}" if name else "several models"
    raise MonaiTritonError(
        f"{repository} has {lacks}; give --model one of {some(sorted(found), 12)}"
    )


def _segments(config: layout.ModelConfig) -> bool:
    return layout.parameters(config).get("task") == "segmentation"
