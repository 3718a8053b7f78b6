"""The commands of the DICOM node. Heavy imports wait inside them."""

import datetime
import json
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from monai_triton.addresses import is_loopback
from monai_triton.cli import console, options
from monai_triton.cli.options import HOUR_S, Host, Port, amount, new_client
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.findings import parse_accept
from monai_triton.extras import needs_extra
from monai_triton.formats.kinds import DICOM_FORMATS, DICOM_SR

if TYPE_CHECKING:
    from monai_triton.node.entries import ResultEntry, SpoolEntry

_FORMATS = {name: name for name in (*DICOM_FORMATS, DICOM_SR)}
DicomFormat = Enum("DicomFormat", _FORMATS, type=str)  # type: ignore[misc]  # the choices of --format


def receive(
    spool: Annotated[
        Path, typer.Option(help="The folder that keeps the series and their results.")
    ],
    send_to: Annotated[
        str, typer.Option(metavar="AET@HOST:PORT", help="The PACS that gets the results.")
    ],
    port: Port = 11112,
    host: Host = "127.0.0.1",
    title: Annotated[str, typer.Option("--ae-title", help="The node's AE title.")] = "MONAI_TRITON",
    allow_caller: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AET",
            help="Accept images only from this AE title, or with * from any. May be repeated. It "
            "is required unless --host is a loopback address.",
        ),
    ] = None,
    urls: options.Urls = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="The name of a model on the server. May be repeated, and each model gives its own "
            "result. Default: spleen_seg.",
        ),
    ] = None,
    merge: Annotated[
        bool,
        typer.Option(
            "--merge",
            help="Send one result for all the models. Where they overlap, the later --model wins.",
        ),
    ] = False,
    mode: options.ModeOption = "exact",
    keep_largest: options.KeepOption = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[MODEL:]NAME,...",
            help="Segment only these labels, given by name or by value. With several models, start "
            "with the model's name. May be repeated.",
        ),
    ] = None,
    series: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[MODEL:]RULE",
            help="Choose the series for one model, or without MODEL: for all. A rule is a UID, all, "
            "most-slices, thinnest, modality=CT, description=TEXT, number=N, volume=N, thickness<=3 "
            "or date>=2024-01-31, also with 'not' or 'or'. May be repeated.",
        ),
    ] = None,
    accept: options.AcceptOption = None,
    formats: Annotated[
        list[DicomFormat] | None,
        typer.Option("--format", help="Send this format besides the SEG. May be repeated."),
    ] = None,
    no_seg: Annotated[
        bool, typer.Option("--no-seg", help="Send no SEG. This needs --format rtstruct.")
    ] = False,
    quiet_seconds: Annotated[float, amount("Wait this long for more images of a series.")] = 30,
    keep_days: Annotated[float, amount("Delete a delivered series after this many days.")] = 3,
    min_free_gb: Annotated[float, amount("Refuse images that would leave less disk free.")] = 2,
    max_image_mb: Annotated[float, amount("Refuse images that are larger than this.")] = 600,
    token: options.Token = None,
    ca_file: options.CaFile = None,
) -> None:
    """Run a DICOM node that segments the series it receives.

    The node sends each series' DICOM SEG to the PACS, and runs until Ctrl-C.
    """
    with needs_extra("node", "The DICOM node"):
        import pynetdicom  # noqa: F401 (so that the message names this extra)

        from monai_triton.client import DEFAULT_MODEL
        from monai_triton.node.service import serve
        from monai_triton.node.settings import NodeSettings, Peer, ae_title, parse_models

    with console.wrong_call():
        callers = tuple(map(ae_title, allow_caller or ()))
        if not (callers or is_loopback(host)):
            raise ValueError(
                f"all who reach {host} could have results stored in the PACS; name each sender "
                "with --allow-caller AET, or pass --allow-caller '*' if a firewall lets in no others"
            )
        named = tuple(format.value for format in formats or ())
        if no_seg and set(named) != {"rtstruct"}:
            raise ValueError("--no-seg needs --format rtstruct and no other; an SR refers to a SEG")
        settings = NodeSettings(
            host=host,
            port=port,
            title=ae_title(title),
            callers=() if "*" in callers else callers,
            spool=spool.absolute(),
            send_to=Peer.parse(send_to),
            quiet_s=quiet_seconds,
            keep_s=keep_days * 24 * HOUR_S,
            min_free_bytes=min_free_gb * 1e9,
            max_image_bytes=int(max_image_mb * 1e6),
            workers=len(urls or [""]),
            results=parse_models(
                models or [DEFAULT_MODEL], series or [], labels or [], merge=merge
            ),
            accept=parse_accept(accept),
            mode=mode,
            keep_largest=keep_largest,
            formats=named,
            with_seg=not no_seg,
        )

    def started(port: int) -> None:
        console.say(f"{settings.title} listens on {host}:{port} (Ctrl-C ends it)")

    with new_client(urls, token=token, ca_file=ca_file) as client:
        serve(client, settings, started, console.log)


