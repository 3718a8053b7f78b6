"""The `monai-triton-server` command. Heavy imports wait inside the commands."""

import contextlib
import ipaddress
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import console
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.extras import needs_extra
from monai_triton_server.gpu import DEVICE_VARIABLE
from monai_triton_server.packing.targets import NEWEST, Target

app = console.new_app("Turn MONAI bundles into Triton models, and serve them.")

Repository = Annotated[Path, typer.Option(help="The model repository.")]
SpleenWeights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        metavar="SOURCE",
        help="A bundle's folder or zip, a model.pt, or demo. Default: the published weights.",
    ),
]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]


class InputType(str, Enum):
    fp32 = "fp32"
    int16 = "int16"


class Runtime(str, Enum):
    torchscript = "torchscript"
    onnx = "onnx"


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[
    Device,
    typer.Option(
        envvar=DEVICE_VARIABLE, help="auto takes a GPU that works; cuda fails without one."
    ),
]


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not stop a server
        print(text, file=sys.stderr, flush=True)


@app.command()
def add(
    source: Annotated[
        str, typer.Argument(help="A model zoo name, a recipe, a bundle's folder or zip, or demo.")
    ],
    repository: Repository,
    name: Annotated[str | None, typer.Option(help="Default: the source's name.")] = None,
    network_name: Annotated[str | None, typer.Option(help="Default: NAME_network.")] = None,
    weights: Annotated[
        Path | None, typer.Option(help="A weights file, in place of the bundle's.")
    ] = None,
    keep_largest: Annotated[
        bool, typer.Option("--keep-largest", help="By default, keep each label's largest part.")
    ] = False,
    axis_order: Annotated[
        str | None,
        typer.Option(help="For a bundle that does not reorient: its order, such as RAS."),
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Let the bundle's own scripts run now.")
    ] = False,
    input_type: Annotated[
        InputType, typer.Option(help="int16 halves the bytes sent.")
    ] = InputType.fp32,
    gpus: Annotated[str | None, typer.Option(help="The GPUs to use, such as 0,1.")] = None,
    instances: Annotated[
        int | None, typer.Option(min=1, help="Scans in progress at once, per GPU.")
    ] = None,
    dynamic_batching: Annotated[
        bool, typer.Option("--dynamic-batching", help="Let concurrent scans share batches.")
    ] = False,
    runtime: Annotated[Runtime, typer.Option(help="The network's format.")] = Runtime.torchscript,
    tensorrt: Annotated[
        bool, typer.Option("--tensorrt", help="With onnx: accelerate by TensorRT.")
    ] = False,
    file_endpoint: Annotated[
        bool, typer.Option("--file-endpoint", help="Add NAME_file: .nii.gz in, .nii.gz out.")
    ] = False,
    check: Annotated[bool, typer.Option(help="Compare with stock MONAI on one scan.")] = True,
    check_scan: Annotated[
        list[Path] | None,
        typer.Option(help="That scan; once per channel. Default: a synthetic one."),
    ] = None,
) -> None:
    """Add a MONAI bundle to a repository, as a new model or a new version of one."""
    numbers = [text.strip() for text in gpus.split(",")] if gpus else []
    if not all(text.isdecimal() for text in numbers):
        raise typer.BadParameter(f"--gpus takes numbers such as 0,1; got {gpus}")
    if tensorrt and runtime is not Runtime.onnx:
        raise typer.BadParameter("--tensorrt needs --runtime onnx")
    with needs_extra("server", "Adding a bundle"):
        from monai_triton_server.adding import add as adding
        from monai_triton_server.repository.configs import Serving

    options = adding.Options(
        name=name,
        network_name=network_name,
        weights=weights,
        keep_largest=keep_largest,
        input_type=input_type.value,
        runtime=runtime.value,
        axis_order=axis_order,
        trust=trust,
        file_endpoint=file_endpoint,
        check=check,
        check_scan=tuple(check_scan or ()),
        serving=Serving(tuple(map(int, numbers)), instances, dynamic_batching, tensorrt),
    )
    adding.add(source, repository, options, print)
    _warn_of_stale_archive(repository)


def _warn_of_stale_archive(repository: Path) -> None:
    from monai_triton_server.cli.doctor import check_archive

    try:
        check_archive(repository)
    except MonaiTritonError as error:
        print(f"Warning: {error}")


