"""Whether two DICOM files may be of one patient, and where a text gives that patient away."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

_PLACEHOLDER = re.compile(
    r"(anon[a-z]*|deident[a-z]*|unknown|none|patient|removed|test|no|name|id|john|jane|doe|0|x)*"
    r"(1234\d*)?"
)
# Narrower than `_PLACEHOLDER`, since a name that may be real must be hidden.
_NOBODY = re.compile(r"anon[a-z]*|deident[a-z]*|unknown|none|patient|removed|test|name|0*")
_SHORTEST_ID, _SHORTEST_NAME = 4, 3  # anything shorter names nobody, and is in too many paths
_LONG_ID = 6  # such an ID counts even where letters touch its digits
_LETTER = r"[a-zA-Z\xc0-\u052f]"  # Latin, Greek or Cyrillic; some other scripts do not part words
# A place that is not within a number, nor within a word, unless a capital starts another word.
WORD_EDGE = rf"(?-i:(?!(?<={_LETTER}){_LETTER}(?<![a-z][A-Z]))(?!(?<=\d)\d))"
_GAP = r"[ _^,.'+-]{0,3}"
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})


@dataclass(frozen=True, slots=True)
class Patient:
    """What a header says of its patient and visit. Its repr is part of a digest in the records."""

    id: str
    traits: tuple[str, ...]  # the name first. An empty trait contradicts nothing

    @classmethod
    def of(cls, id: str, name: str, *others: str) -> "Patient":
        """Make a patient whose name is compared in any case, and without its empty parts."""
        return cls(id, (name.partition("=")[0].rstrip("^ ").casefold(), *others))

    @property
    def nameless(self) -> bool:
        """Whether the ID and the name are both an anonymiser's placeholders."""
        return _is_placeholder(self.id) and _is_placeholder(self.traits[0])

    def may_be(self, other: "Patient") -> bool:
        """Return whether the two patients agree in everything that both headers state."""
        pairs = zip(self.traits, other.traits, strict=True)
        return self.id == other.id and all(a == b or not (a and b) for a, b in pairs)

    def merged(self, other: "Patient") -> "Patient":
        """Return a patient with all the traits that either header states."""
        pairs = zip(self.traits, other.traits, strict=True)
        return Patient(self.id, tuple(mine or theirs for mine, theirs in pairs))


@dataclass(frozen=True)
class PatientIdentifiers:
    """The texts in a header that identify its patient. Backslashes part several names or IDs."""

    names: str
    ids: str
    birth_date: str = ""

    def spellings_in(self, text: str) -> list[str]:
        """Return the runs of whole words in the text that spell a name, an ID or the birth date."""
        lower, spellings = text.lower(), []
        likely = (regex for parts, regex in self._patterns if any(part in lower for part in parts))
        for match in (match for regex in likely for match in regex.finditer(text)):
            letters = re.sub(r"[\W_]", "", match[0])
            if len(letters) >= _SHORTEST_NAME - (not re.match(_LETTER, letters)):
                spellings.append(match[0])
        return spellings

    def may_be_in(self, text: str) -> bool:
        """Return whether the text holds an ID or a word of a name, even within another word."""
        words = [*self.ids.split("\\"), *re.split(r"[\W_]+", self.names)]
        forms = (_forms(word.casefold()) for word in words if len(word) >= _SHORTEST_NAME)
        return any(form in text.casefold() for form in set().union(*forms))

    @cached_property
    def _patterns(self) -> list[tuple[set[str], re.Pattern[str]]]:
        """Each pattern, with texts of which every match holds one. Those are quicker to seek."""
        names, born = re.split(r"[=\\]", self.names), self.birth_date
        # A name with a digit is a pseudonym, and is matched whole.
        ids = self.ids.split("\\") + [name for name in names if re.search(r"\d", name)]
        patterns = [(id, _id_pattern(id)) for id in ids] + [(born[:4], _date_pattern(born))]
        patterns += [(name, _name_pattern(name)) for name in names if name not in ids]
        return [
            (_parts(stated), re.compile(f"{WORD_EDGE}(?:{pattern}){WORD_EDGE}", re.I))
            for stated, pattern in patterns
            if pattern
        ]


