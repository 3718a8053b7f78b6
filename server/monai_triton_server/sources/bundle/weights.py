"""Build a bundle's networks by executing its own statements, so that they get the weights it means."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from monai.bundle import ConfigParser

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton_server.messages import explained
from monai_triton_server.runtimes import probes
from monai_triton_server.sources import checkpoints
from monai_triton_server.sources.bundle.config import Config, map_components, name_of, only
from monai_triton_server.sources.bundle.workflow import LOADER, Workflow
from monai_triton_server.sources.downloads import fetch, unpack_member
from monai_triton_server.sources.outputs import returning

ANY_KEY = "_network_"  # as a loader's key: take whichever weights fit


def load(
    workflow: Workflow, shape: Sequence[int], scratch: Path, given: Path | None, key: str | None
) -> "LoadedWeights":
    """Load the file `given`, else the files that the bundle loads, else its usual file.

    `shape` is that of an input of the network, channels first.
    """
    bundle = workflow.bundle
    loaded = None
    if given and not given.is_file():
        raise MonaiTritonError(f"{given}: no such file")
    download = bundle.recipe.download
    if not given and workflow.may_load and (not download or _own_file(workflow).exists()):
        loaded = LoadedWeights(workflow, workflow.as_written().get(), key, shape)
        if key and loaded.files and not loaded.whole:  # a statement loads them, not a loader
            if len(loaded.files) > 1 or workflow.is_ensemble:
                raise MonaiTritonError(
                    f"{bundle.name}'s own statements choose its weights, so --weights-key cannot"
                )
            given, loaded = next(iter(loaded.files)), None
    if not (loaded and loaded.files):
        if workflow.is_ensemble:
            cause = "--weights replaces one file" if given else "it loads no weights"
            raise MonaiTritonError(f"{bundle.name} is an ensemble, and {cause}")
        own = _own_file(workflow)
        file = given or (fetch(download, scratch) if download and not own.exists() else own)
        file = unpack_member(file, download.member, scratch) if download and file.exists() else file
        loaded = LoadedWeights(workflow, _loading(workflow, file.absolute()), key, shape)
    if key and not loaded.whole:
        raise MonaiTritonError("--weights-key is for a checkpoint, and not for TorchScript")
    if not loaded.whole >= set(map(id, loaded.networks)):
        # Tensors that no file gave are random, so they differ in a second build.
        again = LoadedWeights(workflow, loaded.config, key, shape)
        for first, second in zip(loaded.networks, again.networks, strict=True):
            pairs = zip(first.state_dict().items(), second.state_dict().values(), strict=True)
            if drawn := [name for (name, a), b in pairs if checkpoints.differ(a, b)]:
                raise MonaiTritonError(
                    f"{bundle.name} loads no weights for {some(drawn, 2)}, which would be random"
                )
    return loaded


def _own_file(workflow: Workflow) -> Path:
    """Return the file that the bundle's first checkpoint loader names, or else the usual file."""
    bundle = workflow.bundle
    for key in workflow.loaders():
        return bundle.folder / str(bundle.resolved(f"{key}::load_path"))
    return bundle.folder / "models" / "model.pt"


def _loading(workflow: Workflow, file: Path) -> Config:
    """Return the configuration with this file in place of whatever weights it loads."""
    parser, loaders = workflow.as_written(), workflow.loaders()
    *statements, start = parser["run"]
    statements = [s for s in statements if not workflow.concerns_network(s)]
    for key in loaders:
        parser[f"{key}::_disabled_"] = True
    parser["_weights_"] = str(file)
    if file.is_file() and checkpoints.is_torchscript(file):
        parser[f"{workflow.evaluator_id}::network"] = "$torch.jit.load(@_weights_)"
    else:
        named = (c["load_dict"] for c in loaders.values() if isinstance(c.get("load_dict"), dict))
        parts = {workflow.network, *workflow.bundle.components(workflow.network, deep=True)}
        own = (
            (k, v) for d in named for k, v in d.items() if parts & workflow.bundle.reached(v).keys()
        )
        into = dict([next(own, (ANY_KEY, f"@{workflow.network}"))])
        parser["_loader_"] = {"_target_": LOADER, "load_path": "@_weights_", "load_dict": into}
        statements.append(f"$@_loader_(@{workflow.evaluator_id})")
    parser["run"] = [*statements, start]
    return dict(parser.get())


class _Evaluator:
    """Stands in for MONAI's evaluator, and stops where that would read the first scan."""

    def __init__(self, network: Any = None, networks: Any = None, val_handlers: Any = ()) -> None:
        self.network, self.networks = network, networks
        self.at_start: list[Callable[[], None]] = [h for h in val_handlers or () if h]

    def run(self) -> None:
        for loader in self.at_start:
            loader()


