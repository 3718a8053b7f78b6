"""A bundle's two transform chains, from its files to its network and from there to its mask."""

import torch

from monai_triton_server.plan import compiler, labels
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY
from monai_triton_server.plan.stored import SpecError, Step
from monai_triton_server.sources.base import image_step, pred_step
from monai_triton_server.sources.bundle import functions
from monai_triton_server.sources.bundle.config import Config, name_of
from monai_triton_server.sources.bundle.steps import (
    for_key,
    keys_of,
    reader_options,
    steps_of,
    value,
)
from monai_triton_server.sources.bundle.streams import KeyHistory, KeyTracker, components, moves

_MAX_REGIONS = 10
_RESAMPLING = ("Spacingd", "Resized", "Zoomd", "Rotated", "Affined", "SpatialResampled")


class InputChain:
    """A bundle's pre-processing: the way from its files to the network."""

    def __init__(self, chain: object, key: str | None) -> None:
        """Follow the chain to `key`, the network's input: by default `image`, or the first key."""
        self.components = listed = list(components(chain))
        self.histories = KeyTracker(lambda component, _: steps_of(component, IMAGE_KEY))
        first = keys_of(listed[0])[0] if listed else IMAGE_KEY
        if not any(name_of(component) == "LoadImaged" for component in listed):
            self.histories[first] = KeyHistory((first,))
        for component in listed[:-1]:
            if component.get("track_meta") is False and name_of(component) != "Lambdad":
                raise SpecError(f"{name_of(component)}'s track_meta cannot be served")
        for component in listed:
            self.histories.apply(component)
        image = self.histories[IMAGE_KEY]
        self.key = key or (IMAGE_KEY if image.origins or image.refusal else first)
        self.steps = self.histories[self.key].checked(self.key)
        self.origins = self.histories[self.key].origins  # the key of each channel's file
        self.inputs = tuple(dict.fromkeys(self.origins))  # the same, without repeats
        if self.inputs != self.origins:
            channels = [self.inputs.index(origin) for origin in self.origins]
            self.steps.insert(0, image_step("PickChannelsd", channels=channels))
        on_input = (c for c in listed if self.inputs[0] in keys_of(c))
        readers = (c for c in on_input if name_of(c) in ("LoadImaged", "EnsureChannelFirstd"))
        stated = (reader_options(reader)[1].get("channel_dim") for reader in readers)
        # The axis along which a file has its channels, if the chain states one.
        self.channel_dim = next((dim for dim in stated if dim not in (None, "no_channel")), None)


class OutputChain:
    """A bundle's post-processing: the way from the network's scores to the last saved mask."""

    def __init__(self, chain: object, before: InputChain, pred_keys: list[str], classes: int):
        def convert(component: Config, own: KeyHistory) -> list[Step]:
            name = name_of(component)
            if name == "Invertd":
                return _inversion(component, before)
            if name == "Lambdad":
                return [_table(component, own, classes)]
            renamed = {k: IMAGE_KEY for k, v in component.items() if "key" in k and v == before.key}
            return steps_of(component | renamed, PRED_KEY)

        histories = KeyTracker(convert, *pred_keys)
        saved: list[tuple[KeyHistory, str, Config | None]] = []
        for component in components(chain):
            histories.apply(component)
            if name_of(component) == "SaveImaged":
                results = [k for k in keys_of(component) if k not in before.histories]
                saved += [(histories[key], key, component) for key in results]

        def is_mask(own: KeyHistory) -> bool:  # a bundle may also save scores, or each fold's mask
            return len(own.origins) == len(pred_keys) and _places(own, classes) is not None

        masks = [entry for entry in saved if entry[0].refusal or is_mask(entry[0])]
        unsaved = (histories[PRED_KEY], PRED_KEY, None)
        history, self.key, self.saver = (masks or saved or [unsaved])[-1]
        self.steps = history.checked(self.key)
        if self.saver:
            _check_saver(self.saver, self.steps)


def _places(history: KeyHistory, classes: int) -> labels.Places | None:
    return labels.places(compiler.compile_decoding(history.checked(PRED_KEY)), classes)


def _inversion(component: Config, before: InputChain) -> list[Step]:
    """Convert `Invertd`. MONAI undoes only the steps under `orig_keys`, and the engine undoes all."""
    if component.get("post_func") is not None:
        raise SpecError("Invertd's post_func cannot be served")
    key = keys_of(component, "orig_keys")[0] if component.get("orig_keys") else PRED_KEY
    named, undone = list(components(component.get("transform"))), []
    for step in before.components:
        if key in keys_of(step) and name_of(step) not in ("CopyItemsd", "ConcatItemsd"):
            moved = moves(steps_of(for_key(step, key), IMAGE_KEY))
            if moved and step not in named:
                raise SpecError(f"Invertd's transform cannot be served: it lacks {name_of(step)}")
            undone += [move["_target_"] for move in moved]
    made = [move["_target_"] for move in moves(before.steps)]
    if undone != made:
        # What is left undone stays in the saved affine, which gives a nearest way back.
        theirs, ours = ([name for name in names if name in _RESAMPLING] for names in (undone, made))
        are_last = undone == made[len(made) - len(undone) :]
        if not are_last or "Transposed" in made or theirs not in ([], ours):
            raise SpecError(
                f"Invertd's orig_keys cannot be served: the network does not get '{key}'"
            )
        if theirs != ours:
            return []
    nearest = value(component.get("nearest_interp", True), "Invertd's nearest_interp")
    nearest = nearest[0] if isinstance(nearest, list) else nearest
    return [pred_step("Invertd", nearest_interp=nearest)]


def _table(component: Config, own: KeyHistory, classes: int) -> Step:
    """Convert a `Lambdad` on labels to a step that looks them up in a table."""
    function, places = functions.of_lambda(component), _places(own, classes)
    if places is None:
        raise SpecError("Lambdad cannot be served on scores, only on labels")
    if (regions := 1 + max(place.channel for place in places.values())) > _MAX_REGIONS:
        raise SpecError(f"Lambdad cannot be served on more than {_MAX_REGIONS} regions")
    if regions > 1:
        combinations = torch.stack([torch.arange(2**regions) >> r & 1 for r in range(regions)])
        return pred_step("LookupRegionsd", table=functions.as_table(function, combinations.float()))
    values = sorted({0, *(place.value for place in places.values())})
    mapped = functions.as_table(function, torch.tensor([values], dtype=torch.float32))
    return pred_step("MapLabelValued", orig_labels=values, target_labels=mapped)


def _check_saver(saver: Config, steps: list[Step]) -> None:
    if saver.get("scale") is not None:
        raise SpecError("SaveImaged's scale cannot be served: a mask holds its labels' values")
    inverted = any(step["_target_"] == "Invertd" for step in steps)
    mode = value(saver.get("mode", "nearest"), "SaveImaged's mode")
    if saver.get("resample") and mode != "nearest" and not inverted:
        raise SpecError(f"SaveImaged's mode {mode} cannot be served: it would interpolate labels")
