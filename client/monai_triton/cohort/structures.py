"""What gets a row of scores: a model's labels, and the regions that are made of several."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.references import IGNORE, Matches, Reference, same_name
from monai_triton.core.report import RegionEntry
from monai_triton.formats.drawn.regions import DrawnRegion, union, without

_MISTYPED = 0.7  # how like a label's name a text must be to be taken for a slip


class Structures:
    """Those of one result, by name, with what `--match` says of them."""

    def __init__(self, record: Record, matches: Matches) -> None:
        report, method = record.model_report, record.known_method
        assert report
        self._matches, self._present, self._labels = matches, report["labels"], record.known_labels
        self.trained_regions = method.get("regions", []) if method else []
        self.typed_regions = [r for name in matches if (r := self._typed_region(name))]
        self._regions = {
            r["name"]: r["values"] for r in (*self.trained_regions, *self.typed_regions)
        }
        self._ignore = self._ignore_labels(method.get("ignore_label") if method else None)
        self._known = [*self._labels, *map(self._as_label, self._regions), *self._ignore]

    def _is_named(self, text: str) -> bool:
        return any(same_name(text, own["name"]) for own in (*self._labels, *self.trained_regions))

    def _typed_region(self, name: str) -> RegionEntry | None:
        """As in `--match lungs=10+11`: a new name for several of the model's own values."""
        own = {str(label["value"]) for label in self._labels if not label["channel"]}
        names = [label["name"].casefold() for label in self._labels] + [IGNORE]
        others = [own for own in names if name.casefold() not in own]  # kidney is no slip
        if self._is_named(name) or difflib.get_close_matches(name.casefold(), others, 1, _MISTYPED):
            return None
        values = set(self._matches[name])
        return (
            {"name": name, "values": sorted(map(int, values))}
            if len(values) > 1 and values <= own
            else None
        )

    def _ignore_labels(self, trained: int | None) -> list[Any]:
        """The model's holds only for references that number the labels as it does."""
        if self._is_named(IGNORE):
            return []
        if typed := [
            t for name, texts in self._matches.items() if same_name(name, IGNORE) for t in texts
        ]:
            return [_label(IGNORE, int(t)) if t.isdecimal() else _label(t, -1) for t in typed]
        renumbered = any(
            text.isdecimal() and int(text) not in self._values(own)
            for name, texts in self._matches.items()
            for own in self.names
            if same_name(name, own)
            for text in texts
        )
        return [_label(IGNORE, trained)] if trained and not renumbered else []

    def _values(self, name: str) -> list[int]:
        return self._regions.get(name) or [e["value"] for e in self._labels if e["name"] == name]

    def _as_label(self, name: str) -> Any:
        return _label(name, self._regions[name][0]) | {"values": self._regions[name]}

    @property
    def names(self) -> list[str]:
        """The regions first. One that `--labels` left a part out of is not among them."""
        lacking = {e["value"] for e in self._labels} - {e["value"] for e in self._present}
        whole = (name for name, values in self._regions.items() if lacking.isdisjoint(values))
        labels = (e["name"] for e in self._present if e["name"] not in self._regions)
        return list(dict.fromkeys((*whole, *labels)))

    def explanations(self) -> Iterator[str]:
        """Of the regions that the user made up."""
        for region in self.typed_regions:
            parts = [e["name"] for e in self._labels if e["value"] in region["values"]]
            yield f"{region['name']} is no label of the model's, so it is scored as {' + '.join(parts)}"

    def in_mask(
        self, name: str, channels: Sequence[Mapping[int, DrawnRegion]]
    ) -> DrawnRegion | None:
        """`channels` has each one's regions by value. Two labels of one name count as one."""
        if name in self._regions:
            return union([channels[0].get(value) for value in self._regions[name]])
        own = (label for label in self._present if label["name"] == name)
        return union([channels[label["channel"]].get(label["value"]) for label in own])

    def in_reference(self, name: str, reference: Reference) -> DrawnRegion | None:
        """Raises where it cannot be told."""
        reference = reference.as_regions([region["name"] for region in self.trained_regions])
        if name in self._regions:
            return self._region_in(name, reference)
        if not (own := [label for label in self._labels if label["name"] == name]):
            return None  # a correction has added it
        found = union([reference.region_of(label, self._known, self._matches) for label in own])
        around = [r["name"] for r in self.trained_regions if own[0]["value"] in r["values"]]
        if found or not around or self._is_typed(name):
            return found
        # A reference with a segment for each region has none for what the inner ones leave of it.
        inner = [r["name"] for r in self.trained_regions if r["name"] not in around]
        smallest = min(around, key=lambda region: len(self._regions[region]))
        rest = union([self.in_reference(region, reference) for region in inner])
        return without(self.in_reference(smallest, reference), rest)

    def _region_in(self, name: str, reference: Reference) -> DrawnRegion | None:
        """It holds its inner regions, even where their segments were cut out of its own."""
        matches = self._matches
        if any(name == r["name"] for r in self.typed_regions) and reference.names_any(self._labels):
            matches = {typed: texts for typed, texts in matches.items() if typed != name}
        parts = [reference.region_of(self._as_label(name), self._known, matches)]
        for inner in self.trained_regions if reference.drawing.segments[1:] else ():
            is_known = self._is_typed(inner["name"]) or not self._is_typed(name)
            if is_known and set(inner["values"]) < set(self._regions[name]):
                parts.append(self._region_in(inner["name"], reference))
        return union(parts)

    def _is_typed(self, name: str) -> bool:
        return any(same_name(name, typed) for typed in self._matches)

    def ignored(self, reference: Reference) -> DrawnRegion | None:
        """The voxels that nobody has annotated."""
        return union([reference.region_of(e, self._known, self._matches) for e in self._ignore])


def _label(name: str, value: int) -> dict[str, Any]:
    return {"name": name, "value": value, "channel": 0}