class LoadedWeights:
    """A bundle's networks after its own statements have run, and what was read to fill them.

    Files are read onto the CPU, and any code that a checkpoint holds is never run.
    """

    def __init__(self, workflow: Workflow, config: Config, key: str | None, shape: Sequence[int]):
        self._workflow, self.config, self._key, self._shape = workflow, config, key, shape
        self.files: dict[Path, None] = {}  # an ordered set
        # What the reference gets in place of each file that MONAI cannot load as it is.
        self.stand_ins: dict[Path, Any] = {}
        self.keys: list[str] = []
        self.notes: list[str] = []  # of layers that a file lacked or had to spare
        self.whole: set[int] = set()  # the ids of the networks that a loader filled
        name = workflow.evaluator_id
        parser = ConfigParser(map_components(config, self._with_loader))
        workflow.reduce(parser)
        kept = only(parser[name], "network", "networks", "val_handlers", "_requires_")
        parser[name] = kept | {"_target_": _Evaluator}
        with explained(f"the network of {workflow.bundle.name} cannot be built"), self._as_torch():
            for at in range(len(parser["run"])):
                parser.get_parsed_content(f"run::{at}")
            built = parser.get_parsed_content(name)
            self.networks = [_unwrapped(n).eval() for n in built.networks or [built.network]]
            for parameter in (p for network in self.networks for p in network.parameters()):
                parameter.requires_grad_(False)

    def _with_loader(self, component: Config) -> Config:
        stand_in = {"_target_": lambda **given: _Loader(self, **given)}
        return component | stand_in if name_of(component) == LOADER else component

    @contextlib.contextmanager
    def _as_torch(self) -> Iterator[None]:
        """Replace torch's loaders, which a bundle's own code may call with paths from its folder."""
        before = Path.cwd()
        with mock.patch("torch.load", self._load), mock.patch("torch.jit.load", self._jit_load):
            os.chdir(self._workflow.bundle.folder)
            try:
                yield
            finally:
                os.chdir(before)

    def _path(self, named: Any) -> Path:
        bundle = self._workflow.bundle
        file = bundle.folder / (named.name if isinstance(named, io.BufferedReader) else named)
        if not file.is_file():
            raise MonaiTritonError(
                f"{bundle.name} comes without its weights ({file.name}); pass --weights FILE"
            )
        self.files[file] = None
        return Path(file)

    def _load(self, f: Any, *_: object, **__: object) -> Any:
        content = checkpoints.read_checkpoint(file := self._path(f))
        if set(checkpoints.foreign_globals(file)) - checkpoints.NUMPY_GLOBALS.keys():
            self.stand_ins[file] = content
        return content

    def _jit_load(self, f: Any, map_location: object = None, *more: Any, **named: Any) -> Any:
        with explained(f"the weights {(file := self._path(f)).name} cannot be read"):
            return torch.jit._serialization.load(file, "cpu", *more, **named)

    def _scores(self, network: torch.nn.Module) -> torch.Tensor | None:
        """Return the network's scores for a small input, or None if it cannot run."""
        served = returning(network, self._workflow.bundle.recipe.output)
        return probes.attempt(served, probes.small_input(served, self._shape))

    def fill(self, named: str, networks: Config, strict: bool) -> None:
        """Do the work of MONAI's CheckpointLoader, but also look under other keys and prefixes."""
        file = self._path(named)
        scripted = checkpoints.is_torchscript(file)
        content = self._jit_load(file).state_dict() if scripted else self._load(file)
        for own_key, given in networks.items():
            network = given.module if isinstance(given, torch.nn.DataParallel) else given
            if not isinstance(network, torch.nn.Module):
                continue
            stated = own_key if isinstance(content, dict) and own_key in content else ""
            as_monai = content[stated] if stated else content
            key = self._key or stated or None
            try:
                found = checkpoints.find_weights(content, network, key, file.name, self._scores)
            except MonaiTritonError:
                if strict or self._key:
                    raise
                network.load_state_dict(as_monai, strict=False)
                continue
            network.load_state_dict(found.state)
            self.notes += found.notes
            self.whole.add(id(_unwrapped(network)))
            if scripted or found.key != stated or found.state.keys() != as_monai.keys():
                others = self.stand_ins.get(file, content if stated else {})
                self.stand_ins[file] = {**others, own_key: found.state}
                self.keys += [found.key] if found.key else []


class _Loader:
    """Stands in for MONAI's CheckpointLoader."""

    def __init__(
        self, loaded: LoadedWeights, load_path: str, load_dict: Config, **options: Any
    ) -> None:
        strict = options.get("strict", True) and options.get("strict_shape", True)
        self._load = functools.partial(loaded.fill, load_path, load_dict, strict)

    def __call__(self, engine: object = None) -> None:
        self._load()

    def attach(self, engine: _Evaluator) -> None:
        engine.at_start.append(self)


def _unwrapped(network: Any) -> Any:
    parallel = isinstance(network, torch.nn.DataParallel)
    return network.module if parallel else getattr(network, "_orig_mod", network)
