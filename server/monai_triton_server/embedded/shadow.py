"""The shadow: the embedded server's private copy of a repository, as links and adapted configs."""

import copy
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from monai_triton.core.contract import PROGRESS_MODEL, START_ON_REQUEST
from monai_triton_server.embedded import wheel
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF
from monai_triton_server.repository import card, layout, upgrades
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.survey import ModelFolder, survey
from monai_triton_server.repository.transaction import PREFIX
from monai_triton_server.runtimes import RUNTIMES

_OWN_MODELS = Path(__file__).parents[1] / "backend" / "models"


def link_progress_model(shadow: Path) -> None:
    """Add the model that tells clients of their scans' progress."""
    link(survey(_OWN_MODELS)[PROGRESS_MODEL], shadow, None)


def link(entry: ModelFolder, shadow: Path, gpu: int | None) -> None:
    """Write or update a model's shadow, with its good versions alone. See `DeviceChoice.gpu`."""
    target = shadow / entry.folder.name
    target.mkdir(parents=True, exist_ok=True)
    own, good = (layout.CONFIG, layout.ARCHIVE, wheel.STUB), set(map(str, entry.versions))
    files = entry.folder.resolve().iterdir()
    wanted = [f for f in files if (f.name in good if f.name.isdecimal() else f.name not in own)]
    for name in {f.name for f in target.iterdir() if f.name.isdecimal()} - good:
        shutil.rmtree(target / name)
    for stale in [file for file in target.rglob("*") if not file.exists()]:
        stale.unlink()
    _link_files(wanted, target)
    text, file = layout.config_text(config_of(entry, gpu)), target / layout.CONFIG
    if not file.exists() or file.read_text() != text:  # a touched config reloads every version
        file.write_text(text)


def renew(name: str, shadow: Path) -> None:
    """Change a model's shadow, so that its next load replaces its processes."""
    for version in versions(shadow / name):
        (shadow / name / str(version) / "renewed").write_text(str(time.time_ns()))


def config_of(entry: ModelFolder, gpu: int | None) -> layout.ModelConfig:
    """Return a model's config as the embedded server serves it."""
    config: layout.ModelConfig = copy.deepcopy(entry.config)
    upgrades.mend(config)
    runtime = layout.runtime_of(config)
    if runtime and wheel.stand_in(runtime) != layout.backend_of(config):
        # The platform would lead to the backend's first runtime, if this Triton knew it at all.
        config.platform, config.backend = "", wheel.stand_in(runtime)
    for name in (layout.ENVIRONMENT, FIXED_WINDOWS, TENSORRT_HALF):  # the wheel has no TensorRT
        config.parameters.pop(name, None)
    config.parameters.pop(START_ON_REQUEST, None)
    if entry.on_request:
        layout.set_parameters(config, {START_ON_REQUEST: "true"})
        config.ClearField("model_warmup")  # which is a request
    if entry.good:
        card.refresh_card(config, entry.good)  # versions and limits may have changed since `add`
    if not config.instance_group and config.platform != "ensemble":
        config.instance_group.add(count=1)
    for group in config.instance_group:
        if gpu is None:
            group.kind = group.KIND_CPU
            group.ClearField("gpus")
        elif not group.gpus and group.kind in (group.KIND_AUTO, group.KIND_GPU):
            group.gpus.append(gpu)  # or Triton would use every GPU
    if gpu is None:
        config.ClearField("model_warmup")  # on the CPU it only delays the start
    elif runtime and RUNTIMES[runtime].takes_gpu_tensors:
        # Its stand-in is a Python model, whose inputs Triton would otherwise copy to the host.
        config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value = "no"
    return config


def _link_files(files: Iterable[Path], target: Path) -> None:
    """Link files, but never folders, through which Python would write into the repository."""
    for file in files:
        if file.name == "__pycache__" or file.name.startswith(PREFIX):
            continue
        if file.is_dir():
            (target / file.name).mkdir(exist_ok=True)
            _link_files(file.iterdir(), target / file.name)
        elif file.is_file() and (target / file.name).resolve() != file.resolve():
            (target / file.name).unlink(missing_ok=True)  # a link to the repository may have moved
            (target / file.name).symlink_to(file)
