"""Steps pasted from a script are for an image and its label. Find the image's key and values."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from monai_triton_server.plan.ops.monai_step import IMAGE_KEY
from monai_triton_server.sources.bundle.config import Config
from monai_triton_server.sources.bundle.steps import per_key
from monai_triton_server.sources.one_file.lines import YamlValue

_LABEL = re.compile(
    r"labels?|lbl|lab|seg(mentation)?s?|masks?|gt|targets?|(ground)?truth|anno(tation)?s?|y"
)
_IMAGE = re.compile(r"images?|img|im|vol(ume)?|scan|inputs?|data|x|ct|mri?")
_PREDICTION = re.compile(r"pred(iction)?s?|outputs?|logits|probs?")


class YamlStep(NamedTuple):
    """A transform, a network or a window as the file has it."""

    name: str
    arguments: Config
    given: dict[str, YamlValue]  # the same arguments, with their lines
    at: YamlValue

    @property
    def keys(self) -> list[str]:
        """The keys that the step has kept from a script, if any."""
        keys = self.arguments.get("keys")
        return [str(key) for key in (keys if isinstance(keys, list) else [keys]) if key]

    @property
    def label_places(self) -> set[int]:
        """The positions in the `per_key` lists where a value suits a label, while others do not."""
        for name, values in sorted(per_key(self.arguments).items(), key=lambda e: e[0] != "mode"):
            places = {at for at, value in enumerate(values) if _suits_a_label(name, value)}
            if 0 < len(places) < len(values):
                return places
        return set()


def _suits_a_label(argument: str, value: object) -> bool:
    if argument == "mode":
        return str(value).lower() in ("nearest", "nearest-exact", "0")
    if argument == "dtype":
        return bool(re.search("int|long|bool", str(value)))
    return argument in ("argmax", "softmax", "sigmoid") and not value


def _has(word: re.Pattern[str], key: str) -> bool:
    return any(word.fullmatch(w.lower()) for w in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", key))


def image_key(steps: Sequence[YamlStep], channels: int, predicted: bool) -> str | None:
    """Return the key of the image, which has so many `channels`, or of the prediction, if any."""
    joined = {key for step in steps if step.name == "ConcatItemsd" for key in step.keys}
    named = dict.fromkeys(key for step in steps for key in step.keys)
    left = [key for key in named if key in joined or not _LABEL.fullmatch(key.lower())]
    coarse = {key for s in steps for at, key in enumerate(s.keys) if at in s.label_places}
    scaled = {key for step in steps if "Intensity" in step.name for key in step.keys}
    # The surest signs come first. If there are as many keys as channels, each may be a channel.
    signs: list[Callable[[str], bool]] = [
        lambda key: predicted and _has(_PREDICTION, key),
        lambda key: key not in coarse and len(left) != channels,
        lambda key: not _has(_LABEL, key) and not len(left) == channels < len(named),
        lambda key: channels == 1 and _has(_IMAGE, key),
        lambda key: channels == 1 and key in scaled,
    ]
    for sign in signs:
        if any(map(sign, left)):
            left = [key for key in left if key in joined or sign(key)]
    if left[1:]:
        raise next(step.at for step in steps if left[1] in step.keys).mistake(
            f"the keys {' and '.join(left)} seem to be several images. If one is the label, call it "
            "label. Otherwise leave out `keys`, since all channels come as one image here, and see "
            "`channel_wise`; a bundle can treat them apart."
        )
    return next(iter(left), None)


def image_arguments(step: YamlStep, key: str | None, chain: Sequence[YamlStep]) -> Config:
    """Return a step's arguments without other keys' values. `key` is the chain's `image_key`."""
    if step.keys and key not in step.keys:
        raise step.at.mistake(
            f"{step.name} is only for the label ({', '.join(step.keys)}), which a scan comes "
            "without; remove it"
        )
    source = str(step.arguments.get("source_key", IMAGE_KEY))
    if source not in (key, IMAGE_KEY) and (key or _has(_LABEL, source)):
        raise step.at.mistake(f"a scan comes without a label to crop it by; use {key or IMAGE_KEY}")
    if not (lists := per_key(step.arguments)):
        return step.arguments
    count = len(step.keys if step.keys[1:] else next(iter(lists.values())))
    for name, values in lists.items():
        if len(values) != count:
            raise step.at.mistake(
                f"{step.name}'s {name} has {len(values)} values for {count} keys; give the image's alone"
            )
    places = _image_places(step, key, count)
    if len(places) == count:  # a script has its keys in one order, mostly with the image first
        alike = (s for s in chain if count in map(len, (s.keys, *per_key(s.arguments).values())))
        places = min((_image_places(s, key, count) for s in alike), key=len)
        places = places[:1] if len(places) == count else places
    for name, values in lists.items():
        if any(values[at] != values[places[0]] for at in places):
            raise step.at.mistake(
                f"{step.name}'s {name} differs between images, and all channels come as one here; "
                "give one value"
            )
    return step.arguments | {name: values[places[0]] for name, values in lists.items()}


def _image_places(step: YamlStep, key: str | None, count: int) -> list[int]:
    if key in step.keys and len(step.keys) == count:
        return [step.keys.index(key)]
    return [at for at in range(count) if at not in step.label_places]
