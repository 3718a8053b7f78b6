"""Follow a chain's keys: what is done to each, and how copies and joins make one of several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from monai_triton_server.plan import compiler
from monai_triton_server.plan.ops.channels import CHANNEL
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, transform_class
from monai_triton_server.plan.stored import SpecError, Step
from monai_triton_server.sources.base import image_step
from monai_triton_server.sources.bundle.config import Config, name_of, without
from monai_triton_server.sources.bundle.steps import for_key, keys_of

_REFERENCES = ("source_key", "mask_key", "key_dst")
_JOINS = ("ConcatItemsd", "MeanEnsembled", "VoteEnsembled")


@dataclass(frozen=True)
class KeyHistory:
    """What a key holds: its `origins`, joined as channels or folds, after these steps."""

    origins: tuple[str, ...] = ()  # empty: some step made the key on the side
    steps: tuple[Step, ...] = ()
    refusal: str | None = None  # raised only if the result comes from this key

    def checked(self, key: str) -> list[Step]:
        """Return the steps, or raise if they cannot be served."""
        if self.refusal or not self.origins:
            raise SpecError(
                self.refusal or f"'{key}' cannot be served: no file or network gives it"
            )
        for step in self.steps:
            for name in (n for n in _REFERENCES if isinstance(step.get(n), KeyHistory)):
                raise SpecError(
                    f"{step['_target_']}'s {name} cannot be served: it is another image"
                )
        return list(self.steps)


def components(node: object) -> Iterator[Config]:
    """Yield the transforms of a chain, in their order."""
    if isinstance(node, list):
        for item in node:
            yield from components(item)
    elif node is None:
        return
    elif not isinstance(node, dict) or "_target_" not in node:
        raise SpecError(f"{type(node).__name__} cannot be served: it is built by an expression")
    elif str(node.get("_disabled_", False)).lower() == "true":
        return
    elif str(node["_target_"]).rsplit(".", 1)[-1] == "Compose":
        if node.get("lazy") or (node.get("lazy", False) is None and "'lazy': True" in str(node)):
            raise SpecError("Compose with lazy resampling cannot be served")
        yield from components(node.get("transforms") or [])
    elif "keys" not in node:
        raise SpecError(
            f"{name_of(node)} cannot be served: it is not a transform of the image alone, "
            "so it needs prompts or the bundle's own code"
        )
    else:
        yield node


class KeyTracker(dict[str, KeyHistory]):
    """Each key's history. `convert` gives the steps of a component, after the history so far."""

    def __init__(self, convert: Callable[[Config, KeyHistory], list[Step]], *given: str) -> None:
        super().__init__({key: KeyHistory((key,)) for key in given})
        self._convert, self._given = convert, given

    def __missing__(self, key: str) -> KeyHistory:
        return KeyHistory()

    def apply(self, component: Config) -> None:
        """Add a transform to the histories of the keys that it acts on."""
        name, keys = name_of(component), keys_of(component)
        if "." in name:
            transform_class(name)  # raises: a custom transform may act on more than its keys
        if name == "CopyItemsd":
            copied = keys * component.get("times", 1)
            numbered = [f"{key}_{at // len(keys)}" for at, key in enumerate(copied)]
            names = keys_of(component, "names") if component.get("names") else numbered
            self.update({new: self[key] for new, key in zip(names, copied, strict=False)})
        elif name in _JOINS:
            made = component.get("name") or component.get("output_key") or keys[0]
            try:
                self[made] = self._joined(component, keys)
            except SpecError as error:
                self[made] = KeyHistory(refusal=str(error))
        elif name not in ("DeleteItemsd", "SelectItemsd"):
            if name == "LoadImaged":
                self.update({key: KeyHistory((key,)) for key in keys})
            self.update({key: self._advanced(for_key(component, key), key) for key in keys})

    def _advanced(self, component: Config, key: str) -> KeyHistory:
        history = self[key]
        try:
            for step in [] if history.refusal else self._convert(component, history):
                for name in (name for name in _REFERENCES if name in step):
                    history, step[name] = self._reference(history, step[name], step["keys"])
                if not _matches_own_grid(step, history):
                    history = replace(history, steps=(*history.steps, step))
        except SpecError as error:
            return KeyHistory(refusal=str(error))
        return history

    def _reference(self, own: KeyHistory, key: str, own_key: str) -> tuple[KeyHistory, Any]:
        """Resolve another key that a step reads: to a key in the server, or else to its history."""
        other = self[key]
        if other == own:
            return own, own_key
        if key not in self:
            return own, key  # the prepared image, or what an earlier step left on the side
        count = len(other.steps)
        if own_key == IMAGE_KEY and other == replace(own, steps=own.steps[:count]):
            copy = image_step("CopyItemsd", names=f"{key} at {len(own.steps)}")
            return replace(own, steps=(*other.steps, copy, *own.steps[count:])), copy["names"]
        return own, other

    def _joined(self, component: Config, keys: list[str]) -> KeyHistory:
        name, members = name_of(component), [self[key] for key in keys]
        for key, member in zip(keys, members, strict=True):
            if member.refusal or len(member.origins) != 1:
                raise SpecError(member.refusal or f"{name} cannot be served on '{key}'")
        origins = tuple(member.origins[0] for member in members)
        if name == "ConcatItemsd":
            if component.get("dim", 0) != 0 or self._given:
                raise SpecError("ConcatItemsd can be served only on the channels of the input")
            return KeyHistory(origins, tuple(_as_channels(members)))
        alike = all(member.steps == members[0].steps for member in members)
        if sorted(origins) != sorted(self._given) or not alike:
            raise SpecError(f"{name} can be served only on all the networks, treated alike")
        (step,) = self._convert(without(component, "output_key"), members[0])
        if step.get("weights") and len(step["weights"]) == len(origins):
            step["weights"] = [step["weights"][origins.index(key)] for key in self._given]
        return KeyHistory(self._given, (*members[0].steps, step) if keys[1:] else members[0].steps)


