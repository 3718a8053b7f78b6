"""The commands for viewers and for the PACS. Heavy imports wait inside them."""

import contextlib
import datetime
import math
import os
import threading
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.addresses import is_loopback
from monai_triton.cli import console
from monai_triton.cli.connecting import CaFile, Model, Token, Urls, new_client
from monai_triton.core.extras import needs_extra
from monai_triton.formats.kinds import DICOM_FORMATS, DICOM_SR

_PACS_TIMEOUT_S, _HOUR_S = 120, 3600
_ONE_LINE = threading.Lock()
_FORMATS = {name: name for name in (*DICOM_FORMATS, DICOM_SR)}
DicomFormat = Enum("DicomFormat", _FORMATS, type=str)  # type: ignore[misc]  # the choices of --format

Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0: all.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0: a free one.")]


def _finite(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number of 0 or more")
    return value


def _log(line: str) -> None:
    with _ONE_LINE, contextlib.suppress(OSError):  # a full disk or a closed pipe stops no work
        console.note(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {line}")


def gateway(
    port: Port = 8010,
    urls: Urls = None,
    pacs: Annotated[
        str | None, typer.Option(help="The DICOMweb URL of the archive that OHIF shows.")
    ] = None,
    host: Host = "127.0.0.1",
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Where OHIF is served from. May be repeated."),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="Offer only this one. May be repeated. Default: all."),
    ] = None,
    folder: Annotated[Path, typer.Option(help="For uploads and submitted labels.")] = Path(
        "gateway_data"
    ),
    max_upload_mb: Annotated[float, typer.Option(callback=_finite, help="Of one request.")] = 2000,
    quota_gb: Annotated[
        float, typer.Option(callback=_finite, help="For all uploads, and as much for labels.")
    ] = 20,
    keep_hours: Annotated[
        float, typer.Option(callback=_finite, help="An upload expires so long after its last use.")
    ] = 24,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Offer the served models to 3D Slicer and OHIF."""
    with needs_extra("gateway", "The gateway"):
        import pydicom  # noqa: F401 (so that the message names this extra)
        import python_multipart  # noqa: F401 (FastAPI would miss it only at the first upload)

        from monai_triton.finding.pacs import Pacs
        from monai_triton.web.gateway.app import origin, serve
        from monai_triton.web.gateway.backing import Settings

    with console.wrong_call():
        pacs_token = os.environ.get("MONAI_TRITON_PACS_TOKEN")
        settings = Settings(
            host=host,
            port=port,
            origins=tuple(map(origin, filter(None, allow_origin or ()))),
            models=tuple(models or ()),
            pacs=Pacs(pacs, pacs_token, _PACS_TIMEOUT_S, ca_file) if pacs else None,
            folder=folder,
            upload_bytes=max_upload_mb * 1e6,
            quota_bytes=quota_gb * 1e9,
            keep_s=keep_hours * _HOUR_S,
        )

    def started(url: str) -> None:
        if not is_loopback(host):
            console.note(f"warning: the gateway has no login, and all who reach {host} can use it")
        console.say(f"The gateway is at {url} with its files in {folder} (Ctrl-C ends it)")

    with new_client(urls, token=token, ca_file=ca_file) as client:
        serve(client, settings, started, _log)


def receive(
    spool: Annotated[Path, typer.Option(help="The folder for series and their results.")],
    send_to: Annotated[str, typer.Option(metavar="AET@HOST:PORT", help="The PACS.")],
    port: Port = 11112,
    host: Host = "127.0.0.1",
    title: Annotated[str, typer.Option("--ae-title", help="This node's.")] = "MONAI_TRITON",
    allow_caller: Annotated[
        list[str] | None,
        typer.Option(metavar="AET", help="Accept only this caller. May be repeated. Default: any."),
    ] = None,
    urls: Urls = None,
    model: Model = "spleen_seg",
    mode: console.ModeOption = console.Mode.exact,
    keep_largest: console.KeepOption = None,
    labels: console.LabelsOption = None,
    series: console.SeriesOption = None,
    formats: Annotated[
        list[DicomFormat] | None,
        typer.Option("--format", help="What to send besides the SEG. May be repeated."),
    ] = None,
    quiet_seconds: Annotated[
        float, typer.Option(callback=_finite, help="A series is whole after so much silence.")
    ] = 30,
    keep_days: Annotated[
        float, typer.Option(callback=_finite, help="A delivered series expires after so long.")
    ] = 3,
    min_free_gb: Annotated[
        float, typer.Option(callback=_finite, help="Refuse images that would leave less.")
    ] = 2,
    token: Token = None,
    ca_file: CaFile = None,
) -> None:
    """Be a DICOM node: segment each series that is sent, and send its SEG to the PACS."""
    with needs_extra("node", "The DICOM node"):
        import pynetdicom  # noqa: F401 (so that the message names this extra)

        from monai_triton.finding.selection import parse_rules
        from monai_triton.node.service import serve
        from monai_triton.node.settings import Peer, Settings, ae_title

    with console.wrong_call():
        settings = Settings(
            host=host,
            port=port,
            title=ae_title(title),
            callers=tuple(map(ae_title, allow_caller or ())),
            spool=spool.absolute(),
            send_to=Peer.parse(send_to),
            quiet_s=quiet_seconds,
            keep_s=keep_days * 24 * _HOUR_S,
            min_free_bytes=min_free_gb * 1e9,
            workers=len(urls or [""]),
            rules=parse_rules(series or []),
            model=model,
            mode=mode.value,
            keep_largest=keep_largest,
            labels=tuple(labels) if labels else None,
            formats=tuple(format.value for format in formats or ()),
        )

    def started(port: int) -> None:
        if not is_loopback(host) and not settings.callers:
            console.note(f"warning: all who reach {host} can send images; see --allow-caller")
        console.say(f"{settings.title} listens on {host}:{port} (Ctrl-C ends it)")

    with new_client(urls, token=token, ca_file=ca_file) as client:
        serve(client, settings, started, _log)


def spool(
    folder: Annotated[Path, typer.Argument(metavar="SPOOL", help="That of `receive`.")],
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SERIES]...", help="IDs or series UIDs. Default: all."),
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Run the failed series again, or those that are named.")
    ] = False,
    as_json: console.JsonOption = False,
) -> None:
    """Show what a node has waiting, failed and delivered, and retry what failed."""
    with needs_extra("node", "The DICOM node"):
        from monai_triton.cli import spooling

    spooling.run(folder, ids or [], retry=retry, as_json=as_json)
