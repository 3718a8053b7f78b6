"""The commands and their options. Heavy imports wait inside them, so that --help is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import (
    comparing,
    console,
    drafting,
    evaluating,
    exporting,
    measuring,
    node,
    options,
    web,
)
from monai_triton.cli.options import new_client, new_pacs
from monai_triton.core.errors import ScanError

app = console.new_app("Call MONAI models on a Triton server.")


@app.command()
def segment(
    context: typer.Context,
    scans: Annotated[
        list[str] | None,
        typer.Argument(metavar="SCAN...", help="Image files, DICOM folders, zips or globs."),
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help=options.OUT_HELP)] = None,
    list_file: Annotated[
        Path | None, typer.Option("--list", help="A text file that has a SCAN on each line.")
    ] = None,
    manifest: Annotated[
        Path | None,
        typer.Option(help="A CSV or .xlsx file with a row for each case, in place of SCAN."),
    ] = None,
    columns: options.ColumnOption = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The manifest's sheet, if it has several.")
    ] = None,
    series: options.SeriesOption = None,
    exclude: options.ExcludeOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the scans that were found, and segment none.")
    ] = False,
    urls: options.Urls = None,
    models: options.ModelsOption = None,
    merge: options.MergeOption = None,
    version: Annotated[
        int | None,
        typer.Option(
            "--model-version", min=1, help="Default: the results folder's version, or the newest."
        ),
    ] = None,
    switch_model: options.SwitchOption = False,
    mode: options.FolderModeOption = None,
    keep_largest: options.KeepOption = None,
    labels: options.LabelsOption = None,
    probabilities: options.ProbabilitiesOption = None,
    formats: options.FormatOption = None,
    preview: options.PreviewOption = None,
    as_json: options.JsonOption = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try again the scans that failed before.")
    ] = False,
    accept: options.AcceptOption = None,
    overwrite: options.OverwriteOption = False,
    identify: options.IdentifyOption = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many scans to work on at once. Default: servers + 2, or fewer in a small job.",
        ),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Take share I of N, as one of N jobs that fill a folder."),
    ] = None,
    pacs: Annotated[
        str | None, typer.Option(help="The DICOMweb URL of a PACS. Each SCAN is then a series UID.")
    ] = None,
    store: Annotated[
        bool, typer.Option("--store", help="Store each DICOM SEG in the PACS that --pacs names.")
    ] = False,
    transport: options.Transport = "auto",
    shm_access: options.Access = "owner",
    timeout: options.PatientTimeout = 600,
    token: options.Token = None,
    ca_file: options.CaFile = None,
) -> None:
    """Segment scans, and write their masks and volumes.

    Each mask lies on its scan's own grid. A second run into a results folder does only what is
    missing, and keeps your corrections.
    """
    from monai_triton.cli import segmenting
    from monai_triton.cohort.memory.manifest import manifest_for
    from monai_triton.cohort.settings import CohortSettings, Shard
    from monai_triton.core.findings import parse_accept
    from monai_triton.finding.inputs import Inputs
    from monai_triton.finding.manifest.columns import parse_layout
    from monai_triton.finding.manifest.lists import read_list
    from monai_triton.finding.selection import parse_rules

    with console.wrong_call():
        accepted, share = parse_accept(accept), Shard.parse(shard)
        archive = new_pacs(pacs, timeout, ca_file) if pacs else None
        if store and not pacs:
            raise ValueError("--store needs --pacs")
        listed = read_list(list_file) if list_file else []
        rules = parse_rules(series or [])
        cases = manifest_for(out, manifest, parse_layout(columns or [], sheet))
        inputs = Inputs(scans or [], listed, rules, archive, exclude or [], cases)
        if not (inputs.typed or inputs.listed or cases):
            raise ValueError("give at least one SCAN, a --list that names one, or a --manifest")
    if out is None and not dry_run:
        raise typer.BadParameter("say where the results go, with -o")
    settings = CohortSettings.of(
        models=tuple(dict.fromkeys(models or ())),
        merge=merge,
        version=version,
        switch_model=switch_model,
        mode=mode,
        keep_largest=keep_largest,
        formats=out and segmenting.formats_for(out, [format.value for format in formats or ()]),
        preview=preview,
        identify=identify,
        retry_failed=retry_failed,
        overwrite=overwrite,
        shard=share,
        store_in=archive if store else None,
        labels=tuple(labels) if labels else None,
        probabilities=probabilities,
        accept=accepted,
    )
    sending = {
        "transport": transport,
        "shm_access": shm_access,
        "timeout": timeout,
        "token": token,
        "ca_file": ca_file,
    }
    call = segmenting.SegmentCall(inputs, out, settings, sending, dry_run, jobs, as_json)
    # `monai-triton-server run` is this command, and brings its own server in the context.
    raise typer.Exit(context.obj(call) if context.obj else call.on_servers(urls))


app.command()(drafting.manifest)
app.command()(evaluating.evaluate)
app.command()(measuring.measure)
app.command()(exporting.export)
app.command()(comparing.compare)


@app.command()
def classify(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="JPEG, PNG or NIfTI files.")
    ],
    model: options.Model,
    urls: options.Urls = None,
    version: Annotated[
        int | None,
        typer.Option("--model-version", min=1, help="The version to call. Default: the newest."),
    ] = None,
    as_json: options.JsonOption = False,
    timeout: options.PatientTimeout = 600,
    token: options.Token = None,
    ca_file: options.CaFile = None,
) -> None:
    """Classify images, and print each class's probability."""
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
    urls: options.Urls = None,
    as_json: options.JsonOption = False,
    timeout: options.Timeout = 30,
    token: options.Token = None,
    ca_file: options.CaFile = None,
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
    urls: options.Urls = None,
    model: options.Model = "spleen_seg",
    timeout: options.Timeout = 20,
    token: options.Token = None,
    ca_file: options.CaFile = None,
) -> None:
    """Check that a model works, as for a container's health check.

    The status is 0 if the model and its network answer, or are busy with other requests.
    """
    from monai_triton.rpc.exchange import check_alive

    with new_client(urls, model=model, timeout=timeout, token=token, ca_file=ca_file) as client:
        for replica in client._replicas.all:
            print(f"{model} at {replica.connection.url}: {check_alive(replica, model, timeout)}")


for service in (web.review, web.gateway, node.receive, node.spool):
    app.command()(service)
