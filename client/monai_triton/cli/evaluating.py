"""`monai-triton evaluate`, from the user's arguments to the exit status."""

from collections.abc import Iterable
from pathlib import Path

from monai_triton.cli.bar import Bar
from monai_triton.cli.console import ErrorPrinter, note, say, wrong_call
from monai_triton.cohort.evaluation.run import Scored, evaluate_folder
from monai_triton.cohort.evaluation.summary import HEADER, LabelSummary
from monai_triton.formats.outputs.ours import EVALUATION, PAGE


def run(
    results: Path,
    pattern: str | None,
    tolerance_mm: float,
    typed: list[str],
    *,
    corrected: bool,
    accept: str | None,
) -> int:
    """Score the folder and print the summary. Return status 1 if any case has a problem."""
    with wrong_call():
        done = evaluate_folder(
            results,
            pattern,
            tolerance_mm,
            _matches(typed),
            _with_bar,
            corrected=corrected,
            accept=accept,
        )
    problems = dict.fromkeys(f"{row.case}: {row.problem}" for row in done.rows if row.problem)
    errors = ErrorPrinter()
    for problem in problems:
        errors.tell(f"error: {problem}")
    for summary in done.summaries:
        _show(summary)
    if done.overall:
        say(done.overall)
    for notice in done.notices:
        note(f"note: {notice}")
    note(f"See {results / EVALUATION} and {results / PAGE}")
    return int(bool(problems))


def _matches(typed: list[str]) -> dict[str, list[str]]:
    """Parse the values of --match."""
    matches: dict[str, list[str]] = {}
    for text in typed:
        label, _, in_references = (part.strip() for part in text.partition("="))
        keys = [key.strip() for key in in_references.split("+")]
        if not (label and all(keys)):
            raise ValueError(f"--match takes LABEL=VALUE, such as spleen=255; got {text!r}")
        matches.setdefault(label, []).extend(keys)
    return matches


def _with_bar(scored: Iterable[Scored], total: int) -> Iterable[Scored]:
    with Bar("Scoring", total) as bar:
        for case in scored:
            bar.advance()
            yield case


def _show(summary: LabelSummary) -> None:
    say(summary.heading)
    lines = [[statistic.title, *statistic.cells] for statistic in summary.statistics.values()]
    widths = [max(map(len, column)) for column in zip(HEADER, *lines, strict=True)]
    for line in [HEADER, *lines] if lines else ():
        say("  " + "  ".join(map(str.ljust, line, widths)).rstrip())
    for remark in summary.remarks():
        say(f"  {remark}")
