"""Matches the segments of a drawing with a model's labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from monai_triton.core.card import CardLabel
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment


@lru_cache(maxsize=2**12)
def name_key(name: str) -> tuple[str, ...]:
    """Return a key that `kidney_left` and `Left kidney` share, but `ER+` and `ER-` do not."""
    words = re.findall(r"[^\W_]+(?:[+-](?![^\W_]))?", name.casefold()[:60])  # DICOM cuts long ones
    return tuple(sorted(words)) or (name,)


def same_name(first: str, second: str) -> bool:
    """Whether two names are equal, but for capitals and the order of their words."""
    return name_key(first) == name_key(second)


def is_called(segment: DrawnSegment, name: str) -> bool:
    """Whether the segment has this name, or an anatomical code that means it."""
    by_code = segment.is_coded_as is not None and segment.is_coded_as(name)
    return by_code or (segment.name is not None and same_name(segment.name, name))


def place_of(label: CardLabel) -> tuple[int, int]:
    """Return a label's channel and value."""
    return label["channel"], label["value"]


def identify(
    drawing: Drawing, labels: Sequence[CardLabel]
) -> dict[DrawnSegment, CardLabel | None] | None:
    """Return each segment's label, or None for a map whose channels do not fit the model.

    Names count first, since editors renumber segments. A one-hot map's background is left out.
    """
    if drawing.voxels is None or drawing.is_named:
        return _by_name(drawing.segments, labels)
    places = {place_of(label): label for label in labels}
    channels, by_place = len(drawing.voxels), None
    if channels == 1 + max((channel for channel, _ in places), default=0):
        by_place = {s: places.get(s.place) for s in drawing.segments if s.place}
        if channels == 1 or all(label or s.empty for s, label in by_place.items()):
            return by_place
    # A one-hot map has a channel for each label, or else for each value up to the highest.
    numbered = {s: s.number for s in drawing.segments if s.number}
    if channels > 1 and len(numbered) == len(places):
        return dict(zip(numbered, (places[place] for place in sorted(places)), strict=True))
    if channels > 1 and max(places, default=None) == (0, len(numbered)):
        return {segment: places.get((0, number)) for segment, number in numbered.items()}
    return by_place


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
        # Of labels that share a name, a segment takes the one with its value, or else the next.
        match = next((e for e in namesakes if place_of(e) == segment.place), None)
        found[segment] = match = match or next(iter(namesakes), None)
        if match and len(namesakes) > 1:
            namesakes.remove(match)
    # A program that only passes the names on may have drawn with a value that has none.
    named = {s: label for s, label in found.items() if s.name}
    if all(label and place_of(label) == s.place for s, label in named.items()):
        found |= {s: places.get(s.place) for s, label in found.items() if s.place and not label}
    return found
