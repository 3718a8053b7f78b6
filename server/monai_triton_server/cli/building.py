"""The commands that write or check a repository."""

import json
import shlex
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from typer import Argument, BadParameter, Exit, Option

from monai_triton.cli import console
from monai_triton.cli.options import JsonOption
from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.extras import needs_extra
from monai_triton_server.cli import options as shared
from monai_triton_server.cli.options import Repository, SpleenWeights
from monai_triton_server.packing.targets import NEWEST, TritonRelease
from monai_triton_server.runtimes import RUNTIMES

RuntimeName: TypeAlias = Literal[tuple(RUNTIMES)]  # type: ignore[valid-type]
# By its path, since importing its package would load torch.
_TEMPLATE = Path(__file__).parents[1] / "sources/one_file/template.yaml"


def init(
    file: Annotated[Path, Argument(help="The new YAML file to write.")] = Path("model.yaml"),
) -> None:
    """Write a short YAML file in which to describe a network that you have trained."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise BadParameter(f"{file} must end in .yaml")
    quoted = shlex.quote(file.name.replace("\n", "?"))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as stream:
            stream.write(_TEMPLATE.read_text("utf-8").replace("model.yaml", quoted))
    except OSError as error:
        raise OutputError.of(file, error) from error
    print(
        f"Edit {file}, and then: monai-triton-server add {shlex.quote(str(file))} --repository my_models"
    )


def catalogue(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[WORD]", help="A structure to look for, or a model whose labels to show."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the models that `add` knows by name, or find those that have a structure."""
    with needs_extra("server", "The catalogue"):
        from monai_triton_server.sources import catalogue as known

    text = " ".join(words or ()).strip()
    if found := list(known.search(text) if text else known.entries()):
        for line in (
            [json.dumps(asdict(entry)) for entry in found] if as_json else known.table(found)
        ):
            console.say(line)
    elif not as_json:
        console.note(
            f"No model has {text!r} in its labels or its name{known.suggestion(text) or '.'}"
        )


