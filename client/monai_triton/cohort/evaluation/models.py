"""Which of several models the references and `--match` speak of. The others get no scores."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from monai_triton.cohort.evaluation.scoring import ABSENT, HELD, UNRELATED, Score, ScoredCase
from monai_triton.cohort.record.grouping import by_model
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.structures import IGNORE, Matches, Structures
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import name_key, place_of, same_name

# These say something of a model only if the references are of its labels.
_OF_ITS_LABELS = (*HELD, ABSENT, "reference_empty", "no_mask", "labels_unmatched", "not_segmented")
_LEAST_FIT = 0.5  # a mean Dice. Another structure with the same value may well overlap by less


@dataclass(eq=False)
class ScoredModel:
    """One model's records, and then their scores. Its name is "" if a case has only one record."""

    name: str
    records: Mapping[str, Record]
    matches: Matches
    cases: dict[str, ScoredCase] = field(default_factory=dict)  # by stem

    @cached_property
    def results(self) -> list[Structures]:
        """The structures of each of its results."""
        return [Structures(r, self.matches) for r in self.records.values() if r.report]

    @property
    def usual(self) -> Structures | None:
        """The structures of any result, which stand in where a case has no result."""
        return next(iter(self.results), None)

    @cached_property
    def names(self) -> list[str]:
        """All that its results have to score."""
        return list(dict.fromkeys(name for structures in self.results for name in structures.names))

    @cached_property
    def wanted(self) -> list[str]:
        """The names to score: all, or those that `--match` names."""
        return [n for n in self.names if any(same_name(n, t) for t in self.matches)] or self.names

    @property
    def rows(self) -> list[Score]:
        """The rows of all its cases."""
        return [row for case in self.cases.values() for row in case.rows]

    @property
    def unrelated(self) -> list[str]:
        """The labels that no case was scored for, since the references are of other models'."""
        scored = {row.label for row in self.rows if row.dice is not None}
        return sorted({row.label for row in self.rows if row.status == UNRELATED} - scored)

    def leave_out(self, cases: Container[str] | None = None, but: Container[str] = ()) -> None:
        """Take the scores and the problems from the rows of these cases or of all, `but` some labels."""

        def left(row: Score) -> Score:
            stays = row.label in but or (cases is not None and row.case not in cases)
            if stays or row.status not in _OF_ITS_LABELS:
                return row
            blank = Score(row.case, row.label, status=UNRELATED, tolerance_mm=row.tolerance_mm)
            return replace(
                blank, edited=row.edited, reference=row.reference, model=row.model, rater=row.rater
            )

        self.cases = {s: c._replace(rows=[*map(left, c.rows)]) for s, c in self.cases.items()}


def models_to_score(
    records: Mapping[str, Record], matches: Matches, named: Sequence[str]
) -> list[ScoredModel]:
    """Return the models that are `named`, or all. With `matches`, only those that have its labels."""
    groups = by_model(records) or {"": {}}
    held = sorted({record.model.name for record in records.values()} - {""})
    for name in (name for name in named if name not in held):
        raise ValueError(f"the results are not of {name}, but of {some(held, 12)}")
    models = [
        ScoredModel(n, own, matches) for n, own in groups.items() if not (named and n) or n in named
    ]
    names = list(dict.fromkeys(name for model in models for name in model.names))
    users: dict[str, list[ScoredModel]] = {}
    for typed in (typed for typed in matches if names and not same_name(typed, IGNORE)):
        having = [m for m in models if any(same_name(typed, name) for name in m.names)]
        own = [m for m in having if m.usual and typed not in m.usual.users_regions]
        if not having:
            raise ValueError(f"the results have no label {typed!r}, only {some(names, 12)}")
        if not own and len(having) > 1:
            raise ValueError(f"say with --model whose values make up {typed!r}")
        users[typed] = own or having
    for index, model in enumerate(models):
        its = {t: texts for t, texts in matches.items() if model in users.get(t, [model])}
        models[index] = replace(model, matches=its)
    return [model for model in models if not users or model.matches.keys() & users.keys()]


def leave_out_unrelated(models: Sequence[ScoredModel]) -> list[str]:
    """Take the scores from the models that the references are not of, and return the notices."""
    notices = _by_one_numbering(models)
    related = [model for model in models if any(row.status in HELD for row in model.rows)]
    for model in (model for model in models if related and model not in related):
        model.leave_out()
        notices.append(f"no reference holds a label of {model.name}, so that model is not scored")
    return notices


def _by_one_numbering(models: Sequence[ScoredModel]) -> list[str]:
    """Take maps without names to number their labels as the model does that they fit best.

    Another model is scored only for the labels to which it gives the same name and value.
    """
    cases = (c for model in models for c in model.cases.values() if c.by_value)
    nameless = {case.rows[0].case for case in cases}

    def fit(model: ScoredModel) -> float:
        return sum(row.dice or 0 for row in model.rows if row.case in nameless)

    best = max(models, key=fit)
    typed = any(not same_name(key, IGNORE) for key in best.matches)
    if typed or not nameless or not best.usual:
        return []
    numbering = {(name_key(label["name"]), place_of(label)) for label in best.usual.labels}
    differing: dict[ScoredModel, set[str]] = {}  # with the labels that it numbers in the same way
    for model in models:
        labels = model.usual.labels if model.usual else []
        same = {e["name"] for e in labels if (name_key(e["name"]), place_of(e)) in numbering}
        differing |= {model: same} if len(same) < len(labels) else {}
    if not differing:
        return []
    held = [row for row in best.rows if row.case in nameless and row.status in HELD]
    # Only the labels in which two numberings differ can tell them apart.
    telling = (
        [r.dice or 0 for r in held if name_key(r.label) not in map(name_key, same)]
        for same in differing.values()
    )
    if not fit(best) or any(dice and fmean(dice) <= _LEAST_FIT for dice in telling):
        raise ValueError(
            "the references name no labels, and fit no model's masks well enough to tell whose "
            "they are; say that with --model, or what their values are with --match LABEL=VALUE"
        )
    for model, same in differing.items():
        model.leave_out(nameless, but=same)
    return [
        f"the references name no labels, so their values are taken to be those of {best.name}, "
        "whose masks they fit best; if they are not, say so with --model or --match"
    ]
