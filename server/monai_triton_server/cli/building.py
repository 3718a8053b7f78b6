"""The commands that write or check a repository."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import typer

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.extras import needs_extra
from monai_triton_server.cli.options import Port, Repository, SpleenWeights
from monai_triton_server.packing.targets import NEWEST, Target
from monai_triton_server.runtimes import RUNTIMES

RuntimeName: TypeAlias = Literal[tuple(RUNTIMES)]  # type: ignore[valid-type]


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
        Literal["fp32", "int16"], typer.Option(help="int16 halves the bytes sent.")
    ] = "fp32",
    gpus: Annotated[str | None, typer.Option(help="The GPUs to use, such as 0,1.")] = None,
    instances: Annotated[
        int | None, typer.Option(min=1, help="Scans in progress at once, per GPU.")
    ] = None,
    dynamic_batching: Annotated[
        bool, typer.Option("--dynamic-batching", help="Let concurrent scans share batches.")
    ] = False,
    runtime: Annotated[RuntimeName, typer.Option(help="The network's format.")] = "torchscript",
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
    given = dict(locals())
    numbers = [text.strip() for text in gpus.split(",")] if gpus else []
    if not all(text.isdecimal() for text in numbers):
        raise typer.BadParameter(f"--gpus takes numbers such as 0,1; got {gpus}")
    if tensorrt and runtime not in (able := [n for n, r in RUNTIMES.items() if r.has_tensorrt]):
        raise typer.BadParameter(f"--tensorrt needs --runtime {' or '.join(able)}")
    with needs_extra("server", "Adding a bundle"):
        from monai_triton_server.adding import add as adding
        from monai_triton_server.repository.configs import Serving

    serving = Serving(tuple(map(int, numbers)), instances, dynamic_batching, tensorrt)
    given |= {"serving": serving, "check_scan": tuple(check_scan or ())}
    # Every other field of `Options` is the argument of the same name.
    options = adding.Options(**{field.name: given[field.name] for field in fields(adding.Options)})
    adding.add(source, repository, options, print)
    _warn_of_stale_archive(repository)


def _warn_of_stale_archive(repository: Path) -> None:
    from monai_triton_server.cli.doctor import check_archive

    try:
        check_archive(repository)
    except MonaiTritonError as error:
        print(f"Warning: {error}")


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


def cuda_pool(repository: Repository) -> None:
    """Print the bytes for --cuda-memory-pool-byte-size. This is what deploy/serve.sh calls."""
    from monai_triton_server.repository.cuda_pool import pool_bytes

    print(pool_bytes(repository))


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
