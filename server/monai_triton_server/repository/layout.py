"""The files of a model repository. This module is light: it needs no torch."""

import hashlib
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from monai_triton.errors import MonaiTritonError

ModelConfig = Any  # protobuf's generated classes have no types

CONFIG = "config.pbtxt"
PIPELINE = "pipeline.json"
EXPORT = "export.json"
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
        return text_format.Parse((model / CONFIG).read_text(), model_config_pb2.ModelConfig())
    except (text_format.ParseError, OSError, UnicodeError) as error:
        raise MonaiTritonError(f"{model / CONFIG} cannot be read: {error}") from error


def config_text(config: ModelConfig) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def backend_of(config: ModelConfig) -> str:
    return str(config.backend or _PLATFORMS.get(config.platform, config.platform))


def versions(model: Path) -> list[int]:
    folders = model.iterdir() if model.is_dir() else ()
    return sorted(int(f.name) for f in folders if f.name.isdecimal() and f.is_dir())


def loadable_versions(model: Path, config: ModelConfig) -> list[int]:
    """The versions that have their model file. A fresh checkout's network has none."""
    name = config.default_model_filename or MODEL_FILES.get(backend_of(config), "")
    return [v for v in versions(model) if (model / str(v) / name).exists()]


def signature(config: ModelConfig) -> list[object]:
    """What clients rely on, and so must be the same in every version of a model."""
    tensors = [(t.name, t.data_type, list(t.dims)) for t in (*config.input, *config.output)]
    relied_on = [
        config.parameters[name].string_value if name in config.parameters else None
        for name in ("task", "channels", "any_axis_order")
    ]
    return [config.platform, config.backend, *tensors, *relied_on]


def packed_models(repository: Path) -> list[Path]:
    """The models that run in the packed environment."""
    return [
        model
        for model in models_in(repository)
        if ARCHIVE.encode() in (model / CONFIG).read_bytes()
    ]


def share_archive(repository: Path, archive: Path | None = None) -> None:
    """Link every such model to `archive`; with None, those that lack one to any that there is."""
    files = [model / ARCHIVE for model in packed_models(repository)]
    lacking = [file for file in files if not file.exists()]
    if shared := archive or next((f for f in files if f.is_file() and not f.is_symlink()), None):
        for file in [f for f in files if f != archive] if archive else lacking:
            file.unlink(missing_ok=True)
            file.symlink_to(Path("..") / shared.parent.name / ARCHIVE)


def engine_digest() -> str:
    """Identifies the code that runs inside Triton."""
    package = Path(__file__).parents[1]
    files = sorted(
        file for part in ("backend", "pipeline") for file in (package / part).glob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
