"""One evaluation: find each case's reference, score it, and write the table and the page."""

import glob
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from monai_triton.cohort import overview
from monai_triton.cohort.evaluation.plots import render_scores
from monai_triton.cohort.evaluation.scoring import Score, Scorer
from monai_triton.cohort.evaluation.summary import LabelSummary, summarise
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, Seen
from monai_triton.cohort.record.records import Record, model_report
from monai_triton.cohort.record.scores import Scores
from monai_triton.cohort.record.table import as_cell, as_csv, as_users_cell
from monai_triton.cohort.references import Matches, same_name
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.card import CardLabel
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some

_CASE = "{case}"
_THREADS = min(4, os.cpu_count() or 1)  # each holds a case

Scored = tuple[list[Score], Seen]
Watch = Callable[[Iterable[Scored], int], Iterable[Scored]]


@dataclass(frozen=True)
class Evaluation:
    """What was written."""

    rows: list[Score]
    summaries: list[LabelSummary]
    notices: list[str]


def evaluate_folder(
    path: Path,
    pattern: str | None,
    tolerance_mm: float,
    matches: Matches,
    watch: Watch = lambda scored, _: scored,
) -> Evaluation:
    """`watch` passes on each case's scores, of so many, and may show the progress."""
    if not 0 <= tolerance_mm < math.inf:
        raise ValueError(f"the tolerance must be 0 mm or more, got {tolerance_mm}")
    Folder.read(path)  # so that no other folder is changed
    with Folder(path) as folder:
        overview.recognise(folder)
        records = dict(sorted(overview.all_records(folder).items()))
        files = {stem: MaskFiles.of(path, stem, record) for stem, record in records.items()}
        references = _references(folder, files, pattern)
        scorer = Scorer(tolerance_mm, matches, _labels(records.values(), matches))

        def score(stem: str) -> Scored:
            return scorer.score(StoredCase(path, stem, files[stem]), references.get(stem))

        pool = ThreadPoolExecutor(_THREADS)
        try:
            scored = dict(zip(records, watch(pool.map(score, records), len(records)), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        rows = [row for own, _ in scored.values() for row in own]
        summaries = summarise(rows)
        dice = {s: [r.dice for r in own if r.dice is not None] for s, (own, _) in scored.items()}
        scores = Scores(
            {stem: seen for stem, (_, seen) in scored.items()},
            {stem: min(values) for stem, values in dice.items() if values},
            {stem: os.path.abspath(own) for stem, own in references.items() if pattern},
            {label: list(texts) for label, texts in matches.items()},
            render_scores(summaries),
        )
        scores.publish(folder, _table(rows))
        overview.publish(folder, identify=is_identified(folder))
        return Evaluation(rows, summaries, folder.told())


def _references(
    folder: Folder, files: Mapping[str, MaskFiles], pattern: str | None
) -> dict[str, str]:
    """By stem. The pattern takes the stem, which is the case's name unless that could be a path."""
    if pattern is None:
        stated = {stem: StoredCase(folder.path, stem, own).reference for stem, own in files.items()}
        if not any(stated.values()):
            raise ScanError(
                f"no case in {folder.path} has a reference; give the manifest a column "
                f"`reference`, or pass --reference 'labels/{_CASE}.nii.gz'",
                "no_reference",
            )
        return {stem: path for stem, path in stated.items() if path}
    if _CASE not in pattern and len(files) > 1:
        raise ValueError(f"the references' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    pattern = os.path.expanduser(pattern)
    paths = {stem: pattern.replace(_CASE, stem) for stem in files}
    if not any(map(os.path.isfile, paths.values())):
        tried = some(list(paths.values()), 2)
        raise ScanError(f"no case has a reference at {pattern}; tried {tried}", "no_reference")
    alike = glob.glob("*".join(map(glob.escape, pattern.split(_CASE))))
    taken = set(map(os.path.normpath, paths.values()))
    if orphans := sorted(path for path in alike if os.path.normpath(path) not in taken):
        folder.notices.append(
            f"{len(orphans)} file(s) fit the pattern but no case, and are in no mean: {some(orphans)}"
        )
    return paths


def _labels(records: Iterable[Record], matches: Matches) -> list[CardLabel]:
    """Those of all the results. Refuses a match for any other."""
    reports = (report for record in records if (report := model_report(record)))
    labels: dict[str, CardLabel] = {e["name"]: e for report in reports for e in report["labels"]}
    for name in matches if labels else ():
        if not any(same_name(name, known) for known in labels):
            raise ValueError(f"the results have no label {name!r}, only {some(list(labels), 12)}")
    return list(labels.values())


def _table(rows: Sequence[Score]) -> bytes:
    lines = ([as_users_cell(row.case), *map(as_cell, astuple(row)[1:])] for row in rows)
    return as_csv([[field.name for field in fields(Score)], *lines])
