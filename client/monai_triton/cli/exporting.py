"""`monai-triton export`. Heavy imports wait inside the command."""

from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import options
from monai_triton.cli.console import note, tell_outcome, wrong_call


def export(
    results: options.Results,
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", metavar="FOLDER", help="A new or empty folder, or an earlier export."
        ),
    ],
    accepted: Annotated[
        bool,
        typer.Option("--accepted", help="Take only the cases whose present mask was accepted."),
    ] = False,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="NAME",
            help="Take this model's masks. If it is repeated, the later model wins where they "
            "overlap. Default: the only model, or those that the folder merges.",
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Export only these labels. Default: all."),
    ] = None,
    channels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="The channels' names, such as CT or T1,T2. Default: the scans' modality.",
        ),
    ] = None,
    number_cases: Annotated[
        Path | None,
        typer.Option(
            metavar="KEY.csv",
            help="Name the cases by random numbers, and keep the key in this file outside FOLDER.",
        ),
    ] = None,
) -> None:
    """Write the scans and masks of a results folder as a training set, for nnU-Net and MONAI.

    Corrected masks are used, and rejected cases are left out. No server is needed.
    """
    from monai_triton.cohort.exporting.run import ExportOptions, export_folder

    with wrong_call():
        chosen = ExportOptions(accepted, models or (), labels or (), channels or (), number_cases)
        done = export_folder(results, out, chosen)
    tell_outcome(done.problems, done.summary, done.notices)
    note(f"See {out}" if done.summary else "error: no case was exported")
    raise typer.Exit(int(bool(done.problems) or not done.summary))
