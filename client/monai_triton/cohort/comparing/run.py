"""One comparison: pair the cases, compare their masks and their scores, and write it all down."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from monai_triton.cohort.comparing.agreement import compare_case
from monai_triton.cohort.comparing.evaluated import Evaluated
from monai_triton.cohort.comparing.output import comparison_folder, write_comparison
from monai_triton.cohort.comparing.pairing import Pairing, pair_cases
from monai_triton.cohort.comparing.scores import pair_scores
from monai_triton.cohort.comparing.sides import (
    ComparedFolder,
    LabelMatches,
    ModelPair,
    Unpaired,
    pair_models,
    unpaired_labels,
)
from monai_triton.cohort.comparing.summary import ComparisonSummary, unpaired_lines
from monai_triton.cohort.comparing.tables import COLUMNS, FORMAT_VERSION, ModelComparison, Row
from monai_triton.cohort.evaluation.files import table_file
from monai_triton.cohort.evaluation.run import check_tolerance
from monai_triton.cohort.evaluation.sections import plot_files, render_page
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.counting import each_case
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.ours import PAGE

_MOST_IN_FULL = 3  # labels. With more, the terminal gets one line for each of the least alike
_ON_TERMINAL, _ON_PAGE = 5, 20  # lines of a table, or names in a line
_EXPLANATION = (
    "Every difference is B minus A, with the 95% interval of the paired t-test. The p-values are "
    "two-sided, and not corrected for the number of labels unless they are marked Holm."
)


@dataclass
class Comparison:
    """What a comparison found, and what the user must be told."""

    unpaired: list[Unpaired]
    notices: list[str]
    problems: list[str] = field(default_factory=list)
    of_models: list[ModelComparison] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)  # for a terminal

    def rows(self, table: str) -> Iterator[Row]:
        """Yield the rows of one of the tables that `COLUMNS` names."""
        if table == "unpaired":
            return (item._asdict() | {"format_version": FORMAT_VERSION} for item in self.unpaired)
        return (row for compared in self.of_models for row in compared.rows(table))


def compare_folders(
    paths: tuple[Path, Path],
    out: Path,
    named: tuple[str | None, str | None],
    matches: LabelMatches,
    tolerance_mm: float,
    corrected: bool,
) -> Comparison:
    """Compare the models that are `named` in each folder, or all. Only `out` is written to."""
    check_tolerance(tolerance_mm)
    a, b = map(ComparedFolder, "AB", paths, named)
    # Beside the other folder's aliases, the patients' names would be the key to those.
    a.hides_names = b.hides_names = is_identified(a.folder) != is_identified(b.folder)
    target = comparison_folder(out, paths)
    model_pairs = pair_models(a, b, matches)
    pairing = pair_cases(a, b)
    aliases = {
        k: v for s in (a, b) for r in s.folder.records.values() for k, v in r.aliases.items()
    }
    unpaired = [item._replace(reason=hide(item.reason, aliases)) for item in pairing.unpaired]
    done = Comparison([*unpaired, *unpaired_labels(a, b, model_pairs)], list(pairing.notices))
    records = [_records(models, pairing, done.unpaired) for models in model_pairs]
    if not any(records):
        causes = "; ".join(unpaired_lines([u for u in done.unpaired if u.kind == "case"], 3))
        raise ScanError(f"{a.path} and {b.path} have no scan in common: {causes}", "no_scan")
    evaluations = _evaluations(a, b, corrected, done, aliases)
    with target:
        for models, own in (p for p in zip(model_pairs, records, strict=True) if p[1]):
            compare = partial(compare_case, models, tolerance_mm=tolerance_mm, corrected=corrected)
            cases = list(each_case("Comparing", compare, own))
            done.problems += [f"{c.names[0]}: {p}" for c in cases if (p := c.rows[0].problem)]
            groups = []
            if evaluations:
                scores = pair_scores(*evaluations, models, cases, matches)
                groups = scores.groups
                done.unpaired += scores.unpaired
                done.problems += scores.problems
            done.of_models.append(ModelComparison(models, cases, groups, corrected))
            done.notices += _notices(done.of_models[-1])
        done.unpaired = list(dict.fromkeys(done.unpaired))
        done.problems = list(dict.fromkeys(done.problems))
        done.notices = list(dict.fromkeys(done.notices))
        done.notices += write_comparison(target, _files(done, aliases))
    return done


def _records(
    models: ModelPair, pairing: Pairing, unpaired: list[Unpaired]
) -> list[tuple[Record, Record]]:
    """Return the two models' records of each paired case, and add the other cases to `unpaired`."""
    pairs = []
    for a, b in pairing.pairs:
        first, second = models.a.records.get(a.case_stem), models.b.records.get(b.case_stem)
        if first and second:
            pairs.append((first, second))
        elif record := first or second:
            own, other = (models.a, models.b) if first else (models.b, models.a)
            reason = f"{other.name} was not run on it in {other.side.letter}"
            name = own.side.name_of(record)
            unpaired.append(Unpaired(own.side.letter, "case", name, reason, own.name))
    return pairs


