"""The file's network, transforms and window as a bundle's components, each checked at its line."""

import inspect
import pydoc
import re
from typing import Any

import monai.inferers
import monai.networks.nets
import monai.transforms
import torch
from monai.data import MetaTensor

from monai_triton_server.plan import compiler
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, MonaiStep
from monai_triton_server.plan.stored import check_step
from monai_triton_server.runtimes import probes
from monai_triton_server.sources import earlier_monai
from monai_triton_server.sources.bundle.config import Config, map_components, step_name, without
from monai_triton_server.sources.bundle.steps import inferer_step, per_key, steps_of
from monai_triton_server.sources.one_file import keys
from monai_triton_server.sources.one_file.keys import YamlStep
from monai_triton_server.sources.one_file.lines import YamlValue

_THRESHOLD = re.compile(r"(?:lambda \w+: *)?\w+ *(>=|>|<=|<|!=) *(-?\d+(?:\.\d*)?)")
# Arguments that the file need not give.
_IMPLIED = ("keys", "transform", "orig_keys", "output_key", "source_key")
# Arguments that these transforms pass on to MONAI's other classes.
_PASSED_ON = {
    "AsDiscreted": ("dim", "keepdim", "dtype"),
    "Activationsd": ("dim",),
    "LoadImaged": ("channel_dim", "as_closest_canonical", "reverse_indexing"),
}
UNDO_ALL = {"transform": "@preprocessing", "orig_keys": IMAGE_KEY}  # `Invertd`'s arguments
_PADDING = ("value", "constant_values")


def _classes(module: Any, base: type) -> dict[str, type]:
    return {n: c for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, base)}


_NETWORKS = _classes(monai.networks.nets, torch.nn.Module)
_MAP_TRANSFORMS = _classes(monai.transforms, monai.transforms.MapTransform)
_TRANSFORMS = {name: kind for name, kind in _MAP_TRANSFORMS.items() if name.endswith("d")}


def _named(value: YamlValue) -> YamlStep:
    """Read `Name`, `Name: {...}` or `{_target_: Name, ...}`."""
    if value.is_text:
        if "(" in value.text():
            raise value.mistake("write `Name: {argument: value}`, and not a call")
        return _step(value.text(), {}, value)
    entries = value.entries()
    if target := entries.pop("_target_", None):
        return _step(target.text(), entries, target)
    if len(entries) != 1:
        raise value.mistake("expected one name, with its arguments indented below it")
    ((name, arguments),) = entries.items()
    return _step(name, arguments.entries(), arguments)


def _step(name: str, given: dict[str, YamlValue], at: YamlValue) -> YamlStep:
    for key, value in given.items():
        if "_target_" in str(value.plain()):
            raise value.mistake(f"{key} takes a value, and not a component")
    return YamlStep(name, map_components({k: v.plain() for k, v in given.items()}), given, at)


def _check(step: YamlStep, kinds: list[Any], arguments: Config, more: Any = ()) -> None:
    """Check arguments against the constructors'. `**kwargs` takes `more`, or for None any name."""
    parameters = [p for kind in kinds for p in inspect.signature(kind).parameters.values()]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    is_open = any(p.kind == p.VAR_KEYWORD for p in parameters)
    valid = [*named, *(more or () if is_open else ())]
    for key, value in (entry for entry in step.given.items() if entry[0] in arguments):
        if key not in valid and not (is_open and more is None):
            raise value.unknown(key, f"an argument of {kinds[0].__name__}", valid)
        switch = key in named and str(named[key].annotation).startswith(("bool", "Sequence[bool]"))
        for item in value.items() if switch and not isinstance(arguments[key], bool) else ():
            if isinstance(item.plain(), str):  # any text would count as true
                raise value.unknown(item.text(), f"a value of {key}", ("true", "false"))
    required = (key for key, p in named.items() if p.default is p.empty)
    if missing := [key for key in required if key not in (*arguments, *_IMPLIED)]:
        raise step.at.mistake(f"{kinds[0].__name__} needs {' and '.join(missing)}")


def network(value: YamlValue, trust: bool, notes: list[str]) -> tuple[Config, torch.nn.Module]:
    """Return the network's component, and the network. Changes for today's MONAI go to `notes`."""
    name, arguments, _, at = step = _named(value)
    if "." not in name:
        if name not in _NETWORKS:
            raise at.unknown(name, "one of MONAI's networks", _NETWORKS)
        name = f"monai.networks.nets.{name}"
    elif not trust and not name.startswith(("monai.networks.", "torch.nn.")):
        raise at.mistake(
            f"{name} is your own code. It would run now, though never in the server. If you trust "
            "it, add it with --trust; or save the network with torch.jit.save, and name that file."
        )
    with at.blamed(f"{name} cannot be imported"):
        kind = pydoc.locate(name)
    if not (inspect.isclass(kind) and issubclass(kind, torch.nn.Module)):
        raise at.mistake(f"{name} is no network class, in this file's folder or among the packages")
    with at.blamed(f"{kind.__name__} refuses its arguments"):
        stock = kind.__name__ if kind.__module__.startswith("monai.") else name
        component = earlier_monai.updated(stock, arguments | {"_target_": name}, notes)
        _check(step, [kind], component, None)
        build: Any = pydoc.locate(component["_target_"])
        return component, build(**without(component, "_target_"))


