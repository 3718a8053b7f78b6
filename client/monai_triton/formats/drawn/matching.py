"""Which of a model's labels each segment of a drawing is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from monai_triton.core.card import CardLabel
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment


@lru_cache(maxsize=2**12)
def name_key(name: str) -> tuple[str, ...]:
    """The same for `kidney_left` and `Left kidney`, but not for `ER+` and `ER-`."""
    words = re.findall(r"[^\W_]+(?:[+-](?![^\W_]))?", name.casefold()[:60])  # DICOM cuts long ones
    return tuple(sorted(words)) or (name,)


def same_name(first: str, second: str) -> bool:
    """In any case and order of words."""
    return name_key(first) == name_key(second)


def is_called(segment: DrawnSegment, name: str) -> bool:
    """By its own name, or by the code that stands in for one."""
    by_code = segment.is_coded_as is not None and segment.is_coded_as(name)
    return by_code or (segment.name is not None and same_name(segment.name, name))


def place_of(label: CardLabel) -> tuple[int, int]:
    """Its channel and value."""
    return label["channel"], label["value"]


def identify(
    drawing: Drawing, labels: Sequence[CardLabel]
) -> dict[DrawnSegment, CardLabel | None] | None:
    """Names count first, since editors number segments anew. A one-hot background is left out.

    None for a map whose channels are neither the model's nor one for each label.
    """
    if drawing.voxels is None or drawing.is_named:
        return _by_name(drawing.segments, labels)
    places = {place_of(label): label for label in labels}
    if len(drawing.voxels) == 1 + max((channel for channel, _ in places), default=0):
        found = {s: places.get(s.place) for s in drawing.segments if s.place}
        if len(drawing.voxels) == 1 or all(label or s.empty for s, label in found.items()):
            return found
    else:
        found = None
    numbered = {s: s.number for s in drawing.segments if s.number}
    if len(drawing.voxels) > 1 and len(numbered) == len(places):
        return dict(zip(numbered, (places[place] for place in sorted(places)), strict=True))
    if len(drawing.voxels) > 1 and max(places, default=None) == (0, len(numbered)):
        return {segment: places.get((0, number)) for segment, number in numbered.items()}
    return found


def _by_name(
    segments: Sequence[DrawnSegment], labels: Sequence[CardLabel]
) -> dict[DrawnSegment, CardLabel | None]:
    places = {place_of(label): label for label in labels}
    unused, found = defaultdict(list), {}
    for label in labels:
        unused[name_key(label["name"])].append(label)
    for segment in segments:
        namesakes = unused[name_key(segment.title)]
        if not namesakes and segment.is_coded_as:
            namesakes = [label for label in labels if segment.is_coded_as(label["name"])]
        # Of labels that share a name, each segment takes its own, or else the next.
        own = next((e for e in namesakes if place_of(e) == segment.place), None)
        found[segment] = own = own or next(iter(namesakes), None)
        if own and len(namesakes) > 1:
            namesakes.remove(own)
    # A program that only passes the names on may have drawn with a value that has none.
    named = {s: label for s, label in found.items() if s.name}
    if all(label and place_of(label) == s.place for s, label in named.items()):
        found |= {s: places.get(s.place) for s, label in found.items() if s.place and not label}
    return found
