"""The options of a run, and of each of its cases."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_triton.cohort.record.records import MadeFrom, MaskSettings, ModelId
from monai_triton.core.card import VersionCard, select_labels, split_labels
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError, ScanError
from monai_triton.core.report import Method
from monai_triton.finding.found import FoundScan
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.kinds import DICOM_SR, MADE_FROM
from monai_triton.formats.outputs.access import OPEN, PRIVATE, allowed_mode

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs

PREVIEW, PROBABILITIES = "preview", "probabilities"  # kinds of output, beside the formats
_ALL_LABELS = ("all",)


@dataclass(frozen=True, order=True)
class Shard:
    """One of several shares of the cases, for one of several jobs that fill a folder."""

    number: int  # from 1
    total: int

    @classmethod
    def parse(cls, text: str | None) -> "Shard | None":
        """Return the shard that a text such as 3/8 names. Raise a `ValueError` for any other."""
        if text is None:
            return None
        if not (match := re.fullmatch(r"\s*([0-9]+)/([0-9]+)\s*", str(text))):
            raise ValueError(
                f"--shard takes I/N, such as 3/8 for the third of 8 jobs, got {text!r}"
            )
        if not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"in --shard I/N, I counts from 1 up to N, got {text}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


@dataclass(frozen=True)
class CohortSettings:
    """The user's options, and what is added once the folder, the model and the scans are known."""

    models: tuple[str, ...] = ()  # those that the user has named, in that order
    merge: bool | None = None
    model: str | None = None  # the one that these settings are for
    version: int | None = None
    mode: str = "exact"
    keep_largest: bool | None = None
    labels: tuple[str, ...] | None = None  # None: all of the model's
    formats: tuple[str, ...] = ("nifti",)
    preview: bool = False
    probabilities: bool = False
    accept: tuple[str, ...] = ()
    switch_model: bool = False
    overwrite: bool = False
    identify: bool = False
    retry_failed: bool = False
    shard: Shard | None = None  # None: all of the cases
    store_in: "Pacs | None" = None
    stated: frozenset[str] = frozenset()  # the fields that the user gave
    pinned: ModelId | None = None  # in a results folder, the only model whose answer is taken
    method: Method | None = None  # what the pinned model says of itself
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    channels: tuple[str, ...] = ()
    inputs: frozenset[Path] = frozenset()  # the real paths of inputs that an output may land on
    access: int = OPEN  # the most that the results may allow, as a folder's mode

    @classmethod
    def of(cls, **options: Any) -> "CohortSettings":
        """Return the settings for the user's options. An option that is None was not given."""
        stated = {name: value for name, value in options.items() if value is not None}
        return cls(**stated, stated=frozenset(stated))

    def for_each(self, models: Sequence[str]) -> list["CohortSettings"]:
        """Return the settings for each of a run's models."""
        if self.version and len(models) > 1:
            raise ScanError(
                f"--model-version is for one model, but this run has {' and '.join(models)}; name "
                "that one alone with --model",
                "parameter",
            )
        return [replace(self, model=model) for model in models]

    def with_unstated(self, **options: Any) -> "CohortSettings":
        """Return the settings with these options, except for those that the user has given."""
        new = replace(self, **{k: value for k, value in options.items() if k not in self.stated})
        possible = new.mode == "exact" or "probabilities" in self.stated
        return new if possible else replace(new, probabilities=False)

    @property
    def mask_formats(self) -> list[str]:
        """The formats of the masks to write. An SR needs a SEG, and the labels' files a NIfTI."""
        return list(dict.fromkeys(MADE_FROM.get(format, format) for format in self.formats))

    @property
    def kinds(self) -> list[str]:
        """The kinds of output to write, in their order."""
        kinds = [*self.mask_formats, *(format for format in MADE_FROM if format in self.formats)]
        return kinds + [PREVIEW] * self.preview + [PROBABILITIES] * self.probabilities

    def made_from(self, found: FoundScan) -> MadeFrom:
        """Return what a result of this scan with these settings would be made from."""
        assert self.pinned and self.keep_largest is not None
        wanted = [*self.kinds, *["identify"] * self.identify]
        wanted += [f"store {self.store_in.url}"] if self.store_in else []
        wanted += [f"accept {code}" for code in self.accept]
        mask = MaskSettings(mode=self.mode, keep_largest=self.keep_largest)
        mask = mask.replace(labels=self.labels)
        return MadeFrom(
            input=found.fingerprint, model=self.pinned, settings=mask, wanted=sorted(wanted)
        )

    @property
    def to_store(self) -> list[str]:
        """What a record's `stored` must name: the archive for the SEG, and once more for an SR."""
        if not self.store_in:
            return []
        url = self.store_in.url
        return [url, f"{url}#{DICOM_SR}"] if DICOM_SR in self.formats else [url]

    def with_labels_of(self, card: VersionCard | None) -> "CohortSettings":
        """Return the settings with the labels spelt in one way. Raise if the model lacks any."""
        if self.labels is None:
            return self
        offered, labels = card["labels"] if card else [], tuple(split_labels(self.labels, card))
        if labels == _ALL_LABELS and not any(label["name"] in labels for label in offered):
            return replace(self, labels=None)
        if labels and not card:  # only the server knows the names
            return replace(self, labels=tuple(sorted(set(labels))))
        if (chosen := select_labels(offered, labels)) == offered:
            return replace(self, labels=None)
        names = [label["name"] for label in chosen]
        by_name = select_labels(offered, names) == chosen  # two labels may share a name
        return replace(self, labels=tuple(sorted(set(names if by_name else labels))))

    def refuse_input(self, path: Path) -> None:
        """Raise if writing there would destroy a scan or a reference of this run."""
        if Path(os.path.realpath(path)) in self.inputs:
            raise OutputError(f"{path} is an input, and is not overwritten")


