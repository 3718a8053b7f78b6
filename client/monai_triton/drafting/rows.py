"""A draft's rows: each study is a case, with its patient, its place among the visits, and a mark."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from monai_triton.drafting.marking import Marks, marks_of
from monai_triton.drafting.offers import OfferedScan
from monai_triton.finding.found import digest_of
from monai_triton.finding.manifest.columns import (
    CASE,
    DRAFT_FACTS,
    DRAFT_IDENTITY,
    IMAGE,
    NOTE,
    SERIES,
    USE,
)
from monai_triton.finding.names import alias_of
from monai_triton.finding.selection import Rules, Series, Study
from monai_triton.formats.dicom.patients import Visit, by_patient
from monai_triton.formats.files import folded

DraftRow = dict[str, str | int | float | None]

PATIENT = "patient"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A name that a spreadsheet would turn into a number, a date, a truth value or a formula.
_CONVERTED = re.compile(rf"[-+=@].*|[-\d.+e]+|true|false|[-\d.]*{_MONTH}[-\d.]*", re.I)


@dataclass(eq=False)
class _Case:
    """A study's offers by their series, in the order of their numbers."""

    offers: list[tuple[Series, OfferedScan]] = field(default_factory=list)
    name: str = ""
    copy: bool = False  # of an earlier study

    @cached_property
    def study(self) -> Study:
        return [series for series, _ in self.offers]

    @property
    def visit(self) -> Visit:
        return self.study[0].visit


def draft_rows(offers: Sequence[OfferedScan], rules: Rules, *, identify: bool) -> list[DraftRow]:
    """Return the rows, with each patient's studies together and in their order."""
    names = Counter[str]()
    cases = _cases(offers, names)
    patients, rows = by_patient(cases), list[DraftRow]()
    groups = {each[0]: each for each in (patients.get(visit, [visit]) for visit in cases)}
    for visits in groups.values():
        own = sorted(
            (cases[visit] for visit in visits), key=lambda c: (c.visit.when, c.copy, c.name)
        )
        known = visits[0] in patients
        times = sorted({visit.when for visit in visits})
        in_order = known and (len(own) == 1 or all(visit.date for visit in visits))
        # From a UID, since a digest of an ID could be undone by trying all IDs.
        patient = f"patient-{digest_of(own[0].name)[:8]}" if known else None
        for case in own:
            broken = [series for series, offer in case.offers if offer.problem]
            marks = marks_of(case.study, broken, rules, [c.study for c in own] if known else None)
            visit = times.index(case.visit.when) + 1 if in_order else None
            marks = Marks(doubt="a copy of another study") if case.copy else marks
            rows += _rows_of(case, marks, {PATIENT: patient, "visit": visit}, identify)
    channels: dict[str, None] = {}
    for offer in (offer for offer in offers if not offer.series):
        name = _unique("case_" * bool(_CONVERTED.fullmatch(offer.stem)) + offer.stem, offer, names)
        files = {f"{IMAGE}_{at}": cell for at, cell in enumerate(offer.other_channels, 2)}
        channels |= dict.fromkeys(files)
        ours = {USE: "x" * (not offer.problem), CASE: name, IMAGE: offer.image, NOTE: offer.problem}
        rows.append({**ours, **files})
    facts = [name for name in DRAFT_FACTS if identify or name not in DRAFT_IDENTITY]
    columns = [USE, CASE, PATIENT, "visit", *facts, IMAGE, *channels, SERIES]
    return [
        {name: None if row.get(name) == "" else row.get(name) for name in columns} for row in rows
    ]


def _cases(offers: Sequence[OfferedScan], names: Counter[str]) -> dict[Visit, _Case]:
    """Name each study after its UID, which stays the same whatever else is drafted with it."""
    cases, seen = defaultdict[Visit, _Case](_Case), set()
    for offer in offers:
        if offer.series:
            cases[offer.series.visit].offers.append((offer.series, offer))
    for visit, case in cases.items():
        case.offers.sort(key=lambda pair: (pair[0].number.zfill(12), pair[0].uid, pair[0].volume))
        first, offer = case.offers[0]
        case.name = _unique(alias_of(first.study_uid or first.uid or offer.image), offer, names)
        content = frozenset((series.uid, series.slices, series.length_mm) for series in case.study)
        whose = visit.patient_id, visit.patient_name, visit.when
        case.copy = bool(first.uid and by_patient([visit])) and (whose, content) in seen
        seen.add((whose, content))
    return cases


def _unique(name: str, offer: OfferedScan, names: Counter[str]) -> str:
    """Return the name, with more to it if it is taken, as where an anonymiser has reused a UID."""
    while names[folded(name)]:
        name += f"_{digest_of(offer.image + offer.rule)[:4]}"
    names[folded(name)] += 1
    return name


def _rows_of(case: _Case, marks: Marks, shared: DraftRow, identify: bool) -> list[DraftRow]:
    visit, rows = case.visit, []

    def shown(text: str) -> str:
        spellings = [] if identify else visit.spellings_in(text)
        for spelling in sorted(spellings, key=len, reverse=True):
            text = text.replace(spelling, "...")
        return text

    numbers = Counter((series.number, series.volume) for series in case.study)
    for at, (series, offer) in enumerate(case.offers):
        marked, name = any(series is each for each in marks.series), case.name
        if len(marks.series) > 1:  # each is a case of its own
            plain = series.number.isdecimal() and numbers[series.number, series.volume] == 1
            which = series.number if plain else digest_of(series.uid or offer.image)[:6]
            name += f"_series{which}{series.volume_suffix}"
        doubt = marks.doubt * (marked or not (marks.series or at))
        facts = (
            *(visit.patient_id, visit.patient_name, visit.date, visit.accession_number),
            *(shown(visit.description), series.number, series.modality, shown(series.title)),
            *(series.plane + ", derived" * series.derived, series.slices),
            series.thickness_mm and round(series.thickness_mm, 3),
            shown("; ".join(filter(None, (doubt, offer.problem)))),
        )
        ours: DraftRow = {USE: "x" * marked, CASE: name, IMAGE: offer.image, SERIES: offer.rule}
        rows.append(ours | shared | dict(zip(DRAFT_FACTS, facts, strict=True)))
    return rows
