"""What is measured: a scan with the labels of its masks, wherever those came from."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.cohort.measuring.options import MeasureOptions
from monai_triton.cohort.measuring.runs import AxialGrid, Runs
from monai_triton.cohort.record.masks import MaskIdentity
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.table import CaseColumns
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import same_name


@dataclass(frozen=True)
class MaskLabel:
    """One label of a mask."""

    name: str
    value: int | None
    runs: Runs | None  # None if it has no voxels
    known: bool = True  # False if its model has not looked, or it has an error: that is not empty
    cut: bool = False  # it reaches the side of the box that its model has looked at
    error: str | None = None

    def is_called(self, text: str) -> bool:
        """Return whether the user means this label, by its name or its value."""
        return same_name(self.name, text) or text == str(self.value)

    def is_among(self, typed: Sequence[str]) -> bool:
        """Return whether the user has named this label, perhaps among others, or has named none."""
        texts = (*typed, *(part.strip() for text in typed for part in text.split(",")))
        return not typed or any(map(self.is_called, texts))


@dataclass
class CaseMask:
    """One model's mask of a case. Without a `grid`, it could not be read, and has only an error."""

    record: Record
    model: str = ""  # its name, where there are several
    seen: MaskIdentity | None = None
    labels: list[MaskLabel] = field(default_factory=list)
    is_numbered: bool = False  # it is a label map without names, so a value that it lacks is empty
    grid: AxialGrid | None = None
    scan: Scan | None = None  # without it, only shapes can be measured
    warnings: list[str] = field(default_factory=list)  # their codes
    error: str | None = None


@dataclass(frozen=True)
class CaseSource:
    """The cases of one run. Each is read only when its turn comes."""

    records: dict[str, Record]  # by stem
    read: Callable[[list[Record], Executor], list[CaseMask]]  # the masks of one case's records
    # What is known of each case and is no measure, from the records as their masks have them.
    columns: Callable[[dict[str, Record]], CaseColumns]
    identify: bool
    private: list[Path]  # the outputs are no more open than these files
    notices: list[str]
    unread: dict[str, MaskIdentity] = field(default_factory=dict)  # the other models' masks

    def cases(self) -> list[list[Record]]:
        """Return each case's records, in the order of results.csv."""
        cases: dict[str, list[Record]] = {}
        for record in sorted(self.records.values(), key=lambda r: (f"{r.case_stem}.json", r.tag)):
            cases.setdefault(record.case_stem, []).append(record)
        return list(cases.values())


def split_level(level: str, models: Collection[str]) -> tuple[str | None, str]:
    """Return the model that a level names before its colon, if any, and its label."""
    model, colon, label = level.partition(":")
    return (model, label) if colon and model in models else (None, level)


def models_with(level: str, labels: Mapping[str, Iterable[MaskLabel]]) -> list[str]:
    """Return the models that have a level's label. `labels` has each model's."""
    model, name = split_level(level, labels)
    own = (each for each in labels if model in (None, each))
    return [each for each in own if any(label.is_called(name) for label in labels[each])]


def check_names(options: MeasureOptions, labels: Mapping[str, Collection[MaskLabel]]) -> None:
    """Raise `ValueError` if the options name a label that is not among these, by model."""
    every = [label for own in labels.values() for label in own]
    measured = [label for model in options.models for label in labels.get(model, ())] or every
    unknown = [level for level in options.levels if not models_with(level, labels)]
    for text in options.labels:
        parts = [] if any(e.is_called(text) for e in measured) else text.split(",")
        unknown += [part for part in parts if not any(e.is_called(part.strip()) for e in measured)]
    if unknown and every:  # if no mask could be read, each has its own error
        names = sorted({label.name for label in every} - {unknown[0]})
        close = difflib.get_close_matches(unknown[0], names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"they have {some(names, 12)}"
        raise ValueError(f"none of the masks to measure has a label {unknown[0]!r}; {hint}")
