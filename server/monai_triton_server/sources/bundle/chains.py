"""A bundle's transform chains, as the steps of `pipeline.json`: values only."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from monai_triton_server.messages import explained
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, transform_class
from monai_triton_server.plan.stored import SpecError, Step
from monai_triton_server.sources.bundle.config import TARGET, Bundle, Config, short_name

# What the client and the engine do themselves: files, the channel axis, tensors and devices.
FILE_STEPS = ("LoadImaged", "EnsureChannelFirstd", "AddChanneld", "AsChannelFirstd", "SaveImaged")
_NEEDLESS = (*FILE_STEPS, "EnsureTyped", "ToTensord", "ToNumpyd", "ToDeviced", "DataStatsd")
# Arguments that do not change a result: MONAI's own, about keys, and about where the work is done.
_DIRECTIVES = (TARGET, "_disabled_", "_desc_", "_requires_", "_mode_")
_BOOKKEEPING = (*_DIRECTIVES, "keys", "allow_missing_keys", "meta_keys", "meta_key_postfix")
_BUFFERING = ("cache_roi_weight_map", "cpu_thresh", "buffer_steps", "buffer_dim")
_PLACEMENT = ("device", "sw_device", "progress", *_BUFFERING)
_MAX_REGIONS = 10


def step_name(target: object) -> str:
    """MONAI's one name for a transform; a custom one keeps its whole path."""
    if "." in str(target) and not str(target).startswith("monai."):
        return str(target)
    name = short_name(target)
    return next((name[: -len(end)] + "d" for end in ("Dict", "D") if name.endswith(end)), name)


def image_key(bundle: Bundle) -> str:
    """The key under which the bundle's transforms keep the image."""
    keyed = (c for c in _components(bundle.resolved("preprocessing")) if "keys" in c)
    return next((_keys(component)[0] for component in keyed), IMAGE_KEY)


def preprocessing(bundle: Bundle) -> list[Step]:
    """The steps from a scan to the network's input."""
    own_key = image_key(bundle)
    steps = [_step(c, own_key, IMAGE_KEY) for c in _needed(bundle, "preprocessing", own_key)]
    return [s for s in steps if (s["_target_"], s.get("dtype")) != ("CastToTyped", "float32")]


def postprocessing(bundle: Bundle, classes: int) -> list[Step]:
    """The steps from the scores for so many classes to what the bundle saves."""
    steps: list[Step] = []
    for component in _needed(bundle, "postprocessing", PRED_KEY):
        name = step_name(component[TARGET])
        if name == "Invertd":
            nearest = _value(component.get("nearest_interp", True), name)
            steps.append({"_target_": name, "keys": PRED_KEY, "nearest_interp": nearest})
        elif name == "Lambdad" and steps and steps[-1].get("threshold") is not None:
            table = _as_table(component["func"], classes)
            steps.append({"_target_": "LookupRegionsd", "keys": PRED_KEY, "table": table})
        else:
            steps.append(_step(component, PRED_KEY, PRED_KEY))
    return steps


def inferer(bundle: Bundle) -> Step:
    """How the network is passed over the image."""
    component = bundle.resolved("inferer")
    name = step_name(component[TARGET]).removesuffix("Adapt")
    return {"_target_": name} | _arguments(component, name, _PLACEMENT)


def _components(node: object) -> Iterator[Config]:
    if isinstance(node, list):
        for item in node:
            yield from _components(item)
    elif not isinstance(node, dict) or TARGET not in node:
        raise SpecError(f"{type(node).__name__} cannot be served: it is built by an expression")
    elif str(node.get("_disabled_", False)).lower() == "true":
        return
    elif short_name(node[TARGET]) == "Compose":
        if node.get("lazy"):
            raise SpecError("Compose with lazy resampling cannot be served")
        yield from _components(node.get("transforms") or [])
    else:
        yield node


def _keys(component: Config) -> list[str]:
    keys = component["keys"]
    return [_value(key, "keys") for key in (keys if isinstance(keys, list) else [keys])]


def _needed(bundle: Bundle, chain: str, key: str) -> Iterator[Config]:
    """The components that act on `key`, each with only that key's arguments."""
    for component in _components(bundle.resolved(chain)):
        name = step_name(component[TARGET])
        if name in _NEEDLESS:
            continue
        if "keys" not in component:
            raise SpecError(
                f"{name} cannot be served: it is not a transform of the image alone, so it needs "
                "prompts or the bundle's own code"
            )
        keys = _keys(component)
        if key in keys:
            yield component if len(keys) == 1 else _for_key(component, keys, key)
        else:
            transform_class(name)  # a custom one may act on more than its keys


def _for_key(component: Config, keys: list[str], key: str) -> Config:
    geometric = ("pixdim", "spatial_size", "roi_size", "applied_labels", "keys")
    return {
        name: value[keys.index(key)]
        if isinstance(value, list) and len(value) == len(keys) and name not in geometric
        else value
        for name, value in component.items()
    }


def _step(component: Config, own_key: str, key: str) -> Step:
    name = transform_class(step_name(component[TARGET])).__name__
    given = _arguments(component, name)
    renamed = {k: key for k, v in given.items() if k.endswith("_key") and v == own_key}
    return {"_target_": name, "keys": key} | given | renamed


def _arguments(component: Config, name: str, ignored: tuple[str, ...] = ()) -> Config:
    return {k: _value(v, name) for k, v in component.items() if k not in _BOOKKEEPING + ignored}


def _value(value: Any, owner: str) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list):
        return [_value(item, owner) for item in value]
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value).name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise SpecError(f"{owner} cannot be served: it is given code or an object, not a value")


def _as_table(function: Callable[[torch.Tensor], torch.Tensor], regions: int) -> list[int]:
    """What `function` makes of each combination of regions, if that is all it looks at."""
    if regions > _MAX_REGIONS:
        raise SpecError(f"Lambdad cannot be served on more than {_MAX_REGIONS} regions")

    def apply(indices: torch.Tensor) -> torch.Tensor:
        with explained("Lambdad cannot be served"):
            channels = torch.stack([indices >> region & 1 for region in range(regions)])
            return torch.as_tensor(function(channels.float())).float().flatten()

    table = apply(torch.arange(2**regions).view(-1, 1, 1))
    mixed = torch.randint(2**regions, (9, 10, 11), generator=torch.Generator().manual_seed(0))
    labels = table.round().clamp(0, 32767)
    if len(table) != 2**regions or not torch.equal(apply(mixed), labels[mixed.flatten()]):
        raise SpecError("Lambdad cannot be served: it is not a table from regions to one label")
    return labels.int().tolist()
