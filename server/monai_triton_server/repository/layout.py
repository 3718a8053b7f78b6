"""The files of a model repository. This module is light: it needs no torch."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import monai_triton
import monai_triton_server
from monai_triton.core.contract import PROBABILITIES
from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository.files import CONFIG
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.runtimes.base import ModelConfig

ARCHIVE = "monai.tar.gz"
ENVIRONMENT = "EXECUTION_ENV_PATH"
WARMUP = "zeros"  # the name of the warm-up that `add` writes
_BACKENDS = {r.platform: r.backend for r in RUNTIMES.values() if r.platform}
# The code that runs inside Triton, by package.
_SERVED = {
    monai_triton: "allowance core/**/* extras formats/files formats/kinds formats/labels formats/nifti",
    monai_triton_server: "backend/**/* engine/**/* plan/**/* gpu repository/files "
    "repository/integrity runtimes/**/__init__ runtimes/base runtimes/*/loading "
    "runtimes/machine runtimes/native/* runtimes/probes",
}


def models_in(repository: Path, *, every_folder: bool = False) -> list[Path]:
    """Return the models' folders by name: those with a config, or `every_folder` not hidden."""
    if not repository.is_dir():
        raise MonaiTritonError(f"{repository}: no such model repository")
    folders = filter(os.path.isdir, repository.glob("[!.]*"))
    return sorted(f for f in folders if every_folder or os.path.exists(f / CONFIG))


def read_config(model: Path) -> ModelConfig:
    """Read the config.pbtxt in a model's folder."""
    try:
        return copy.deepcopy(_parsed_before((model / CONFIG).read_text("utf-8")))
    except (text_format.ParseError, OSError, UnicodeError) as error:
        raise MonaiTritonError(f"{model / CONFIG} cannot be read: {error}") from error


def parse_config(text: str) -> ModelConfig:
    """Parse the text of a config.pbtxt. Raises protobuf's `ParseError`."""
    return text_format.Parse(text, model_config_pb2.ModelConfig())


# The embedded server reads every config twice a second, and protobuf parses text slowly.
_parsed_before = functools.lru_cache(1024)(parse_config)


def config_text(config: ModelConfig) -> str:
    """Return the text of a config.pbtxt."""
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def backend_of(config: ModelConfig) -> str:
    """Return the backend's name, which a config may state through its platform."""
    return str(config.backend or _BACKENDS.get(config.platform, config.platform))


def runtime_of(config: ModelConfig) -> str | None:
    """Return the key in `RUNTIMES`. Of those that share a backend, the first is Triton's default."""
    served = [name for name, runtime in RUNTIMES.items() if runtime.backend == backend_of(config)]
    named = (name for name in served if RUNTIMES[name].platform == config.platform)
    return next(named, served[0] if served else None)


def model_file(config: ModelConfig) -> str:
    """Return the name of the file that each version needs, or "" if none is known."""
    usual = "model.py" if backend_of(config) == "python" else ""
    if runtime := runtime_of(config):
        usual = RUNTIMES[runtime].file
    return str(config.default_model_filename or usual)


def parameters(config: ModelConfig) -> dict[str, str]:
    """Return a copy of the parameters: asking protobuf's own map for a missing key would add it."""
    return {name: value.string_value for name, value in config.parameters.items()}


def set_parameters(config: ModelConfig, values: Mapping[str, str]) -> None:
    """Add these parameters to the config, or replace their values."""
    for name, value in values.items():
        config.parameters[name].string_value = value


def may_update(model: Path) -> bool:
    """Whether to update a config unasked: not in a read-only folder, nor its owner's link."""
    read_only = any(f.exists() and not os.access(f, os.W_OK) for f in (model.parent, model))
    return not read_only and not (model / CONFIG).is_symlink()


def is_pipeline(config: ModelConfig) -> bool:
    """Whether the config has the parameters that `add` gives every pipeline."""
    tasks = ("segmentation", "classification")
    return parameters(config).get("task") in tasks and "any_axis_order" in config.parameters


def signature(config: ModelConfig) -> list[object]:
    """Return what clients rely on, which must be the same for every version of a model."""
    tensors = [(t.name, t.data_type, list(t.dims)) for t in (*config.input, *config.output)]
    tensors = [tensor for tensor in tensors if tensor[0] != PROBABILITIES]  # a model may gain it
    relied_on = [parameters(config).get(name) for name in ("task", "channels")]
    return [config.platform, config.backend, *tensors, *relied_on]


def warmup_inputs(config: ModelConfig) -> list[object]:
    """Return the inputs of the warm-up that `add` wrote, which runs for every version."""
    return [dict(warmup.inputs) for warmup in config.model_warmup if warmup.name == WARMUP]


def link_to(archive: Path) -> Path:
    """Return the way to the archive from another model. It is relative, so a repository can move."""
    return Path("..") / archive.parent.name / ARCHIVE


def served_modules() -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each module that runs inside Triton."""
    for package, patterns in _SERVED.items():
        root = Path(package.__path__[0])
        for file in sorted(f for pattern in patterns.split() for f in root.glob(f"{pattern}.py")):
            name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            yield name.removesuffix(".__init__"), file


def engine_digest() -> str:
    """Return a digest that identifies the code that runs inside Triton."""
    code = b"".join(file.read_bytes() for _, file in served_modules())
    return sha256(code)[:16]
