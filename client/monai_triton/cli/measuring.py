"""`monai-triton measure`. Heavy imports wait inside the command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from monai_triton.cli import options
from monai_triton.cli.console import ErrorPrinter, note, say, wrong_call


def measure(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RESULTS | SCAN...", help="A folder that segment wrote, or with --masks, scans."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The folder for the tables. Default: RESULTS."),
    ] = None,
    percentiles: Annotated[
        list[str] | None,
        typer.Option(metavar="P,...", help="The percentiles of intensity. Default: 5,25,75,95."),
    ] = None,
    hu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LOW:HIGH",
            help="Also measure what lies within this range of Hounsfield units, ends included, as "
            "in -29:150, 130: or :-950. May be repeated.",
        ),
    ] = None,
    levels: Annotated[
        list[str] | None,
        typer.Option(
            "--level",
            metavar="LABEL",
            help="Also give each label's area on the axial slice through the middle of this "
            "label, such as vertebrae_L3. May be repeated.",
        ),
    ] = None,
    parts: Annotated[
        bool, typer.Option("--parts", help="Also count and list each label's separate parts.")
    ] = False,
    slices: Annotated[
        bool, typer.Option("--slices", help="Also list each label's area on each axial slice.")
    ] = False,
    format: Annotated[
        Literal["stl"] | None, typer.Option(help="Also write a smooth mesh of each label.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="Measure only these labels, by name or by value. Default: all."
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="NAME",
            help="Measure only this model. May be repeated. Default: all.",
        ),
    ] = None,
    masks: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="Where the scans' masks are, such as 'labels/{case}.nii.gz', or 'labels/{case}' "
            "for a folder with a file for each label.",
        ),
    ] = None,
    manifest: Annotated[
        Path | None,
        typer.Option(help="A table with the columns case, image and mask, in place of RESULTS."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column",
            metavar="OURS=YOURS",
            help="Say which of the manifest's columns is which, as in mask=Drawn. May be repeated.",
        ),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The manifest's sheet, if it has several.")
    ] = None,
    series: options.SeriesOption = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CODE,...", help="Measure a scan that would be refused with this code."
        ),
    ] = None,
    identify: Annotated[
        bool,
        typer.Option("--identify", help="With --masks or --manifest, name the patients too."),
    ] = False,
) -> None:
    """Measure each label's intensities, volume and diameter.

    The measures go to measures.csv, and with a row for each case to measures_wide.csv. No server
    is needed, corrected masks are used, and no mask is changed.
    """
    from monai_triton.cohort.measuring.options import PERCENTILES, MeasureOptions
    from monai_triton.cohort.measuring.run import Asked, measure_all

    scans = list(inputs or ())
    results = Path(scans.pop()) if len(scans) == 1 and not (masks or manifest) else None
    with wrong_call():
        chosen = MeasureOptions.of(
            percentiles=percentiles or PERCENTILES,
            hu=hu or (),
            levels=levels or (),
            parts=parts,
            slices=slices,
            formats=[format] if format else [],
            labels=labels or (),
            models=models or (),
            accept=accept or (),
        )
        done = measure_all(
            Asked(
                results, manifest, out, scans, masks, series or [], columns or [], sheet, identify
            ),
            chosen,
        )
    errors = ErrorPrinter()
    for error in done.errors:
        errors.tell(f"error: {error}")
    for notice in done.notices:
        note(f"note: {notice}")
    say(f"Measured {done.cases} case(s): {', '.join(str(done.folder / n) for n in done.tables)}")
    raise typer.Exit(int(bool(done.errors)))
