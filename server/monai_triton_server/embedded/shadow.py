"""A repository as the embedded server sees it: links, and configs that need no packed environment."""

import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from monai_triton.errors import MonaiTritonError
from monai_triton_server.embedded import wheel
from monai_triton_server.repository import layout

_DEFAULT_POOL_BYTES = 64 * 2**20
_BYTECODE = "__pycache__"
_LOAD_ORDER = {"python": 1, "ensemble": 2}  # after the networks, which they call


@dataclass(frozen=True)
class Entry:
    """One model as found on disk."""

    folder: Path
    config: layout.ModelConfig | None
    versions: tuple[int, ...]
    problem: str | None = None
    files: frozenset[Path] = frozenset()  # a checkout's first version gains some with its weights

    @classmethod
    def read(cls, folder: Path) -> "Entry":
        try:
            config = layout.read_config(folder)
        except MonaiTritonError as error:
            return cls(folder, None, (), str(error))
        if versions := layout.loadable_versions(folder, config):
            files = (file for file in folder.glob("[0-9]*/*") if file.name != _BYTECODE)
            return cls(folder, config, tuple(versions), files=frozenset(files))
        file = layout.MODEL_FILES.get(layout.backend_of(config), "")
        problem = (
            f"it has no weights ({folder / '1' / file}). Run ./download_model_repo.sh, or "
            "`monai-triton-server add`."
        )
        return cls(folder, config, (), problem)

    @property
    def rank(self) -> int:
        return _LOAD_ORDER.get(layout.backend_of(self.config), 0) if self.config else 0

    @property
    def network(self) -> str | None:
        """The model that this one's newest version calls."""
        try:
            text = (self.folder / str(self.versions[-1]) / layout.PIPELINE).read_text()
            return str(json.loads(text)["network"]["model"])
        except (OSError, ValueError, LookupError, TypeError):
            return None


def survey(repository: Path) -> dict[str, Entry]:
    """The models by name, in the order to load them."""
    entries = [Entry.read(folder) for folder in layout.models_in(repository)]
    return {entry.folder.name: entry for entry in sorted(entries, key=lambda e: e.rank)}


def check_servable(repository: Path, entries: dict[str, Entry]) -> None:
    """Refuse a repository in which nothing could answer a request."""
    if not entries:
        raise MonaiTritonError(
            f"{repository} holds no model. Add one with `monai-triton-server add`."
        )
    broken = {name: entry.problem for name, entry in entries.items() if entry.problem}
    if all(name in broken or entry.network in broken for name, entry in entries.items()):
        raise MonaiTritonError("\n".join(f"{n} cannot be served: {p}" for n, p in broken.items()))


def link(entry: Entry, shadow: Path) -> None:
    """Write or update the model's shadow."""
    target = shadow / entry.folder.name
    target.mkdir(parents=True, exist_ok=True)
    own = (layout.CONFIG, layout.ARCHIVE, wheel.STUB)
    wanted = [
        file
        for file in entry.folder.resolve().iterdir()
        if (int(file.name) in entry.versions if file.name.isdecimal() else file.name not in own)
    ]
    for name in {f.name for f in target.iterdir() if f.name.isdecimal()} - {f.name for f in wanted}:
        shutil.rmtree(target / name)
    _link_files(wanted, target)
    config = layout.model_config_pb2.ModelConfig()
    config.CopyFrom(entry.config)
    config.parameters.pop(layout.ENVIRONMENT, None)
    if wheel.has_gpu():
        # Triton would use every GPU, and a config that names one cannot load where there is none.
        for group in config.instance_group:
            if not group.gpus and group.kind in (group.KIND_AUTO, group.KIND_GPU):
                group.gpus.append(0)
    else:
        config.ClearField("model_warmup")  # on the CPU it only delays the start
    text, file = layout.config_text(config), target / layout.CONFIG
    if not file.exists() or file.read_text() != text:  # a touched config reloads every version
        file.write_text(text)


def _link_files(files: Iterable[Path], target: Path) -> None:
    """Folders are real, or the stub, which ignores Python's variables, would write __pycache__
    into the repository."""
    for file in files:
        if file.is_dir() and file.name != _BYTECODE:
            (target / file.name).mkdir(exist_ok=True)
            _link_files(file.iterdir(), target / file.name)
        elif file.is_file() and not (target / file.name).is_symlink():
            (target / file.name).symlink_to(file)


def unlink(name: str, shadow: Path) -> None:
    shutil.rmtree(shadow / name, ignore_errors=True)


def cuda_pools(entries: dict[str, Entry]) -> dict[int, int]:
    """Bytes per GPU that hold a batch of windows and its scores for every pipeline instance."""
    pools: dict[int, int] = {}
    for entry in entries.values():
        network = (
            entries[entry.network].config if entry.network in entries and entry.network else None
        )
        if not (entry.config and network and network.model_warmup):
            continue
        batch = network.model_warmup[0]
        channels, *window = next(iter(batch.inputs.values())).dims
        values = batch.batch_size * math.prod(window) * (channels + network.output[0].dims[0])
        for group in entry.config.instance_group:
            for gpu in group.gpus or [0]:
                pools[gpu] = pools.get(gpu, _DEFAULT_POOL_BYTES) + 4 * values * max(group.count, 1)
    return pools
