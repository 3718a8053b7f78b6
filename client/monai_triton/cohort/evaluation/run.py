"""One evaluation: find each case's reference, score it, and write the table and the page."""

import glob
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from monai_triton.allowance import usable_cores
from monai_triton.cohort import edits, merged, overview
from monai_triton.cohort.evaluation.models import ScoredModel, leave_out_unrelated, models_to_score
from monai_triton.cohort.evaluation.plots import render_scores
from monai_triton.cohort.evaluation.scoring import Score, ScoredCase, Scorer
from monai_triton.cohort.evaluation.summary import LabelSummary, overall
from monai_triton.cohort.record.added import adopt_table, is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record, has_several_models, in_cohort
from monai_triton.cohort.record.scores import StoredScores, reference_digest
from monai_triton.cohort.record.table import as_cell, as_csv, as_users_cell
from monai_triton.cohort.record.upgrade import scan_names
from monai_triton.cohort.steps.withdraw import References, withdraw_unlisted
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Matches
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.counting import counted
from monai_triton.finding.names import hide
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.files import folded

_CASE, _MODEL = "{case}", "{model}"
_IS_PATH = re.compile(r"[/\\]|^\.+$")
_THREADS = min(4, usable_cores())  # each holds a case

_Manifests = Mapping[str, References]  # by path


@dataclass(frozen=True)
class Evaluation:
    """The rows that an evaluation wrote, their summaries, and its notices for the user."""

    rows: list[Score]
    several: bool  # whether the folder has several models
    summaries: list[LabelSummary]
    overall: list[str]
    notices: list[str]


def evaluate_folder(
    path: Path,
    pattern: str | None,
    tolerance_mm: float,
    matches: Matches,
    corrected: bool,
    accept: str | None,
    named: Sequence[str],
) -> Evaluation:
    """Score every case, for the models that are `named` or for all."""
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
        merged.follow(folder, identify=identify)
        models = models_to_score(records, matches, named)
        owners = {stem: model for model in models for stem in model.records}

        def score(stem: str) -> ScoredCase:
            own = owners[stem]
            scorer = Scorer(
                tolerance_mm, own.matches, own.wanted, own.usual, corrected, any_scan, own.name
            )
            case = scorer.score(StoredCase(path, files[stem]), references.get(stem))
            aliases = {} if identify else records[stem].aliases
            return case._replace(rows=[_without_names(row, aliases) for row in case.rows])

        pool = ThreadPoolExecutor(_THREADS)
        try:
            scoring = counted("Scoring", pool.map(score, owners), len(owners))
            for stem, case in zip(owners, scoring, strict=True):
                owners[stem].cases[stem] = case
        finally:
            pool.shutdown(cancel_futures=True)
        shared = len(models) > 1 and _MODEL not in (pattern or "")
        folder.notices += (left_out := leave_out_unrelated(models) if shared else [])
        scored = {stem: case for model in models for stem, case in model.cases.items()}
        rows = [row for stem in records if stem in scored for row in scored[stem].rows]
        summaries, means = _summarised(models, folder)
        dice = {s: [r.dice for r in scored[s].rows if r.dice is not None] for s in scored}
        against = f"Scored against {pattern or 'the references of the manifest'}."
        for record in () if identify else records.values():
            against = hide(against, record.aliases)
        lines_above = [*(f"Note: {notice}" for notice in left_out), *means]
        stated = {stem: record.stated_reference for stem, record in records.items()}
        scores = StoredScores(
            seen={s: scored[s].seen if s in scored else files[s].identity() for s in records},
            lowest_dice={stem: min(values) for stem, values in dice.items() if values},
            references={s: os.path.abspath(references[s]) for s in records} if pattern else stated,
            by_pattern=bool(pattern),
            matches={label: list(texts) for label, texts in matches.items()},
            html=render_scores(summaries, [against, *(f"{line}." for line in lines_above)]),
            digests=digests,
            corrected=corrected,
            any_scan=any_scan,
        )
        if several := has_several_models(records.values()):
            unscored = (r for stem, r in records.items() if r.report and stem not in owners)
            unrelated = {r.model.name: [e["name"] for e in r.known_labels] for r in unscored}
            unrelated |= {model.name: model.unrelated for model in models}
            scores = scores.replace(models=sorted(set(named)), unrelated=unrelated)
        cells = (list(row.as_row(several).values()) for row in rows)
        lines = ([as_users_cell(case), *map(as_cell, rest)] for case, *rest in cells)
        scores.publish(folder, as_csv([Score("", "").as_row(several), *lines]))
        folder.notices += overview.publish(folder, identify=identify)
        return Evaluation(rows, several, summaries, means, folder.all_notices())