def _evaluations(
    a: ComparedFolder, b: ComparedFolder, corrected: bool, done: Comparison, aliases: dict[str, str]
) -> tuple[Evaluated, Evaluated] | None:
    """Return the folders' scores, or tell in `done` why none is compared."""
    stored = {side: StoredScores.read(side.folder) for side in (a, b)}
    if lacking := dict.fromkeys(str(side.path) for side in stored if not stored[side].seen):
        paths = hide(" and ".join(lacking), aliases)
        done.notices.append(f"to compare scores too, first run evaluate on {paths}")
        return None
    try:
        first = Evaluated(a, stored[a], corrected)
        return first, first if a.is_same_as(b) else Evaluated(b, stored[b], corrected)
    except ScanError as error:
        done.problems.append(f"no score is compared: {hide(str(error), aliases)}")
        return None


def _notices(compared: ModelComparison) -> Iterator[str]:
    """Yield what a reader must know of the masks on each side."""
    how = "as the model gave them; --corrected compares the corrections"
    how = "with their corrections" if compared.corrected else how
    for at, letter in enumerate("AB"):
        records = [(case.a, case.b)[at] for case in compared.cases]
        if mixed := Provenance({record.name: record for record in records}).mixed:
            yield f"in {letter}, {mixed}"
        if edited := [
            c.names[at] for c in compared.cases if c.edited[at] and not c.rows[0].problem
        ]:
            yield f"{letter} has {len(edited)} edited mask(s) ({some(edited)}), compared {how}"


def _files(done: Comparison, aliases: dict[str, str]) -> dict[str, bytes]:
    """Return the tables, the plots and the page. This also gives `done` its summary."""
    summaries = [ComparisonSummary(c, marked=len(done.of_models) > 1) for c in done.of_models]
    introduction = [hide(line, aliases) for line in _introduction(done.of_models)]
    done.summary, leading = list(introduction), []
    for summary in summaries:
        is_long = len(summary.labels) > _MOST_IN_FULL
        brief = [summary.overview(_ON_TERMINAL)] if is_long else summary.labels
        for section in (*summary.overall, *brief, *[summary.cases(_ON_TERMINAL)] * is_long):
            done.summary += section.lines()
        leading += [*summary.overall, summary.cases(_ON_PAGE)]
        leading += [summary.overview(len(summary.labels))] * is_long
    labels = [section for summary in summaries for section in summary.labels]
    page = render_page(
        "comparing/page.html",
        labels,
        leading=leading,
        introduction=introduction,
        problems=done.problems[:_ON_PAGE],
        more=len(done.problems) - _ON_PAGE,
        notices=[*done.notices, *unpaired_lines(done.unpaired, _ON_PAGE)],
    )
    done.notices += unpaired_lines(done.unpaired, _ON_TERMINAL)
    files = {f"{name}.csv": table_file(COLUMNS[name], done.rows(name)) for name in COLUMNS}
    files |= plot_files([*leading, *labels])
    return files | {PAGE: page.encode(errors="backslashreplace")}


def _introduction(of_models: Sequence[ModelComparison]) -> Iterator[str]:
    for compared in of_models:
        a, b, _ = compared.models
        yield (
            f"A is the model {a.name} in {a.side.path}, and B is {b.name} in {b.side.path}. They have "
            f"{len(compared.cases)} case(s) in common."
        )
    yield _EXPLANATION
