"""One of a bundle's components as steps of `pipeline.json`. Each argument is kept or refused."""

import enum
from typing import Any

import numpy as np
import torch

from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, transform_class
from monai_triton_server.plan.stored import SpecError, Step
from monai_triton_server.sources.base import image_step
from monai_triton_server.sources.bundle import functions
from monai_triton_server.sources.bundle.config import Config, name_of, only, step_name, without

# Arguments that do not change a result: MONAI's own, about keys, and about where the work is done.
_DIRECTIVES = ("_target_", "_disabled_", "_desc_", "_requires_", "_mode_")
_BOOKKEEPING = (*_DIRECTIVES, "keys", "allow_missing_keys", "meta_keys", "meta_key_postfix")
_BUFFERING = ("cache_roi_weight_map", "cpu_thresh", "buffer_steps", "buffer_dim")
_PLACEMENT = ("device", "sw_device", "progress", *_BUFFERING)
# MONAI lets each of these be a list with a value for each key. Other lists go by axis or by label.
_BY_KEY = (
    *("mode", "padding_mode", "align_corners", "dtype", "scale_extent", "anti_aliasing"),
    *("anti_aliasing_sigma", "sigmoid", "softmax", "other", "argmax", "to_onehot", "threshold"),
    *("rounding", "nearest_interp", "to_tensor", "device", "post_func", "func", "inv_func"),
    *("overwrite", "orig_keys", "orig_meta_keys", "dst_keys", "factor_key", "threshold_values"),
    *("logit_thresh", "n_classes", "num_classes"),
)

_READERS = ("nibabelreader", "itkreader", "pydicomreader", "nrrdreader", "pilreader", "numpyreader")
# A reader's arguments about metadata, files and channels. None of them moves a voxel.
_HARMLESS_READING = (
    *("overwriting", "image_only", "simple_keys", "prune_meta_pattern", "prune_meta_sep"),
    *("expanduser", "series_name", "series_meta", "prune_metadata", "fname_regex", "npz_keys"),
    *("ensure_channel_first", "channel_dim", "squeeze_non_spatial_dims", "to_gpu"),
)
_USUAL_READING = {"affine_lps_to_ras": True, "swap_ij": True, "index_order": "F", "converter": None}
_CONVERSIONS = ("EnsureTyped", "ToTensord", "ToNumpyd", "ToDeviced", "ToMetaTensord")
_REPORTS = ("DataStatsd", "SaveImaged", "SaveClassificationd", "WriteFileMappingd", "Identityd")


def keys_of(component: Config, name: str = "keys") -> list[str]:
    """Return a component's keys, or the list under another name."""
    keys = value(component[name], f"{name_of(component)}'s {name}")
    return list(keys) if isinstance(keys, list) else [keys]


def per_key(component: Config) -> dict[str, list[Any]]:
    """Return the arguments that list a value for each of several keys."""
    by_key = only(component, *_BY_KEY).items()
    return {name: values for name, values in by_key if isinstance(values, list) and values[1:]}


def for_key(component: Config, key: str) -> Config:
    """Return the component with only this key's value in each of its `per_key` arguments."""
    keys, lists = keys_of(component), per_key(component).items()
    return component | {name: v[keys.index(key)] for name, v in lists if len(v) == len(keys)}


def steps_of(component: Config, key: str) -> list[Step]:
    """Return a component's steps. Files, tensors and devices need none: the engine handles them."""
    name = name_of(component)
    if name == "LoadImaged":
        return _reading(component)
    if name in _CONVERSIONS or (name == "CastToTyped" and key == IMAGE_KEY):
        return _cast(component.get("dtype"), key, name)
    if name in (*_REPORTS, "EnsureChannelFirstd"):
        return []
    if name == "Lambdad" and key == IMAGE_KEY:
        fill = functions.nan_replacement(functions.of_lambda(component))
        return [image_step("SignalFillEmptyd", replacement=fill)]
    name = transform_class(name).__name__
    return [{"_target_": name, "keys": key} | _arguments(component, name)]


def inferer_step(component: Config) -> Step:
    """Return the stored form of a bundle's inferer."""
    name = name_of(component).removesuffix("Adapt")
    return {"_target_": name} | _arguments(without(component, *_PLACEMENT), name)


def _arguments(component: Config, name: str) -> Config:
    """Return the arguments that bear on the result, as JSON can hold them."""
    return {
        key: (functions.as_selector if key == "select_fn" else value)(given, f"{name}'s {key}")
        for key, given in without(component, *_BOOKKEEPING).items()
    }


def value(given: Any, what: str) -> Any:
    """Return an argument as JSON can hold it. An error calls the argument `what`."""
    if isinstance(given, enum.Enum):
        return given.value
    if isinstance(given, np.ndarray | np.generic | torch.Tensor):
        return given.tolist()
    if isinstance(given, list | range):
        return [value(item, what) for item in given]
    if isinstance(given, torch.dtype):
        return str(given).removeprefix("torch.")
    if isinstance(given, type) and issubclass(given, np.generic | float | int):
        return np.dtype(given).name
    if given is None or isinstance(given, bool | int | float | str):
        return given
    raise SpecError(f"{what} cannot be served: it is code or an object, not a value")


def reader_options(component: Config) -> tuple[str, Config]:
    """Return the name of a `LoadImaged`'s reader, and the arguments of the step and the reader."""
    reader = component.get("reader")
    own = reader if isinstance(reader, dict) else {}
    name = step_name(own.get("_target_") or getattr(reader, "__name__", reader or "NibabelReader"))
    return name, without(component | own, *_BOOKKEEPING, "reader")


def _reading(component: Config) -> list[Step]:
    reader, options = reader_options(component)
    if reader.lower() not in _READERS:
        raise SpecError(f"LoadImaged's reader {reader} cannot be served")
    steps = _cast(options.pop("dtype", None), IMAGE_KEY, "LoadImaged")
    if options.pop("as_closest_canonical", False):
        steps.append(image_step("Orientationd", axcodes="RAS"))
    usual = _USUAL_READING | {"reverse_indexing": reader.lower() == "pilreader"}
    for name, given in without(options, *_HARMLESS_READING).items():
        if (name, given) not in usual.items():
            raise SpecError(
                f"LoadImaged's {name} cannot be served: a scan reaches the server as its affine "
                "places it, in NIfTI's voxel order, whatever its file was"
            )
    return steps


def _cast(dtype: object, key: str, owner: str) -> list[Step]:
    name = value(dtype, f"{owner}'s dtype")
    name = name[0] if isinstance(name, list) else name
    if name in (None, "float", "float32", "float64"):
        return []
    return [{"_target_": "CastToTyped", "keys": key, "dtype": name}]
