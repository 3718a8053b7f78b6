"""One evaluation: find each case's references, score it, and write the tables and the page."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_triton.cohort import edits, merged, overview
from monai_triton.cohort.evaluation import sources
from monai_triton.cohort.evaluation.files import renew, table_file
from monai_triton.cohort.evaluation.models import ScoredModel, leave_out_unrelated, models_to_score
from monai_triton.cohort.evaluation.raters import (
    RaterRow,
    between_raters,
    rater_sections,
    rater_table,
)
from monai_triton.cohort.evaluation.scoring import UNRELATED, Score, ScoredCase, Scorer
from monai_triton.cohort.evaluation.sections import Section, plot_files, render_page
from monai_triton.cohort.evaluation.summary import LabelSummary, overall
from monai_triton.cohort.record.added import adopt_table, is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import has_several_models, in_cohort
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.scores import (
    ScoredReference,
    StoredScores,
    reference_digest,
    stated_by_rater,
)
from monai_triton.cohort.steps.withdraw import withdraw_unlisted
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Matches
from monai_triton.core.summary import some
from monai_triton.counting import each_case
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.ours import HIDDEN, RATER_AGREEMENT

_LISTING = f"{HIDDEN}/evaluation-files.json"

_Panel = Mapping[str, Sequence[ScoredModel]]  # by rater, the models with their scores against it


@dataclass(frozen=True)
class Evaluation:
    """The rows that an evaluation wrote, their summaries, and its notices for the user."""

    rows: list[Score]
    between_raters: list[RaterRow]
    several: bool  # whether the folder has several models
    sections: list[Section]
    overall: list[str]
    notices: list[str]


def check_tolerance(tolerance_mm: float) -> None:
    """Raise if this is no tolerance for surface Dice."""
    if not 0 <= tolerance_mm < math.inf:
        raise ValueError(f"the tolerance must be 0 mm or more, got {tolerance_mm}")


def evaluate_folder(
    path: Path,
    patterns: sources.Patterns,
    tolerance_mm: float,
    matches: Matches,
    corrected: bool,
    accept: str | None,
    named: Sequence[str],
) -> Evaluation:
    """Score every case against every rater, for the models that are `named` or for all."""
    check_tolerance(tolerance_mm)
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
        sources.check_listed(folder, cases, manifests)
        if patterns:
            paths = sources.at_patterns(folder, records, patterns)
        else:
            paths = sources.as_stated(folder, cases, manifests)
        paths = paths if len(paths) > 1 else dict.fromkeys([""], *paths.values())
        digests = {r: {s: reference_digest(p) for s, p in own.items()} for r, own in paths.items()}
        identify = is_identified(folder)
        merged.follow(folder, identify=identify)
        models = models_to_score(records, matches, named)
        owners = {stem: model for model in models for stem in model.records}

        def score(stem: str) -> tuple[list[ScoredCase], list[RaterRow]]:
            own, case = owners[stem], StoredCase(path, files[stem])
            scorer = Scorer(
                tolerance_mm, own.matches, own.wanted, own.usual, corrected, any_scan, own.name
            )
            its = {rater: of_rater.get(stem) for rater, of_rater in paths.items()}
            if patterns and any(of_rater[stem] for of_rater in digests.values()):
                its = {r: p if digests[r][stem] else None for r, p in its.items()}  # some lack it
            aliases = {} if identify else case.record.aliases
            scored = (scorer.score(case, reference, rater) for rater, reference in its.items())
            hidden = [c._replace(rows=[_without_names(r, aliases) for r in c.rows]) for c in scored]
            return hidden, [_hidden(row, aliases) for row in between_raters(scorer, case, its)]

        panel = {rater: [replace(model, cases={}) for model in models] for rater in paths}
        between: list[RaterRow] = []
        for stem, (scored, pairs) in zip(owners, each_case("Scoring", score, owners), strict=True):
            between += pairs
            for own, case in zip(panel.values(), scored, strict=True):
                own[models.index(owners[stem])].cases[stem] = case
        texts = list(patterns.values() if isinstance(patterns, Mapping) else patterns)
        left_out: list[str] = []
        if len(models) > 1 and not any(sources.MODEL in text for text in texts):
            left_out = list(
                dict.fromkeys(n for m in panel.values() for n in leave_out_unrelated(m))
            )
            between = _once_for_each_label(between, panel)
        folder.notices += left_out
        by_stem = {
            stem: [m.cases[stem] for own in panel.values() for m in own if stem in m.cases]
            for stem in records
        }
        rows = [row for scored in by_stem.values() for case in scored for row in case.rows]
        sections, means = _summarised(panel, folder)
        sections += rater_sections(between)
        against = f"Scored against {' and '.join(texts) or 'the references of the manifest'}."
        for record in () if identify else records.values():
            against = hide(against, record.aliases)
        lines_above = [against, *(f"Note: {n}." for n in left_out), *(f"{m}." for m in means)]
        scores = _stored(files, by_stem, paths, digests, bool(patterns)).replace(
            matches={label: list(texts) for label, texts in matches.items()},
            html=render_page("evaluation/scores.html", sections, introduction=lines_above),
            corrected=corrected,
            any_scan=any_scan,
        )
        if several := has_several_models(records.values()):
            unscored = (r for stem, r in records.items() if r.report and stem not in owners)
            unrelated = {r.model.name: [e["name"] for e in r.known_labels] for r in unscored}
            for first, *others in zip(*panel.values(), strict=True):
                labels = set(first.unrelated).intersection(*(other.unrelated for other in others))
                unrelated[first.name] = sorted(labels)
            scores = scores.replace(models=sorted(set(named)), unrelated=unrelated)
        columns = list(Score("", "", rater=max(paths)).as_row(several))
        scores.publish(folder, table_file(columns, (row.as_row(several) for row in rows)))
        tables = {RATER_AGREEMENT: rater_table(between, several)} if len(paths) > 1 else {}
        renew(folder, _LISTING, tables | plot_files(sections))
        folder.notices += overview.publish(folder, identify=identify)
        return Evaluation(rows, between, several, sections, means, folder.all_notices())


def _stored(
    files: Mapping[str, MaskFiles],
    scored: Mapping[str, Sequence[ScoredCase]],
    paths: sources.ByRater,
    digests: Mapping[str, Mapping[str, str | None]],
    by_pattern: bool,
) -> StoredScores:
    """Return which masks were scored against which references, and each case's lowest Dice."""
    raters, worst, lowest_dice = {}, {}, {}
    for stem, masks in files.items():
        if by_pattern:
            stated = {rater: os.path.abspath(own[stem]) for rater, own in paths.items()}
        else:  # as the record has them, and not where they were found
            stated = stated_by_rater(masks.record, several=len(paths) > 1)
        raters[stem] = {r: ScoredReference(path, digests[r][stem]) for r, path in stated.items()}
        rows = (row for case in scored[stem] for row in case.rows)
        if dice := [(row.dice, row.rater) for row in rows if row.dice is not None]:
            lowest_dice[stem], worst[stem] = min(dice)
        elif stated:
            worst[stem] = max(stated, key=lambda rater: bool(digests[rater][stem]))
    shown = {stem: raters[stem][rater] for stem, rater in worst.items()}
    scores = StoredScores(
        seen={s: cases[0].seen if cases else files[s].identity() for s, cases in scored.items()},
        lowest_dice=lowest_dice,
        references={stem: shown[stem].path if stem in shown else None for stem in files},
        by_pattern=by_pattern,
        digests={stem: reference.digest for stem, reference in shown.items()},
    )
    return scores.replace(raters=raters, worst_rater=worst) if len(paths) > 1 else scores


