"""Where each case's references are: as its manifest stated them, or at the user's patterns."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import stated_by_rater
from monai_triton.cohort.record.upgrade import scan_names
from monai_triton.cohort.steps.withdraw import References
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.manifest.raters import rater_named
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.files import folded

_CASE, MODEL, _RATER = "{case}", "{model}", "{rater}"
_PLACEHOLDER = re.compile(r"(\{(?:case|model|rater|label)\})")
_IS_PATH = re.compile(r"[/\\]|^\.+$")
_SUBMITTED = f"labels/{_CASE}.seg.nrrd"  # where the gateway has one reader's label of each case
_NAMED = re.compile(r"([^/\\{}=]+)=(.+)", re.S)

Patterns = Sequence[str] | Mapping[str, str]  # as they were typed, or by rater
ByRater = dict[str, dict[str, str]]  # paths, by rater and stem
_Manifests = Mapping[str, References]  # by path


def as_stated(folder: Folder, cases: list[StoredCase], manifests: _Manifests) -> ByRater:
    """Return the records' references. Raises if a manifest has new ones: its scans may be new too."""
    other, copied = [], set[str]()
    paths: ByRater = {}
    for case in cases:
        stated, own = case.record.case, case.references
        now = manifests.get(case.relocated(stated.manifest), {}) if stated else {}
        if stated and (listed := now.get(case.name)) is not None:
            # An earlier release copied a rater's column to results.csv, as it did any other.
            columns = {rater_named(column): column for column in stated.columns}
            copied.update(columns[rater] for rater in listed if rater in columns)
            listed = {rater: path for rater, path in listed.items() if rater not in columns}
            other += [case.name] * (listed not in (own, case.record.stated_references))
        for rater, path in stated_by_rater(case.record, several=True).items():
            paths.setdefault(rater, {})[case.stem] = case.relocated(path)
    if other:
        raise ScanError(
            f"the manifest now has other references for {some(list(dict.fromkeys(other)))}; run "
            "segment again first, which sends no scan that has its result",
            "manifest",
        )
    if not paths:
        raise ScanError(
            f"no case in {folder.path} has a reference; give the manifest a column "
            f"`reference` and run segment again, or pass --reference 'labels/{_CASE}.nii.gz'",
            "no_reference",
        )
    folder.notices += (
        f"once segment has run again, the manifest's column {column} is scored as a rater's; to "
        f"keep it as your own, give segment --column '{column}='"
        for column in sorted(copied)
    )
    return dict(sorted(paths.items()))


def at_patterns(folder: Folder, records: Mapping[str, Record], patterns: Patterns) -> ByRater:
    """Return where each rater's reference of each case would be, whether or not it is there."""
    if isinstance(patterns, Mapping):
        named = list(patterns.items())
    else:
        named = [_named(text, number) for number, text in enumerate(patterns, 1)]
    paths: ByRater = {}
    for name, pattern in named:
        if not name.strip():
            raise ValueError(f"the rater of {pattern} needs a name")
        for rater in _raters_at(folder, pattern) if _RATER in pattern else [name]:
            if rater in paths:
                raise ValueError(f"two patterns are of the rater {rater}; name each: NAME=PATTERN")
            paths[rater] = _by_pattern(folder, records, pattern.replace(_RATER, rater))
    if len(named) == len(paths) == 1 and (pattern := named[0][1]).endswith(_SUBMITTED):
        (firsts,) = paths.values()
        if shared := [stem for stem, path in firsts.items() if _has_other_readers(Path(path))]:
            folder.notices.append(
                f"{len(shared)} case(s) have other readers' labels, which were not scored: "
                f"{some(shared)}; pass --reference '{pattern.replace(_CASE, f'{_RATER}/{_CASE}')}'"
            )
    return paths


def _has_other_readers(label: Path) -> bool:
    """Return whether the gateway keeps a different label of this case in some reader's folder."""
    own = label.read_bytes() if label.is_file() else None
    return any(o.read_bytes() != own for o in label.parent.glob(f"*/{glob.escape(label.name)}"))


def _named(text: str, number: int) -> tuple[str, str]:
    """Split NAME=PATTERN, unless the whole leads to a file, as `site=1/{case}.nii.gz` may."""
    named = _NAMED.fullmatch(text)
    return (named[1], named[2]) if named and not _fitting(text) else (str(number), text)


