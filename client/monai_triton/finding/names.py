"""Where a scan's path spells its patient's name or ID, as the DICOM headers state them."""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from monai_triton.core.errors import ScanError
from monai_triton.finding.found import FoundScan, Speller, digest_of
from monai_triton.formats.files import File, plain_name, reading

_NAMES = ("PatientName", "OtherPatientNames")
_IDS = ("PatientID", "OtherPatientIDs")
_NOBODY = re.compile(r"anon[a-z]*|deident[a-z]*|unknown|none|patient|removed|test|name|0*")
_SHORTEST_ID, _SHORTEST_NAME = 4, 3  # anything shorter names nobody, and is in too many paths
_LONG_ID = 6  # such an ID counts even where letters touch its digits
_LETTER = r"[a-zA-Z\xc0-\u052f]"  # Latin, Greek or Cyrillic; some other scripts do not part words
# Not within a number, nor within a word, unless a capital starts another.
_EDGE = rf"(?-i:(?!(?<={_LETTER}){_LETTER}(?<![a-z][A-Z]))(?!(?<=\d)\d))"
_GAP = r"[ _^,.'+-]{0,3}"
_SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})


def hide(text: str, aliases: Mapping[str, str]) -> str:
    """With its alias in place of each text that names a patient."""
    if not (present := sorted((own for own in aliases if own in text), key=len, reverse=True)):
        return text
    pattern = f"{_EDGE}(?:{'|'.join(map(re.escape, present))}){_EDGE}"
    return re.sub(pattern, lambda match: aliases[match[0]], text)


@dataclass(frozen=True)
class _Person:
    file: File  # one whose header names them
    alias: str

    @cached_property
    def _patterns(self) -> list[tuple[set[str], re.Pattern[str]]]:
        """Each with texts of which any match has one, since looking for those is far quicker."""
        from monai_triton.formats.dicom.parsing import read_dataset, text

        names, ids, born = [], [], ""
        with contextlib.suppress(ScanError), reading(self.file):
            header = read_dataset(self.file)
            names = [name for key in _NAMES for name in re.split(r"[=\\]", text(header, key))]
            ids = [own for key in _IDS for own in text(header, key).split("\\")]
            born = text(header, "PatientBirthDate")
        ids += [name for name in names if re.search(r"\d", name)]  # a pseudonym is one whole
        patterns = [(own, _id_pattern(own)) for own in ids] + [(born[:4], _date_pattern(born))]
        patterns += [(name, _name_pattern(name)) for name in names if name not in ids]
        return [
            (_parts(stated), re.compile(f"{_EDGE}(?:{own}){_EDGE}", re.I))
            for stated, own in patterns
            if own
        ]

    def aliases_in(self, paths: str) -> dict[str, str]:
        """Its alias, by each text there that spells it."""
        lower, found = paths.lower(), []
        likely = (own for parts, own in self._patterns if any(part in lower for part in parts))
        for match in (match for own in likely for match in own.finditer(paths)):
            letters = re.sub(r"[\W_]", "", match[0])
            if len(letters) >= _SHORTEST_NAME - (not re.match(_LETTER, letters)):
                found += [match[0], plain_name(match[0])]
        return dict.fromkeys(found, self.alias)


class Names:
    """Collects the patients of one search, and then finds them in its scans' paths."""

    def __init__(self) -> None:
        self._people: dict[object, _Person] = {}
        self._of_file: dict[File, _Person] = {}

    def add(self, file: File, patient: object, uid: str) -> None:
        """The alias comes from the study's UID, so that no list of names can be tried on it."""
        if (patient, uid) not in self._people:
            self._people[patient, uid] = _Person(file, f"anon-{digest_of(uid)[:8]}")
        self._of_file[file] = self._people[patient, uid]

    def marked(self, scans: Sequence[FoundScan]) -> list[FoundScan]:
        """With their `aliases`. A folder that gave no series goes by the headers below it."""
        below: dict[Path, dict[_Person, None]] = defaultdict(dict)
        for folder, person in {(f.location.parent, p): None for f, p in self._of_file.items()}:
            for above in (whole := Path(os.path.abspath(folder)), *whole.parents):
                below[above][person] = None
        marked = []
        for scan in scans:
            place = os.path.abspath(scan.name)
            own = {self._of_file[file]: None for file in scan.files if file in self._of_file}
            names = (file.location.name for file in scan.files)
            titles = (series.description for series in (scan.series, *scan.passed_over) if series)
            paths = "/".join([scan.source, place, *names, *titles])
            people = own or below.get(Path(place), {})
            spellers = tuple(person.aliases_in for person in people)
            marked.append(replace(scan, aliases=_aliases(spellers, paths), spellers=spellers))
        return marked


def shared(scans: Sequence[FoundScan]) -> list[FoundScan]:
    """What a header shows to be a name is one in a reference's path too, and in a NIfTI's."""
    everybody = tuple(dict.fromkeys(own for scan in scans for own in scan.spellers))
    known = {text: alias for scan in scans for text, alias in scan.aliases.items()}
    marked = []
    for scan in scans:
        sources = [own.source for own in scan.channels or [scan]]
        reference = scan.case and scan.case.reference
        paths = "/".join([scan.name, scan.stem, *sources, reference or ""])
        others = {text: alias for text, alias in known.items() if text in paths}
        others |= _aliases(scan.spellers or everybody, paths)
        marked.append(replace(scan, aliases=others | scan.aliases) if others else scan)
    return marked


def _aliases(spellers: Iterable[Speller], paths: str) -> dict[str, str]:
    return {text: alias for own in spellers for text, alias in own(paths).items()}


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
    return "|".join([pattern, *(f"0*{own}" for own in numbers if len(own) > _SHORTEST_ID)])


def _name_pattern(stated: str) -> str | None:
    """Any of its words, in any order, with others of them or their initials on either side."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFC", stated).lower())
    forms = {form for word in words if not _NOBODY.fullmatch(word) for form in _forms(word)}
    if not (whole := "|".join(sorted((f for f in forms if len(f) > 1), key=len, reverse=True))):
        return None
    part = f"(?:{whole}|[{''.join(form[0] for form in forms)}])"
    return f"(?:{part}{_GAP}){{0,4}}(?:{whole})(?:{_GAP}{part}){{0,4}}"


def _forms(word: str) -> set[str]:
    """As it is, as macOS stores it, and as it is typed without its accents."""
    apart = unicodedata.normalize("NFD", word)
    bare = "".join(letter for letter in apart if not unicodedata.combining(letter))
    return {word, apart, bare.casefold(), word.casefold().translate(_SPELT_OUT)}
