"""`remove`: move a version, or a model with its network and its file endpoint, into a backup."""

import contextlib
import os
import shlex
import shutil
import time
from functools import partial
from pathlib import Path

from monai_triton.core.digests import current_digest
from monai_triton.core.errors import cause_of
from monai_triton_server.messages import Say, megabytes
from monai_triton_server.removing.backup import BackupManifest, write_backup
from monai_triton_server.removing.selection import RemovalPlan, refusal
from monai_triton_server.repository import card, layout
from monai_triton_server.repository.files import size_bytes
from monai_triton_server.repository.integrity import short_name
from monai_triton_server.repository.removed import BACKUP_PATTERN, REMOVED, Removed
from monai_triton_server.repository.survey import survey
from monai_triton_server.repository.transaction import Transaction, locked, temporary_name
from monai_triton_server.repository.version_locks import FolderLocks

_WAIT_S = 180  # for a server to load the versions that stay, and to answer those in flight


def remove(repository: Path, name: str, version: int | None, say: Say) -> Path:
    """Remove one version of a model or, if `version` is None, all of it. Returns the backup."""
    # Before the lock, which would make a repository that is not there.
    model = [f for f in layout.models_in(repository, every_folder=True) if f.name == name]
    with locked(repository), contextlib.closing(FolderLocks()) as locks:
        locks.watch(model)
        _wait(locks, "finish loading it", say)
        removed, models = Removed.read(repository), survey(repository, every_folder=True)
        plan = RemovalPlan(repository, models, name, version)
        changes, backup = Transaction(repository), _backup_file(repository, name, version)
        try:
            _hand_over_archive(plan, say)
            # Before the packing, so that a folder which changes during it stays.
            for folder in plan.folders:
                changes.remove_folder(folder, backup)
            changes.put_file(backup, partial(write_backup, repository, _manifest(plan)))
            changes.put_file(repository / REMOVED, _remember(plan, removed).dumps())
            if version is not None and card.change_version(models[name], version, None, None):
                changes.put_config(repository / name, models[name].config)
        except OSError as error:
            reason = f"the backup cannot be written ({cause_of(error)})"
            raise refusal(reason, "make room for it, or check the permissions") from error
        try:
            _commit(changes, plan, locks, say)
        finally:
            if backup.exists():  # also after Ctrl-C, since the lock's end finishes the removal
                say(f"The backup is {backup} ({megabytes(backup.stat().st_size)}). To undo this:")
                undo = ["restore", str(backup), "--repository", str(repository)]
                say(f"  monai-triton-server {shlex.join(undo)}")
    for folder, why in sorted(plan.kept.items()):
        say(f"Kept {folder}: {why}.")
    if (left := survey(repository).get(name)) and left.problem:
        say(f"Warning: {left.complaints[0]}")
    return backup


def _backup_file(repository: Path, name: str, version: int | None) -> Path:
    what = name if version is None else f"{name}-v{version}"
    while True:
        label = f"{what}-{time.strftime('%Y%m%d-%H%M%S')}"
        if not os.path.lexists(file := repository / BACKUP_PATTERN.replace("*", label)):
            return file
        time.sleep(0.1)  # for the next second's name


def _hand_over_archive(plan: RemovalPlan, say: Say) -> None:
    """Keep monai.tar.gz, whose one real file may be about to go, for the models that link to it.

    The first link takes the real file's place. Each change is one rename, so that every model has
    its archive at every moment.
    """
    doomed = {folder.resolve() for folder in plan.folders}
    for link in filter(Path.exists, plan.archive_links):
        if (real := link.resolve()).parent not in doomed:
            _replace_with_link(link, real)
            continue
        staged = link.with_name(temporary_name())
        try:
            staged.hardlink_to(real)
        except OSError:  # not every file system has hard links
            shutil.copy2(real, staged)
        staged.replace(link)
        say(f"Moved {layout.ARCHIVE} to {link.parent.name}.")
        if real.name == layout.ARCHIVE:  # the other links follow it, and the backup stays small
            _replace_with_link(real, link.resolve())


def _replace_with_link(file: Path, target: Path) -> None:
    staged = file.with_name(temporary_name())
    staged.symlink_to(os.path.relpath(target, file.parent.resolve()))
    staged.replace(file)


def _manifest(plan: RemovalPlan) -> BackupManifest:
    contents, repository = {}, plan.repository
    for path in plan.paths():
        is_file = path.is_file() and not path.is_symlink()
        contents[str(path.relative_to(repository))] = current_digest(path) if is_file else None
    networks = _network_digests(plan)
    staying = [plan.models[f.parent.name] for f in plan.folders if f.parent != repository]
    return BackupManifest(
        folders=tuple(str(folder.relative_to(repository)) for folder in plan.folders),
        contents=contents,
        kept_networks={name: digest for name, digest in networks.items() if name not in contents},
        configs={m.folder.name: layout.config_text(m.config) for m in staying if m.config},
    )


def _network_digests(plan: RemovalPlan) -> dict[str, str]:
    files = (file for folder in plan.called for file in sorted(folder.glob("model.*")))
    return {short_name(file): current_digest(file) for file in files if file.is_file()}


def _remember(plan: RemovalPlan, removed: Removed) -> Removed:
    highest = dict(removed.highest_version)
    for version in _versions_in(plan, plan.folders):
        if (number := int(version.name)) > highest.get(version.parent.name, 0):
            highest[version.parent.name] = number
    # With the networks that are about to go, in case this `remove` does not get that far.
    return Removed(highest_version=highest, networks=removed.networks | _network_digests(plan))


def _versions_in(plan: RemovalPlan, folders: list[Path]) -> list[Path]:
    every = (m.folder / str(number) for m in plan.models.values() for number in m.stamps)
    return [version for version in every if version in folders or version.parent in folders]


def _commit(changes: Transaction, plan: RemovalPlan, locks: FolderLocks, say: Say) -> None:
    """A network stays until a running server has answered the last request that needs it."""
    sizes, model = {folder: size_bytes(folder) for folder in plan.folders}, locks.folders
    locks.watch(_versions_in(plan, plan.named))

    def after_removal(folder: Path) -> None:
        say(f"Removed {folder} ({megabytes(sizes[folder])}).")
        if folder == plan.named[-1]:
            locks.release(model)  # so that the server can load what is left of it
            _wait(locks, "unload it", say)

    changes.commit(after_removal)


def _wait(locks: FolderLocks, task: str, say: Say) -> None:
    if not locks.wait(0):
        say(f"Waiting for the running server to {task}...")
        if not locks.wait(_WAIT_S):
            say(f"Warning: the server did not {task} in {_WAIT_S} s; going on.")
