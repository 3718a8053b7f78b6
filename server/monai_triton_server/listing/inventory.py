"""A row for each version in a repository. This only reads, takes no lock and needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import Proof, Weights
from monai_triton_server.repository.files import size_bytes
from monai_triton_server.repository.removed import BACKUP_PATTERN
from monai_triton_server.repository.survey import Dependency, ModelFolder, Survey, survey

RowKind = Literal["pipeline", "file endpoint", "unused network", "other", "backup"]
_ROW_KINDS: dict[str, RowKind] = {
    "pipeline": "pipeline",
    "file endpoint": "file endpoint",
    "network": "unused network",  # a version that is in use has its pipeline's row
}


@dataclass(frozen=True)
class VersionRow:
    """A version of a model, or a backup. A pipeline's row covers its network's version too."""

    model: str  # for a backup, the file's name
    version: int | None  # None: the model has no version
    kind: RowKind
    size_bytes: int
    damage: str | None = None
    network: str | None = None  # as MODEL/VERSION
    weights: Weights | None = None
    proof: Proof | None = None

    def published(self) -> dict[str, object]:
        """Return the row as `--json` prints it."""
        weights, proof = self.weights, self.proof
        return vars(self) | {
            "weights": weights.published() if weights else None,
            "proof": proof.published() if proof else None,
        }


def inventory(repository: Path) -> list[VersionRow]:
    """Return the rows in the order of models and versions, and then the backups of `remove`."""
    try:
        models = survey(repository, every_folder=True)
        rows = [row for name in sorted(models) for row in _rows(models[name], models)]
        backups = sorted(filter(Path.is_file, repository.glob(BACKUP_PATTERN)))
        return rows + [VersionRow(f.name, None, "backup", f.stat().st_size) for f in backups]
    except OSError as error:
        raise MonaiTritonError(f"{error.filename} cannot be read: {error.strerror}") from error


def _rows(model: ModelFolder, models: Survey) -> Iterator[VersionRow]:
    name, kind = model.folder.name, _ROW_KINDS.get(model.kind, "other")
    calls = {call.caller: call for other in models.values() for call in other.network_calls}
    called = {call.version for call in calls.values() if call.model == name}
    if not model.stamps:
        yield VersionRow(name, None, kind, size_bytes(model.folder), model.fault)
    for number in model.stamps:
        folder, damage = model.folder / str(number), model.fault or model.damaged.get(number)
        if folder in calls:
            yield _pipeline_row(calls[folder], model, models)
        elif number not in called:
            may_be_used = any(call.may_need(name, number) for call in calls.values())
            shown = "other" if may_be_used and kind == "unused network" else kind
            yield VersionRow(name, number, shown, size_bytes(folder), damage)


def _pipeline_row(call: Dependency, model: ModelFolder, models: Survey) -> VersionRow:
    number, size = int(call.caller.name), size_bytes(call.caller)
    stored, export = model.pipelines.get(number), model.exports.get(number)
    damage = model.fault or model.damaged.get(number)
    if network := models.get(call.model or ""):
        size += size_bytes(network.folder / str(call.version))
    if not damage and (not network or network.fault):
        damage = f"{call.model} cannot be served: {network.fault if network else 'it is missing'}"
    return VersionRow(
        model.folder.name,
        number,
        "pipeline",
        size,
        damage,
        network=f"{call.model}/{call.version}" if call.model and call.version else None,
        weights=export.weights if export else None,
        proof=stored.proof if stored else None,
    )
