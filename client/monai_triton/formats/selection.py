"""Which series of a study to take."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from monai_triton.errors import ScanError
from monai_triton.formats.files import File

RULE_FORMS = "a UID, all, most-slices, thinnest, modality=CT, description=TEXT or thickness<=3"
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


@dataclass
class Series:
    uid: str
    study_uid: str
    number: str
    description: str
    modality: str
    thickness_mm: float | None
    slices: int = 0
    files: list[File] = field(default_factory=list)

    def __str__(self) -> str:
        thickness = f" of {self.thickness_mm:g} mm" if self.thickness_mm else ""
        return f"{self.modality} {self.description!r}, {self.slices} slices{thickness}, {self.uid or 'no UID'}"


Filter = Callable[[list[Series]], list[Series]]


@dataclass(frozen=True)
class Rules:
    uids: frozenset[str] = frozenset()
    filters: tuple[Filter, ...] = ()
    several: bool = False

    def choose(self, study: list[Series]) -> list[Series]:
        """Nothing is guessed: a study that the rules leave open, or empty, is an error."""
        chosen = [series for series in study if series.uid in self.uids or not self.uids]
        if not chosen:
            return []  # the UID belongs to another study
        for keep in self.filters:
            chosen = keep(chosen) if chosen else []
        if len(chosen) == 1 or (chosen and (self.several or self.uids)):
            return chosen
        problem = (
            f"the study has {len(chosen)} series to choose from" if chosen else "no series matches"
        )
        listing = "; ".join(str(series) for series in chosen or study)
        raise ScanError(f"{problem} ({listing}); --series takes {RULE_FORMS}", "series")


def parse_rules(texts: Sequence[str]) -> Rules:
    """Filters apply in the order given."""
    uids = {text for text in texts if re.fullmatch(r"\d+(\.\d+)+", text)}
    filters = tuple(_filter(text) for text in texts if text not in uids and text != "all")
    return Rules(frozenset(uids), filters, "all" in texts)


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
        return _where(lambda series: value.casefold() in series.description.casefold())
    raise ValueError(f"a series rule is {RULE_FORMS}; got {text!r}")


def _where(test: Callable[[Series], bool]) -> Filter:
    return lambda study: [series for series in study if test(series)]


def _best(score: Callable[[Series], float]) -> Filter:
    return lambda study: _where(lambda series: score(series) == max(map(score, study)))(study)
