"""The options that say which server or PACS to call, and the clients that are made from them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from monai_triton.cli import console

if TYPE_CHECKING:
    from monai_triton.client import Client
    from monai_triton.finding.pacs import Pacs


def _patient_by_default(context: typer.Context, seconds: float) -> float:
    from monai_triton.rpc.connection import ProgressTimeout

    source = context.get_parameter_source("timeout")
    return ProgressTimeout(seconds) if source and source.name == "DEFAULT" else seconds


Transport = Annotated[
    Literal["auto", "shm", "cuda-shm", "wire"],
    typer.Option(help="How scans reach the server. auto uses shared memory where that works."),
]
Access = Annotated[
    Literal["owner", "group", "all"],
    typer.Option(help="Who may open shared memory. Widen it if the server runs as another user."),
]
Urls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="MONAI_TRITON_URL",
        help="The Triton server, as grpc://, http://, grpcs:// or https://HOST:PORT. Repeat it "
        "to share the work among several servers. Default: grpc://localhost:8001.",
    ),
]
Model = Annotated[str, typer.Option(help="The name of the model on the server.")]
Timeout = Annotated[float, typer.Option(help="The most seconds for a call, retries included.")]
PatientTimeout = Annotated[
    float,
    typer.Option(
        callback=_patient_by_default,
        show_default=False,
        help="The most seconds for a call, retries included. Default: a call goes on while the "
        "server makes progress, and fails after 600 s without any.",
    ),
]
Token = Annotated[
    str | None,
    typer.Option(envvar="MONAI_TRITON_TOKEN", help="A bearer token for Triton's proxy, if any."),
]
CaFile = Annotated[Path | None, typer.Option(help="A file of certificates to trust for TLS.")]


def new_client(urls: list[str] | None, **options: Any) -> "Client":
    """Return a `Client` with these options. A bad option ends the command with status 2."""
    from monai_triton.client import DEFAULT_URL, Client

    with console.wrong_call():
        return Client(urls or DEFAULT_URL, **options)


def new_pacs(url: str, timeout_s: float, ca_file: Path | None) -> "Pacs":
    """Return the DICOMweb archive at `url`, with any token that the environment has for it."""
    from monai_triton.finding.pacs import Pacs

    return Pacs(url, os.environ.get("MONAI_TRITON_PACS_TOKEN"), timeout_s, ca_file)
