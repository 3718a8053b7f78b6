"""The commands that start the embedded server, and the hidden ones that deploy/serve.sh calls."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.addresses import is_loopback
from monai_triton.cli import console, options
from monai_triton.core.errors import ScanError
from monai_triton.extras import needs_extra
from monai_triton_server.cli import options as shared
from monai_triton_server.cli.options import Device, Repository, SpleenWeights


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not stop a server
        print(text, file=sys.stderr, flush=True)


def serve(
    repository: Repository,
    host: options.Host = "127.0.0.1",
    http_port: shared.HttpPort = 8000,
    grpc_port: shared.GrpcPort = 8001,
    metrics_port: shared.MetricsPort = 8002,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
    device: Device = "auto",
) -> None:
    """Serve a repository's models with the embedded Triton, until Ctrl-C or SIGTERM stops it."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.embedded.preflight import Ports
        from monai_triton_server.embedded.process import is_worth_showing
        from monai_triton_server.embedded.server import EmbeddedServer

    if not is_loopback(host):
        _say(f"Warning: Triton has no authentication; anyone who can reach {host} can use it.")
    ready = threading.Event()

    def log(line: str) -> None:
        if verbose or (ready.is_set() and is_worth_showing(line)):
            _say(line)

    ports = Ports(http_port, grpc_port, metrics_port)
    with EmbeddedServer(repository, host, ports, _say, log, device) as server:
        ready.set()
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
            print(
                f"Ready: {server.grpc_url} and {server.http_url} serve {', '.join(server.models) or 'nothing yet'} "
                f"(metrics on port {server.ports.metrics}).",
                flush=True,
            )
            while True:
                signal.pause()
        _say("Stopping when the requests in flight are done; Ctrl-C stops at once.")


