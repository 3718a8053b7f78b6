"""Which of a repository's models the `run` command takes."""

from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.repository import layout
from monai_triton_server.repository.survey import survey

_DEFAULT_MODEL = "spleen_seg"


def choose_model(repository: Path, name: str | None) -> layout.ModelConfig:
    """Return the config of the named segmentation model, or else of spleen_seg or the only one."""
    folders = {folder.name: folder for folder in layout.models_in(repository)}
    if (wanted := name or _DEFAULT_MODEL) in folders and _segments(
        config := layout.read_config(folders[wanted])
    ):
        return config
    found = {n: e.config for n, e in survey(repository).items() if e.config and _segments(e.config)}
    if len(found) == 1 and not name:
        return next(iter(found.values()))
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
