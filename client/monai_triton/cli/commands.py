"""The commands and their options. Heavy imports wait inside them, so that --help is quick."""

import contextlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import console, node, web
from monai_triton.cli.connecting import (
    Access,
    CaFile,
    Model,
    PatientTimeout,
    Timeout,
    Token,
    Transport,
    Urls,
    Version,
    new_client,
)
from monai_triton.core.errors import ScanError, ServerError

app = console.new_app("Call MONAI models on a Triton server.")


@app.command()
def segment(
    scans: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCAN...", help="Files, folders, zips or globs; with --pacs, series UIDs."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help=console.OUT_HELP)] = None,
    list_file: Annotated[
        Path | None, typer.Option("--list", help="A file with a SCAN on each line.")
    ] = None,
    manifest: Annotated[
        Path | None,
        typer.Option(help="A CSV file with the columns case and image, in place of SCAN."),
    ] = None,
    series: console.SeriesOption = None,
    exclude: console.ExcludeOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be taken.")
    ] = False,
    urls: Urls = None,
    model: Annotated[
        str | None, typer.Option(help="The model's name. Default: the folder's, or spleen_seg.")
    ] = None,
    version: Annotated[
        int | None,
        typer.Option("--model-version", min=1, help="Default: the folder's, or the newest."),
    ] = None,
    switch_model: console.SwitchOption = False,
    mode: console.FoldersMode = None,
    keep_largest: console.KeepOption = None,
    labels: console.LabelsOption = None,
    probabilities: console.ProbabilitiesOption = None,
    formats: console.FormatOption = None,
    preview: console.PreviewOption = None,
    as_json: console.JsonOption = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try bad scans again.")
    ] = False,
    accept: console.AcceptOption = None,
    overwrite: console.OverwriteOption = False,
    identify: console.IdentifyOption = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Scans in flight. Default: 2 more than the URLs.")
    ] = None,
    pacs: Annotated[
        str | None, typer.Option(help="A DICOMweb URL to take the series from.")
    ] = None,
    store: Annotated[
        bool, typer.Option("--store", help="Store each DICOM-SEG in that PACS.")
    ] = False,
    transport: Transport = "auto",
    shm_access: Access = "owner",
    timeout: PatientTimeout = 600,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Segment scans, and write each one's mask on its own grid."""
    from monai_triton.cli import progress, segmenting
    from monai_triton.client import DEFAULT_MODEL
    from monai_triton.cohort.settings import CohortSettings
    from monai_triton.core.findings import parse_accept
    from monai_triton.finding.inputs import Inputs
    from monai_triton.finding.manifest.cases import Manifest
    from monai_triton.finding.manifest.lists import read_list
    from monai_triton.finding.selection import parse_rules

    with console.wrong_call():
        archive, accepted = None, parse_accept(accept)
        if pacs:
            from monai_triton.finding.pacs import Pacs

            archive = Pacs(pacs, os.environ.get("MONAI_TRITON_PACS_TOKEN"), timeout, ca_file)
        elif store:
            raise ValueError("--store needs --pacs")
        listed = read_list(list_file) if list_file else []
        cases, rules = Manifest(manifest) if manifest else None, parse_rules(series or [])
        inputs = Inputs(scans or [], listed, rules, archive, exclude or [], cases)
        if not (inputs.typed or inputs.listed or cases):
            raise ValueError("give at least one SCAN, a --list that names one, or a --manifest")
    if out is None and not dry_run:
        raise typer.BadParameter("say where the results go, with -o")
    settings = CohortSettings.of(
        model=model,
        version=version,
        switch_model=switch_model,
        mode=mode and mode.value,
        keep_largest=keep_largest,
        formats=out and segmenting.formats_for(out, [format.value for format in formats or ()]),
        preview=preview,
        identify=identify,
        retry_failed=retry_failed,
        overwrite=overwrite,
        store_in=archive if store else None,
        labels=tuple(labels) if labels else None,
        probabilities=probabilities,
        accept=accepted,
    )
    study = segmenting.study_in(out, settings) if out else None
    name = (study.name if study else model) or DEFAULT_MODEL
    options = {"transport": transport, "shm_access": shm_access, "timeout": timeout}
    connect = partial(new_client, urls, model=name, token=token, ca_file=ca_file, **options)
    if dry_run or out is None:

        def channels() -> list[str]:
            with contextlib.suppress(ServerError), connect() as client:
                return client._describe(version=study.version if study else version).channels
            return []

        raise typer.Exit(progress.show_dry_run(inputs, channels, as_json=as_json))
    with connect() as client:
        jobs = jobs or len(urls or [""]) + 2
        status = segmenting.run(client, inputs, out, settings, study, jobs=jobs, as_json=as_json)
    raise typer.Exit(status)


