"""Which series of a study to take."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from monai_triton.core.errors import ScanError
from monai_triton.finding.conditions import RULE_FORMS, UID, Condition, parse_conditions
from monai_triton.formats.dicom.patients import Visit

NOT_CHOSEN = "not chosen by --series"
_MOST_LISTED = 20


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
    # The series of a study share one object.
    visit: Visit = field(default_factory=Visit, compare=False, repr=False)
    plane: str = ""  # axial, coronal or sagittal, whichever is nearest
    length_mm: float = 0  # from its first slice to its last
    derived: bool = False  # it was made from other images, as a reformat or a MIP is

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


Study = list[Series]
Filter = Callable[[Study], Study]

# What each condition tests. None is an attribute that the series lacks.
_ATTRIBUTES: dict[str, Callable[[Series], object]] = {
    "uid": lambda s: s.uid,
    "modality": lambda s: s.modality,
    "description": lambda s: f"{s.description}\n{s.label}",
    "number": lambda s: int(s.number) if re.fullmatch(r"[-+]?\d{1,12}", s.number) else None,
    "volume": lambda s: s.volume or 1,
    "thickness": lambda s: s.thickness_mm and round(s.thickness_mm, 3),
    "date": lambda s: int(s.visit.date.replace("-", "")) if s.visit.date else None,
}
_KINDS = ("uid", "modality", "description")
_BEST: dict[str, Callable[[Series], float]] = {
    "most-slices": lambda series: series.slices,
    "thinnest": lambda series: -(series.thickness_mm or float("inf")),
}


@dataclass(frozen=True)
class _Turn:
    """`date=first` or `date=latest`, among the studies that the rules before it leave."""

    word: str
    before: tuple[Filter, ...]

    def takes(self, study: Study, of_patient: Sequence[Study] | None) -> bool:
        if of_patient is None:
            raise ScanError(
                f"date={self.word} needs a patient's ID or name, and files or a drafted manifest "
                "in which to find the other studies",
                "series",
            )
        left = (each for each in of_patient if each[0].visit.date and _kept(each, self.before))
        times = [each[0].visit.when for each in left]
        if not _kept(study, self.before):
            return not times  # so that a patient who has no such study gets an error
        return study[0].visit.when == (min if self.word == "first" else max)(times)


@dataclass(frozen=True)
class Rules:
    """The rules of `--series`."""

    uids: frozenset[str] = frozenset()
    filters: tuple[Filter, ...] = ()
    several: bool = False  # whether a study may give more than one scan
    compares: bool = False  # whether a series' choice depends on the others of its study
    names_kind: bool = False  # whether they say which kind of series is meant, or that all are
    dates: tuple[Filter, ...] = ()  # those of the filters that take or leave a whole study
    turn: _Turn | None = None
    hint: str = ""  # what the user may have meant, should nothing match

    def __bool__(self) -> bool:
        return bool(self.uids or self.filters or self.several or self.turn)

    def choose(self, study: Study, of_patient: Sequence[Study] | None = None) -> Study:
        """Return the series to take. It is an error if none is left, or too many.

        A study of another date, or without the UID, gives none and no error. `of_patient` are all
        the studies of its patient, if those are known.
        """
        chosen = [series for series in study if series.uid in self.uids or not self.uids]
        if not (chosen and self._takes_date(study, of_patient)):
            return []
        chosen = _kept(chosen, self.filters)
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
        advice = (not chosen and self.hint) or f"--series takes {RULE_FORMS}"
        raise ScanError(f"{problem} ({listing}); {advice}", "series")

    def _takes_date(self, study: Study, of_patient: Sequence[Study] | None) -> bool:
        if (self.dates or self.turn) and not study[0].visit.date:
            raise ScanError("the study has no date, and --series chooses by date", "series")
        in_range = bool(_kept(study, self.dates))
        return in_range and (not self.turn or self.turn.takes(study, of_patient))


def parse_rules(texts: Sequence[str]) -> Rules:
    """Parse the values of `--series`, whose filters apply in the order given."""
    uids, filters, dates = set[str](), list[Filter](), list[Filter]()
    names_kind, turn, hint = "all" in texts, None, ""
    for text in (text for text in texts if text != "all"):
        if text in _BEST:
            filters.append(_best(_BEST[text]))
        elif match := re.fullmatch(r"date\s*=\s*(first|latest)", text):
            if turn and turn.word != match[1]:
                raise ValueError("date=first and date=latest exclude each other; run each in turn")
            turn = _Turn(match[1], tuple(filters))
        elif named := _uids_in(text):
            uids, names_kind = uids | named, True
        else:
            conditions = parse_conditions(text)
            filters.append(_where(conditions))
            dates += filters[-1:] * all(each.name == "date" for each in conditions)
            # `thinnest` or a `not` names no kind: it would choose a PET as readily as a CT.
            names_kind |= all(c.name in _KINDS and not c.negated for c in conditions)
            hint = hint or _hint(conditions)
    several, compares = "all" in texts, not _BEST.keys().isdisjoint(texts)
    return Rules(
        frozenset(uids), tuple(filters), several, compares, names_kind, tuple(dates), turn, hint
    )


def _uids_in(text: str) -> set[str]:
    """Return the UIDs of a rule that names nothing else. After `uid=`, one may be malformed."""
    parts = re.split(r"\s+or\s+", text)
    plain = all(re.fullmatch(rf"{UID}|uid=[^\s,|]+", part) for part in parts)
    return {part.removeprefix("uid=") for part in parts if plain}


def _hint(conditions: Sequence[Condition]) -> str:
    texts = (each.text for each in conditions if each.name == "description")
    if not any(re.search(r"\s(or|and)\s|[,|*]", text, re.I) for text in texts):
        return ""
    return (
        "a description is sought as it is typed, so write 'description=A or description=B' for "
        "either, and two rules for both"
    )


def _kept(study: Study, filters: Sequence[Filter]) -> Study:
    for keep in filters:
        study = keep(study) if study else []
    return study


def _where(conditions: Sequence[Condition]) -> Filter:
    def passes(series: Series) -> bool:
        return any(each.holds(_ATTRIBUTES[each.name](series)) for each in conditions)

    return lambda study: list(filter(passes, study))


def _best(score: Callable[[Series], float]) -> Filter:
    def keep(study: Study) -> Study:
        best = max(map(score, study))
        return [series for series in study if score(series) == best]

    return keep
