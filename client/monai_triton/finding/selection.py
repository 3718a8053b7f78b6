"""Which series of a study to take."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from monai_triton.core.errors import ScanError

RULE_FORMS = (
    "a UID, all, most-slices, thinnest, modality=CT, description=TEXT, volume=N or thickness<=3"
)
NOT_CHOSEN = "not chosen by --series"
_MOST_LISTED = 20
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


@dataclass(frozen=True)
class Series:
    """A series, or one of its volumes if it holds several."""

    uid: str
    study_uid: str
    number: str
    description: str
    modality: str
    thickness_mm: float | None
    slices: int = 0
    volume: int = 0  # from 1, if the series holds several
    label: str = ""  # what tells that volume from the others
    frames: tuple[int, ...] = ()  # the volume's frames in a multi-frame file
    place: str = ""  # the folder that holds its files
    patient: str = ""  # a digest, if another series has the same folder, UID and number
    named: bool = False  # the user gave a path that leads to no other series of its study

    @property
    def _which(self) -> str:
        return f"volume {self.volume}{f': {self.label}' * bool(self.label)}" if self.volume else ""

    @property
    def title(self) -> str:
        """The series' description, and which of its volumes this is."""
        return f"{self.description} ({self._which})".lstrip() if self.volume else self.description

    @property
    def volume_suffix(self) -> str:
        """What is added to the outputs' names if the series has several volumes."""
        return f"_volume{self.volume}" if self.volume else ""

    @property
    def distinction(self) -> str:
        """A text that tells this volume from others of the same folder, UID and number."""
        return self.volume_suffix + self.patient

    def __str__(self) -> str:
        thickness = f" of {self.thickness_mm:g} mm" if self.thickness_mm else ""
        which = f" ({self._which})" if self.volume else ""
        return f"{self.modality} {self.description!r}{which}, {self.slices} slices{thickness}, {self.uid or 'no UID'}"


Filter = Callable[[list[Series]], list[Series]]


@dataclass(frozen=True)
class Rules:
    """The rules of `--series`."""

    uids: frozenset[str] = frozenset()
    filters: tuple[Filter, ...] = ()
    several: bool = False  # whether a study may give more than one scan
    compares: bool = False  # whether a series' choice depends on the others of its study
    names_kind: bool = False  # whether they say which kind of series is meant, or that all are

    def __bool__(self) -> bool:
        return bool(self.uids or self.filters or self.several)

    def choose(self, study: list[Series]) -> list[Series]:
        """Return the series to take. It is an error if none is left, or too many."""
        chosen = [series for series in study if series.uid in self.uids or not self.uids]
        if not chosen:
            return []  # the UID belongs to another study
        for keep in self.filters:
            chosen = keep(chosen) if chosen else []
        settled = self.several or self.uids or all(series.named for series in chosen)
        if len(chosen) == 1 or (chosen and settled):
            return chosen
        kind = "volumes" if any(series.volume for series in chosen) else "series"
        problem = (
            f"the study has {len(chosen)} {kind} to choose from" if chosen else "no series matches"
        )
        shown = chosen or study
        listing = "; ".join(str(series) for series in shown[:_MOST_LISTED])
        listing += "; --dry-run lists the rest" * (len(shown) > _MOST_LISTED)
        raise ScanError(f"{problem} ({listing}); --series takes {RULE_FORMS}", "series")


def parse_rules(texts: Sequence[str]) -> Rules:
    """Parse the values of `--series`, whose filters apply in the order given."""
    uids = {text for text in texts if re.fullmatch(r"\d+(\.\d+)+", text)}
    filters = tuple(_filter(text) for text in texts if text not in uids and text != "all")
    compares = not {"most-slices", "thinnest"}.isdisjoint(texts)
    # `thinnest` names no kind: it would choose a PET as readily as a CT.
    names_kind = any(t in uids or t.startswith(("all", "modality=", "description=")) for t in texts)
    return Rules(frozenset(uids), filters, "all" in texts, compares, names_kind)


def _filter(text: str) -> Filter:
    if text == "most-slices":
        return _best(lambda series: series.slices)
    if text == "thinnest":
        return _best(lambda series: -(series.thickness_mm or float("inf")))
    if match := re.fullmatch(r"thickness\s*(<=|>=|<|>|=)\s*(\d+\.?\d*|\.\d+)\s*(?:mm)?", text):
        compare, limit = _COMPARISONS[match[1]], float(match[2])
        return _where(
            lambda s: s.thickness_mm is not None and compare(round(s.thickness_mm, 3), limit)
        )
    name, _, value = text.partition("=")
    if name == "modality" and value:
        return _where(lambda series: series.modality == value.upper())
    if name == "description" and value:
        return _where(lambda s: value.casefold() in f"{s.description}\n{s.label}".casefold())
    if name == "volume" and value.isdecimal():
        return _where(lambda series: (series.volume or 1) == int(value))
    raise ValueError(f"a series rule is {RULE_FORMS}; got {text!r}")


def _where(test: Callable[[Series], bool]) -> Filter:
    return lambda study: [series for series in study if test(series)]


def _best(score: Callable[[Series], float]) -> Filter:
    def keep(study: list[Series]) -> list[Series]:
        best = max(map(score, study))
        return [series for series in study if score(series) == best]

    return keep
