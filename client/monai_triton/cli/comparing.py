"""`monai-triton compare`. Heavy imports wait inside the command."""

from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli.console import note, tell_outcome, wrong_call


def compare(
    a: Annotated[Path, typer.Argument(metavar="RESULTS_A", help="A folder that segment wrote.")],
    b: Annotated[
        Path,
        typer.Argument(metavar="RESULTS_B", help="Another, or the same if it has several models."),
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="FOLDER", help="Where the tables, plots and page go."),
    ],
    model_a: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this model of RESULTS_A.")
    ] = None,
    model_b: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take only this model of RESULTS_B.")
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL_A=LABEL_B",
            help="Pair labels that have different names, as in spleen=Milz or "
            "kidney=kidney_left+kidney_right. May be repeated.",
        ),
    ] = None,
    tolerance_mm: Annotated[
        float, typer.Option(help="A's and B's surfaces this close count as agreeing.")
    ] = 2.0,
    corrected: Annotated[
        bool,
        typer.Option("--corrected", help="Compare corrected masks in place of the models' own."),
    ] = False,
) -> None:
    """Compare the masks and the scores of two results folders, scan by scan.

    Every difference is B minus A. Neither folder is changed, and no server is needed.
    """
    from monai_triton.cohort.comparing.run import compare_folders
    from monai_triton.formats.outputs.ours import PAGE

    with wrong_call():
        matches = _matches(match or [])
        done = compare_folders((a, b), out, (model_a, model_b), matches, tolerance_mm, corrected)
    tell_outcome(done.problems, done.summary, done.notices)
    note(f"See {out / PAGE}, and the tables and plots beside it")
    raise typer.Exit(int(bool(done.problems)))


def _matches(typed: list[str]) -> dict[str, str]:
    """Parse the values of --match."""
    matches: dict[str, str] = {}
    for text in typed:
        in_a, _, in_b = (part.strip() for part in text.partition("="))
        if not (in_a and in_b):
            raise ValueError(f"--match takes LABEL_A=LABEL_B, such as spleen=Milz; got {text!r}")
        matches[in_a] = f"{matches[in_a]}+{in_b}" if in_a in matches else in_b
    return matches