def _summarised(
    models: Sequence[ScoredModel], folder: Folder
) -> tuple[list[LabelSummary], list[str]]:
    """Return each label's summary, and the line of each model's mean. This adds their notices."""
    summaries: list[LabelSummary] = []
    means = []
    for model in models:
        by_label = zip(*(case.rows for case in model.cases.values()), strict=True)
        own = [LabelSummary(rows[0].label, rows) for rows in by_label]
        unrelated = model.unrelated
        summaries += (own := [summary for summary in own if summary.label not in unrelated])
        regions = model.usual.trained_regions if model.usual else {}
        means.append(overall(own, regions, model.name))
        folder.notices += model.usual.explanations() if model.usual else ()
    if absent := [summary.label for summary in summaries if summary.in_no_reference]:
        folder.notices.append(
            f"no reference holds {some(absent, 8)}; if they give a label another value, or "
            "leave it out, name those to score with --match LABEL=VALUE"
        )
    return summaries, [mean for mean in means if mean]


def _without_names(row: Score, aliases: Mapping[str, str]) -> Score:
    reference, problem = (text and hide(text, aliases) for text in (row.reference, row.problem))
    return replace(row, reference=reference, problem=problem)


def _as_stated(folder: Folder, cases: list[StoredCase], manifests: _Manifests) -> dict[str, str]:
    """Return the references by stem. Raises if a manifest has new ones: its scans may be new too."""
    other = []
    for case in cases:
        stated = case.record.case
        now = manifests.get(case.relocated(stated.manifest), {}) if stated else {}
        if stated and now.get(case.name) not in (
            None,
            case.references,
            case.record.stated_references,
        ):
            other.append(case.name)
    if other:
        raise ScanError(
            f"the manifest now has other references for {some(list(dict.fromkeys(other)))}; run segment again first, "
            "which sends no scan that has its result",
            "manifest",
        )
    if not (paths := {case.stem: path for case in cases if (path := case.references.get(""))}):
        raise ScanError(
            f"no case in {folder.path} has a reference; give the manifest a column "
            f"`reference` and run segment again, or pass --reference 'labels/{_CASE}.nii.gz'",
            "no_reference",
        )
    return paths


def _by_pattern(folder: Folder, records: Mapping[str, Record], pattern: str) -> dict[str, str]:
    """Return the references by stem. With no manifest, each is named after its scan, not an alias."""
    if _CASE not in pattern and len({record.case_stem for record in records.values()}) > 1:
        raise ValueError(f"the references' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    pattern, paths = os.path.expanduser(pattern), {}
    for stem, record in records.items():
        name = record.case_stem if _IS_PATH.search(record.case_name) else record.case_name
        own = pattern.replace(_MODEL, record.model.name)
        after_scan = () if record.case else (own.replace(_CASE, n) for n in scan_names(record))
        paths[stem] = next(filter(reference_files, after_scan), own.replace(_CASE, name))
    if not any(map(reference_files, paths.values())):
        tried = some(list(dict.fromkeys(paths.values())), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    patterns = sorted({pattern.replace(_MODEL, record.model.name) for record in records.values()})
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
