"""Sets A's scores beside B's, where both are of today's masks and against the same reference."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from monai_triton.cohort.comparing.agreement import ComparedCase
from monai_triton.cohort.comparing.evaluated import (
    DICE,
    SCORES,
    SURFACE_DICE,
    Evaluated,
    StoredRow,
    Values,
)
from monai_triton.cohort.comparing.sides import (
    ComparedModel,
    LabelMatches,
    ModelPair,
    Unpaired,
    pair_labels,
)
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.structures import Structures
from monai_triton.core.summary import some

OVERALL = "overall"  # in the place of a label, for each case's mean over its labels
LEFT_OUT = {
    "outdated": "whose scores are older than their masks or references; run evaluate again",
    "other_reference": "scored against other references in A than in B",
    "other_match": "scored against other parts of the reference in A than in B; see --match",
}
_NONE: Values = (None,) * len(SCORES)
_NOT_SCORED = StoredRow(_NONE, "not_scored", None, False)
_ROUNDING = 1e-4  # of a volume in a table, and of a voxel's size in a converted copy


class ScorePair(NamedTuple):
    """A row of paired_scores.csv. One that is `left_out` has no values."""

    case: str
    case_b: str
    a: Values = _NONE
    b: Values = _NONE
    status_a: str | None = None
    status_b: str | None = None
    left_out: str | None = None  # a key of `LEFT_OUT`


class ScoreGroup(NamedTuple):
    """The cases' scores for one label, or `OVERALL`, against one rater."""

    label: str
    label_b: str
    rater: str
    rows: list[ScorePair]
    is_overall: bool = False
    lone: int = 0  # for `OVERALL`, how many of the cases' labels have a Dice on one side only


@dataclass
class PairedScores:
    """Two models' scores, with all that could not be set side by side."""

    groups: list[ScoreGroup] = field(default_factory=list)
    unpaired: list[Unpaired] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def pair_scores(
    a: Evaluated,
    b: Evaluated,
    models: ModelPair,
    cases: Sequence[ComparedCase],
    matches: LabelMatches,
) -> PairedScores:
    """Return the scores of the labels and the raters that both evaluations have."""
    paired = PairedScores()
    raters = _pair_raters(a, b, cases)
    for at, own in enumerate((a, b)):
        for rater in sorted(set(own.raters) - {pair[at] for pair in raters} - {""}):
            reason = "the other folder was not scored against these references"
            paired.unpaired.append(Unpaired(own.side.letter, "rater", rater, reason))
    if not raters:
        paired.problems.append("no score is compared: A and B were scored against other raters")
    elif a.tolerance_mm != b.tolerance_mm:
        paired.problems.append(
            f"surface Dice is not compared: A was scored at {a.tolerance_mm:g} mm, and B at "
            f"{b.tolerance_mm:g} mm; run evaluate with one --tolerance-mm"
        )
    holding = [a.holds_for(case.a) and b.holds_for(case.b) for case in cases]
    for rater_a, rater_b in raters:
        first = _Scored(a, models.a, rater_a, [case.a for case in cases])
        second = _Scored(b, models.b, rater_b, [case.b for case in cases])
        labels = pair_labels(first.labels, second.labels, matches)
        names = [pair.names for pair in labels if len(pair.a) == len(pair.b) == 1]
        for at, scored in enumerate((first, second)):
            unshared = set(scored.model.labels).difference(*(pair[at] for pair in models.labels))
            paired.unpaired += scored.unpaired({pair[at] for pair in names} | unshared)
        rater = rater_a or rater_b
        groups = [ScoreGroup(*n, rater, list(_rows(first, second, *n, holding))) for n in names]
        regions = first.structures.trained_regions  # as `evaluate` and nnU-Net take the mean
        averaged = [group for group in groups if group.label in regions] or groups
        paired.groups += [_overall(averaged), *groups] if len(averaged) > 1 else groups
    for reason, words in LEFT_OUT.items():
        rows = (row for group in paired.groups for row in group.rows)
        if left := list(dict.fromkeys(row.case for row in rows if row.left_out == reason)):
            paired.problems.append(
                f"the scores of {some(left)} are not compared: {len(left)} case(s) {words}"
            )
    return paired


