"""The commands that start the embedded server, and the hidden ones that deploy/serve.sh calls."""

import contextlib
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.addresses import is_loopback
from monai_triton.cli import options
from monai_triton.extras import needs_extra
from monai_triton_server.cli import options as shared
from monai_triton_server.cli.options import Device, Repository


def say(text: str) -> None:
    """Print a line of the server's to stderr."""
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
        say(f"Warning: Triton has no authentication; anyone who can reach {host} can use it.")
    ready = threading.Event()

    def log(line: str) -> None:
        if verbose or (ready.is_set() and is_worth_showing(line)):
            say(line)

    ports = Ports(http_port, grpc_port, metrics_port)
    with EmbeddedServer(repository, host, ports, say, log, device) as server:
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
        say("Stopping when the requests in flight are done; Ctrl-C stops at once.")


@contextlib.contextmanager
def spleen_repository(weights: str | None) -> Iterator[Path]:
    """Yield a temporary repository that holds the spleen model."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.adding import cache
        from monai_triton_server.embedded import wheel

    wheel.check_platform()
    with tempfile.TemporaryDirectory(prefix="monai-triton-run-") as folder:
        cache.spleen_repository(weights, Path(folder, "models"), say)
        yield Path(folder, "models")


def demo(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="The folder for the scan and its results.")
    ] = Path("demo_output"),
    device: Device = "auto",
) -> None:
    """Segment a synthetic CT scan with the small demo network. This needs no download."""
    with spleen_repository("demo") as folder:
        from monai_triton_server.demo.show import segment_phantom
        from monai_triton_server.embedded.server import EmbeddedServer

        say("Starting Triton...")
        with EmbeddedServer(folder, say=say, device=device, only=["spleen_seg"]) as server:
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
