"""The command that shows what a repository holds."""

import json
from typing import TYPE_CHECKING

from monai_triton.cli import console
from monai_triton.cli.options import JsonOption
from monai_triton.extras import needs_extra
from monai_triton_server.cli.options import Repository
from monai_triton_server.messages import megabytes

if TYPE_CHECKING:
    from monai_triton_server.listing.inventory import VersionRow
    from monai_triton_server.plan.stored import Proof, Weights

_HEADINGS = ("MODEL", "VERSION", "WEIGHTS", "PROOF", "SIZE", "DAMAGE")
_SHORT_SHA = 12
_ANY_WIDTH = 1_000_000  # so that Rich never wraps or cuts a cell, as it would in a pipe


def list_models(repository: Repository, as_json: JsonOption = False) -> None:
    """List the versions in a repository with their weights, proof, size and damage, and its backups."""
    with needs_extra("server", "Listing a repository"):
        from monai_triton_server.listing.inventory import inventory

    rows = inventory(repository)
    if as_json:
        for row in rows:
            print(json.dumps(row.published()))
    elif not rows:
        console.note(f"{repository} holds no model.")
    else:
        _print_table(rows)


def _print_table(rows: "list[VersionRow]") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for row in rows:
        cells = (
            row.model,
            "-" if row.version is None else str(row.version),
            _weights(row.weights) if row.kind == "pipeline" else f"({row.kind})",
            _proof(row.proof) if row.kind == "pipeline" else "-",
            megabytes(row.size_bytes),
            row.damage or "-",
        )
        table.add_row(*(Text(_escaped(cell)) for cell in cells))  # a `Text` has no markup
    for line in Console(width=_ANY_WIDTH).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _weights(weights: "Weights | None") -> str:
    return (
        f"{weights.source} {(weights.sha256 or '')[:_SHORT_SHA]}".strip() if weights else "unknown"
    )


def _proof(proof: "Proof | None") -> str:
    if not proof:
        return "not proved"
    found = proof.proved if proof.is_conclusive else "inconclusive"
    dice = f", Dice {proof.dice:.4f}" if found == "mask" and proof.dice is not None else ""
    return f"{found}{dice}, {proof.scan} scan{', with caveats' if proof.caveats else ''}"
