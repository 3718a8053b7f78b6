"""Aliases for the texts in a scan's paths that spell its patient's name, ID or birth date."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from monai_triton.finding.found import AliasFinder, FoundScan, digest_of
from monai_triton.formats.dicom.patients import WORD_EDGE, PatientIdentifiers
from monai_triton.formats.files import File, plain_name


def hide(text: str, aliases: Mapping[str, str]) -> str:
    """Return the text with an alias in place of each part that names a patient."""
    if not (present := sorted((name for name in aliases if name in text), key=len, reverse=True)):
        return text
    pattern = f"{WORD_EDGE}(?:{'|'.join(map(re.escape, present))}){WORD_EDGE}"
    return re.sub(pattern, lambda match: aliases[match[0]], text)


def alias_of(study_uid: str) -> str:
    """Return a study's alias. It comes from the UID, so no name can be tried on it."""
    return f"anon-{digest_of(study_uid)[:8]}"


def alias_finder(patient: PatientIdentifiers, study_uid: str) -> AliasFinder:
    """Return a patient's finder."""
    alias = alias_of(study_uid)
    return lambda paths: {
        form: alias for text in patient.spellings_in(paths) for form in (text, plain_name(text))
    }


def with_aliases(scans: Iterable[FoundScan], of_file: dict[File, AliasFinder]) -> list[FoundScan]:
    """Give the scans their aliases. A folder that gave no series has the patients below it."""
    below: dict[Path, dict[AliasFinder, None]] = defaultdict(dict)
    in_folders = ((file.location.parent, finder) for file, finder in of_file.items())
    for folder, finder in dict.fromkeys(in_folders):
        for above in (absolute := Path(os.path.abspath(folder)), *absolute.parents):
            below[above][finder] = None
    aliased = []
    for scan in scans:
        place = os.path.abspath(scan.name)
        of_files = {of_file[file]: None for file in scan.files if file in of_file}
        names = (file.location.name for file in scan.files)
        titles = (series.description for series in (scan.series, *scan.passed_over) if series)
        paths = "/".join([scan.source, place, *names, *titles])
        finders = tuple(of_files or below.get(Path(place), {}))
        aliased.append(replace(scan, aliases=_aliases(finders, paths), alias_finders=finders))
    return aliased


def share_aliases(scans: Sequence[FoundScan]) -> list[FoundScan]:
    """Give aliases also to references and volume files, from the patients of all the scans."""
    everybody = tuple(dict.fromkeys(finder for scan in scans for finder in scan.alias_finders))
    known = all_aliases(scans)
    aliased = []
    for scan in scans:
        sources = [channel.source for channel in scan.channels or [scan]]
        references = scan.case.references.values() if scan.case else ()
        paths = "/".join([scan.name, scan.stem, *sources, *references])
        others = {text: alias for text, alias in known.items() if text in paths}
        others |= _aliases(scan.alias_finders or everybody, paths)
        aliased.append(replace(scan, aliases=others | scan.aliases) if others else scan)
    return aliased


def all_aliases(scans: Iterable[FoundScan]) -> dict[str, str]:
    """Return the aliases of all the scans together."""
    return {text: alias for scan in scans for text, alias in scan.aliases.items()}


def _aliases(finders: Iterable[AliasFinder], paths: str) -> dict[str, str]:
    return {text: alias for finder in finders for text, alias in finder(paths).items()}