def spool(
    folder: Annotated[Path, typer.Argument(metavar="SPOOL", help="The --spool folder of receive.")],
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SERIES]...", help="The IDs or UIDs of series. Default: all."),
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Run the named series again, or else all failed ones.")
    ] = False,
    release: Annotated[
        bool, typer.Option("--release", help="Segment the named held series, even if incomplete.")
    ] = False,
    accept: options.AcceptOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List a DICOM node's series, or retry or release some.

    Each series is shown with its state, and with each model's if it has several. This works
    whether or not the node is running.
    """
    with needs_extra("node", "The DICOM node"):
        from monai_triton.node.entries import STATES
        from monai_triton.node.spool import Spool

    with console.wrong_call():
        codes = parse_accept([*(accept or ()), *["interrupted"] * release])
        if (release or accept) and not ids:
            raise ValueError("--release and --accept need the ID or UID of each series")
    store, names = Spool(folder), set(ids or ())
    entries = store.entries()
    if unknown := names - entries.keys() - {entry.series_uid for entry in entries.values()}:
        raise MonaiTritonError(f"the spool has no series {', '.join(sorted(unknown))}")
    entries = {id: e for id, e in entries.items() if not names or names & {id, e.series_uid}}
    if retry or codes:
        again = [id for id, entry in entries.items() if names or entry.failed]
        for id in again:
            store.ask_retry(id, codes)
        console.note(f"{len(again)} series will be run again, at once or when the node next starts")
    for id in {id for id, _ in store.retries()} & entries.keys():
        entries[id] = entries[id].retried()
    order = {id: (STATES.index(entry.state), entry.changed_at) for id, entry in entries.items()}
    for id in sorted(entries, key=order.__getitem__):
        _show(id, entries[id], store.count(id), as_json=as_json)
    counts = Counter(entry.state for entry in entries.values())
    console.note(", ".join(f"{counts[s]} {s.replace('_', ' ')}" for s in reversed(STATES)))


def _show(id: str, entry: "SpoolEntry", images: int, *, as_json: bool) -> None:
    when, whole = datetime.datetime.fromtimestamp(entry.changed_at).astimezone(), entry.summary
    # A result that has not been made is as held as its series.
    states = {n: entry.state if r.state == "waiting" else r.state for n, r in entry.shown.items()}
    if as_json:
        fields = {"code", "cause", "run", "warnings"}
        line = {"id": id, "state": entry.state, "changed": when.isoformat(timespec="seconds")}
        models = {
            name: {"state": states[name], **own.model_dump(include=fields)}
            for name, own in entry.shown.items()
            if name
        }
        stored = entry.model_dump(include={"series_uid", "sender"}) | whole.model_dump(
            include=fields
        )
        print(json.dumps(line | {"images": images} | stored | {"models": models}))
        return
    several = len(states) > 1 and entry.state != "held"
    console.say(
        f"{entry.state.replace('_', ' '):<11}  {id}  {when:%Y-%m-%d %H:%M}  {images:>4} images  "
        f"{entry.sender:<16}  {entry.series_uid}  {entry.cause if several else _remarks(whole)}".rstrip()
    )
    for name, own in entry.shown.items() if several else ():
        console.say(f"  {states[name].replace('_', ' '):<11}  {name}  {_remarks(own)}".rstrip())


def _remarks(result: "ResultEntry") -> str:
    remarks = [
        f"run {result.run}" * (result.run > 1),
        f"{result.code}: " * bool(result.code) + result.cause,
    ]
    remarks += [f"warnings: {', '.join(result.warnings)}"] * bool(result.warnings)
    return "; ".join(filter(None, remarks))
