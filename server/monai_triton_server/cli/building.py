"""The commands that write or check a repository."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import typer

from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.extras import needs_extra
from monai_triton_server.cli.options import Port, Repository, SpleenWeights
from monai_triton_server.packing.targets import NEWEST, Target
from monai_triton_server.runtimes import RUNTIMES

RuntimeName: TypeAlias = Literal[tuple(RUNTIMES)]  # type: ignore[valid-type]
# By its path, since importing its package would load torch.
_TEMPLATE = Path(__file__).parents[1] / "sources/one_file/template.yaml"


def init(
    file: Annotated[Path, typer.Argument(help="The file to write.")] = Path("model.yaml"),
) -> None:
    """Write a short YAML file in which to describe a network that you have trained."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise typer.BadParameter(f"{file} must end in .yaml")
    text = _TEMPLATE.read_text("utf-8").replace(
        "model.yaml", shlex.quote(file.name.replace("\n", "?"))
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise OutputError.of(file, error) from error
    print(
        f"Edit {file}, and then: monai-triton-server add {shlex.quote(str(file))} --repository my_models"
    )


def add(
    source: Annotated[
        str,
        typer.Argument(
            help="The YAML file of `init`; the folder or zip of a bundle or of nnU-Net's results; a "
            "model zoo name; a recipe, such as total; or demo."
        ),
    ],
    repository: Repository,
    name: Annotated[str | None, typer.Option(help="Default: the source's name.")] = None,
    network_name: Annotated[str | None, typer.Option(help="Default: NAME_network.")] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            help="A weights file, in place of the bundle's. For nnU-Net, a checkpoint's name; for "
            "TotalSegmentator, its weights' folder."
        ),
    ] = None,
    weights_key: Annotated[
        str | None, typer.Option(help="Which weights, where a checkpoint holds several sets.")
    ] = None,
    configuration: Annotated[
        str | None, typer.Option(help="nnU-Net: which of several, such as 3d_fullres.")
    ] = None,
    folds: Annotated[
        str | None, typer.Option(help="nnU-Net: such as 0,1 or all. Default: the numbered ones.")
    ] = None,
    no_mirror: Annotated[
        bool, typer.Option("--no-mirror", help="nnU-Net: run no flips of each window.")
    ] = False,
    step: Annotated[
        float | None,
        typer.Option(
            help="nnU-Net: the share of a side between windows. Default: 0.5; for TotalSegmentator 0.8."
        ),
    ] = None,
    keep_largest: Annotated[
        bool, typer.Option("--keep-largest", help="By default, keep each label's largest part.")
    ] = False,
    axis_order: Annotated[
        str | None,
        typer.Option(
            metavar="LAS|as-stored",
            help="For a model that does not reorient: its training set's voxel order, to which "
            "every scan is turned. as-stored turns none. Default for nnU-Net: the order found.",
        ),
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="TRAINING_IMAGE", help="Take that order from this file, or folder of files."
        ),
    ] = None,
    same_network: Annotated[
        bool,
        typer.Option("--same-network", help="nnU-Net: your own trainer changes only the training."),
    ] = False,
    trust: Annotated[
        bool, typer.Option("--trust", help="Let the model's own Python code run now.")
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
    check: Annotated[
        bool, typer.Option(help="Prove it against its makers' own run of one scan.")
    ] = True,
    check_scan: Annotated[
        list[Path] | None,
        typer.Option(help="That scan; once per channel. Default: a synthetic one."),
    ] = None,
) -> None:
    """Add a model to a repository, as a new one or as a new version."""
    given = dict(locals())
    numbers = [text.strip() for text in gpus.split(",")] if gpus else []
    if not all(text.isdecimal() for text in numbers):
        raise typer.BadParameter(f"--gpus takes numbers such as 0,1; got {gpus}")
    chosen = None if folds is None else tuple(folds.replace(",", " ").split())
    if chosen is not None and not (chosen and all(f.isdecimal() or f == "all" for f in chosen)):
        raise typer.BadParameter(f"--folds takes numbers such as 0,1, or all; got {folds}")
    if step is not None and not 0.05 <= step <= 1:
        raise typer.BadParameter(f"--step takes a share from 0.05 to 1; got {step}")
    if tensorrt and runtime not in (able := [n for n, r in RUNTIMES.items() if r.has_tensorrt]):
        raise typer.BadParameter(f"--tensorrt needs --runtime {' or '.join(able)}")
    with needs_extra("server", "Adding a model"):
        from monai_triton_server.adding import add as adding
        from monai_triton_server.repository.configs import Serving

    serving = Serving(tuple(map(int, numbers)), instances, dynamic_batching, tensorrt)
    given |= {"serving": serving, "check_scan": tuple(check_scan or ())}
    given |= {"folds": chosen, "mirror": not no_mirror}
    # Every other field of `Options` is the argument of the same name.
    options = adding.AddOptions(
        **{field.name: given[field.name] for field in fields(adding.AddOptions)}
    )
    adding.add(source, repository, options, print)
    warn_of_stale_archive(repository)


def warn_of_stale_archive(repository: Path) -> None:
    """Tell the user if `pack` has to be run again."""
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
    warn_of_stale_archive(repository)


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
