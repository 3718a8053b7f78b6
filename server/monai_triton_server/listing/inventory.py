"""A row for each version in a repository. This only reads, takes no lock and needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import aligned, megabytes
from monai_triton_server.plan.stored import Proof, Weights
from monai_triton_server.repository.files import size_bytes
from monai_triton_server.repository.removed import BACKUP_PATTERN
from monai_triton_server.repository.survey import Dependency, ModelFolder, Survey, survey

_HEADINGS = ("MODEL", "VERSION", "WEIGHTS", "PROOF", "SIZE", "DAMAGE")
_SHORT_SHA = 12


@dataclass
class VersionRow:
    """A version of a model, or a backup. A pipeline's row covers its networks' versions too."""

    model: str  # for a backup, the file's name
    version: int | None  # None: the model has no version
    kind: str  # pipeline, file endpoint, unused network, other or backup
    size_bytes: int
    damage: str | None = None
    network: str | None = None  # as MODEL/VERSION
    stage_networks: list[str] = field(default_factory=list)  # other rows may count these too
    weights: Weights | None = None
    proof: Proof | None = None

    def published(self) -> dict[str, object]:
        """Return the row as `--json` prints it."""
        weights, proof = self.weights, self.proof
        return vars(self) | {
            "weights": weights.published() if weights else None,
            "proof": proof.published() if proof else None,
        }

    def cells(self) -> tuple[str, ...]:
        """Return the row as the table shows it."""
        weights, proof = f"({self.kind})", "-"
        if self.kind == "pipeline":
            weights, proof = _weights_text(self.weights), _proof_text(self.proof)
        version = "-" if self.version is None else str(self.version)
        return self.model, version, weights, proof, megabytes(self.size_bytes), self.damage or "-"


def table(rows: list[VersionRow]) -> list[str]:
    """Return the lines of the table, in which no cell is cut or wrapped."""
    return aligned([_HEADINGS, *(row.cells() for row in rows)])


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
    kinds = {"network": "unused network", "progress model": "other"}
    name, kind = model.folder.name, kinds.get(model.kind, model.kind)
    calls = [call for other in models.values() for call in other.network_calls]
    called = {call.version for call in calls if call.model == name}
    if not model.stamps:
        yield VersionRow(name, None, kind, size_bytes(model.folder), model.fault)
    for number in model.stamps:
        folder, damage = model.folder / str(number), model.fault or model.damaged.get(number)
        row = VersionRow(name, number, kind, size_bytes(folder), damage)
        if own := [call for call in calls if call.caller == folder]:
            row.kind = "pipeline"
            row.weights = model.exports[number].weights if number in model.exports else None
            row.proof = model.pipelines[number].proof if number in model.pipelines else None
            for call in dict.fromkeys(own):
                _add_network(row, call, models)
        elif number in called:
            continue  # its pipeline's row covers it
        elif model.kind == "network" and any(c.may_need(name, number) for c in calls):
            row.kind = "other"
        yield row


def _add_network(row: VersionRow, call: Dependency, models: Survey) -> None:
    called = f"{call.model}/{call.version}" if call.model and call.version else None
    if not call.is_stage:
        row.network = called
    elif called:
        row.stage_networks.append(called)
    if network := models.get(call.model or ""):
        row.size_bytes += size_bytes(network.folder / str(call.version))
    if fault := network.fault if network else "it is missing":
        row.damage = row.damage or f"{call.model} cannot be served: {fault}"


def _weights_text(weights: Weights | None) -> str:
    return f"{weights.source} {(weights.sha256 or '')[:_SHORT_SHA]}" if weights else "unknown"


def _proof_text(proof: Proof | None) -> str:
    if not proof:
        return "not proved"
    found = proof.proved if proof.is_conclusive else "inconclusive"
    dice = f", Dice {proof.dice:.4f}" if found == "mask" and proof.dice is not None else ""
    return f"{found}{dice}, {proof.scan} scan{', with caveats' if proof.caveats else ''}"
