"""The options that say which server to call and how, and the client that they give."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from monai_triton.cli import console

if TYPE_CHECKING:
    from monai_triton.client import Client


def _patient_by_default(context: typer.Context, seconds: float) -> float:
    from monai_triton.rpc.connection import Patience

    source = context.get_parameter_source("timeout")
    return Patience(seconds) if source and source.name == "DEFAULT" else seconds


Transport = Annotated[
    Literal["auto", "shm", "cuda-shm", "wire"],
    typer.Option(help="auto: shared memory where it works."),
]
Access = Annotated[
    Literal["owner", "group", "all"], typer.Option(help="Who may open the scans in shared memory.")
]
Urls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        envvar="MONAI_TRITON_URL",
        help="grpc://, http://, grpcs:// or https://HOST:PORT. Repeat it for replicas. "
        "Default: grpc://localhost:8001.",
    ),
]
Model = Annotated[str, typer.Option(help="The model's name.")]
Version = Annotated[int | None, typer.Option("--model-version", min=1, help="Default: the newest.")]
Timeout = Annotated[float, typer.Option(help="Seconds for each call, retries included.")]
PatientTimeout = Annotated[
    float,
    typer.Option(
        callback=_patient_by_default,
        show_default=False,
        help="Seconds for each call, retries included. Default: as long as the server makes "
        "progress, and 600 s without any.",
    ),
]
Token = Annotated[
    str | None, typer.Option(envvar="MONAI_TRITON_TOKEN", help="A bearer token for a gateway.")
]
CaFile = Annotated[Path | None, typer.Option(help="The certificate to trust for TLS.")]


def new_client(urls: list[str] | None, **options: Any) -> "Client":
    """`options` are those of `Client`."""
    from monai_triton.client import DEFAULT_URL, Client

    with console.wrong_call():
        return Client(urls or DEFAULT_URL, **options)
