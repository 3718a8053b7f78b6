"""The commands that take a model out of a repository, and put it back."""

from pathlib import Path
from typing import Annotated

import typer

from monai_triton.cli import console
from monai_triton.extras import needs_extra
from monai_triton_server.cli.building import warn_of_stale_archive
from monai_triton_server.cli.options import Repository


def remove(
    name: Annotated[str, typer.Argument(help="The name of the model, as `list` shows it.")],
    repository: Repository,
    version: Annotated[
        int | None,
        typer.Option(metavar="N", help="Remove only this version, and not the whole model."),
    ] = None,
) -> None:
    """Remove a model or one of its versions, and keep a backup that `restore` can put back."""
    with needs_extra("server", "Removing a model"):
        from monai_triton_server.removing import removal

    removal.remove(repository, name, version, console.say)


def restore(
    file: Annotated[
        Path,
        typer.Argument(help="The backup that `remove` wrote: its path, or its name in `list`."),
    ],
    repository: Repository,
) -> None:
    """Undo a `remove`: put the model or version back from its backup, replacing nothing."""
    with needs_extra("server", "Restoring a model"):
        from monai_triton_server.removing import restoring

    if not file.exists() and (repository / file).exists():
        file = repository / file
    restoring.restore(file, repository, console.say)
    warn_of_stale_archive(repository)
