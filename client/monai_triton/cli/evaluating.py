"""`monai-triton evaluate`. Heavy imports wait inside the command."""

from typing import Annotated

import typer

from monai_triton.cli import options
from monai_triton.cli.console import note, tell_outcome, wrong_call


def evaluate(
    results: options.Results,
    reference: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Where the references are, such as 'labels/{case}.nii.gz', or 'labels/{case}' for "
            "a folder with a file for each label. For several raters, put {rater} in it, or repeat "
            "the option as NAME=PATTERN. Default: the manifest's reference columns.",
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

    The scores go to RESULTS/evaluation.csv, and their plots to index.html and RESULTS/plots.
    No server is needed.
    """
    from monai_triton.cohort.evaluation.run import evaluate_folder
    from monai_triton.formats.outputs.ours import EVALUATION, PAGE, RATER_AGREEMENT

    with wrong_call():
        matches = _matches(match or [])
        done = evaluate_folder(
            results, reference or (), tolerance_mm, matches, corrected, accept, models or ()
        )
    named = [(row.case, row.model, row.problem) for row in done.rows]
    named += [(row.score.case, row.model, row.score.problem) for row in done.between_raters]
    problems = dict.fromkeys(": ".join(filter(None, parts)) for parts in named if parts[-1])
    lines = [line for section in done.sections for line in section.lines()]
    tell_outcome(problems, [*lines, *done.overall], done.notices)
    of_raters = f", {results / RATER_AGREEMENT}" * bool(done.between_raters)
    note(f"See {results / EVALUATION}{of_raters} and {results / PAGE}")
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
