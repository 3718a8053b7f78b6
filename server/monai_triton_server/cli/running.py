"""`monai-triton-server run`, which is `monai-triton segment` with a server of its own."""

import contextlib
import inspect
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monai_triton.cli import console
from monai_triton.cli.commands import segment
from monai_triton.core.errors import MonaiTritonError, ScanError, ServerError, UnreachableError
from monai_triton.extras import needs_extra
from monai_triton_server.cli.options import Device, SpleenWeights
from monai_triton_server.cli.serving import say, spleen_repository

if TYPE_CHECKING:
    from monai_triton.cli.segmenting import SegmentCall
    from monai_triton.cohort.memory import FolderMemory
    from monai_triton.finding.found import Findings
    from monai_triton.finding.inputs import Inputs
    from monai_triton_server.embedded.own_client import OwnClient

_OF_OTHER_SERVERS = ("urls", "token")  # the only options of `segment` that `run` lacks


def run(
    context: typer.Context,
    *,
    repository: Annotated[
        Path | None,
        typer.Option(
            help="Take the models from here. If it has only one, that needs no --model. Default: "
            "the published spleen model."
        ),
    ] = None,
    weights: SpleenWeights = None,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Segment scans without a running server: start one, do as `segment` does, and stop it."""
    if repository and weights:
        raise typer.BadParameter("a repository has its own weights: give --weights or --repository")
    context.obj = partial(_on_own_server, repository, weights, device)
    segment(context, **options)


def _signature() -> inspect.Signature:
    """Return the parameters of `segment`, and then those that `run` declares itself."""
    shared, own = (inspect.signature(command).parameters.values() for command in (segment, run))
    return inspect.Signature(
        [
            *(option for option in shared if option.name not in _OF_OTHER_SERVERS),
            *(option for option in own if option.kind is option.KEYWORD_ONLY),
        ]
    )


run.__signature__ = _signature()  # type: ignore[attr-defined]  # from which Typer takes the options
run.__annotations__ |= segment.__annotations__


def _on_own_server(
    repository: Path | None, weights: str | None, device: str, call: "SegmentCall"
) -> int:
    """Carry out the call, and return the exit status."""
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.embedded.choice import choose_models
        from monai_triton_server.embedded.own_client import OwnClient

    if not repository and (others := [n for n in call.settings.models if n != "spleen_seg"]):
        raise typer.BadParameter(f"--model {others[0]} needs the --repository that holds it")
    memory = call.memory()
    names = choose_models(repository, call.settings.models, memory)
    if names != tuple(memory.names if memory else ()):
        call = replace(call, settings=replace(call.settings, models=names))
        memory = call.memory()
    known = {
        (model.name, model.version): model.method
        for model in (memory.models if memory else ())
        if model.is_bound and model.version and model.method
    }
    with contextlib.ExitStack() as stack:

        def folder() -> Path:
            try:
                return repository or stack.enter_context(spleen_repository(weights))
            except (
                MonaiTritonError
            ) as error:  # a dry run does without the model, as `segment`'s does
                raise (UnreachableError(str(error)) if call.dry_run else error) from None

        with console.wrong_call():
            client = OwnClient(folder, names, known, device, say, **call.sending)
        with client:
            if call.dry_run:
                return call.carry_out(client, memory)
            _check_early(call.inputs, may_export=not repository)
            return call.carry_out(client, memory, _found(client, call, memory))


def _check_early(inputs: "Inputs", *, may_export: bool) -> None:
    """Name the faults that show without the model, before a slow export or start."""
    if len(inputs.typed) == 1 and not (inputs.listed or inputs.pacs):
        (text,) = inputs.typed
        if not (os.path.exists(text) or set(text) & set("*?[")):
            raise ScanError(f"{text}: No such file or directory")
    if may_export and inputs.manifest and not inputs.manifest.names_channels:
        inputs.manifest.cases((), in_pacs=bool(inputs.pacs))


def _found(
    client: "OwnClient", call: "SegmentCall", memory: "FolderMemory | None"
) -> "Findings | None":
    """Find the scans now, so that the first one can be read while the server starts."""
    from monai_triton.cohort.preparing import widest

    models = [(m.name, m.version) for m in memory.models] if memory else []
    models = models or [(name, call.settings.version) for name in call.settings.models]
    try:
        infos = [client._describe(*model) for model in models]
    except ServerError:
        return None  # `segment` meets the same error, and knows what it means for the folder
    limits = widest([info.limits for info in infos])
    findings = call.inputs.find(limits, infos[0].channels)

    def read_ahead() -> None:
        findings.scans[:1] = [scan.read_ahead(limits) for scan in findings.scans[:1]]

    if not call.settings.shard:  # or the first scan may be another job's
        client.read_ahead = read_ahead
    if not memory and len(findings.scans) == 1 and not findings.scans[0].error:
        client.start(read_ahead)
    return findings
