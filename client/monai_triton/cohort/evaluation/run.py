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
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.records import in_cohort
from monai_triton.cohort.record.scores import StoredScores, reference_digest
from monai_triton.cohort.record.table import as_cell, as_csv, as_users_cell
from monai_triton.cohort.references import IGNORE, Matches, same_name
from monai_triton.cohort.steps.withdraw import References, withdraw_unlisted
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.channels import FIRST
from monai_triton.finding.names import hide
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.files import folded

_CASE = "{case}"
_IS_PATH = re.compile(r"[/\\]|^\.+$")
_THREADS = min(4, os.cpu_count() or 1)  # each holds a case

Scored = tuple[list[Score], MaskIdentity]
Watch = Callable[[Iterable[Scored], int], Iterable[Scored]]


@dataclass(frozen=True)
class Evaluation:
    """What was written."""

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
    """`watch` passes on each case's scores, of so many, and may show the progress."""
    if not 0 <= tolerance_mm < math.inf:
        raise ValueError(f"the tolerance must be 0 mm or more, got {tolerance_mm}")
    if not (any_scan := accept == "other_scan") and accept:
        raise ValueError(f"evaluate can accept only other_scan, got {accept!r}")
    Folder.read(path)  # so that no other folder is changed
    with Folder(path) as folder:
        overview.recognise(folder)
        edits.take_edits(folder)
        manifests = withdraw_unlisted(folder)
        records = dict(sorted(in_cohort(folder.all_records).items()))
        files = {stem: folder.masks(stem) for stem in records}
        references = _references(folder, files, pattern, manifests)
        digests = {stem: reference_digest(own) for stem, own in references.items()}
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
        rows = [row for own, _ in scored.values() for row in own]
        summaries = summarise(rows)
        if absent := [summary.label for summary in summaries if summary.in_no_reference]:
            folder.notices.append(
                f"no reference holds {some(absent, 8)}; if they give a label another value, or "
                "leave it out, name those to score with --match LABEL=VALUE"
            )
        dice = {s: [r.dice for r in own if r.dice is not None] for s, (own, _) in scored.items()}
        mean = overall(summaries, [r["name"] for r in usual.trained_regions] if usual else ())
        against = f"Scored against {pattern or 'the references of the manifest'}."
        for record in () if identify else records.values():
            against = hide(against, record.aliases)
        scores = StoredScores(
            path,
            {stem: seen for stem, (_, seen) in scored.items()},
            {stem: min(values) for stem, values in dice.items() if values},
            {
                stem: os.path.abspath(references[stem]) if pattern else record.stated_reference
                for stem, record in records.items()
            },
            bool(pattern),
            {label: list(texts) for label, texts in matches.items()},
            render_scores(summaries, [against, *[f"{mean}."] * bool(mean)]),
            digests,
            corrected,
            any_scan,
        )
        scores.publish(folder, _table(rows))
        overview.publish(folder, identify=identify)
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
    """By stem."""
    cases = {stem: StoredCase(folder.path, own) for stem, own in files.items()}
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
    paths = {
        s: pattern.replace(_CASE, s if _IS_PATH.search(c.name) else c.name)
        for s, c in cases.items()
    }
    for stem, case in cases.items():  # a reference is called after its scan, and has no alias
        name = case.record.plain_name or stem
        # Earlier releases left nnU-Net's suffix in a case's name.
        plain = (pattern.replace(_CASE, own) for own in (name, name.removesuffix(FIRST)))
        if not case.record.case:
            paths[stem] = next(filter(reference_files, plain), paths[stem])
    if not any(map(reference_files, paths.values())):
        tried = some(list(paths.values()), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    if orphans := _orphans(folder, pattern, paths.values()):
        folder.notices.append(
            f"{len(orphans)} file(s) fit the pattern but no case, and are in no mean: {some(orphans)}"
        )
    return paths


def _orphans(folder: Folder, pattern: str, paths: Iterable[str]) -> list[str]:
    """The files that fit the pattern, and are the reference of no case, withdrawn or not."""
    of_case = pattern.split(LABEL)[0].rpartition("/")[0] if LABEL in pattern else pattern
    alike = glob.glob("*".join(map(glob.escape, of_case.split(_CASE)))) if _CASE in of_case else []
    withdrawn = [r.case_name for s, r in folder.records.items() if r.is_withdrawn]
    paths_taken = (*paths, *(pattern.replace(_CASE, name) for name in withdrawn))
    taken = {str(place) for own in paths_taken for place in (Path(own), *Path(own).parents)}
    return sorted(path for path in alike if str(Path(path)) not in taken)


def _check_listed(
    folder: Folder, cases: Iterable[StoredCase], manifests: Mapping[str, References]
) -> None:
    """Raises if the manifests list none of these cases, and names those that they have gained."""
    names = {folded(case.name) for case in cases}
    if manifests and names.isdisjoint(folded(n) for listed in manifests.values() for n in listed):
        raise ScanError(
            f"{next(iter(manifests))} now lists none of the cases in {folder.path}; run segment "
            "with it first, which finds their results under their new names",
            "manifest",
        )
    if new := [
        name for listed in manifests.values() for name in listed if folded(name) not in names
    ]:
        folder.notices.append(
            f"{len(new)} case(s) are new on the manifest, and count only once segment has run "
            f"again: {some(new)}"
        )


def _check_stated(cases: Iterable[StoredCase], manifests: Mapping[str, References]) -> None:
    """Only `segment` takes up another reference, since the case's scan may have changed with it."""
    other = []
    for case in cases:
        now = (
            manifests.get(case.relocated(stated.manifest), {})
            if (stated := case.record.case)
            else {}
        )
        if now.get(case.name, case.reference) not in (
            case.reference,
            case.record.stated_reference,
        ):
            other.append(case.name)
    if other:
        raise ScanError(
            f"the manifest now has other references for {some(other)}; run segment again first, "
            "which sends no scan that has its result",
            "manifest",
        )


def _names(results: Sequence[Structures], matches: Matches) -> list[str]:
    """Of the structures of all the results, or of those that `matches` names."""
    names = list(dict.fromkeys(name for structures in results for name in structures.names))
    wanted = [typed for typed in matches if any(same_name(typed, name) for name in names)]
    for typed in matches if names else ():
        if typed not in wanted and not same_name(typed, IGNORE):
            raise ValueError(f"the results have no label {typed!r}, only {some(names, 12)}")
    return [n for n in names if not wanted or any(same_name(n, typed) for typed in wanted)]


def _table(rows: Sequence[Score]) -> bytes:
    lines = ([as_users_cell(row.case), *map(as_cell, astuple(row)[1:])] for row in rows)
    return as_csv([[field.name for field in fields(Score)], *lines])
