"""The commands that show what a repository holds, take a model out of it, and put it back."""

import json
from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import console
from monai_triton.cli.options import JsonOption
from monai_triton_server.cli.building import warn_of_stale_archive
from monai_triton_server.cli.options import Repository


def list_models(repository: Repository, as_json: JsonOption = False) -> None:
    """List the versions in a repository with their weights, proof, size and damage, and its backups."""
    from monai_triton_server.listing.inventory import inventory, table

    if rows := inventory(repository):
        for line in [json.dumps(row.published()) for row in rows] if as_json else table(rows):
            console.say(line)
    elif not as_json:
        console.note(f"{repository} holds no model.")


def remove(
    name: Annotated[str, typer.Argument(help="The name of the model, as `list` shows it.")],
    repository: Repository,
    version: Annotated[int | None, typer.Option(metavar="N", help="Only this version.")] = None,
) -> None:
    """Remove a model or one of its versions, and keep a backup that `restore` can put back."""
    from monai_triton_server.removing import removal

    removal.remove(repository, name, version, console.say)


def restore(
    file: Annotated[Path, typer.Argument(help="The backup's path, or its name in `list`.")],
    repository: Repository,
) -> None:
    """Undo a `remove`: put the model or version back from its backup, replacing nothing."""
    from monai_triton_server.removing import restoring

    if not file.exists() and (repository / file).exists():
        file = repository / file
    restoring.restore(file, repository, console.say)
    warn_of_stale_archive(repository)
