"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from monai_triton_server.gpu import DEVICE_VARIABLE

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
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    typer.Option(
        envvar=DEVICE_VARIABLE, help="auto takes a GPU that works; cuda fails without one."
    ),
]