def with_labels(
    models: Sequence[CohortSettings], cards: Sequence[VersionCard | None]
) -> list[CohortSettings]:
    """Give each model the labels that follow `MODEL:`, and those of the others that it has.

    A model that gets none is run as if the user had named no labels.
    """
    if (typed := models[0].labels) is None:
        return list(models)
    names, prefixed, plain = [own.model for own in models], defaultdict(list), []
    for text in typed:
        name, colon, labels = text.partition(":")
        if colon and name in names:
            prefixed[name].append(labels)
        else:
            plain.append(text)
    to_all = len(models) == 1 or typed == _ALL_LABELS
    if not to_all and (plain or not prefixed):
        plain = _names_among(plain, [card for card in cards if card])
    shared = []
    for own, card in zip(models, cards, strict=True):
        its = (*prefixed[str(own.model)], *(t for t in plain if to_all or _has_label(card, t)))
        unstated = replace(own, labels=None, stated=own.stated - {"labels"})
        shared.append(replace(own, labels=its).with_labels_of(card) if its or to_all else unstated)
    return shared


def _names_among(typed: Sequence[str], cards: Sequence[VersionCard]) -> list[str]:
    """Split the user's texts into labels. Raise for a value, and for a name that no model has."""
    offered = [label for card in cards for label in card["labels"]]
    texts = list(split_labels(typed, cards[0] | {"labels": offered} if cards else None))
    for text in texts or [""]:
        if text.isdecimal() and all(label["name"] != text for label in offered):
            message = (
                f"each model has its own label {text}; give --labels its name, or MODEL:{text}"
            )
            raise ScanError(message, "parameter")
        if not any(_has_label(card, text) for card in cards):
            close = difflib.get_close_matches(text, [label["name"] for label in offered], 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ScanError(f"none of the models has a label {text!r}{hint}", "parameter")
    return texts


def _has_label(card: VersionCard | None, text: str) -> bool:
    try:
        return bool(card and select_labels(card["labels"], [text]))
    except ScanError:
        return False


def completed(
    models: Sequence[CohortSettings], limits: Limits, scans: Sequence[FoundScan], out: Path
) -> list[CohortSettings]:
    """Return the settings with the limits to read with, the inputs near `out`, and its access."""
    out = Path(os.path.realpath(out))
    references = (path for scan in scans if scan.case for path in scan.case.references.values())
    given = [
        *(path for scan in scans for path in scan.paths),
        *(file for path in references for file in reference_files(path)),
    ]
    paths = (Path(os.path.realpath(path)) for path in given)
    near = frozenset(p for p in paths if p.parent == out.parent or out in p.parents[:2])
    files = (path for scan in scans for path in scan.paths or [Path(scan.name)])
    in_pacs = any("://" in scan.name for scan in scans)
    access = PRIVATE if in_pacs else allowed_mode(files, out)
    return [replace(own, limits=limits, inputs=near, access=access) for own in models]
