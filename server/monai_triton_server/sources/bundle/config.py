"""Read a bundle's configuration and metadata. This is where its expressions run."""

import importlib.util
import itertools
import json
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.plan.stored import validating
from monai_triton_server.sources import earlier_monai
from monai_triton_server.sources.base import Recipe

CONFIG_NAMES = ("inference.json", "inference.yaml", "inference.yml")
Config = dict[str, Any]  # a bundle's JSON may hold anything


# MONAI builds no component whose `_target_` is hidden under this other key.
_SWAPPED = {"_target_": "_hidden_", "_hidden_": "_target_"}
_CUDA = re.compile(r"""(["'])cuda(:\d+)?\1""")
_OUTPUTS = ("output_dir", "save_dir", "log_dir", "cache_dir", "mapping_file_path")


def config_file(folder: Path | zipfile.Path) -> Path | zipfile.Path | None:
    """Return a bundle's inference configuration, or None if the folder is no bundle."""
    return next((f for name in CONFIG_NAMES if (f := folder / "configs" / name).is_file()), None)


def step_name(target: object) -> str:
    """Return MONAI's usual name for a class of its own, or the whole path of any other class."""
    if "." in str(target) and not str(target).startswith("monai."):
        return str(target)
    return re.sub(r"(Dict|D)$", "d", str(target).rsplit(".", 1)[-1])


def name_of(component: Config) -> str:
    """Return the `step_name` of a component."""
    return step_name(component.get("_target_"))


def without(component: Config, *names: str) -> Config:
    """Return a copy of the component that lacks these arguments."""
    return {name: value for name, value in component.items() if name not in names}


def only(component: Config, *names: str) -> Config:
    """Return a copy of the component that has no other arguments than these."""
    return {name: value for name, value in component.items() if name in names}


def map_components(
    node: Any, change: Callable[[Config], Config] = dict, text: Callable[[str], str] = str
) -> Any:
    """Return a copy of a configuration, with each component and each text changed."""
    if isinstance(node, list | tuple):
        return [map_components(item, change, text) for item in node]
    if not isinstance(node, dict):
        return text(node) if type(node) is str else node
    node = {key: map_components(value, change, text) for key, value in node.items()}
    return change(node) if node.keys() & _SWAPPED else node


def read_bundle(name: str, folder: Path, trust: bool) -> "Bundle":
    """Read the bundle in a folder. The bundle's own scripts may run only with `trust`."""
    file = folder / "configs" / "metadata.json"
    with explained(f"{file} cannot be read as a JSON object"):
        metadata = dict(json.loads(file.read_text("utf-8-sig"))) if file.exists() else {}
    if not trust and (script := min(folder.rglob("*.py"), default=None)):
        raise MonaiTritonError(
            f"{name} has Python scripts of its own, such as {script.relative_to(folder)}. They "
            "would run now, though never in the server. If you trust them, add it with --trust."
        )
    with explained(f"{config_file(folder)} cannot be read"):
        config = ConfigParser.load_config_file(str(config_file(folder)))
        # A macro may name another file by a path from the bundle's folder, where MONAI is run.
        from_folder = re.compile(r"^%(?=[^/].*\.(json|ya?ml))").sub
        parser = ConfigParser(map_components(config, text=lambda t: from_folder(f"%{folder}/", t)))
        parser.resolve_macro_and_relative_ids()
        config = parser.get() | {"_meta_": metadata if "_meta_" in str(config) else {}}
    return Bundle(name, folder, config, metadata, trust)