@app.command()
def evaluate(
    results: console.Results,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="Such as 'labels/{case}.nii.gz', or 'labels/{case}' for a folder with a file "
            "for each label. Default: the manifest's.",
        ),
    ] = None,
    tolerance_mm: Annotated[float, typer.Option(help="For surface Dice.")] = 2.0,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LABEL=VALUE",
            help="A label's value or name in the references; join several with +. May be "
            "repeated, and only these labels are scored. ignore=VALUE names what was not annotated.",
        ),
    ] = None,
    corrected: Annotated[
        bool,
        typer.Option("--corrected", help="Score a corrected mask, in place of the model's own."),
    ] = False,
    accept: Annotated[
        str | None,
        typer.Option(
            metavar="other_scan", help="Score references that say they are of another scan."
        ),
    ] = None,
) -> None:
    """Score each case against its reference, and write RESULTS/evaluation.csv."""
    from monai_triton.cli import evaluating

    raise typer.Exit(
        evaluating.run(
            results, reference, tolerance_mm, match or [], corrected=corrected, accept=accept
        )
    )


@app.command()
def classify(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="JPEG, PNG or NIfTI files.")
    ],
    model: Model,
    urls: Urls = None,
    version: Version = None,
    as_json: console.JsonOption = False,
    timeout: PatientTimeout = 600,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Print each file's label, and the probability of every class."""
    failed = False
    with new_client(urls, model=model, timeout=timeout, token=token, ca_file=ca_file) as client:
        for file in files:
            line: dict[str, object] = {"source": str(file), "error": None}
            try:
                result = client.classify(file, version=version)
            except ScanError as error:
                failed, line["error"] = True, str(error)
                console.note(f"error: {error}")
            else:
                line = {**result.report, **line}
                shares = ", ".join(f"{name} {p:.3f}" for name, p in result.probabilities.items())
                if not as_json:
                    console.say(f"{file}: {result.label} ({shares})")
            if as_json:
                print(json.dumps(line), flush=True)
    raise typer.Exit(int(failed))


@app.command()
def models(
    urls: Urls = None,
    as_json: console.JsonOption = False,
    timeout: Timeout = 30,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """List the models that a server has."""
    with new_client(urls, timeout=timeout, token=token, ca_file=ca_file) as client:
        found = client.models()
    width = max((len(model["name"]) for model in found), default=0)
    for model in found:
        versions = ",".join(map(str, model["versions"]))
        takes = " ".join([model["modality"] or "", *model["channels"]]).strip()
        plain = f"{model['name']:<{width}}  v{versions:<5} {model['task']:<15} {takes}".rstrip()
        print(json.dumps(model) if as_json else plain)


@app.command()
def probe(
    urls: Urls = None,
    model: Model = "spleen_seg",
    timeout: Timeout = 20,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Succeed if the model and its network really answer, or are busy answering others."""
    from monai_triton.rpc.health import check_alive

    with new_client(urls, model=model, timeout=timeout, token=token, ca_file=ca_file) as client:
        for replica in client._replicas.all:
            print(f"{model} at {replica.connection.url}: {check_alive(replica, model, timeout)}")


for service in (web.review, web.gateway, node.receive, node.spool):
    app.command()(service)
