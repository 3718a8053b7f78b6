"""Which values a mask holds, which of the network's classes each stands for, and their names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monai_triton_server.plan.ops import DecodeOp
from monai_triton_server.plan.ops.channels import PickChannelsd
from monai_triton_server.plan.ops.decoding import (
    Argmax,
    Discretise,
    LookupRegionsd,
    PaintRegions,
    Relabel,
)
from monai_triton_server.plan.ops.ensemble import Vote
from monai_triton_server.plan.stored import Label, SpecError

_BACKGROUND = re.compile(
    r"(the|image)?(ba?c?kgr?o?u?n?d?|bgd?)(class|label)?0?|unlabell?ed|(clear|no)label|none|null"
    r"|nothing|empty|void|hintergrund|achtergrond|fond|s?fondo|fundo|背景"
)


class LabelPlace(NamedTuple):
    """The channel of a mask that holds a label, and the label's value there."""

    channel: int
    value: int


Places = dict[int, LabelPlace]  # by the class that a label stands for; after regions, by its value


def places(decoding: Sequence[DecodeOp], classes: int) -> Places | None:
    """Return where these ops put each class in the mask, or None if they leave scores."""
    for at, op in enumerate(decoding):
        if isinstance(op, Argmax):
            return follow({c: LabelPlace(0, c) for c in range(classes)}, decoding[at + 1 :])
        if isinstance(op, Discretise):
            return follow({c: LabelPlace(c, 1) for c in range(classes)}, decoding[at + 1 :])
        if isinstance(op, PaintRegions):
            return follow({v: LabelPlace(0, v) for v in op.values}, decoding[at + 1 :])
        if isinstance(op, PickChannelsd):
            raise SpecError("the scores' channels cannot be picked before they are labels")
    return None


def follow(found: Places, decoding: Sequence[DecodeOp]) -> Places:
    """Return where these ops move the labels that are at the places `found`."""
    for op in decoding:
        several = any(place.channel for place in found.values())
        if isinstance(op, Argmax) or (isinstance(op, Vote) and several):
            found = {key: LabelPlace(0, place.channel) for key, place in found.items()}
        elif isinstance(op, Discretise) and op.one_hot:
            found = {key: LabelPlace(place.value, 1) for key, place in found.items()}
        elif isinstance(op, LookupRegionsd):
            found = {value: LabelPlace(0, value) for value in op.table}
        elif isinstance(op, PickChannelsd):
            kept = {key: place for key, place in found.items() if place.channel in op.channels}
            found = {key: LabelPlace(op.channels.index(c), v) for key, (c, v) in kept.items()}
        elif isinstance(op, Relabel | Discretise):
            values = op.of_values([place.value for place in found.values()])
            found = {k: LabelPlace(found[k].channel, v) for k, v in zip(found, values, strict=True)}
    return found


def is_background(name: str | None) -> bool:
    """Whether a class's name is one of the usual words for the background."""
    return bool(_BACKGROUND.fullmatch(re.sub(r"[\W_]+", "", name or "").casefold()))


def mask_labels(
    decoding: Sequence[DecodeOp], classes: int, names: Mapping[int, str]
) -> tuple[Label, ...]:
    """Return the labels that these ops give. `names` goes by class or, if only that fits, by value."""
    if (found := places(decoding, classes)) is None:
        raise SpecError("the postprocessing has no AsDiscreted, so it gives scores and not a mask")
    found = {key: place for key, place in found.items() if place.value}
    if not found:
        raise SpecError("the postprocessing turns every label into the background")
    beyond = max(names, default=0) >= classes
    one_channel = not any(place.channel for place in found.values())
    values, numbers = {place.value for place in found.values()}, names.keys() - {0}
    # Where classes are merged or dropped, names for just the remaining values go by value.
    remaining = numbers == values and len(numbers) < classes - 1
    if one_channel and (remaining or (beyond and values <= numbers)):
        called = {key: names[place.value] for key, place in found.items()}
    else:
        # Sigmoid channels often have no background among them, though their numbers allow for one.
        shift = int(
            beyond and is_background(names.get(0, "background")) and Argmax() not in decoding
        )
        listed = [names.get(c + shift, f"label {c}") for c in range(classes)]
        if classes == 1 and (not names or is_background(listed[0])):
            listed = ["label 1"]
        regions = next((op.table for op in decoding if isinstance(op, LookupRegionsd)), None)
        called = {k: _region_name(regions, k, listed) if regions else listed[k] for k in found}
    return tuple(
        Label(
            channel=place.channel,
            value=place.value,
            name=" and ".join(dict.fromkeys(called[k] for k in found if found[k] == place)),
        )
        for place in sorted(set(found.values()))
    )


def _region_name(table: Sequence[int], value: int, regions: Sequence[str]) -> str:
    """Name a label for the region that gives it, less the regions that take precedence."""
    own = next((r for r in range(len(regions)) if table[1 << r] == value), None)
    if own is None:
        return f"label {value}"
    above = [name for r, name in enumerate(regions) if table[1 << r | 1 << own] != value]
    return name_outside(regions[own], above)


def name_outside(region: str, covering: Sequence[str]) -> str:
    """Name what the `covering` regions leave of a region, as in `tumour outside core`."""
    return f"{region} outside {' and '.join(covering)}" if covering else region
