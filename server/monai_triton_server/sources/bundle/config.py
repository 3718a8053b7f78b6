"""Read a bundle's configuration and metadata. This is where its expressions run."""

import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from pydantic import ValidationError

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.sources.base import Recipe

CONFIG_NAMES = ("inference.json", "inference.yaml", "inference.yml")
Config = dict[str, Any]  # a bundle's JSON may hold anything
TARGET = "target"  # stands for `_target_` in a description, so that MONAI builds nothing

# Arguments that older bundles pass and that today's MONAI has dropped.
_DROPPED_ARGUMENTS = {"SwinUNETR": ("img_size",)}


def config_file(folder: Path) -> Path | None:
    """A bundle's inference configuration; None if the folder is no bundle."""
    return next((f for name in CONFIG_NAMES if (f := folder / "configs" / name).is_file()), None)


def short_name(target: object) -> str:
    """A class's name without its module's."""
    return str(target).rsplit(".", 1)[-1]


def map_components(node: Any, change: Callable[[Config], Config]) -> Any:
    """A copy of a configuration, with `change` applied to each dictionary that has a target."""
    if isinstance(node, list | tuple):
        return [map_components(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: map_components(value, change) for key, value in node.items()}
    return change(node) if "_target_" in node else node


class Bundle:
    """The configuration in `folder`. What has to be unpacked for it goes to `scratch`."""

    def __init__(self, name: str, folder: Path, scratch: Path, trust: bool) -> None:
        self.name, self.folder, self.scratch = name, folder, scratch
        file = folder / "configs" / "metadata.json"
        try:
            self.metadata = dict(json.loads(file.read_text("utf-8-sig"))) if file.exists() else {}
            self.recipe = Recipe.model_validate(self.metadata.get("monai_triton", {}))
        except ValidationError as error:
            raise MonaiTritonError(f"metadata.json: monai_triton: {error}") from error
        except (ValueError, TypeError) as error:
            raise MonaiTritonError(f"{file} is not a JSON object: {error}") from error
        if trust:
            sys.path.insert(0, str(folder))
        elif script := min(folder.rglob("*.py"), default=None):
            raise MonaiTritonError(
                f"{name} has Python scripts of its own, such as {script.relative_to(folder)}. They "
                "would run now, though never in the server. If you trust them, add it with --trust."
            )
        with explained(f"{config_file(folder)} cannot be read"):
            config = ConfigParser.load_config_file(str(config_file(folder)))
            config |= {"bundle_root": str(folder), "device": "$torch.device('cpu')"}
        for key, value in config.items():
            if isinstance(value, list):
                config[key] = [item for item in value if not _is_missing_import(item)]
        self.config = map_components(config, _for_todays_monai)
        self._described = self.parser(
            lambda c: {TARGET if k == "_target_" else k: v for k, v in c.items()}
        )

    def parser(self, change: Callable[[Config], Config] = dict) -> ConfigParser:
        """MONAI's parser, on a copy in which each component has been through `change`."""
        return ConfigParser(map_components(self.config, change))

    def resolved(self, key: str) -> Any:
        """An entry with its references and expressions resolved, but no component built."""
        if key not in self._described:
            raise MonaiTritonError(f"{self.name} has no '{key}' in its configuration")
        with explained(f"{self.name}: '{key}' cannot be resolved"):
            return map_components(self._described.get_parsed_content(key), dict)

    def network_argument(self, name: str) -> Any:
        """What the configuration passes to the network's constructor under this name, or None."""
        key = f"network_def::{name}"
        return self.resolved(key) if key in self._described else None

    def own_weights(self) -> Path:
        """The file that the bundle's checkpoint loader names."""
        for key, node in _entries(self.config):
            if short_name(node.get("_target_")) == "CheckpointLoader":
                return self.folder / str(self.resolved(f"{key}::load_path"))
        return self.folder / "models" / "model.pt"


def _entries(node: Any, key: str = "") -> Iterator[tuple[str, Config]]:
    """Each dictionary in a configuration, with its id."""
    if isinstance(node, dict):
        yield key, node
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _entries(child, f"{key}::{name}" if key else str(name))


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
    rescaling = {"transform_input": True, "init_weights": False} if inception else {}
    return component | {"pretrained": False} | rescaling
