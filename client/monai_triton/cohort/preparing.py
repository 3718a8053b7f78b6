"""Before a run: check the options against each model, and find the scans. Nothing is written."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_triton.client import Client
from monai_triton.cohort import overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.memory.model import ModelMemory
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.settings import CohortSettings, completed, with_labels
from monai_triton.cohort.steps.send import Sender
from monai_triton.core.contract import Limits
from monai_triton.core.errors import (
    OutputError,
    ScanError,
    ServerUnavailableError,
    UnknownModelError,
)
from monai_triton.core.model_info import ModelInfo
from monai_triton.finding.found import Findings
from monai_triton.finding.inputs import Inputs
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, PAGE, PROVENANCE, TABLE
from monai_triton.rpc.monitor import OnProgress
from monai_triton.rpc.options import SegmentOptions


def prepare_file(
    client: Client,
    inputs: Inputs,
    out: Path,
    models: Sequence[CohortSettings],
    findings: Findings | None = None,
) -> tuple[Sender, Findings]:
    """Prepare a run into one file. The scans are found unless they are given."""
    infos = [_described(client, inputs, settings) for settings in models]
    models, findings = _completed(client, inputs, out, models, infos, findings)
    return Sender(client, models), findings


def prepare_folder(
    client: Client,
    inputs: Inputs,
    memory: FolderMemory,
    findings: Findings | None = None,
    waiting: OnProgress | None = None,
) -> tuple[Sender, Findings]:
    """Do as `prepare_file`, and keep to the folder's models. A folder with results needs no server."""
    ours = {os.path.realpath(memory.path / name) for name in (TABLE, PAGE, PROVENANCE, EVALUATION)}
    if inputs.manifest and os.path.realpath(file := inputs.manifest.file) in ours:
        raise OutputError(f"{file} is an input, and the results need its name; rename it")
    stated = [replace(model.stated, version=model.version) for model in memory.models]
    try:
        infos, pinned = [], []
        for model, settings in zip(memory.models, stated, strict=True):
            with _served(model):
                infos.append(_described(client, inputs, settings))
        models, findings = _completed(client, inputs, memory.path, stated, infos, findings)
        for model, settings in zip(memory.models, models, strict=True):
            with _served(model):
                served = client._identify(model.name, model.version, waiting, memory.models[0].name)
                pinned.append(model.pin(settings, served))
        return Sender(client, pinned), findings
    except ServerUnavailableError as error:
        bound = [model for model in memory.models if model.is_bound]
        if not (bound and all(model.model for model in memory.models)):
            raise
        if inputs.manifest and inputs.manifest.names_channels:  # only the model knows its columns
            with Folder(memory.path) as folder:
                overview.refresh(folder)
            raise
        limits, channels = widest([model.takes[0] for model in bound]), bound[0].takes[1]
        findings = findings or inputs.find(limits, channels)
        models = with_labels(stated, [model.card for model in memory.models])
        models = completed(models, limits, findings.scans, memory.path)
        pinned = [m.pin(settings, None) for m, settings in zip(memory.models, models, strict=True)]
        return Sender(client, pinned, error), findings


@contextlib.contextmanager
def _served(model: ModelMemory) -> Iterator[None]:
    """Say what is at stake if the server lacks the model that the folder's results are of."""
    try:
        yield
    except UnknownModelError as error:
        if not model.is_bound:
            raise
        raise model.refusal(f"but {error}") from error


def _described(client: Client, inputs: Inputs, settings: CohortSettings) -> ModelInfo:
    try:
        model = client._describe(model=settings.model, version=settings.version)
    except ServerUnavailableError:
        if inputs.manifest and not inputs.manifest.names_channels:  # name its faults too
            inputs.manifest.cases((), in_pacs=bool(inputs.pacs))
        raise
    model.require_task("segmentation")
    return model


def _completed(
    client: Client,
    inputs: Inputs,
    out: Path,
    models: Sequence[CohortSettings],
    infos: Sequence[ModelInfo],
    findings: Findings | None,
) -> tuple[list[CohortSettings], Findings]:
    """Return the settings with what the models and the scans add to them, and those scans."""
    if models[0].labels is not None or models[0].probabilities:
        cards = [client._version_card(settings.model, settings.version) for settings in models]
        models = with_labels(models, cards)
        for settings, info, card in zip(models, infos, cards, strict=True):
            SegmentOptions(settings.mode, probabilities=settings.probabilities).check(info, card)
    limits, channels = widest([info.limits for info in infos]), _shared_channels(infos)
    findings = findings or inputs.find(limits, channels)
    models = [replace(settings, channels=tuple(channels)) for settings in models]
    return completed(models, limits, findings.scans, out), findings


def widest(limits: Sequence[Limits]) -> Limits:
    """Return the limits to read a scan with. Each model then refuses what exceeds its own."""
    return replace(
        limits[0],
        max_input_voxels=max(each.max_input_voxels for each in limits),
        max_file_bytes=max(each.max_file_bytes for each in limits),
        min_depth=min(each.min_depth for each in limits),
    )


def _shared_channels(models: Sequence[ModelInfo]) -> list[str]:
    """Return the models' channels. Raise if they differ, since a case's files are joined once."""
    first = models[0]
    for model in models:
        ours, its = ([name.casefold() for name in each.channels] for each in (first, model))
        if len(ours) + len(its) > 2 and ours != its:
            raise ScanError(
                f"{first.name} takes {', '.join(first.channels)}, but {model.name} takes "
                f"{', '.join(model.channels)}; models with other channels need a run and a folder "
                "of their own",
                "parameter",
            )
    return first.channels


def is_an_input(out: Path, typed: list[str]) -> bool:
    """Whether the results would go into a folder that was given as a scan."""
    if len(typed) > 1 and os.path.isdir(out / HIDDEN):
        return False  # `segment * -o results` names that folder too, from its second run on
    return os.path.isdir(out) and any(os.path.isdir(text) and out.samefile(text) for text in typed)
