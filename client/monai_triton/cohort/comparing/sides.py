"""The two folders of a comparison, and which of their models and labels stand opposite each other."""

import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import by_model
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.withdraw import as_now_listed
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.names import hide
from monai_triton.formats.drawn.matching import name_key, same_name

LabelMatches = Mapping[str, str]  # A's label and B's, each of which may be several joined by +


class Unpaired(NamedTuple):
    """A row of unpaired.csv: something of one folder that is in no figure."""

    folder: str  # A or B
    kind: str  # case, model, label, rater or score
    name: str
    reason: str
    model: str = ""


class ComparedFolder:
    """One of the two results folders. It is only read."""

    def __init__(self, letter: str, path: Path, named: str | None) -> None:
        """Take all of its models, or the one that is `named`."""
        self.letter, self.path, self.folder = letter, path, Folder.read(path)
        self.records = self.folder.records | as_now_listed(self.folder)[1]
        self.hides_names = False  # whether its cases go by their aliases
        groups = by_model(self.records).values()
        self.models = [ComparedModel(self, {r.case_stem: r for r in g.values()}) for g in groups]
        names = [model.name for model in self.models]
        if named is not None and named not in names:
            raise ValueError(f"the results in {path} are not of {named}, but of {some(names, 12)}")
        self.models = [model for model in self.models if named in (None, model.name)]

    def name_of(self, record: Record) -> str:
        """Return what the comparison calls a case. A name from a manifest is the user's choice."""
        hidden = self.hides_names and not record.case
        return hide(record.case_name, record.aliases) if hidden else record.case_name

    def is_same_as(self, other: "ComparedFolder") -> bool:
        """Return whether the two are one folder."""
        return os.path.samefile(self.path, other.path)

    def case(self, record: Record) -> StoredCase:
        """Return a record's case, with its files as they are now."""
        return StoredCase(self.path, self.folder.masks(record.name))


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """One model's records in one of the folders."""

    side: ComparedFolder
    records: Mapping[str, Record]  # by the case's stem

    @cached_property
    def name(self) -> str:
        """Its name, or that of most cases in a folder that is changing from one model to another."""
        names = Counter(r.model.name for r in self.records.values() if r.model.name)
        return max(names, key=names.__getitem__, default="")

    @cached_property
    def usual(self) -> Structures | None:
        """The structures of any result."""
        return next((Structures(r, {}) for r in self.records.values() if r.report), None)

    @cached_property
    def labels(self) -> list[str]:
        """The names of the labels and regions that any of its results has."""
        results = (Structures(record, {}) for record in self.records.values() if record.report)
        return list(dict.fromkeys(name for structures in results for name in structures.names))


class LabelPair(NamedTuple):
    """A's labels and B's, which are one structure. Each side's labels are joined."""

    a: tuple[str, ...]
    b: tuple[str, ...]

    @property
    def names(self) -> tuple[str, str]:
        """What the tables call it in A, and in B."""
        return "+".join(self.a), "+".join(self.b)


def pair_labels(a: Sequence[str], b: Sequence[str], matches: LabelMatches) -> list[LabelPair]:
    """Return the pairs that `matches` makes, and those of the other labels that have one name."""
    typed = (LabelPair(_found(first, a), _found(second, b)) for first, second in matches.items())
    pairs = [pair for pair in typed if all(pair)]
    # A label that is only a part of a match is still compared with its namesake.
    left_a = [name for name in a if (name,) not in {pair.a for pair in pairs}]
    left_b = [name for name in b if (name,) not in {pair.b for pair in pairs}]
    for key in (str, name_key):
        others = {key(name): name for name in left_b}
        for name in list(left_a):
            if (other := others.pop(key(name), None)) is not None:
                pairs.append(LabelPair((name,), (other,)))
                left_a.remove(name)
                left_b.remove(other)
    return sorted(dict.fromkeys(pairs), key=lambda pair: a.index(pair.a[0]))


def _found(text: str, names: Collection[str]) -> tuple[str, ...]:
    """Return the labels that the user means, or none if any is unknown. `ER+` may be one name."""
    for parts in ([text], text.split("+")):
        found = [
            part if part in names else next((n for n in names if same_name(n, part)), "")
            for part in map(str.strip, parts)
        ]
        if all(found):
            return tuple(found)
    return ()


class ModelPair(NamedTuple):
    """A model of A, a model of B, and the labels that they share."""

    a: ComparedModel
    b: ComparedModel
    labels: list[LabelPair]


def pair_models(a: ComparedFolder, b: ComparedFolder, matches: LabelMatches) -> list[ModelPair]:
    """Pair each model with its namesake in the other folder, and the rest wherever they share a label."""
    for side, texts in ((a, matches.keys()), (b, matches.values())):
        if not any(model.labels for model in side.models):
            raise ScanError(f"{side.path} has no mask; its results.csv says why", "no_mask")
        for text in texts:
            if not any(_found(text, model.labels) for model in side.models):
                raise ValueError(f"{side.path} has no label {text!r}, only {_labels(side)}")
    each = list(itertools.product(a.models, b.models))
    if a.is_same_as(b):  # no model with itself, and no two models in both orders
        names = {(x.name, y.name) for x, y in each}
        each = [(x, y) for x, y in each if x.name < y.name or (y.name, x.name) not in names] or each
    else:
        twins = {x.name for x, y in each if x.name == y.name}
        each = [(x, y) for x, y in each if x.name == y.name or twins.isdisjoint((x.name, y.name))]
    pairs = [ModelPair(x, y, pair_labels(x.labels, y.labels, matches)) for x, y in each]
    for first, second in matches.items():
        if not any(_found(first, x.labels) and _found(second, y.labels) for x, y in each):
            raise ValueError(
                f"say with --model-a and --model-b whose {first} and {second} to match"
            )
    if not (pairs := [pair for pair in pairs if pair.labels]):
        raise ScanError(
            f"the models have no label in common: {a.path} has {_labels(a)}, and {b.path} has "
            f"{_labels(b)}; say which is which with --match LABEL_A=LABEL_B",
            "labels_unmatched",
        )
    return pairs


def _labels(side: ComparedFolder) -> str:
    return some(list(dict.fromkeys(n for model in side.models for n in model.labels)), 12)


def unpaired_labels(
    a: ComparedFolder, b: ComparedFolder, pairs: Sequence[ModelPair]
) -> Iterator[Unpaired]:
    """Yield the models that are in no pair, and the labels that the paired ones do not share."""
    paired = [(model.side.letter, model.name) for pair in pairs for model in (pair.a, pair.b)]
    for side in (a, b):
        for model in side.models:
            letters = "AB" if a.is_same_as(b) else side.letter
            if not any((letter, model.name) in paired for letter in letters):
                reason = "compared with no other; --model-a and --model-b choose the two"
                yield Unpaired(side.letter, "model", model.name, reason)
    for pair in pairs:
        for at, (own, other) in enumerate(((pair.a, pair.b), (pair.b, pair.a))):
            shared = {name for labels in pair.labels for name in labels[at]}
            reason = f"not among the labels of {other.name} in {other.side.letter}"
            for name in (name for name in own.labels if name not in shared):
                yield Unpaired(own.side.letter, "label", name, reason, own.name)
