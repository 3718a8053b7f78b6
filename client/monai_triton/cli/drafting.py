"""`monai-triton manifest`. Heavy imports wait inside the command."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from monai_triton.cli import options
from monai_triton.cli.console import ErrorPrinter, note, say, wrong_call


def _of_pacs(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"With --pacs, list {help}")


def manifest(
    out: Annotated[Path, typer.Option("--out", "-o", help="The new .csv or .xlsx file.")],
    scans: Annotated[
        list[str] | None,
        typer.Argument(metavar="EXPORT...", help="Image files, DICOM folders, zips or globs."),
    ] = None,
    series: options.SeriesOption = None,
    exclude: options.ExcludeOption = None,
    identify: Annotated[
        bool,
        typer.Option(
            "--identify", help="Also list patients' names and IDs, dates and accession numbers."
        ),
    ] = False,
    pacs: Annotated[
        str | None, typer.Option(help="The DICOMweb URL of a PACS to ask, in place of EXPORT.")
    ] = None,
    patient_ids: Annotated[
        list[str] | None, _of_pacs("--patient-id", "ID,...", "these patients' studies.")
    ] = None,
    accessions: Annotated[
        list[str] | None, _of_pacs("--accession", "NUMBER,...", "the studies with these numbers.")
    ] = None,
    date: Annotated[
        str | None, _of_pacs("--date", "DATE", "the studies of 2024-01-31, 2024 or 2023-06..2024.")
    ] = None,
    modalities: Annotated[
        list[str] | None, _of_pacs("--modality", "CT,...", "only series of these modalities.")
    ] = None,
    timeout: options.Timeout = 600,
    ca_file: options.CaFile = None,
) -> None:
    """Draft a manifest from an export or a PACS, for you to edit.

    Each series gets a row, and the likely one of each study gets an x. --series steers that mark.
    segment --manifest takes the marked rows. No server is needed.
    """
    from monai_triton.drafting.api import ArchiveSearch, write_draft
    from monai_triton.finding.manifest.columns import CASE, USE

    search = ArchiveSearch(
        pacs,
        _parted(patient_ids),
        _parted(accessions),
        date or "",
        _parted(modalities),
        ca_file,
        timeout,
    )
    with wrong_call():
        draft = write_draft(scans or [], out, series or [], exclude or [], search, identify)
    errors = ErrorPrinter()
    for error in draft.errors:
        errors.tell(f"error: {error}")
    for notice in draft.notices:
        note(f"note: {notice}")
    marked, cases = sum(bool(row[USE]) for row in draft.rows), {row[CASE] for row in draft.rows}
    say(f"{out} lists {len(draft.rows)} scan(s) of {len(cases)} case(s), and marks {marked}.")
    left_out = (f"--exclude={text}" for text in exclude or ())
    call = shlex.join(["--manifest", str(out), *left_out, *["--pacs", "URL"] * bool(pacs)])
    note(f"Check the marks, and then run: monai-triton segment {call} -o results")
    raise typer.Exit(int(bool(draft.errors)))


def _parted(typed: list[str] | None) -> list[str]:
    """Part values at commas and at line ends, as "$(cat ids.txt)" gives them."""
    parts = (part for text in typed or () for part in text.replace("\n", ",").split(","))
    return [part.strip() for part in parts if part.strip()] or [""] * bool(typed)