class Bundle:
    """A configuration, set to run on the CPU and to write nowhere but in the working directory."""

    def __init__(self, name: str, folder: Path, config: Config, metadata: Config, trust: bool):
        self.name, self.folder, self.metadata, self.trust = name, folder, metadata, trust
        self.notes: list[str] = []  # what was changed for today's MONAI
        with validating("metadata.json: monai_triton"):
            self.recipe = Recipe.model_validate(metadata.get("monai_triton", {}))
        if trust:
            sys.path.insert(0, str(folder))
        self._numbers = itertools.count()
        config = {
            key: [item for item in value if not _is_missing_import(item)]
            if isinstance(value, list)
            else value
            for key, value in config.items()
        }
        config |= {"bundle_root": str(folder), "device": "$torch.device('cpu')"}
        config |= {"output_dir": "output"} if "output_dir" in config else {}
        self.config: Config = map_components(config, self._adapted, _on_cpu)
        self._raw = ConfigParser(self.config)
        self._described = self.parser(_swapped)

    def parser(self, change: Callable[[Config], Config] = dict) -> ConfigParser:
        """Return MONAI's parser, on a copy in which each component has been through `change`."""
        return ConfigParser(map_components(self.config, change))

    def raw(self, key: str | None) -> Any:
        """Return an entry as it is written, or None if there is no such entry."""
        return self._raw[key] if key and key in self._raw else None

    def resolved(self, key: str) -> Any:
        """Return an entry with its references and expressions resolved, but no component built."""
        if key not in self._described:
            raise MonaiTritonError(f"{self.name} has no '{key}' in its configuration")
        with explained(f"{self.name}: '{key}' cannot be resolved"):
            return map_components(self._described.get_parsed_content(key), _swapped)

    def find(self, key: str, *names: str) -> str | None:
        """Return the id of the entry that these names lead to from `key`, through any references."""
        for _ in range(100):  # references may go round in a circle
            if not (isinstance(value := self.raw(key), str) and value.startswith("@")):
                break
            key = ReferenceResolver.normalize_id(value[1:])
        if value is None:
            return None
        if names:
            return self.find(f"{key}::{names[0]}", *names[1:]) if isinstance(value, dict) else None
        return key

    def reached(self, node: Any, key: str = "", *, deep: bool = True) -> dict[str, Any]:
        """Return, by id, all that `node` holds or refers to. Only `deep` looks inside components."""
        found: dict[str, Any] = {}
        waiting = [(key, node)]
        for key, node in waiting:
            if key in found:
                continue
            found[key] = node
            if isinstance(node, str):
                waiting += [(k, self.raw(k)) for k in ReferenceResolver.match_refs_pattern(node)]
            elif isinstance(node, dict | list) and (deep or not _is_component(node)):
                children = node.items() if isinstance(node, dict) else enumerate(node)
                waiting += [(f"{key}::{k}".removeprefix("::"), child) for k, child in children]
        return found

    def components(self, key: str | None, *, deep: bool = False) -> dict[str, Config]:
        """Return, by id, the components that an entry is, holds or refers to."""
        reached = self.reached(self.raw(key), key or "", deep=deep).items()
        return {k: node for k, node in reached if _is_component(node)}

    def _adapted(self, component: Config) -> Config:
        """Return the component for today's MONAI, with outputs of its own and with no download."""
        name = name_of(component)
        outputs = [*only(component, *_OUTPUTS), *["output_dir"] * (name == "SaveImaged")]
        paths = {key: f"output-{next(self._numbers)}" for key in outputs}
        component = earlier_monai.updated(name, component, self.notes) | paths
        if component.get("pretrained") is not True:
            return component
        self.notes.append(f"{name}'s pretrained weights were not downloaded")
        # The bundle's own weights replace whatever this would download. In torchvision, asking for
        # Inception's also turns on a rescaling of the input, which the bundle was trained with.
        inception = component.get("model_name") in ("inception_v3", "googlenet")
        rescaling = {"transform_input": True, "init_weights": False} if inception else {}
        return component | {"pretrained": False} | rescaling


def _on_cpu(text: str) -> str:
    if re.fullmatch(r"cuda(:\d+)?", text):
        return "cpu"
    return _CUDA.sub("'cpu'", text).replace(".cuda()", ".cpu()") if text.startswith("$") else text


def _is_component(node: object) -> bool:
    return isinstance(node, dict) and "_target_" in node


def _swapped(component: Config) -> Config:
    return {_SWAPPED.get(key, key): value for key, value in component.items()}


def _is_missing_import(item: object) -> bool:
    """Whether the item imports a package that is not here. Mostly only data loading needs it."""
    if not isinstance(item, str) or not item.startswith(("$import ", "$from ")):
        return False
    try:
        return importlib.util.find_spec(item.split()[1]) is None
    except ImportError:
        return True
