"""The commands that show and tidy a repository."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from monai_triton.cli import console
from monai_triton.cli.options import JsonOption
from monai_triton.extras import needs_extra
from monai_triton_server.cli.options import Repository

if TYPE_CHECKING:
    from monai_triton_server.plan.stored import Proof, Weights

_HEADINGS = ("MODEL", "VERSION", "WEIGHTS", "PROOF", "SIZE", "DAMAGE")
_SHORT_SHA = 12


def list_models(repository: Repository, as_json: JsonOption = False) -> None:
    """Show each version in a repository: its weights, proof, size and any damage."""
    with needs_extra("server", "Listing a repository"):
        from monai_triton_server.tidying.inventory import inventory, megabytes

    rows = inventory(repository)
    if as_json:
        for row in rows:
            print(json.dumps(row.published()))
    elif not rows:
        console.note(f"{repository} holds no model.")
    else:
        _print_table(
            [
                (
                    row.model,
                    "-" if row.version is None else str(row.version),
                    _weights(row.weights) if row.kind == "pipeline" else f"({row.kind})",
                    _proof(row.proof) if row.kind == "pipeline" else "-",
                    megabytes(row.size_bytes),
                    row.damage or "-",
                )
                for row in rows
            ]
        )


def remove(
    name: Annotated[str, typer.Argument(help="A model's name, as `list` shows it.")],
    repository: Repository,
    version: Annotated[
        int | None, typer.Option(metavar="N", help="Only this version. Default: the whole model.")
    ] = None,
) -> None:
    """Delete a version, or a whole model, with the network that nothing else uses."""
    with needs_extra("server", "Removing a model"):
        from monai_triton_server.tidying import removal

    removal.remove(repository, name, version, console.say)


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


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    for row in (_HEADINGS, *rows):
        console.say("  ".join(map(str.ljust, row, widths)).rstrip())