def chain(listed: YamlValue, key: str, channels: int, notes: list[str]) -> list[Config]:
    """Return the transforms for the image or the prediction. What was changed goes to `notes`."""
    steps = [_written(value) for value in listed.items()]
    script_key, components = keys.image_key(steps, channels, key == PRED_KEY), []
    for step in steps:
        arguments = keys.image_arguments(step, script_key, steps)
        for name, values in per_key(step.arguments).items() if len(step.keys) < 2 else ():
            notes.append(
                f"{step.name}'s {name} has {len(values)} values, of which {arguments[name]} was taken as the image's"
            )
        with step.at.blamed(f"{step.name} refuses its arguments"):
            component = earlier_monai.updated(step.name, arguments | {"_target_": step.name}, notes)
        if step.name == "AddChanneld":  # all channels come as one image, and the reader marks them
            del component["channel_dim"]
        components.append(_transform(component | {"keys": key}, step))
    return components


def _written(value: YamlValue) -> YamlStep:
    step, known = _named(value), [*_TRANSFORMS, *earlier_monai.DROPPED_STEPS]
    name = step_name(step.name)
    name += "d" if f"{name}d" in known else ""  # a script may use the array transform
    if name not in known:
        raise step.at.unknown(step.name, "one of MONAI's transforms", _TRANSFORMS)
    if name.startswith("Rand"):
        raise step.at.mistake(f"{name} is for training; list only your validation transforms")
    return step._replace(name=name)


def _transform(component: Config, step: YamlStep) -> Config:
    name, given = component["_target_"], step.given
    more = _PADDING if "Pad" in name or "Crop" in name else _PASSED_ON.get(name, ())
    _check(step, [_TRANSFORMS[name]], component, more)
    if "device" in component:  # this machine may lack the script's device
        component["device"] = "cpu"
    if name == "ToTensord":  # many scripts end with it, and it now makes `Invertd` fail
        component["_target_"] = "EnsureTyped"
    if name == "CropForegroundd":
        component["source_key"] = IMAGE_KEY
    if "select_fn" in given:
        if not (found := _THRESHOLD.fullmatch(str(component["select_fn"]))):
            raise given["select_fn"].mistake('select_fn takes a threshold, such as "x > -500"')
        component["select_fn"] = f"$lambda x: x {found[1]} {float(found[2])}"
    if name == "Invertd":
        return component | UNDO_ALL
    _check_choices(name, given)
    with step.at.blamed(f"{name} refuses its arguments"):
        steps = steps_of(without(component, "select_fn"), PRED_KEY)
        compiler.compile_decoding(list(map(check_step, steps)))
    return component


def _check_choices(name: str, given: dict[str, YamlValue]) -> None:
    """Check the arguments that MONAI would look at only when the first scan comes."""
    if name in ("Spacingd", "Resized") and "mode" in given:
        modes = monai.utils.GridSampleMode if name == "Spacingd" else monai.utils.InterpolateMode
        valid = {mode.value for mode in modes} | {"trilinear", *"012345"}
        for mode in (item for item in given["mode"].items() if not item.text().startswith("(")):
            mode.one_of(f"a mode of {name}", valid)
    if given.get("axcodes"):
        codes = given["axcodes"].text()
        axes = {"LRPAIS".find(code) // 2 for code in codes}
        if -1 in axes or len(axes) != len(codes):
            raise given["axcodes"].mistake(f"axcodes takes codes such as RAS or LPS, not {codes}")


def try_in_turn(listed: YamlValue, components: list[Config], shape: list[int]) -> None:
    """Run the transforms on an image of this shape, and show a failure at its line."""
    data: Config = {IMAGE_KEY: MetaTensor(probes.noise(*shape))}
    for value, component in zip(listed.items(), components, strict=True):
        with value.blamed(f"{component['_target_']} fails on a small scan"):
            for step in steps_of(without(component, "select_fn"), IMAGE_KEY):
                data = MonaiStep(step.pop("_target_"), step)(data)


def inferer(value: YamlValue) -> Config:
    """Return the inferer's component. The window's arguments say which of MONAI's it is."""
    if not value:
        return {"_target_": "SimpleInferer"}
    given = {"roi_size": value} if value.is_list or value.is_text else value.entries()
    kinds = [monai.inferers.SlidingWindowInferer, monai.inferers.SliceInferer]
    name, component, *_ = step = _step(kinds["spatial_dim" in given].__name__, given, value)
    _check(step, kinds, component)
    if "mode" in given and component["mode"] not in (modes := ("constant", "gaussian")):
        raise given["mode"].unknown(given["mode"].text(), "a mode of the window", modes)
    size = component["roi_size"]
    planar = isinstance(size, list) and len(size) == 2 and "spatial_dim" not in given
    with value.blamed("the window is not valid"):
        compiler.compile_tiling(inferer_step(component | {"_target_": name}), planar)
    return {"_target_": name, **{k: v for k, v in component.items() if not k.endswith("device")}}
