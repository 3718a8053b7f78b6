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
from monai_triton.cohort.evaluation.summary import LabelSummary, overall
from monai_triton.cohort.record.added import adopt_table, is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskIdentity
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

_Manifests = Mapping[str, References]  # by path
_Scored = tuple[list[Score], MaskIdentity]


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
    corrected: bool,
    accept: str | None,
    watch: Callable[[Iterable[_Scored], int], Iterable[_Scored]] = lambda scored, _: scored,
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
        cases = [StoredCase(path, masks) for masks in files.values()]
        _check_listed(folder, cases, manifests)
        by_pattern = None if pattern is None else _by_pattern(folder, records, pattern)
        references = by_pattern or _as_stated(folder, cases, manifests)
        digests = {stem: reference_digest(file) for stem, file in references.items()}
        identify = is_identified(folder)
        results = [Structures(record, matches) for record in records.values() if record.report]
        usual = next(iter(results), None)
        scorer = Scorer(tolerance_mm, matches, _names(results, matches), usual, corrected, any_scan)
        folder.notices += usual.explanations() if usual else ()

        def score(stem: str) -> _Scored:
            rows, seen = scorer.score(StoredCase(path, files[stem]), references.get(stem))
            aliases = {} if identify else records[stem].aliases
            return [_without_names(row, aliases) for row in rows], seen

        pool = ThreadPoolExecutor(_THREADS)
        try:
            scored = dict(zip(records, watch(pool.map(score, records), len(records)), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        rows = [row for of_case, _ in scored.values() for row in of_case]
        by_label = zip(*(of_case for of_case, _ in scored.values()), strict=True)
        summaries = [LabelSummary(of_label[0].label, of_label) for of_label in by_label]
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
        lines = ([as_users_cell(row.case), *map(as_cell, astuple(row)[1:])] for row in rows)
        scores.publish(folder, as_csv([[field.name for field in fields(Score)], *lines]))
        folder.notices += overview.publish(folder, identify=identify)
        return Evaluation(rows, summaries, mean, folder.all_notices())


def _without_names(row: Score, aliases: Mapping[str, str]) -> Score:
    reference, problem = (text and hide(text, aliases) for text in (row.reference, row.problem))
    return replace(row, reference=reference, problem=problem)


def _as_stated(folder: Folder, cases: list[StoredCase], manifests: _Manifests) -> dict[str, str]:
    """Return the references by stem. Raises if a manifest has new ones: its scans may be new too."""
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
    if not (paths := {case.stem: path for case in cases if (path := case.reference)}):
        raise ScanError(
            f"no case in {folder.path} has a reference; give the manifest a column "
            f"`reference` and run segment again, or pass --reference 'labels/{_CASE}.nii.gz'",
            "no_reference",
        )
    return paths


def _by_pattern(folder: Folder, records: Mapping[str, Record], pattern: str) -> dict[str, str]:
    """Return the references by stem. With no manifest, each is named after its scan, not an alias."""
    if _CASE not in pattern and len(records) > 1:
        raise ValueError(f"the references' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    pattern, paths = os.path.expanduser(pattern), {}
    for stem, record in records.items():
        name = record.name if _IS_PATH.search(record.case_name) else record.case_name
        after_scan = () if record.case else (pattern.replace(_CASE, n) for n in scan_names(record))
        paths[stem] = next(filter(reference_files, after_scan), pattern.replace(_CASE, name))
    if not any(map(reference_files, paths.values())):
        tried = some(list(paths.values()), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    if orphans := _orphans(folder, pattern, paths.values()):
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


def _check_listed(folder: Folder, cases: list[StoredCase], manifests: _Manifests) -> None:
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


def _names(results: Sequence[Structures], matches: Matches) -> list[str]:
    """Return the names to score: all the results' structures, or those that `matches` names."""
    names = list(dict.fromkeys(name for structures in results for name in structures.names))
    wanted = [typed for typed in matches if any(same_name(typed, name) for name in names)]
    for typed in matches if names else ():
        if typed not in wanted and not same_name(typed, IGNORE):
            raise ValueError(f"the results have no label {typed!r}, only {some(names, 12)}")
    return [n for n in names if not wanted or any(same_name(n, typed) for typed in wanted)]
