"""What gets a row of scores: a model's labels, and the regions that are made of several labels."""

import difflib
from collections.abc import Iterator, Mapping, Sequence

from monai_triton.cohort.record.records import Record
from monai_triton.core.report import CardLabel
from monai_triton.formats.drawn.matching import place_of, same_name
from monai_triton.formats.drawn.regions import DrawnRegion, union

Matches = Mapping[str, Sequence[str]]  # by label: the values or names that it has in references
IGNORE = "ignore"  # the label of what was not annotated
_MISTYPED = 0.7  # how like a label's name a text must be to be taken for a slip


class Structures:
    """One result's labels, regions and ignore label, with what `--match` says of them.

    A region is a name for several of the model's values. The model was trained for it, or the user
    has made it up, as in `--match lungs=10+11`.
    """

    def __init__(self, record: Record, matches: Matches) -> None:
        report, method = record.model_report, record.known_method
        assert report
        self.matches, self.labels, self._segmented = matches, record.known_labels, report["labels"]
        trained = method.get("regions", []) if method else []
        self.trained_regions = {region["name"]: region["values"] for region in trained}
        self.users_regions = {n: values for n in matches if (values := self._users_region(n))}
        self.regions = self.trained_regions | self.users_regions
        self.ignore_labels = self._ignore_labels(method.get("ignore_label") if method else None)

    def typed_for(self, name: str) -> list[str]:
        """Return the values and names that `--match` gives for a structure."""
        return [t for key, texts in self.matches.items() if same_name(key, name) for t in texts]

    def _model_has(self, name: str) -> bool:
        names = (*(label["name"] for label in self.labels), *self.trained_regions)
        return any(same_name(name, known) for known in names)

    def _users_region(self, name: str) -> list[int]:
        """Return the values of a name after `--match`, if it is a new name for several labels."""
        names = [label["name"].casefold() for label in self.labels] + [IGNORE]
        others = [known for known in names if name.casefold() not in known]  # kidney is no slip
        is_slip = difflib.get_close_matches(name.casefold(), others, 1, _MISTYPED)
        values = set(self.matches[name])
        known_values = {str(label["value"]) for label in self.labels if not label["channel"]}
        if self._model_has(name) or same_name(name, IGNORE) or is_slip:
            return []
        return sorted(map(int, values)) if len(values) > 1 and values <= known_values else []

    def _ignore_labels(self, trained: int | None) -> list[CardLabel]:
        """Return the labels that mark what was not annotated: the user's, or else the model's."""
        if self._model_has(IGNORE):
            return []
        if typed := self.typed_for(IGNORE):
            return [_label(IGNORE, int(t)) if t.isdecimal() else _label(t, -1) for t in typed]
        # The model's value holds only for references that number the labels as the model does.
        for name in self.names:
            ours = self.regions.get(name) or [e["value"] for e in self.labels if e["name"] == name]
            if any(t.isdecimal() and int(t) not in ours for t in self.typed_for(name)):
                return []
        return [_label(IGNORE, trained)] if trained else []

    @property
    def names(self) -> list[str]:
        """The regions and then the labels, without any that `--labels` has left out or cut."""
        lacking = {e["value"] for e in self.labels} - {e["value"] for e in self._segmented}
        whole = (name for name, values in self.regions.items() if lacking.isdisjoint(values))
        labels = (e["name"] for e in self._segmented if e["name"] not in self.regions)
        return list(dict.fromkeys((*whole, *labels)))

    def by_place(self, *preferred: CardLabel) -> dict[tuple[int, int], CardLabel]:
        """Return a label for each channel and value that a reference is expected to have."""
        places = {place_of(label): label for label in (*self.labels, *self.ignore_labels)}
        for values in self.regions.values():  # these may be values that no mask ever has
            places |= {(0, v): _label(f"label {v}", v) for v in values if (0, v) not in places}
        return places | {place_of(label): label for label in preferred}

    def explanations(self) -> Iterator[str]:
        """Yield a notice for each region that the user has made up."""
        for name, values in self.users_regions.items():
            parts = " + ".join(e["name"] for e in self.labels if e["value"] in values)
            yield f"{name} is no label of the model's, so it is scored as {parts}"

    def in_mask(
        self, name: str, channels: Sequence[Mapping[int, DrawnRegion]]
    ) -> DrawnRegion | None:
        """Return a structure's voxels, from each channel's regions by value."""
        if name in self.regions:
            return union([channels[0].get(value) for value in self.regions[name]])
        namesakes = (label for label in self._segmented if label["name"] == name)
        return union([channels[label["channel"]].get(label["value"]) for label in namesakes])


def _label(name: str, value: int) -> CardLabel:
    return CardLabel(name=name, value=value, channel=0)