@app.command(hidden=True)
def download(
    repository: Repository,
    weights: SpleenWeights = None,
    tutorial: Annotated[
        bool, typer.Option("--tutorial", help="The original tutorial's pair of models.")
    ] = False,
) -> None:
    """Write spleen_seg and segmentation_3d. This is what download_model_repo.sh calls."""
    with needs_extra("server", "Writing the repository"):
        from monai_triton_server.adding.add import add_spleen

    add_spleen(repository, weights, print, tutorial=tutorial)
    _warn_of_stale_archive(repository)


@app.command(hidden=True)
def cuda_pool(repository: Repository) -> None:
    """Print the bytes for --cuda-memory-pool-byte-size. This is what deploy/serve.sh calls."""
    from monai_triton_server.repository.cuda_pool import pool_bytes

    print(pool_bytes(repository))


@app.command()
def pack(
    repository: Repository,
    triton: Annotated[
        str, typer.Option(metavar="YY.MM", help="The release of Triton's container.")
    ] = NEWEST,
    cpu: Annotated[bool, typer.Option("--cpu", help="A small archive, without CUDA.")] = False,
) -> None:
    """Build monai.tar.gz, the environment that NVIDIA's server needs for a repository's models."""
    try:
        target = Target(triton, cpu)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    with needs_extra("server", "Packing"):
        from monai_triton_server.packing import pack as packing

    packing.pack(repository, target, lambda text: print(text, flush=True))


@app.command()
def doctor(
    repository: Repository = Path("models"),
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
) -> None:
    """Check this machine and a repository, and say how to mend what is wrong."""
    from monai_triton_server.cli.doctor import examine
    from monai_triton_server.embedded.preflight import Ports

    raise typer.Exit(int(not examine(repository, Ports(http_port, grpc_port, metrics_port), print)))


@app.command()
def serve(
    repository: Repository,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
    device: DeviceOption = Device.auto,
) -> None:
    """Serve a repository with the embedded Triton, until Ctrl-C or SIGTERM."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.embedded.preflight import Ports
        from monai_triton_server.embedded.process import is_worth_showing
        from monai_triton_server.embedded.server import EmbeddedServer

    if not _is_loopback(host):
        say(
            f"Warning: Triton has no authentication; anyone who can reach {host} can use this server."
        )
    ready = threading.Event()

    def log(line: str) -> None:
        if verbose or (ready.is_set() and is_worth_showing(line)):
            say(line)

    with EmbeddedServer(
        repository, host, Ports(http_port, grpc_port, metrics_port), say, log, device.value
    ) as server:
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextlib.contextmanager
def _spleen_server(weights: str | None, device: Device) -> Iterator[str]:
    """The URL of a server of its own, on free ports."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.adding.add import add_spleen
        from monai_triton_server.embedded import wheel
        from monai_triton_server.embedded.server import EmbeddedServer

    wheel.check_platform()
    with tempfile.TemporaryDirectory(prefix="monai-triton-run-") as folder:
        say("Exporting the network...")
        add_spleen(Path(folder), weights, lambda _: None, check=False)
        say("Starting Triton...")
        with EmbeddedServer(Path(folder), say=say, device=device.value) as server:
            yield server.grpc_url


@app.command()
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
    formats: console.FormatOption = None,
    preview: console.PreviewOption = False,
    as_json: console.JsonOption = False,
    overwrite: console.OverwriteOption = False,
    device: DeviceOption = Device.auto,
) -> None:
    """Start a server, segment the spleen in the scans, and stop it."""
    from monai_triton import cli

    if len(scans) == 1 and not os.path.exists(scans[0]) and not set(scans[0]) & set("*?["):
        raise ScanError(f"{scans[0]}: No such file or directory")  # before the slow start
    with _spleen_server(weights, device) as url:
        cli.segment(
            scans,
            out,
            series=series,
            exclude=exclude,
            overwrite=overwrite,
            urls=[url],
            mode=mode,
            keep_largest=keep_largest,
            formats=formats,
            preview=preview,
            as_json=as_json,
        )


@app.command()
def demo(
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder.")] = Path("demo_output"),
    device: DeviceOption = Device.auto,
) -> None:
    """Segment a phantom with the shipped demo network, offline."""
    with _spleen_server("demo", device) as url:
        from monai_triton_server.demo.show import segment_phantom

        segment_phantom(url, out)


def main() -> None:
    console.run_app(app)
