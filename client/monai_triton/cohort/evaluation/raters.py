"""Scores the raters against each other, for the labels that the models were scored for."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from monai_triton.cohort.evaluation.files import table_file
from monai_triton.cohort.evaluation.pairs import PairScore, pair_section
from monai_triton.cohort.evaluation.scoring import Score, Scorer, measured
from monai_triton.cohort.evaluation.sections import Section
from monai_triton.cohort.references import Reference
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.formats.drawn.regions import union

FORMAT_VERSION = 1  # of rater_agreement.csv


class RaterRow(NamedTuple):
    """A row of rater_agreement.csv."""

    rater_a: str
    rater_b: str
    model: str  # whose labels were looked for, in a folder that has several
    score: PairScore

    def as_row(self, several: bool) -> dict[str, Any]:
        """Return the cells by their columns, for a folder of one model or of `several`."""
        own = {"rater_a": self.rater_a, "rater_b": self.rater_b, "format_version": FORMAT_VERSION}
        return self.score.as_row() | own | ({"model": self.model} if several else {})


def between_raters(
    scorer: Scorer, case: StoredCase, paths: Mapping[str, str | None]
) -> Iterator[RaterRow]:
    """Yield a case's rows for each two raters. The model's mask plays no part, and may be missing."""
    for (a, path_a), (b, path_b) in itertools.combinations(paths.items(), 2):
        rows = [PairScore(case.name, n, tolerance_mm=scorer.tolerance_mm) for n in scorer.names]
        if not (path_a and path_b):
            rows = [replace(row, status="no_reference") for row in rows]
        elif usual := scorer.usual:
            try:
                structures = (
                    Structures(case.record, scorer.matches) if case.record.report else usual
                )
                if cause := case.record.outdated:
                    raise ScanError(f"{cause}; run segment again", "outdated")
                pair = [scorer.reference(case, path, structures) for path in (path_b, path_a)]
                rows = list(_compared(rows, pair, case))
            except MonaiTritonError as error:
                rows = [row.failed(error) for row in rows]
        yield from (RaterRow(a, b, scorer.model, row) for row in rows)


def _compared(
    rows: list[PairScore], pair: Sequence[Reference], case: StoredCase
) -> Iterator[PairScore]:
    ignored, grid = union([reference.ignored() for reference in pair]), case.grid
    is_picture = case.record.is_picture or grid.picture
    for row in rows:
        try:
            regions = [reference.region_of(row.label) for reference in pair]
        except ScanError as error:
            yield row.failed(error)
        else:
            blank = Score(row.case, row.label, tolerance_mm=row.tolerance_mm)
            yield PairScore.of(measured(blank, regions, ignored, grid, is_picture))


def rater_sections(rows: Sequence[RaterRow]) -> list[Section]:
    """Return a section for each label and each two raters."""
    groups = defaultdict(list)
    for row in rows:
        of = f" ({row.model})" if row.model else ""
        groups[row.score.label + of, row.rater_a, row.rater_b].append(row.score)
    return [
        pair_section(f"{label}, {a} and {b}", a, b, scores)
        for (label, a, b), scores in groups.items()
    ]


def rater_table(rows: Sequence[RaterRow], several: bool) -> bytes:
    """Return rater_agreement.csv, for a folder of one model or of `several`."""
    columns = list(RaterRow("", "", "", PairScore("", "")).as_row(several))
    return table_file(columns, (row.as_row(several) for row in rows))
