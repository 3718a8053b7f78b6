"""`monai-triton evaluate`. Heavy imports wait inside the command."""

from typing import Annotated

import typer

from monai_triton.cli import options
from monai_triton.cli.console import ErrorPrinter, note, say, wrong_call


def evaluate(
    results: options.Results,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="Where the references are, such as 'labels/{case}.nii.gz', or 'labels/{case}' for "
            "a folder with a file for each label. Default: the manifest's reference column.",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", metavar="NAME", help="Score only this model. May be repeated. Default: all."
        ),
    ] = None,
    tolerance_mm: Annotated[
        float, typer.Option(help="Surfaces this close count as agreeing in surface Dice.")
    ] = 2.0,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL=VALUE",
            help="Say which value or name a label has in the references, as in spleen=255 or "
            "kidney=2+3. May be repeated, and only these labels are scored. ignore=VALUE names "
            "the voxels that were not annotated.",
        ),
    ] = None,
    corrected: Annotated[
        bool,
        typer.Option("--corrected", help="Score corrected masks in place of the model's own."),
    ] = False,
    accept: Annotated[
        str | None,
        typer.Option(
            metavar="other_scan", help="Score references that say they are of another scan."
        ),
    ] = None,
) -> None:
    """Score the masks of a results folder against references.

    The scores go to RESULTS/evaluation.csv, and their plots to index.html. No server is needed.
    """
    from monai_triton.cohort.evaluation.run import evaluate_folder
    from monai_triton.formats.outputs.ours import EVALUATION, PAGE

    with wrong_call():
        matches = _matches(match or [])
        done = evaluate_folder(
            results, reference, tolerance_mm, matches, corrected, accept, models or ()
        )
    problems = dict.fromkeys(
        ": ".join(filter(None, (row.case, row.model, row.problem)))
        for row in done.rows
        if row.problem
    )
    errors = ErrorPrinter()
    for problem in problems:
        errors.tell(f"error: {problem}")
    for summary in done.summaries:
        say(summary.heading)
        for line in (*_aligned(summary.table), *summary.remarks()):
            say(f"  {line}")
    for line in done.overall:
        say(line)
    for notice in done.notices:
        note(f"note: {notice}")
    note(f"See {results / EVALUATION} and {results / PAGE}")
    raise typer.Exit(int(bool(problems)))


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


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
