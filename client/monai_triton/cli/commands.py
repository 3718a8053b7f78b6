"""The commands and their options. Heavy imports wait inside them, so that --help is quick."""

import contextlib
import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import connecting, console, node, options, web
from monai_triton.cli.connecting import CaFile, Model, Token, Urls, new_client
from monai_triton.core.errors import ScanError, ServerError

app = console.new_app("Call MONAI models on a Triton server.")


@app.command()
def segment(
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
        typer.Option(help="A CSV file with the columns case and image, in place of SCAN."),
    ] = None,
    series: options.SeriesOption = None,
    exclude: options.ExcludeOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the scans that were found, and segment none.")
    ] = False,
    urls: Urls = None,
    model: Annotated[
        str | None, typer.Option(help="The model. Default: the results folder's, or spleen_seg.")
    ] = None,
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
        typer.Option(min=1, help="How many scans to work on at once. Default: servers + 2."),
    ] = None,
    pacs: Annotated[
        str | None, typer.Option(help="The DICOMweb URL of a PACS. Each SCAN is then a series UID.")
    ] = None,
    store: Annotated[
        bool, typer.Option("--store", help="Store each DICOM SEG in the PACS that --pacs names.")
    ] = False,
    transport: connecting.Transport = "auto",
    shm_access: connecting.Access = "owner",
    timeout: connecting.PatientTimeout = 600,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Segment scans, and write their masks and volumes.

    Each mask lies on its scan's own grid. A second run into a results folder does only what is
    missing, and keeps your corrections.
    """
    from monai_triton.cli import outcomes, segmenting
    from monai_triton.client import DEFAULT_MODEL
    from monai_triton.cohort.settings import CohortSettings
    from monai_triton.core.findings import parse_accept
    from monai_triton.finding.inputs import Inputs
    from monai_triton.finding.manifest.cases import Manifest
    from monai_triton.finding.manifest.lists import read_list
    from monai_triton.finding.selection import parse_rules

    with console.wrong_call():
        accepted = parse_accept(accept)
        archive = connecting.new_pacs(pacs, timeout, ca_file) if pacs else None
        if store and not pacs:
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
        mode=mode,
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
    memory = segmenting.memory_of(out, settings) if out else None
    name = (memory.name if memory else model) or DEFAULT_MODEL
    sending = {"transport": transport, "shm_access": shm_access, "timeout": timeout}
    connect = partial(new_client, urls, model=name, token=token, ca_file=ca_file, **sending)
    if dry_run or out is None:

        def channels() -> list[str]:
            with contextlib.suppress(ServerError), connect() as client:
                return client._describe(version=memory.version if memory else version).channels
            return []

        raise typer.Exit(outcomes.show_dry_run(inputs, channels, as_json=as_json))
    with connect() as client:
        jobs = jobs or len(urls or [""]) + 2
        status = segmenting.run(client, inputs, out, settings, memory, jobs=jobs, as_json=as_json)
    raise typer.Exit(status)


@app.command()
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
    version: Annotated[
        int | None,
        typer.Option("--model-version", min=1, help="The version to call. Default: the newest."),
    ] = None,
    as_json: options.JsonOption = False,
    timeout: connecting.PatientTimeout = 600,
    token: Token = None,
    ca_file: CaFile = None,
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
    urls: Urls = None,
    as_json: options.JsonOption = False,
    timeout: connecting.Timeout = 30,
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
    timeout: connecting.Timeout = 20,
    token: Token = None,
    ca_file: CaFile = None,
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