def _fitting(pattern: str) -> list[str]:
    """Return the paths that have any text in the place of each placeholder."""
    parts = _PLACEHOLDER.split(os.path.normpath(os.path.expanduser(pattern)))[::2]
    return glob.glob(re.sub(r"\*+", "*", "*".join(map(glob.escape, parts))))


def _raters_at(folder: Folder, pattern: str) -> list[str]:
    """Return the names that stand for `{rater}` in the path of some case's reference."""
    records = folder.all_records.values()
    known = {
        _CASE: {name for record in records for name in _names_of(record)},
        MODEL: {record.model.name for record in records},
    }
    # The longest name first, so that `p1_b_anna` is Anna's reference of `p1_b`, and not one of `p1`.
    texts = {k: "|".join(map(re.escape, sorted(v, key=len)[::-1])) for k, v in known.items()}
    texts |= {_RATER: r"[^/\\]+?", LABEL: r"[^/\\]+"}
    expression = ""
    for part in _PLACEHOLDER.split(os.path.normpath(os.path.expanduser(pattern))):
        if part in texts:
            group = part.strip("{}")
            expression += f"(?P<{group}>{text})" if (text := texts[part]) else f"(?P={group})"
            texts[part] = ""  # it must be the same wherever it comes again
        else:
            expression += re.escape(part)
    fits = map(re.compile(expression).fullmatch, filter(reference_files, _fitting(pattern)))
    if not (raters := sorted({fit["rater"] for fit in fits if fit})):
        raise ScanError(f"no case has a reference at {pattern}", "no_reference")
    return raters


def _names_of(record: Record) -> list[str]:
    """Return what may stand for `{case}`. With no manifest, that is the scan's name, not an alias."""
    name = record.case_stem if _IS_PATH.search(record.case_name) else record.case_name
    return [name] if record.case else [*scan_names(record), name]


def _by_pattern(folder: Folder, records: Mapping[str, Record], pattern: str) -> dict[str, str]:
    """Return one rater's references by stem."""
    if _CASE not in pattern and len({record.case_stem for record in records.values()}) > 1:
        raise ValueError(f"the references' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    pattern, paths = os.path.expanduser(pattern), {}
    for stem, record in records.items():
        own = pattern.replace(MODEL, record.model.name)
        *others, usual = (own.replace(_CASE, name) for name in _names_of(record))
        paths[stem] = next(filter(reference_files, others), usual)
    if not any(map(reference_files, paths.values())):
        tried = some(list(dict.fromkeys(paths.values())), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    patterns = sorted({pattern.replace(MODEL, record.model.name) for record in records.values()})
    if orphans := [file for own in patterns for file in _orphans(folder, own, paths.values())]:
        folder.notices.append(
            f"{len(orphans)} file(s) fit the pattern but no case, and are in no mean: {some(orphans)}"
        )
    return paths


def _orphans(folder: Folder, pattern: str, paths: Iterable[str]) -> list[str]:
    """Return the files that fit the pattern, and are the reference of no case, withdrawn or not."""
    of_case = pattern.split(LABEL)[0].rpartition("/")[0] if LABEL in pattern else pattern
    alike = glob.glob("*".join(map(glob.escape, of_case.split(_CASE)))) if _CASE in of_case else []
    withdrawn = [r.case_name for r in folder.records.values() if r.is_withdrawn]
    paths_taken = (*paths, *(pattern.replace(_CASE, name) for name in withdrawn))
    taken = {str(place) for path in map(Path, paths_taken) for place in (path, *path.parents)}
    return sorted(path for path in alike if str(Path(path)) not in taken)


def check_listed(folder: Folder, cases: list[StoredCase], manifests: _Manifests) -> None:
    """Raise if the manifests list none of these cases, and give notice of any new cases."""
    names = {folded(case.name) for case in cases}
    listed = [name for references in manifests.values() for name in references]
    if manifests and names.isdisjoint(map(folded, listed)):
        raise ScanError(
            f"{next(iter(manifests))} now lists none of the cases in {folder.path}; run segment "
            "with it first, which finds their results under their new names",
            "manifest",
        )
    if new := [name for name in listed if folded(name) not in names]:
        folder.notices.append(
            f"{len(new)} case(s) are new on the manifest, and count only once segment has run "
            f"again: {some(new)}"
        )
