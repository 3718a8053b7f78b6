"""The files of a model repository. This module is light: it needs no torch."""

import hashlib
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository.files import CONFIG

ModelConfig = Any  # protobuf's generated classes have no types

ARCHIVE = "monai.tar.gz"
ENVIRONMENT = "EXECUTION_ENV_PATH"
MODEL_FILES = {"pytorch": "model.pt", "onnxruntime": "model.onnx", "python": "model.py"}
_PLATFORMS = {"pytorch_libtorch": "pytorch", "onnxruntime_onnx": "onnxruntime"}


def models_in(repository: Path) -> list[Path]:
    if not repository.is_dir():
        raise MonaiTritonError(f"{repository}: no such model repository")
    return sorted(f.parent for f in repository.glob(f"[!.]*/{CONFIG}"))


def read_config(model: Path) -> ModelConfig:
    try:
        return text_format.Parse(
            (model / CONFIG).read_text("utf-8"), model_config_pb2.ModelConfig()
        )
    except (text_format.ParseError, OSError, UnicodeError) as error:
        raise MonaiTritonError(f"{model / CONFIG} cannot be read: {error}") from error


def config_text(config: ModelConfig) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def backend_of(config: ModelConfig) -> str:
    return str(config.backend or _PLATFORMS.get(config.platform, config.platform))


def model_file(config: ModelConfig) -> str:
    """The file that each version must have; empty if it needs none that we know of."""
    return str(config.default_model_filename or MODEL_FILES.get(backend_of(config), ""))


def parameter(config: ModelConfig, name: str) -> str | None:
    # Asking protobuf's map for a missing key would add it.
    return config.parameters[name].string_value if name in config.parameters else None


def is_pipeline(config: ModelConfig) -> bool:
    """Whether it publishes what `add` gives every pipeline, and so runs a pipeline.json."""
    tasks = ("segmentation", "classification")
    return parameter(config, "task") in tasks and "any_axis_order" in config.parameters


def signature(config: ModelConfig) -> list[object]:
    """What clients rely on, and so must be the same in every version of a model."""
    tensors = [(t.name, t.data_type, list(t.dims)) for t in (*config.input, *config.output)]
    relied_on = [parameter(config, name) for name in ("task", "channels", "any_axis_order")]
    return [config.platform, config.backend, *tensors, *relied_on]


def packed_models(repository: Path) -> list[Path]:
    """The models that run in the packed environment."""
    return [
        model
        for model in models_in(repository)
        if ARCHIVE.encode() in (model / CONFIG).read_bytes()
    ]


def runs_our_code(model: Path) -> bool:
    entries = model.glob("*/model.py")
    return any(b"monai_triton_server.backend" in file.read_bytes() for file in entries)


def find_archive(repository: Path) -> Path | None:
    """The real file, to which the other models link."""
    archives = (model / ARCHIVE for model in packed_models(repository) if runs_our_code(model))
    return next((file for file in archives if file.is_file() and not file.is_symlink()), None)


def link_to(archive: Path) -> Path:
    """From another model's folder. Relative, so that the repository can move."""
    return Path("..") / archive.parent.name / ARCHIVE


def share_archive(models: list[Path], archive: Path) -> None:
    """Link the others of these models to `archive`."""
    for file in (model / ARCHIVE for model in models):
        if file != archive:
            file.unlink(missing_ok=True)
            file.symlink_to(link_to(archive))


def engine_digest() -> str:
    """Identifies the code that runs inside Triton."""
    package = Path(__file__).parents[1]
    parts = (
        "backend/**/*",
        "plan/**/*",
        "engine/**/*",
        "repository/files",
        "repository/integrity",
        "gpu",
    )
    files = sorted(file for part in parts for file in package.glob(f"{part}.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