@contextlib.contextmanager
def _spleen_repository(weights: str | None) -> Iterator[Path]:
    """Yield a temporary repository that holds the spleen model."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.adding.cache import spleen_repository
        from monai_triton_server.embedded import wheel

    wheel.check_platform()
    with tempfile.TemporaryDirectory(prefix="monai-triton-run-") as folder:
        spleen_repository(weights, Path(folder, "models"), _say)
        yield Path(folder, "models")


def run(
    scans: Annotated[
        list[str], typer.Argument(metavar="SCAN...", help="Files, folders, zips or glob patterns.")
    ],
    out: options.OutOption,
    weights: SpleenWeights = None,
    series: options.SeriesOption = None,
    exclude: options.ExcludeOption = None,
    mode: options.FolderModeOption = None,
    keep_largest: options.KeepOption = None,
    labels: options.LabelsOption = None,
    probabilities: options.ProbabilitiesOption = None,
    formats: options.FormatOption = None,
    preview: options.PreviewOption = None,
    as_json: options.JsonOption = False,
    accept: options.AcceptOption = None,
    overwrite: options.OverwriteOption = False,
    identify: options.IdentifyOption = False,
    device: Device = "auto",
    repository: Annotated[
        Path | None, typer.Option(help="Take the model from here, and not the spleen model.")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="NAME",
            help="May be repeated. Default: the results folder's, spleen_seg, or the only one.",
        ),
    ] = None,
    merge: options.MergeOption = None,
    switch_model: options.SwitchOption = False,
) -> None:
    """Segment scans without a running server: start one, do as `segment` does, and stop it."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.embedded.choice import choose_model
        from monai_triton_server.embedded.server import EmbeddedServer
        from monai_triton_server.repository.layout import parameters
    from monai_triton.core.card import ModelCard

    if repository and weights:
        raise typer.BadParameter("a repository has its own weights: give --weights or --repository")
    if (others := [name for name in models or () if name != "spleen_seg"]) and not repository:
        raise typer.BadParameter(f"--model {others[0]} needs the --repository that holds it")
    if len(scans) == 1 and not os.path.exists(scans[0]) and not set(scans[0]) & set("*?["):
        raise ScanError(f"{scans[0]}: No such file or directory")  # before a slow export
    from monai_triton.cli import segmenting
    from monai_triton.client import Client
    from monai_triton.cohort.preparing import widest
    from monai_triton.cohort.settings import CohortSettings
    from monai_triton.core.findings import parse_accept
    from monai_triton.finding.inputs import Inputs
    from monai_triton.finding.selection import parse_rules

    with console.wrong_call():
        inputs = Inputs(scans, [], parse_rules(series or []), None, exclude or [])
        accepted = parse_accept(accept)
    settings = CohortSettings.of(
        models=tuple(dict.fromkeys(models or ())),
        merge=merge,
        switch_model=switch_model,
        mode=mode,
        keep_largest=keep_largest,
        formats=segmenting.formats_for(out, [format.value for format in formats or ()]),
        preview=preview,
        overwrite=overwrite,
        identify=identify,
        labels=tuple(labels) if labels else None,
        probabilities=probabilities,
        accept=accepted,
    )
    memory = segmenting.memory_of(out, settings)
    bound = [model for model in memory.models if model.is_bound] if memory else []
    for model in (model for model in bound if model.name != "spleen_seg" and not repository):
        raise model.refusal("which needs the --repository that holds it")
    with contextlib.ExitStack() as stack:
        folder = repository or stack.enter_context(_spleen_repository(weights))
        for model in (model for model in bound if not (folder / model.name).is_dir()):
            raise model.refusal(f"which {folder} does not hold")
        remembered = memory.names if memory else []
        wanted = settings.models or [name for name in remembered if (folder / name).is_dir()]
        configs = [choose_model(folder, name) for name in wanted] or [choose_model(folder, None)]
        if (names := tuple(config.name for config in configs)) != tuple(remembered):
            memory = segmenting.memory_of(out, settings := replace(settings, models=names))
        findings = None

        def read_ahead() -> None:
            nonlocal findings
            with contextlib.suppress(ValueError):  # a mistyped limit, which the load will name
                cards = [ModelCard.from_parameters(parameters(config)) for config in configs]
                limits = widest([card.limits for card in cards])
                findings = inputs.find(limits, cards[0].channels)
                findings.scans[:1] = [scan.read_ahead(limits) for scan in findings.scans[:1]]

        _say("Starting Triton...")
        with (
            EmbeddedServer(
                folder, say=_say, device=device, only=list(names), while_loading=read_ahead
            ) as server,
            Client(server.grpc_url, model=names[0]) as client,
        ):
            status = segmenting.run(
                client, inputs, out, settings, memory, jobs=3, as_json=as_json, findings=findings
            )
    raise typer.Exit(status)


def demo(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The folder for the scan and its results.")
    ] = Path("demo_output"),
    device: Device = "auto",
) -> None:
    """Segment a synthetic CT scan with the small demo network. This needs no download."""
    with _spleen_repository("demo") as folder:
        from monai_triton_server.demo.show import segment_phantom
        from monai_triton_server.embedded.server import EmbeddedServer

        _say("Starting Triton...")
        with EmbeddedServer(folder, say=_say, device=device, only=["spleen_seg"]) as server:
            segment_phantom(server.grpc_url, out)


# The container has only the client's libraries, so these two import nothing else.
def cuda_pool(
    repository: Repository,
    gpus: Annotated[int, typer.Option(help="How many GPUs the server sees.")],
    size: Annotated[int | None, typer.Option(min=1, help="Default: from the models.")] = None,
    every_gpu: Annotated[bool, typer.Option("--every-gpu", help="Also the unused.")] = False,
) -> None:
    """Print the flags that size each GPU's memory pool, one to a line."""
    from monai_triton_server.repository.cuda_pool import pool_bytes, pool_flags, used_gpus

    used = range(gpus) if every_gpu else used_gpus(repository, gpus)
    print(*pool_flags(used, size or pool_bytes(repository)), sep="\n")


def triton_program(program: Path) -> None:
    """Print the path to start in place of this `tritonserver`."""
    from monai_triton_server.embedded.form_bodies import blind_to_forms

    print(blind_to_forms(program, Path(tempfile.mkdtemp(prefix="monai-triton-server-"))))
