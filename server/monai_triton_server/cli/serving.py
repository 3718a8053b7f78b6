"""The commands that start the embedded server."""

import contextlib
import ipaddress
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from monai_triton import cli
from monai_triton.cli import console
from monai_triton.core.errors import ScanError
from monai_triton.core.extras import needs_extra
from monai_triton_server.cli.options import Device, Port, Repository, SpleenWeights


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not stop a server
        print(text, file=sys.stderr, flush=True)


def serve(
    repository: Repository,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
    device: Device = "auto",
) -> None:
    """Serve a repository with the embedded Triton, until Ctrl-C or SIGTERM."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.embedded.preflight import Ports
        from monai_triton_server.embedded.process import is_worth_showing
        from monai_triton_server.embedded.server import EmbeddedServer

    if not _is_loopback(host):
        _say(
            f"Warning: Triton has no authentication; anyone who can reach {host} can use this server."
        )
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextlib.contextmanager
def _spleen_server(weights: str | None, device: str) -> Iterator[str]:
    """The URL of a server of its own, on free ports."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.adding.add import add_spleen
        from monai_triton_server.embedded import wheel
        from monai_triton_server.embedded.server import EmbeddedServer

    wheel.check_platform()
    with tempfile.TemporaryDirectory(prefix="monai-triton-run-") as folder:
        _say("Exporting the network...")
        add_spleen(Path(folder), weights, lambda _: None, check=False)
        _say("Starting Triton...")
        with EmbeddedServer(Path(folder), say=_say, device=device) as server:
            yield server.grpc_url


def run(
    scans: Annotated[
        list[str], typer.Argument(metavar="SCAN...", help="Files, folders, zips or globs.")
    ],
    out: console.OutOption,
    weights: SpleenWeights = None,
    series: console.SeriesOption = None,
    exclude: console.ExcludeOption = None,
    mode: console.ModeOption = console.Mode.exact,
    keep_largest: console.KeepOption = None,
    labels: console.LabelsOption = None,
    probabilities: console.ProbabilitiesOption = False,
    formats: console.FormatOption = None,
    preview: console.PreviewOption = False,
    as_json: console.JsonOption = False,
    overwrite: console.OverwriteOption = False,
    device: Device = "auto",
) -> None:
    """Start a server, segment the spleen in the scans, and stop it."""
    # All the other arguments are `segment`'s own.
    options = {k: v for k, v in locals().items() if k not in ("weights", "device")}
    if len(scans) == 1 and not os.path.exists(scans[0]) and not set(scans[0]) & set("*?["):
        raise ScanError(f"{scans[0]}: No such file or directory")  # before the slow start
    with _spleen_server(weights, device) as url:
        cli.segment(urls=[url], **options)


def demo(
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder.")] = Path("demo_output"),
    device: Device = "auto",
) -> None:
    """Segment a phantom with the shipped demo network, offline."""
    with _spleen_server("demo", device) as url:
        from monai_triton_server.demo.show import segment_phantom

        segment_phantom(url, out)