def moves(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that change the grid."""
    # Any key will do where a step reads another image, whose history MONAI could not take.
    return [s for s in steps if compiler.moves_voxels(s | {n: n for n in _REFERENCES if n in s})]


def _matches_own_grid(step: Step, own: KeyHistory) -> bool:
    """Whether the step resamples one channel to another's grid, which all channels share anyway."""
    other = step.get("key_dst")
    return (
        isinstance(other, KeyHistory)
        and step["keys"] == IMAGE_KEY
        and moves(other.steps) == moves(own.steps)
    )


def _as_channels(members: Sequence[KeyHistory]) -> Iterator[Step]:
    """Yield the stacked images' steps: the moves that all share, and each channel's other steps."""
    done = [0] * len(members)
    while True:
        shared = []
        for channel, member in enumerate(members):
            for step in member.steps[done[channel] :]:
                if moves([step]):
                    shared.append(step)
                    break
                done[channel] += 1
                yield step | {CHANNEL: channel}
        if not shared:
            return
        so_far = [replace(m, steps=m.steps[:count]) for m, count in zip(members, done, strict=True)]
        shared = [_cropping_by_channel(step, at, so_far) for at, step in enumerate(shared)]
        if len(shared) < len(members) or any(step != shared[0] for step in shared):
            raise SpecError(
                f"{shared[0]['_target_']} cannot be served: it treats the keys that ConcatItemsd "
                "joins differently"
            )
        done = [count + 1 for count in done]
        yield shared[0]


def _cropping_by_channel(step: Step, channel: int, members: list[KeyHistory]) -> Step:
    """Turn a crop by one of the images into a crop of the stack by that channel."""
    source = members[channel] if step.get("source_key") == IMAGE_KEY else step.get("source_key")
    if step["_target_"] != "CropForegroundd" or source not in members:
        return step
    return step | {"source_key": IMAGE_KEY, "channel_indices": [members.index(source)]}
