"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from monai_triton_server.gpu import DEVICE_VARIABLE

Repository = Annotated[
    Path, typer.Option(help="The model repository: the folder that holds the models.")
]
SpleenWeights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        metavar="SOURCE",
        help="The weights of the spleen model: a bundle's folder or zip, a model.pt, or the word "
        "demo. By default, MONAI's published weights are downloaded.",
    ),
]


def _port(purpose: str) -> Any:
    return typer.Option(min=0, max=65535, help=f"The port for {purpose}. 0 picks a free port.")


HttpPort = Annotated[int, _port("HTTP requests")]
GrpcPort = Annotated[int, _port("gRPC requests")]
MetricsPort = Annotated[int, _port("Prometheus metrics")]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    typer.Option(
        envvar=DEVICE_VARIABLE,
        help="Where the models run. auto takes a GPU if one works, and else the CPU. cuda fails "
        "without a GPU.",
    ),
]