def _once_for_each_label(rows: Sequence[RaterRow], panel: _Panel) -> list[RaterRow]:
    """Keep the raters' rows of the first model that has a label, if their references are of it."""
    theirs = (row for models in panel.values() for model in models for row in model.rows)
    unrelated = {(r.case, r.label, r.model, r.rater) for r in theirs if r.status == UNRELATED}
    owners: dict[str, str] = {}
    for models in panel.values():
        for model in models:
            labels = set(model.wanted) - set(model.unrelated)
            owners = dict.fromkeys(labels, model.name) | owners
    return [
        row
        for row in rows
        if owners.get(row.score.label) == row.model
        and unrelated.isdisjoint(
            (row.score.case, row.score.label, row.model, r) for r in (row.rater_a, row.rater_b)
        )
    ]


def _summarised(panel: _Panel, folder: Folder) -> tuple[list[Section], list[str]]:
    """Return each label's section, and the line of each model's mean. This adds their notices."""
    sections, means = [], []
    for rater, models in panel.items():
        absent = []
        for model in models:
            by_label = zip(*(case.rows for case in model.cases.values()), strict=True)
            unrelated = model.unrelated
            own = [LabelSummary(r[0].label, r) for r in by_label if r[0].label not in unrelated]
            sections += [summary.section() for summary in own]
            absent += [summary.label for summary in own if summary.in_no_reference]
            regions = model.usual.trained_regions if model.usual else {}
            means.append(overall(own, regions, model.name))
            folder.notices += model.usual.explanations() if model.usual else ()
        if absent:
            folder.notices.append(
                f"no reference{f' of {rater}' * bool(rater)} holds {some(absent, 8)}; if they give "
                "a label another value, or leave it out, name those to score with --match LABEL=VALUE"
            )
    return sections, [mean for mean in means if mean]


def _without_names(row: Score, aliases: Mapping[str, str]) -> Score:
    reference, problem = (text and hide(text, aliases) for text in (row.reference, row.problem))
    return replace(row, reference=reference, problem=problem)


def _hidden(row: RaterRow, aliases: Mapping[str, str]) -> RaterRow:
    problem = row.score.problem
    return (
        row._replace(score=replace(row.score, problem=hide(problem, aliases))) if problem else row
    )
