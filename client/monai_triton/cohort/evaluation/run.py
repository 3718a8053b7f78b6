"""One evaluation: find each case's reference, score it, and write the table and the page."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

from monai_triton.cohort import edits, overview
from monai_triton.cohort.evaluation.plots import render_scores
from monai_triton.cohort.evaluation.scoring import Score, Scorer
from monai_triton.cohort.evaluation.summary import LabelSummary, overall, summarise
from monai_triton.cohort.record.added import adopt_table, is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.records import Record, in_cohort
from monai_triton.cohort.record.scores import StoredScores, reference_digest
from monai_triton.cohort.record.table import as_cell, as_csv, as_users_cell
from monai_triton.cohort.record.upgrade import scan_names
from monai_triton.cohort.steps.withdraw import References, withdraw_unlisted
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import IGNORE, Matches, Structures
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.names import hide
from monai_triton.formats.drawn.matching import same_name
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.files import folded

_CASE = "{case}"
_IS_PATH = re.compile(r"[/\\]|^\.+$")
_THREADS = min(4, os.cpu_count() or 1)  # each holds a case

Scored = tuple[list[Score], MaskIdentity]
Watch = Callable[[Iterable[Scored], int], Iterable[Scored]]


@dataclass(frozen=True)
class Evaluation:
    """The rows that an evaluation wrote, their summaries, and its notices for the user."""

    rows: list[Score]
    summaries: list[LabelSummary]
    overall: str | None
    notices: list[str]


def evaluate_folder(
    path: Path,
    pattern: str | None,
    tolerance_mm: float,
    matches: Matches,
    watch: Watch = lambda scored, _: scored,
    *,
    corrected: bool = False,
    accept: str | None = None,
) -> Evaluation:
    """Score every case. `watch` gets the cases' scores and their number, and yields the scores."""
    if not 0 <= tolerance_mm < math.inf:
        raise ValueError(f"the tolerance must be 0 mm or more, got {tolerance_mm}")
    if not (any_scan := accept == "other_scan") and accept:
        raise ValueError(f"evaluate can accept only other_scan, got {accept!r}")
    Folder.read(path)  # so that no other folder is changed
    with Folder(path) as folder:
        adopt_table(folder)
        edits.take_edits(folder)
        manifests = withdraw_unlisted(folder)
        records = dict(sorted(in_cohort(folder.all_records).items()))
        files = {stem: folder.masks(stem) for stem in records}
        references = _references(folder, files, pattern, manifests)
        digests = {stem: reference_digest(file) for stem, file in references.items()}
        identify = is_identified(folder)
        results = [Structures(record, matches) for record in records.values() if record.report]
        usual = next(iter(results), None)
        scorer = Scorer(tolerance_mm, matches, _names(results, matches), usual, corrected, any_scan)
        folder.notices += usual.explanations() if usual else ()

        def score(stem: str) -> Scored:
            rows, seen = scorer.score(StoredCase(path, files[stem]), references.get(stem))
            aliases = {} if identify else records[stem].aliases
            return [_without_names(row, aliases) for row in rows], seen

        pool = ThreadPoolExecutor(_THREADS)
        try:
            scored = dict(zip(records, watch(pool.map(score, records), len(records)), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        rows = [row for of_case, _ in scored.values() for row in of_case]
        summaries = summarise(rows)
        if absent := [summary.label for summary in summaries if summary.in_no_reference]:
            folder.notices.append(
                f"no reference holds {some(absent, 8)}; if they give a label another value, or "
                "leave it out, name those to score with --match LABEL=VALUE"
            )
        dice = {s: [r.dice for r in scored[s][0] if r.dice is not None] for s in scored}
        mean = overall(summaries, usual.trained_regions if usual else ())
        against = f"Scored against {pattern or 'the references of the manifest'}."
        for record in () if identify else records.values():
            against = hide(against, record.aliases)
        stated = {stem: record.stated_reference for stem, record in records.items()}
        scores = StoredScores(
            seen={stem: seen for stem, (_, seen) in scored.items()},
            lowest_dice={stem: min(values) for stem, values in dice.items() if values},
            references={s: os.path.abspath(references[s]) for s in records} if pattern else stated,
            by_pattern=bool(pattern),
            matches={label: list(texts) for label, texts in matches.items()},
            html=render_scores(summaries, [against, *[f"{mean}."] * bool(mean)]),
            digests=digests,
            corrected=corrected,
            any_scan=any_scan,
        )
        scores.publish(folder, _table(rows))
        folder.notices += overview.publish(folder, identify=identify)
        return Evaluation(rows, summaries, mean, folder.all_notices())


def _without_names(row: Score, aliases: Mapping[str, str]) -> Score:
    reference, problem = (text and hide(text, aliases) for text in (row.reference, row.problem))
    return replace(row, reference=reference, problem=problem)


def _references(
    folder: Folder,
    files: Mapping[str, MaskFiles],
    pattern: str | None,
    manifests: Mapping[str, References],
) -> dict[str, str]:
    """Return the path of each case's reference by stem, from the pattern or else the manifest."""
    cases = {stem: StoredCase(folder.path, masks) for stem, masks in files.items()}
    _check_listed(folder, cases.values(), manifests)
    if pattern is None:
        _check_stated(cases.values(), manifests)
        stated = {stem: case.reference for stem, case in cases.items()}
        if not any(stated.values()):
            raise ScanError(
                f"no case in {folder.path} has a reference; give the manifest a column "
                f"`reference` and run segment again, or pass --reference 'labels/{_CASE}.nii.gz'",
                "no_reference",
            )
        return {stem: path for stem, path in stated.items() if path}
    if _CASE not in pattern and len(files) > 1:
        raise ValueError(f"the references' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    pattern = os.path.expanduser(pattern)
    paths = {stem: _by_pattern(pattern, case.record) for stem, case in cases.items()}
    if not any(map(reference_files, paths.values())):
        tried = some(list(paths.values()), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    if orphans := _orphans(folder, pattern, paths.values()):
        folder.notices.append(
            f"{len(orphans)} file(s) fit the pattern but no case, and are in no mean: {some(orphans)}"
        )
    return paths


def _by_pattern(pattern: str, record: Record) -> str:
    """Return a case's reference. Without a manifest it is named after the scan, with no alias."""
    name = record.name if _IS_PATH.search(record.case_name) else record.case_name
    after_scan = () if record.case else (pattern.replace(_CASE, n) for n in scan_names(record))
    return next(filter(reference_files, after_scan), pattern.replace(_CASE, name))


def _orphans(folder: Folder, pattern: str, paths: Iterable[str]) -> list[str]:
    """Return the files that fit the pattern, and are the reference of no case, withdrawn or not."""
    of_case = pattern.split(LABEL)[0].rpartition("/")[0] if LABEL in pattern else pattern
    alike = glob.glob("*".join(map(glob.escape, of_case.split(_CASE)))) if _CASE in of_case else []
    withdrawn = [r.case_name for r in folder.records.values() if r.is_withdrawn]
    paths_taken = (*paths, *(pattern.replace(_CASE, name) for name in withdrawn))
    taken = {str(place) for path in map(Path, paths_taken) for place in (path, *path.parents)}
    return sorted(path for path in alike if str(Path(path)) not in taken)


def _check_listed(
    folder: Folder, cases: Iterable[StoredCase], manifests: Mapping[str, References]
) -> None:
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


def _check_stated(cases: Iterable[StoredCase], manifests: Mapping[str, References]) -> None:
    """Raise if a manifest has new references. The scans may be new too, so `segment` must run."""
    other = []
    for case in cases:
        stated = case.record.case
        now = manifests.get(case.relocated(stated.manifest), {}) if stated else {}
        if stated and now.get(case.name, case.reference) not in (case.reference, stated.reference):
            other.append(case.name)
    if other:
        raise ScanError(
            f"the manifest now has other references for {some(other)}; run segment again first, "
            "which sends no scan that has its result",
            "manifest",
        )


def _names(results: Sequence[Structures], matches: Matches) -> list[str]:
    """Return the names to score: all the results' structures, or those that `matches` names."""
    names = list(dict.fromkeys(name for structures in results for name in structures.names))
    wanted = [typed for typed in matches if any(same_name(typed, name) for name in names)]
    for typed in matches if names else ():
        if typed not in wanted and not same_name(typed, IGNORE):
            raise ValueError(f"the results have no label {typed!r}, only {some(names, 12)}")
    return [n for n in names if not wanted or any(same_name(n, typed) for typed in wanted)]


def _table(rows: Sequence[Score]) -> bytes:
    lines = ([as_users_cell(row.case), *map(as_cell, astuple(row)[1:])] for row in rows)
    return as_csv([[field.name for field in fields(Score)], *lines])
