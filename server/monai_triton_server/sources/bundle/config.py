"""Read a bundle's configuration, and build its network. This is where its expressions run."""

import copy
import importlib.util
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.sources.bundle.find import Source

Config = dict[str, Any]
TARGET = "target"  # stands for `_target_` in a description, so that MONAI builds nothing

# Arguments that older bundles pass and that today's MONAI has dropped.
_DROPPED_ARGUMENTS = {"SwinUNETR": ("img_size",)}


def short_name(target: object) -> str:
    return str(target).rsplit(".", 1)[-1]


def map_components(node: Any, change: Callable[[Config], Config]) -> Any:
    """A copy of a configuration, with `change` applied to each dictionary that has a target."""
    if isinstance(node, list):
        return [map_components(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: map_components(value, change) for key, value in node.items()}
    return change(node) if "_target_" in node else node


@contextmanager
def explained(what: str) -> Iterator[None]:
    """MONAI wraps a bundle's errors in several layers; the innermost names the cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except MonaiTritonError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        text = " ".join(str(cause).split())[:400]
        raise MonaiTritonError(f"{what}: {type(cause).__name__}: {text}") from error


class Bundle:
    def __init__(self, source: Source, *, trust: bool = False) -> None:
        self.source = source
        if source.scripts and not trust:
            raise MonaiTritonError(
                f"{source.name} has Python scripts of its own, such as "
                f"{source.scripts[0].relative_to(source.folder)}. They would run now, though never "
                "in the server. If you trust them, add it with --trust."
            )
        if trust:
            sys.path.insert(0, str(source.folder))
        with explained(f"{source.config_file} cannot be read"):
            config = ConfigParser.load_config_file(source.config_file)
            config |= {"bundle_root": str(source.folder), "device": "$torch.device('cpu')"}
        for key, value in config.items():
            if isinstance(value, list):
                config[key] = [item for item in value if not _is_missing_import(item)]
        self._config = map_components(config, _for_todays_monai)
        self._described = self.parser(
            lambda c: {TARGET if k == "_target_" else k: v for k, v in c.items()}
        )

    def parser(self, change: Callable[[Config], Config] = dict) -> ConfigParser:
        return ConfigParser(map_components(copy.deepcopy(self._config), change))

    def describe(self, key: str) -> Any:
        """An entry with its references and expressions resolved, but no component built."""
        if key not in self._described:
            raise MonaiTritonError(f"{self.source.name} has no '{key}' in its configuration")
        with explained(f"{self.source.name}: '{key}' cannot be resolved"):
            return _plain(self._described.get_parsed_content(key))

    def network_argument(self, name: str) -> Any:
        key = f"network_def::{name}"
        return self.describe(key) if key in self._described else None

    def own_weights(self) -> Path:
        """The file that the bundle's checkpoint loader names."""
        for key, node in _entries(self._config):
            if short_name(node.get("_target_")) == "CheckpointLoader":
                return self.source.folder / str(self.describe(f"{key}::load_path"))
        return self.source.folder / "models" / "model.pt"

    def network(self, weights: Path) -> torch.nn.Module:
        """The network with its weights, in eval mode."""
        with explained(f"the weights {weights.name} cannot be read"):
            if _is_torchscript(weights):
                return torch.jit.load(weights, map_location="cpu").eval()  # type: ignore[no-any-return]
            state = torch.load(weights, map_location="cpu", weights_only=True)
            for key in ("model", "state_dict", "net"):
                state = state[key] if isinstance(state.get(key), dict) else state
        network = self.untrained_network()
        with explained(f"the weights {weights.name} do not fit the network of {self.source.name}"):
            network.load_state_dict({k.removeprefix("module."): v for k, v in state.items()})
        return network

    def untrained_network(self) -> torch.nn.Module:
        with explained(f"the network of {self.source.name} cannot be built"):
            key = "network_def" if "network_def" in self._config else "network"
            network: torch.nn.Module = self.parser().get_parsed_content(key)
            return network.eval().requires_grad_(False)


def _entries(node: Any, key: str = "") -> Iterator[tuple[str, Config]]:
    """Each dictionary in a configuration, with its id."""
    if isinstance(node, dict):
        yield key, node
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(child, f"{key}::{name}" if key else str(name))


def _plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _plain(value) for key, value in node.items()}
    return [_plain(item) for item in node] if isinstance(node, list | tuple) else node


def _is_missing_import(item: object) -> bool:
    """Bundles import what only their data loading needs. One that is needed fails when used."""
    if not isinstance(item, str) or not item.startswith(("$import ", "$from ")):
        return False
    try:
        return importlib.util.find_spec(item.split()[1]) is None
    except ImportError:
        return True


def _for_todays_monai(component: Config) -> Config:
    dropped = _DROPPED_ARGUMENTS.get(short_name(component["_target_"]), ())
    component = {key: value for key, value in component.items() if key not in dropped}
    if component.get("pretrained") is not True:
        return component
    # The bundle's own weights replace whatever this would download. In torchvision, asking for
    # Inception's also turns on a rescaling of the input, which the bundle's were trained with.
    inception = component.get("model_name") in ("inception_v3", "googlenet")
    return (
        component
        | {"pretrained": False}
        | ({"transform_input": True, "init_weights": False} if inception else {})
    )


def _is_torchscript(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
