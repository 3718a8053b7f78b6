"""`remove`: take a version, or a model with its network and its file endpoint, out of a repository."""

import contextlib
import copy
from dataclasses import replace
from pathlib import Path

from monai_triton.core.card import PARAMETER, ModelCard
from monai_triton.core.digests import current_digest
from monai_triton_server.adding.ownership import stored_specs
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.repository import layout
from monai_triton_server.repository.config_edits import edited
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.integrity import short
from monai_triton_server.repository.removed import REMOVED, Removed
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import Transaction, locked
from monai_triton_server.repository.version_locks import Holds
from monai_triton_server.tidying.archive import hand_over
from monai_triton_server.tidying.calls import config_of, folders_in
from monai_triton_server.tidying.inventory import megabytes, size_bytes
from monai_triton_server.tidying.selection import RemovalPlan, select

_WAIT_S = 180  # for a server to load the versions that stay, and to answer those in flight


def remove(repository: Path, name: str, version: int | None, say: Say) -> None:
    """Remove one version of a model or, if `version` is None, all of it."""
    # Before the lock, which would make a repository that is not there.
    model = [folder for folder in folders_in(repository) if folder.name == name]
    with locked(repository), contextlib.closing(Holds()) as holds:
        holds.watch(model)
        _wait(holds, "finish loading it", say)
        removed = Removed.read(repository)
        chosen = select(repository, name, version, removed)
        hand_over(chosen.archive_links, chosen.folders, say)
        changes = Transaction(repository)
        changes.put_file(repository / REMOVED, _remember(repository, chosen, removed).dumps())
        if version is not None:
            _update_config(changes, repository / name, version)
        for folder in chosen.folders:
            changes.remove_folder(folder)
        _commit(changes, repository, chosen, holds, say)
    for folder, why in sorted(chosen.kept.items()):
        say(f"Kept {folder}: {why}.")
    if (left := survey(repository).get(name)) and left.problem:
        say(f"Warning: {left.complaints[0]}")


def _commit(
    changes: Transaction, repository: Path, chosen: RemovalPlan, holds: Holds, say: Say
) -> None:
    """A network stays until a running server has answered the last request that needs it."""
    sizes, model = {folder: size_bytes(folder) for folder in chosen.folders}, holds.folders
    holds.watch(v for folder in chosen.callers for v in _version_folders(repository, folder))

    def after_removal(folder: Path) -> None:
        say(f"Removed {folder} ({megabytes(sizes[folder])}).")
        if [folder] == chosen.callers[-1:]:
            holds.release(model)  # so that the server can load what is left of it
            _wait(holds, "unload it", say)

    changes.commit(after_removal)


def _wait(holds: Holds, task: str, say: Say) -> None:
    if not holds.wait(0):
        say(f"Waiting for the running server to {task}...")
        if not holds.wait(_WAIT_S):
            say(f"Warning: the server did not {task} in {_WAIT_S} s; going on.")


def _version_folders(repository: Path, folder: Path) -> list[Path]:
    return [folder / str(v) for v in versions(folder)] if folder.parent == repository else [folder]


def _remember(repository: Path, chosen: RemovalPlan, removed: Removed) -> Removed:
    highest = dict(removed.highest_version)
    for version in (v for folder in chosen.folders for v in _version_folders(repository, folder)):
        if (number := int(version.name)) > highest.get(version.parent.name, 0):
            highest[version.parent.name] = number
    # Those about to go as well, in case this does not get that far.
    networks = {short(file): current_digest(file) for file in sorted(chosen.exported)}
    return Removed(highest_version=highest, networks=networks)


def _update_config(changes: Transaction, model: Path, version: int) -> None:
    """Leave the version out of the card. As `add` does, spare a config that is its owner's link."""
    file, before = model / layout.CONFIG, config_of(model)
    if not before or file.is_symlink():
        return
    config = copy.deepcopy(before)
    with contextlib.suppress(SpecError):  # then that version cannot be served either
        _describe_newest(config, model, version)
    with contextlib.suppress(ValueError):  # a mistyped limit, which the load names
        card = ModelCard.from_parameters(layout.parameters(config))
        if card.versions:
            staying = {n: entry for n, entry in card.versions.items() if n != str(version)}
            config.parameters[PARAMETER].string_value = replace(card, versions=staying).dumps()
    if config != before:
        changes.put_file(file, edited(file.read_bytes().decode(), config))


def _describe_newest(config: layout.ModelConfig, model: Path, leaving: int) -> None:
    """The flat parameters tell of the newest version, which may be about to change."""
    specs = stored_specs(model)
    gone = specs.pop(leaving, None)
    if specs and max(specs) < leaving and specs[max(specs)] != gone:
        # Only here, since they import torch.
        from monai_triton_server.plan.compiler import compile_plan
        from monai_triton_server.repository.card import describe

        describe(config, compile_plan(specs[max(specs)]))
