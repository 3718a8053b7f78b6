"""The commands that write or check a repository."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import typer

from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.extras import needs_extra
from monai_triton_server.cli.options import (
    GrpcPort,
    HttpPort,
    MetricsPort,
    Repository,
    SpleenWeights,
)
from monai_triton_server.packing.targets import NEWEST, TritonRelease
from monai_triton_server.runtimes import RUNTIMES

RuntimeName: TypeAlias = Literal[tuple(RUNTIMES)]  # type: ignore[valid-type]
# By its path, since importing its package would load torch.
_TEMPLATE = Path(__file__).parents[1] / "sources/one_file/template.yaml"


def init(
    file: Annotated[
        Path, typer.Argument(help="The YAML file to write. It must not exist yet.")
    ] = Path("model.yaml"),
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
            help="What to add: the YAML file that `init` wrote, the folder or zip of a MONAI bundle or of "
            "nnU-Net's results, a name in MONAI's model zoo, a recipe such as total, or demo."
        ),
    ],
    repository: Repository,
    name: Annotated[
        str | None, typer.Option(help="The model's name. By default it is the source's name.")
    ] = None,
    network_name: Annotated[
        str | None,
        typer.Option(
            help="The name of the model that holds the network. By default it is NAME_network."
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            help="Use this weights file in place of the source's own. For nnU-Net, give a checkpoint's "
            "name; for TotalSegmentator, the folder of its weights."
        ),
    ] = None,
    weights_key: Annotated[
        str | None,
        typer.Option(help="The key of the weights to take, if a checkpoint holds several sets."),
    ] = None,
    configuration: Annotated[
        str | None, typer.Option(help="For nnU-Net, the configuration to add, such as 3d_fullres.")
    ] = None,
    folds: Annotated[
        str | None,
        typer.Option(
            help="For nnU-Net, the folds to average, such as 0,1, or all for fold_all. By default every "
            "numbered fold is used."
        ),
    ] = None,
    no_mirror: Annotated[
        bool, typer.Option("--no-mirror", help="For nnU-Net, do not also run each window mirrored.")
    ] = False,
    step: Annotated[
        float | None,
        typer.Option(
            help="For nnU-Net, the step between windows, as a share of a window's side. The default is "
            "0.5, and 0.8 for TotalSegmentator."
        ),
    ] = None,
    keep_largest: Annotated[
        bool,
        typer.Option(
            "--keep-largest",
            help="Keep only each label's largest part, unless a request says otherwise.",
        ),
    ] = False,
    axis_order: Annotated[
        str | None,
        typer.Option(
            metavar="LAS|as-stored",
            help="For a model that does not reorient scans, the voxel order of its training set, such as "
            "LAS. Every scan is turned to it; as-stored turns none. For nnU-Net, the order is read "
            "from the training set if that is found.",
        ),
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="TRAINING_IMAGE",
            help="Read the voxel order from this training image, or folder of images.",
        ),
    ] = None,
    same_network: Annotated[
        bool,
        typer.Option(
            "--same-network",
            help="For nnU-Net, state that your own trainer changes only the training, and not the network.",
        ),
    ] = False,
    trust: Annotated[
        bool,
        typer.Option(
            "--trust", help="Let Python code that comes with the model run while it is added."
        ),
    ] = False,
    input_type: Annotated[
        Literal["fp32", "int16"],
        typer.Option(
            help="The type in which voxels are sent. int16 halves the bytes, but takes only whole numbers."
        ),
    ] = "fp32",
    gpus: Annotated[
        str | None, typer.Option(help="The GPUs on which the model runs, such as 0,1.")
    ] = None,
    instances: Annotated[
        int | None,
        typer.Option(min=1, help="How many scans the model works on at once, on each GPU."),
    ] = None,
    dynamic_batching: Annotated[
        bool,
        typer.Option(
            "--dynamic-batching", help="Let scans that run at once share the network's batches."
        ),
    ] = False,
    runtime: Annotated[
        RuntimeName, typer.Option(help="The format in which the network is stored.")
    ] = "torchscript",
    tensorrt: Annotated[
        bool,
        typer.Option(
            "--tensorrt",
            help="Ask Triton to run the network with TensorRT. This needs --runtime onnx.",
        ),
    ] = False,
    file_endpoint: Annotated[
        bool,
        typer.Option(
            "--file-endpoint",
            help="Also add the model NAME_file, which takes a .nii.gz file and returns one.",
        ),
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            help="Prove the model: run one scan through its makers' own code too, and compare the results."
        ),
    ] = True,
    check_scan: Annotated[
        list[Path] | None,
        typer.Option(
            help="The scan for the proof, given once for each channel. By default a synthetic scan is used."
        ),
    ] = None,
) -> None:
    """Add a model to a repository, or a new version if the repository has that name already."""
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
        from monai_triton_server.repository.configs import ServingOptions

    serving = ServingOptions(tuple(map(int, numbers)), instances, dynamic_batching, tensorrt)
    given |= {"serving": serving, "check_scan": tuple(check_scan or ())}
    given |= {"folds": chosen, "mirror": not no_mirror}
    # Every other field of `AddOptions` is the argument of the same name.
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
        str,
        typer.Option(
            metavar="YY.MM", help="The release of Triton's container that will run the models."
        ),
    ] = NEWEST,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Build a small archive without CUDA, for the CPU.")
    ] = False,
) -> None:
    """Build monai.tar.gz, the environment that NVIDIA's server needs for a repository's models."""
    try:
        target = TritonRelease(triton, cpu)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    with needs_extra("server", "Packing"):
        from monai_triton_server.packing import pack as packing

    packing.pack(repository, target, lambda text: print(text, flush=True))


def doctor(
    repository: Repository = Path("models"),
    http_port: HttpPort = 8000,
    grpc_port: GrpcPort = 8001,
    metrics_port: MetricsPort = 8002,
) -> None:
    """Check this machine and a repository, and say how to mend what is wrong."""
    from monai_triton_server.cli.doctor import examine
    from monai_triton_server.embedded.preflight import Ports

    raise typer.Exit(int(not examine(repository, Ports(http_port, grpc_port, metrics_port), print)))