def add(
    source: Annotated[
        str,
        Argument(
            help="What to add: the YAML file that `init` wrote, the folder or zip of a MONAI bundle or of "
            "nnU-Net's results, a name in MONAI's model zoo, or a name from `catalogue`, such as total or demo."
        ),
    ],
    repository: Repository,
    name: Annotated[str | None, Option(help="The model's name. Default: the source's.")] = None,
    network_name: Annotated[
        str | None, Option(help="The name of the network's model. Default: NAME_network.")
    ] = None,
    weights: Annotated[
        Path | None,
        Option(help="Other weights: a file, nnU-Net's checkpoint, or TotalSegmentator's folder."),
    ] = None,
    weights_key: Annotated[
        str | None, Option(help="The key of the weights, if a checkpoint holds several sets.")
    ] = None,
    configuration: Annotated[
        str | None,
        Option(help="Which of nnU-Net's configurations, such as 3d_fullres. Default: its best."),
    ] = None,
    folds: Annotated[
        str | None,
        Option(
            help="nnU-Net's folds, such as 0,1, or all for fold_all. Default: all numbered ones."
        ),
    ] = None,
    no_mirror: Annotated[
        bool, Option("--no-mirror", help="For nnU-Net, do not also run each window mirrored.")
    ] = False,
    step: Annotated[
        float | None,
        Option(help="nnU-Net's step, as a share of a window. Default: 0.5; for total: 0.8."),
    ] = None,
    keep_largest: Annotated[
        bool, Option("--keep-largest", help="By default, keep only each label's largest part.")
    ] = False,
    axis_order: Annotated[
        str | None,
        Option(
            metavar="LAS|as-stored",
            help="For a model that does not reorient scans, the voxel order of its training set. "
            "Every scan is turned to it; as-stored turns none.",
        ),
    ] = None,
    like: Annotated[
        Path | None,
        Option(metavar="TRAINING_IMAGE", help="Read the voxel order from this image or folder."),
    ] = None,
    same_network: Annotated[
        bool, Option("--same-network", help="State that your nnU-Net trainer keeps the network.")
    ] = False,
    trust: Annotated[bool, Option("--trust", help="Let the model's own Python code run.")] = False,
    input_type: Annotated[
        Literal["fp32", "int16"], Option(help="int16 sends half the bytes, but only whole numbers.")
    ] = "fp32",
    gpus: Annotated[str | None, Option(help="The GPUs to run on, such as 0,1.")] = None,
    instances: Annotated[int | None, Option(min=1, help="Scans at once, on each GPU.")] = None,
    dynamic_batching: Annotated[
        bool, Option("--dynamic-batching", help="Let scans that run at once share batches.")
    ] = False,
    runtime: Annotated[RuntimeName, Option(help="The network's format.")] = "torchscript",
    tensorrt: Annotated[bool, Option("--tensorrt", help="Run ONNX with TensorRT.")] = False,
    file_endpoint: Annotated[
        bool, Option("--file-endpoint", help="Also add NAME_file, which takes and gives a .nii.gz.")
    ] = False,
    check: Annotated[bool, Option(help="Prove the model against its makers' own code.")] = True,
    check_scan: Annotated[
        list[Path] | None,
        Option(help="The scan for the proof, once for each channel. Default: a synthetic scan."),
    ] = None,
) -> None:
    """Add a model to a repository, or a new version if the repository has that name already."""
    given = dict(locals())
    numbers = [text.strip() for text in gpus.split(",")] if gpus else []
    if not all(text.isdecimal() for text in numbers):
        raise BadParameter(f"--gpus takes numbers such as 0,1; got {gpus}")
    chosen = None if folds is None else tuple(folds.replace(",", " ").split())
    if chosen is not None and not (chosen and all(f.isdecimal() or f == "all" for f in chosen)):
        raise BadParameter(f"--folds takes numbers such as 0,1, or all; got {folds}")
    if step is not None and not 0.05 <= step <= 1:
        raise BadParameter(f"--step takes a share from 0.05 to 1; got {step}")
    if tensorrt and runtime not in (able := [n for n, r in RUNTIMES.items() if r.has_tensorrt]):
        raise BadParameter(f"--tensorrt needs --runtime {' or '.join(able)}")
    with needs_extra("server", "Adding a model"):
        from monai_triton_server.adding import add as adding
        from monai_triton_server.repository.configs import ServingOptions

    serving = ServingOptions(tuple(map(int, numbers)), instances, dynamic_batching, tensorrt)
    given |= {"serving": serving, "check_scan": tuple(check_scan or ())}
    given |= {"folds": chosen, "mirror": not no_mirror}
    # Every other field of `AddOptions` is the argument of the same name.
    options = {field.name: given[field.name] for field in fields(adding.AddOptions)}
    adding.add(source, repository, adding.AddOptions(**options), print)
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
    tutorial: Annotated[bool, Option("--tutorial", help="The original tutorial's models.")] = False,
) -> None:
    """Write spleen_seg and segmentation_3d. This is what download_model_repo.sh calls."""
    with needs_extra("server", "Writing the repository"):
        from monai_triton_server.adding.add import add_spleen

    add_spleen(repository, weights, print, tutorial=tutorial)
    warn_of_stale_archive(repository)


def pack(
    repository: Repository,
    triton: Annotated[str, Option(metavar="YY.MM", help="The container's release.")] = NEWEST,
    cpu: Annotated[bool, Option("--cpu", help="Build a small archive without CUDA.")] = False,
) -> None:
    """Build monai.tar.gz, the environment that NVIDIA's server needs for a repository's models."""
    try:
        target = TritonRelease(triton, cpu)
    except ValueError as error:
        raise BadParameter(str(error)) from error
    with needs_extra("server", "Packing"):
        from monai_triton_server.packing import pack as packing

    packing.pack(repository, target, lambda text: print(text, flush=True))


def doctor(
    repository: Repository = Path("models"),
    http_port: shared.HttpPort = 8000,
    grpc_port: shared.GrpcPort = 8001,
    metrics_port: shared.MetricsPort = 8002,
) -> None:
    """Check this machine and a repository, and say how to mend what is wrong."""
    from monai_triton_server.cli.doctor import examine
    from monai_triton_server.embedded.preflight import Ports

    raise Exit(int(not examine(repository, Ports(http_port, grpc_port, metrics_port), print)))
