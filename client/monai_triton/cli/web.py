"""The commands that serve a browser or a viewer. Heavy imports wait inside them."""

from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import console, options
from monai_triton.cli.options import HOUR_S, Host, Port, amount, new_client, new_pacs
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.findings import parse_accept
from monai_triton.extras import needs_extra

_PACS_TIMEOUT_S = 120


def review(
    results: options.Results,
    port: Port = 0,
    reader: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Who reviews. Without it, the page asks for a name."),
    ] = None,
    blind: Annotated[
        bool,
        typer.Option(
            "--blind", help="Hide the other readers' verdicts, the scores and your own columns."
        ),
    ] = False,
) -> None:
    """Accept, reject or correct each case's mask in a browser.

    The page is served on 127.0.0.1 until Ctrl-C. Verdicts and new volumes go into results.csv.
    """
    with needs_extra("web", "The review page"):
        from monai_triton.readers import reader_name
        from monai_triton.web.review.app import serve

    def started(url: str) -> None:
        console.say(f"Review {results} at {url} (Ctrl-C ends it)")

    def tell(notice: str) -> None:
        console.note(f"note: {notice}")

    try:
        name = reader_name(reader) if reader else None
    except MonaiTritonError as error:
        raise typer.BadParameter(str(error)) from error
    serve(results, port, started, tell, reader=name, blind=blind)


def gateway(
    port: Port = 8010,
    urls: options.Urls = None,
    pacs: Annotated[
        str | None, typer.Option(help="The DICOMweb URL of the archive that OHIF shows.")
    ] = None,
    host: Host = "127.0.0.1",
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="The address that OHIF is served from. May be repeated."),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="Offer only this model. May be repeated. Default: all."),
    ] = None,
    accept: options.AcceptOption = None,
    folder: Annotated[
        Path, typer.Option(help="The folder that keeps uploads, submitted labels and the key.")
    ] = Path("gateway_data"),
    max_upload_mb: Annotated[float, amount("Refuse requests that are larger than this.")] = 2000,
    quota_gb: Annotated[float, amount("The most disk for uploads. Labels get as much again.")] = 20,
    keep_hours: Annotated[float, amount("Delete an upload that is unused for this long.")] = 24,
    token: options.Token = None,
    ca_file: options.CaFile = None,
) -> None:
    """Offer the server's models to 3D Slicer and OHIF."""
    with needs_extra("gateway", "The gateway"):
        import pydicom  # noqa: F401 (so that the message names this extra)
        import python_multipart  # noqa: F401 (FastAPI would miss it only at the first upload)

        from monai_triton.web.gateway.app import origin, serve
        from monai_triton.web.gateway.home import KEY_FILE
        from monai_triton.web.gateway.service import GatewaySettings

    with console.wrong_call():
        settings = GatewaySettings(
            host=host,
            port=port,
            origins=tuple(map(origin, filter(None, allow_origin or ()))),
            models=tuple(models or ()),
            accept=parse_accept(accept),
            pacs=new_pacs(pacs, _PACS_TIMEOUT_S, ca_file) if pacs else None,
            folder=folder,
            upload_bytes=max_upload_mb * 1e6,
            quota_bytes=quota_gb * 1e9,
            keep_s=keep_hours * HOUR_S,
        )

    def started(url: str, has_key: bool) -> None:
        console.say(f"The gateway is at {url} with its files in {folder} (Ctrl-C ends it)")
        console.say(
            "That address holds its key: whoever has it can use the gateway."
            if has_key
            else f"Other accounts and proxies need {url}KEY/, with the key in {folder / KEY_FILE}."
        )

    with new_client(urls, token=token, ca_file=ca_file) as client:
        serve(client, settings, started, console.log)
