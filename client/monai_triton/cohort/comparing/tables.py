"""The rows of a comparison's tables, for their files and for Python."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from monai_triton.cohort.comparing.agreement import ComparedCase
from monai_triton.cohort.comparing.evaluated import SCORES
from monai_triton.cohort.comparing.scores import ScoreGroup
from monai_triton.cohort.comparing.sides import ModelPair, Unpaired
from monai_triton.cohort.comparing.statistics import PairedDifference, difference, holm
from monai_triton.cohort.evaluation.pairs import PAIR_COLUMNS, PairScore

FORMAT_VERSION = 1  # of each table
VOLUME = "volume_ml"  # in the place of a score, for the masks' own volumes
_ENDS = ("model_a", "model_b", "format_version")
_OF_CASE = ("case_b", "edited_a", "edited_b")
COLUMNS = {
    "agreement": (*PAIR_COLUMNS, "label_b", *_OF_CASE, "compared_masks", *_ENDS),
    "paired_scores": (
        *("case", "label", "rater"),
        *(f"{score}_{part}" for score in SCORES for part in ("a", "b", "difference")),
        *("status_a", "status_b", "left_out", "label_b", "case_b", *_ENDS),
    ),
    "differences": (
        *("label", "score", "rater", "cases"),
        *(f.name for f in fields(PairedDifference) if f.default is None),
        *("t_p_holm", "wilcoxon_p_holm", "infinite_a", "infinite_b", "only_a", "only_b"),
        *("left_out", "label_b", *_ENDS),
    ),
    "most_different": (
        *("case", "mean_dice", "lowest_dice", "lowest_dice_label"),
        *("largest_difference_ml", "largest_difference_label", "problem", *_OF_CASE, *_ENDS),
    ),
    "unpaired": (*Unpaired._fields, "format_version"),
}

Row = dict[str, Any]


class Tested(NamedTuple):
    """One score's difference for one label: a row of differences.csv."""

    label: str
    label_b: str
    score: str
    found: PairedDifference
    group: ScoreGroup | None = None  # the volumes have none
    t_p_holm: float | None = None
    wilcoxon_p_holm: float | None = None


@dataclass(frozen=True)
class ModelComparison:
    """All that was found of two models."""

    models: ModelPair
    cases: Sequence[ComparedCase]
    groups: Sequence[ScoreGroup]
    corrected: bool

    @cached_property
    def by_label(self) -> dict[tuple[str, str], list[PairScore]]:
        """The rows of agreement, by the label's names in A and in B."""
        labels = enumerate(self.models.labels)
        return {pair.names: [case.rows[at] for case in self.cases] for at, pair in labels}

    @cached_property
    def tested(self) -> list[Tested]:
        """Each difference that any case has a value for. Holm's family is one score's labels."""
        found = []
        for names, rows in self.by_label.items():
            # A label that both masks lack would pass for a perfect agreement of 0 ml.
            if volumes := [
                (r.volume_a_ml, r.volume_b_ml) for r in rows if r.volume_a_ml or r.volume_b_ml
            ]:
                found.append(Tested(*names, VOLUME, PairedDifference.of(volumes)))
        for group in self.groups:
            for at, score in enumerate(SCORES):
                pairs = [(row.a[at], row.b[at]) for row in group.rows]
                if any(pair != (None, None) for pair in pairs):
                    names = group.label, group.label_b
                    found.append(Tested(*names, score, PairedDifference.of(pairs), group))
        families = defaultdict(list)
        for index, test in enumerate(found):
            if not (test.group and test.group.is_overall):
                families[test.score, test.group and test.group.rater].append(index)
        for family in families.values():
            of_t = holm([found[index].found.t_p for index in family])
            of_wilcoxon = holm([found[index].found.wilcoxon_p for index in family])
            for index, t_p, wilcoxon_p in zip(family, of_t, of_wilcoxon, strict=True):
                found[index] = found[index]._replace(t_p_holm=t_p, wilcoxon_p_holm=wilcoxon_p)
        return found

    def rows(self, table: str) -> Iterator[Row]:
        """Yield the rows of any table but that of what is unpaired."""
        own = {
            "agreement": self._agreement,
            "paired_scores": self._paired_scores,
            "differences": self._differences,
            "most_different": lambda: self.most_different,
        }
        ends = dict(
            zip(_ENDS, (self.models.a.name, self.models.b.name, FORMAT_VERSION), strict=True)
        )
        for row in (row | ends for row in own[table]()):
            yield {column: row[column] for column in COLUMNS[table]}

    def _agreement(self) -> Iterator[Row]:
        whose = {"compared_masks": "corrected" if self.corrected else "model"}
        for case in self.cases:
            shared = _of_case(case) | whose
            for (_, label_b), row in zip(self.by_label, case.rows, strict=True):
                yield row.as_row() | shared | {"label_b": label_b}

    def _paired_scores(self) -> Iterator[Row]:
        for group in self.groups:
            shared = {"label": group.label, "label_b": group.label_b, "rater": group.rater or None}
            for row in group.rows:
                cells = row._asdict() | shared
                for score, a, b in zip(SCORES, row.a, row.b, strict=True):
                    cells |= {f"{score}_a": a, f"{score}_b": b}
                    cells[f"{score}_difference"] = difference(a, b)
                yield cells

    def _differences(self) -> Iterator[Row]:
        for test in self.tested:
            group = test.group
            left_out = sum(bool(row.left_out) for row in group.rows) if group else 0
            rater = group.rater if group else ""
            yield test._asdict() | vars(test.found) | {"rater": rater or None, "left_out": left_out}

    @cached_property
    def most_different(self) -> list[Row]:
        """A row for each case, from the lowest mean Dice to the highest, and then those with none."""
        rows = []
        for case in self.cases:
            scored = [row for row in case.rows if row.dice is not None]
            measured = [row for row in scored if row.volume_difference_ml is not None]
            lowest = min(scored, key=lambda row: row.dice or 0, default=None)
            largest = max(measured, key=lambda r: abs(r.volume_difference_ml or 0), default=None)
            row: Row = {
                "case": case.names[0],
                "mean_dice": round(fmean(row.dice or 0 for row in scored), 6) if scored else None,
                "lowest_dice": lowest and lowest.dice,
                "lowest_dice_label": lowest and lowest.label,
                "largest_difference_ml": largest and largest.volume_difference_ml,
                "largest_difference_label": largest and largest.label,
                "problem": case.rows[0].problem,
            }
            rows.append(row | _of_case(case))
        return sorted(rows, key=lambda row: (row["mean_dice"] is None, row["mean_dice"] or 0))


def _of_case(case: ComparedCase) -> Row:
    return dict(zip(_OF_CASE, (case.names[1], *case.edited), strict=True))