def _pair_raters(
    a: Evaluated, b: Evaluated, cases: Sequence[ComparedCase]
) -> list[tuple[str, str]]:
    """Pair the raters of one name, and then any others whose files are the same."""
    same: Counter[tuple[str, str]] = Counter()
    for case in cases:
        for x in a.raters:
            if digest := a.digest(case.a, x):
                same.update((x, y) for y in b.raters if b.digest(case.b, y) == digest)
    pairs = [(rater, rater) for rater in a.raters if rater in b.raters]
    for (x, y), _ in same.most_common():
        if not any(x == first or y == second for first, second in pairs):
            pairs.append((x, y))
    return pairs


class _Scored:
    """One model's scores against one rater, for the paired cases in their order."""

    def __init__(
        self, evaluated: Evaluated, model: ComparedModel, rater: str, records: Sequence[Record]
    ) -> None:
        self.evaluated, self.model, self.rater, self.records = evaluated, model, rater, records
        result = next(record for record in model.records.values() if record.report)
        self.structures = Structures(result, evaluated.stored.matches)
        unrelated = evaluated.stored.unrelated.get(model.name, ())
        names = dict.fromkeys((*self.structures.users_regions, *model.labels))
        self.labels = [n for n in names if n not in unrelated and any(self.rows(n))]

    def rows(self, label: str) -> Iterator[StoredRow | None]:
        return (self.evaluated.row(record, self.rater, label) for record in self.records)

    def unpaired(self, but: set[str]) -> Iterator[Unpaired]:
        letter = self.model.side.letter
        reason = "the other folder has no scores of this label"
        for label in (label for label in self.labels if label not in but):
            yield Unpaired(letter, "score", label, reason, self.model.name)


def _rows(
    a: _Scored, b: _Scored, label_a: str, label_b: str, holding: Sequence[bool]
) -> Iterator[ScorePair]:
    first, second = a.evaluated, b.evaluated
    read_alike = first.readings(a.structures, label_a) & second.readings(b.structures, label_b)
    ignore_alike = first.ignored == second.ignored

    def values(row: StoredRow) -> Values:
        if first.tolerance_mm == second.tolerance_mm:
            return row.values
        return (*row.values[:SURFACE_DICE], None, *row.values[SURFACE_DICE + 1 :])

    each = zip(a.records, b.records, a.rows(label_a), b.rows(label_b), holding, strict=True)
    for record_a, record_b, row_a, row_b, holds in each:
        x, y = row_a or _NOT_SCORED, row_b or _NOT_SCORED
        names = first.side.name_of(record_a), second.side.name_of(record_b)
        digests = {first.digest(record_a, a.rater), second.digest(record_b, b.rater)} - {None}
        partly = x.partly_annotated or y.partly_annotated
        if not holds:
            yield ScorePair(*names, left_out="outdated")
        elif len(digests) > 1:
            yield ScorePair(*names, left_out="other_reference")
        elif digests and not (read_alike and _same_volume(x, y) and (ignore_alike or not partly)):
            yield ScorePair(*names, left_out="other_match")
        else:
            yield ScorePair(*names, values(x), values(y), x.status, y.status)


def _same_volume(a: StoredRow, b: StoredRow) -> bool:
    """Return False if the two found other voxels in one reference, as two numberings would."""
    if a.reference_ml is None or b.reference_ml is None:
        return True
    return math.isclose(a.reference_ml, b.reference_ml, rel_tol=_ROUNDING, abs_tol=2 * _ROUNDING)


def _overall(groups: Sequence[ScoreGroup]) -> ScoreGroup:
    """Average each case's labels first, since the labels of one scan are not independent."""
    rows, lone = [], 0
    for own in zip(*(group.rows for group in groups), strict=True):
        a, b = zip(
            *(_means([(r.a[at], r.b[at]) for r in own]) for at in range(len(SCORES))), strict=True
        )
        left_out = own[0].left_out if all(row.left_out for row in own) else None
        rows.append(ScorePair(own[0].case, own[0].case_b, a, b, left_out=left_out))
        lone += sum((row.a[DICE] is None) != (row.b[DICE] is None) for row in own)
    return ScoreGroup(OVERALL, OVERALL, groups[0].rater, rows, is_overall=True, lone=lone)


def _means(pairs: list[tuple[float | None, float | None]]) -> tuple[float | None, float | None]:
    """Return A's and B's mean over the same labels, or else the mean of the only side with values."""
    both = [pair for pair in pairs if None not in pair]
    telling = [pair for pair in both if pair != (math.inf, math.inf)]  # both missed those
    sides = zip(*(telling or both or pairs), strict=True)
    a, b = ([value for value in side if value is not None] for side in sides)
    if a and b and not both:
        return None, None
    return round(fmean(a), 6) if a else None, round(fmean(b), 6) if b else None