@dataclass(frozen=True, eq=False)
class Visit:
    """Whose a study is, and when it was made. A text is empty if the header does not say."""

    patient_id: str = ""
    patient_name: str = ""
    birth_date: str = ""
    date: str = ""  # YYYY-MM-DD
    time: str = ""
    accession_number: str = ""
    description: str = ""

    @property
    def when(self) -> tuple[str, str]:
        """A key by which a patient's visits are in order."""
        return self.date, self.time.replace(":", "").ljust(6, "0")[:6]

    def spellings_in(self, text: str) -> list[str]:
        """Return the parts of a text that spell the patient, the date or the accession number."""
        return [spelling for each in self._identifiers for spelling in each.spellings_in(text)]

    @cached_property
    def _identifiers(self) -> tuple[PatientIdentifiers, ...]:
        ids = f"{self.patient_id}\\{self.accession_number}"
        day = PatientIdentifiers("", "", self.date.replace("-", ""))  # sought as a birth date is
        return PatientIdentifiers(self.patient_name, ids, self.birth_date), day

    @property
    def _name(self) -> str:
        return Patient.of("", self.patient_name).traits[0]

    def _may_share_patient(self, other: "Visit") -> bool:
        """Tell apart two sites' patients of one ID. A name may change, but a birth date does not."""
        if self.birth_date and other.birth_date:
            return self.birth_date == other.birth_date
        return self._name == other._name or not (self._name and other._name)


def by_patient(visits: Iterable[Visit]) -> dict[Visit, list[Visit]]:
    """Return all of its patient's visits for each visit, except those that name no patient."""
    patients: dict[tuple[str, str], list[list[Visit]]] = defaultdict(list)
    found = {}
    for visit in visits:
        if Patient.of(visit.patient_id, visit.patient_name).nameless:
            continue
        alike = patients[visit.patient_id, visit._name * _is_placeholder(visit.patient_id)]
        own = next((each for each in alike if all(map(visit._may_share_patient, each))), [])
        alike += [own] * (not own)
        own.append(visit)
        found[visit] = own
    return found


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", text.casefold())[:24]))


def _parts(stated: str) -> set[str]:
    runs = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", stated).lower())
    return {form for run in runs for form in _forms(run.lstrip("0") or run)}


def _date_pattern(stated: str) -> str | None:
    if not (found := re.fullmatch(r"([12]\d{3})(\d\d)(\d\d)", stated)):
        return None
    year, month, day = found.groups()
    return "|".join(map(_GAP.join, [(year, month, day), (day, month, year), (month, day, year)]))


def _id_pattern(stated: str) -> str | None:
    runs = re.findall(r"\d+|[^\W\d_]+", stated)
    plain = "".join(runs)
    if len(plain) < _SHORTEST_ID or _NOBODY.fullmatch(plain.casefold()):
        return None
    pattern = _GAP.join(runs)
    if len(plain) < _LONG_ID:
        return rf"(?<![^\W_]){pattern}(?![^\W_])"
    numbers = (run.lstrip("0") for run in runs if run.isdecimal() and len(run) >= _LONG_ID)
    return "|".join([pattern, *(f"0*{digits}" for digits in numbers if len(digits) > _SHORTEST_ID)])


def _name_pattern(stated: str) -> str | None:
    """Match any word of the name, with its other words or their initials on either side."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", stated).lower())
    forms = {form for word in words if not _NOBODY.fullmatch(word) for form in _forms(word)}
    if not (whole := "|".join(sorted((f for f in forms if len(f) > 1), key=len, reverse=True))):
        return None
    part = f"(?:{whole}|[{''.join(form[0] for form in forms)}])"
    return f"(?:{part}{_GAP}){{0,4}}(?:{whole})(?:{_GAP}{part}){{0,4}}"


def _forms(word: str) -> set[str]:
    """Return a word as it is, as macOS stores it, and as it is typed without its accents."""
    apart = unicodedata.normalize("NFD", word)
    bare = "".join(letter for letter in apart if not unicodedata.combining(letter))
    return {word, apart, bare.casefold(), word.casefold().translate(_SPELT_OUT)}
