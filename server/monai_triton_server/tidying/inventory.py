"""`list`: a row for each version in a repository. It reads, takes no lock and needs no torch."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import Proof, Weights
from monai_triton_server.repository.files import CONFIG, versions
from monai_triton_server.repository.survey import ModelFolder, survey
from monai_triton_server.tidying.calls import (
    Dependency,
    calls_in,
    export_of,
    folders_in,
    holds_pipeline,
)
from monai_triton_server.tidying.written import endpoints_pipeline

Kind = Literal["pipeline", "file endpoint", "unused network", "other"]


@dataclass(frozen=True)
class VersionRow:
    """One version. That of a pipeline stands for its network's too."""

    model: str
    version: int | None  # None: the model has none
    kind: Kind
    size_bytes: int
    damage: str | None
    network: str | None = None  # as MODEL/VERSION
    weights: Weights | None = None
    proof: Proof | None = None

    def published(self) -> dict[str, object]:
        """As `--json` prints it."""
        weights, proof = self.weights, self.proof
        return vars(self) | {
            "weights": weights.published() if weights else None,
            "proof": proof.published() if proof else None,
        }


def inventory(repository: Path) -> list[VersionRow]:
    """By model and version."""
    try:
        entries = survey(repository)
        calls = [call for call in calls_in(repository) if call.caller.parent != repository]
        return [row for model in folders_in(repository) for row in _rows(model, entries, calls)]
    except OSError as error:
        raise MonaiTritonError(f"{error.filename} cannot be read: {error.strerror}") from error


def size_bytes(folder: Path) -> int:
    """Of the files in it. A link counts as itself, and not as what it leads to."""
    total = 0
    for top, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it may have been removed just now
                total += Path(top, name).lstat().st_size
    return total


def megabytes(size: int) -> str:
    """A size in bytes, for people."""
    return f"{size / 1e6:,.1f} MB"


def _rows(
    model: Path, entries: dict[str, ModelFolder], calls: list[Dependency]
) -> Iterator[VersionRow]:
    entry = entries.get(model.name) or ModelFolder(model, None, fault=f"it has no {CONFIG}")
    called = {call.version for call in calls if call.model == model.name}
    own = {call.caller: call for call in calls if call.caller.parent == model}
    kind = _kind(model, is_called=bool(called))
    if not (numbers := versions(model)):
        yield VersionRow(model.name, None, kind, size_bytes(model), entry.fault)
    for number in numbers:
        folder, damage = model / str(number), entry.fault or entry.damaged.get(number)
        if folder in own:
            yield _pipeline_row(own[folder], entry, entries)
        elif number not in called:
            unsure = any(call.may_need(model.name, number) for call in calls)
            shown = "other" if unsure and kind == "unused network" else kind
            yield VersionRow(model.name, number, shown, size_bytes(folder), damage)


def _kind(model: Path, *, is_called: bool) -> Kind:
    if holds_pipeline(model):
        return "pipeline"
    if endpoints_pipeline(model):
        return "file endpoint"
    return "unused network" if is_called else "other"


def _pipeline_row(
    call: Dependency, entry: ModelFolder, entries: dict[str, ModelFolder]
) -> VersionRow:
    number, size, export = int(call.caller.name), size_bytes(call.caller), export_of(call.caller)
    stored, damage = entry.pipelines.get(number), entry.fault or entry.damaged.get(number)
    network = entries.get(call.model or "")
    if network:
        size += size_bytes(network.folder / str(call.version))
    if not damage and (not network or network.fault):
        damage = f"{call.model} cannot be served: {network.fault if network else 'it is missing'}"
    return VersionRow(
        entry.folder.name,
        number,
        "pipeline",
        size,
        damage,
        network=f"{call.model}/{call.version}" if call.model and call.version else None,
        weights=export.weights if export else None,
        proof=stored.proof if stored else None,
    )
