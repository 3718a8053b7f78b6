"""Change several models of a repository as one, even if the process is killed half-way.

All bytes are first written to hidden files in the repository's root: files, since Triton takes
every folder there for a model. Then a journal lists the renames that put them in place, in an order
in which each state can be served. An error undoes the renames; after a kill, whoever next takes
the lock finishes them. Removals come last, since an error does not undo them.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from monai_triton.core.digests import Stamp, file_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import layout
from monai_triton_server.repository.config_edits import edited

PREFIX = ".adding-"
_JOURNAL = f"{PREFIX}journal"

# A text, a file to copy, or a function that writes to a stream. A function's file gets mode 0600.
Content = str | bytes | Path | Callable[[IO[bytes]], None]


class Permissions(NamedTuple):
    """The mode and the owners of a file or a folder."""

    mode: int
    uid: int
    gid: int

    def give_to(self, path: Path) -> None:
        """Set the mode, and the owners as far as this account may."""
        for owners in ((-1, self.gid), (self.uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, *owners)
        path.chmod(self.mode & (0o2777 if path.is_dir() else 0o777))


class _Step(BaseModel):
    """One rename, of `staged` to `target`. Paths are from the repository's root."""

    staged: Path
    target: Path
    before: Path | None = None  # a copy of the file that is replaced
    # A folder is put together from these just before its rename. None stands for an empty folder.
    parts: dict[str, Path | None] | None = None
    links: dict[str, Path] = {}
    permissions: dict[str, Permissions] = {}

    def apply(self, root: Path) -> None:
        """Make the rename, unless it has been made already."""
        staged, target = root / self.staged, root / self.target
        if self.parts is None:
            if not staged.exists():
                return
            expected = self.before and file_digest(root / self.before)
            if (file_digest(target) if target.exists() else None) != expected:
                raise FileExistsError(0, f"{self.target} was changed meanwhile")
        elif target.exists() and not staged.exists():
            if any(file and (root / file).exists() for file in self.parts.values()):
                raise FileExistsError(0, f"{self.target} has appeared meanwhile")
            return
        else:
            self._assemble(root, self.parts)
        staged.rename(target)

    def _assemble(self, root: Path, parts: Mapping[str, Path | None]) -> None:
        folder = root / self.staged
        folder.mkdir(exist_ok=True)
        for name, file in parts.items():
            ((folder / name).parent if file else folder / name).mkdir(exist_ok=True)
            if file and not (folder / name).exists():
                (root / file).rename(folder / name)
        for name, destination in self.links.items():
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(destination)
        for name, permissions in self.permissions.items():
            permissions.give_to(folder / name)

    def undo(self, root: Path) -> None:
        if self.before:
            (root / self.before).replace(root / self.target)
        else:
            (root / self.target).rename(root / self.staged)


class _Removal(BaseModel):
    """A folder that vanishes whole, unless it has changed since it was chosen."""

    folder: Path
    contents: dict[Path, Stamp]
    backup: Path | None = None  # the file that must hold a copy by then

    def apply(self, root: Path) -> None:
        """Remove the folder, unless it is gone already."""
        folder = root / self.folder
        if not os.path.lexists(folder):
            return
        if _contents(folder) != self.contents:
            raise FileExistsError(0, f"{self.folder} was changed meanwhile")
        if self.backup:
            _sync(root / self.backup)  # which raises if it is missing
            _sync(root)  # for the backup's name
        hidden = folder.rename(folder.with_name(temporary_name()))
        # Deleting large files is slow, and Triton would take this folder for a model meanwhile.
        for name in self.contents:
            if (hidden / name).is_file():
                with contextlib.suppress(OSError):
                    (hidden / name).rename(root / temporary_name())
        shutil.rmtree(hidden, ignore_errors=True)


def _contents(folder: Path) -> dict[Path, Stamp]:
    """Stamp a folder's files, following no link. Its own change time tells it from a copy."""
    contents: dict[Path, Stamp] = {Path(): (folder.lstat().st_ctime_ns,)}
    for top, _, names in os.walk(folder):
        for file in (Path(top, name) for name in names if not name.endswith(".pyc")):
            status = file.lstat()
            contents[file.relative_to(folder)] = status.st_ino, status.st_size, status.st_mtime_ns
    return contents


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


_STEPS = TypeAdapter(list[_Step | _Removal])


class Transaction:
    """Collects changes, which `commit` makes in that order. Only for use under `locked`."""

    def __init__(self, repository: Path) -> None:
        self._root = repository
        self._steps: list[_Step] = []
        self._removals: list[_Removal] = []

    def put_file(self, target: Path, content: Content) -> None:
        """Write or replace a file of an existing folder."""
        staged = self._stage(content)
        before = self._stage(target) if target.exists() else None
        for file in (staged, before) if before else ():
            shutil.copymode(target, self._root / file)
        place = target.relative_to(self._root)
        self._steps.append(_Step(staged=staged, target=place, before=before))

    def put_config(self, model: Path, config: layout.ModelConfig) -> None:
        """Rewrite those settings of a model's config.pbtxt that differ, and keep its comments."""
        if layout.read_config(model) != config:
            file = model / layout.CONFIG
            self.put_file(file, edited(file.read_bytes().decode(), config))

    def put_folder(
        self,
        target: Path,
        contents: Mapping[str, Content | None],
        links: dict[str, Path],
        permissions: dict[str, Permissions] | None = None,
    ) -> None:
        """Write a new folder, which appears whole. None stands for an empty folder in it."""
        place = target.relative_to(self._root)
        parts = {name: None if c is None else self._stage(c) for name, c in contents.items()}
        step = _Step(staged=place.with_name(temporary_name()), target=place, parts=parts)
        step.links, step.permissions = links, permissions or {}
        self._steps.append(step)

    def remove_folder(self, folder: Path, backup: Path) -> None:
        """Delete a folder as it is now, after the other changes have written its `backup`."""
        place, copy = folder.relative_to(self._root), backup.relative_to(self._root)
        self._removals.append(_Removal(folder=place, contents=_contents(folder), backup=copy))

    def commit(self, after_removal: Callable[[Path], None] = lambda _: None) -> None:
        """Make all the changes or, after an error, none. Once a folder is gone, an error only stops."""
        steps: list[_Step | _Removal] = [*self._steps, *self._removals]
        if not steps:
            return
        journal = self._root / _JOURNAL
        (self._root / self._stage(_STEPS.dump_json(steps))).rename(journal)
        for done, step in enumerate(steps):
            try:
                step.apply(self._root)
            except OSError:
                journal.unlink()
                for earlier in reversed(self._steps[:done] if done <= len(self._steps) else []):
                    earlier.undo(self._root)
                raise
            if isinstance(step, _Removal):
                after_removal(self._root / step.folder)

    def _stage(self, content: Content) -> Path:
        file = self._root / temporary_name()
        if isinstance(content, Path):
            shutil.copyfile(content, file)
        elif callable(content):
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                content(stream)
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        _sync(file)
        return Path(file.name)


@contextlib.contextmanager
def locked(repository: Path) -> Iterator[None]:
    """Keep other writers out of the repository, which is there and whole within the block."""
    missing = [folder for folder in (repository, *repository.parents) if not folder.exists()]
    try:
        with _lock(repository):
            _finish(repository)
            try:
                yield
            finally:
                _finish(repository)  # after Ctrl-C too: it takes a moment, and leaves no half
                with contextlib.suppress(OSError):
                    for folder in missing:
                        folder.rmdir()  # only if nothing was put there
    except OSError as error:
        raise MonaiTritonError(f"{repository} cannot be written: {error.strerror}") from error


@contextlib.contextmanager
def _lock(repository: Path) -> Iterator[None]:
    """Lock the folder itself, so that the lock leaves no file and ends with its process."""
    while True:
        repository.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(repository, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # The last holder may have removed the folder, which it had made and left empty.
                if not os.path.samestat(os.fstat(descriptor), repository.stat()):
                    continue
            except FileNotFoundError:
                continue
            yield
            return


def leftovers(repository: Path) -> list[Path]:
    """Return the temporary files of a command that is running, or was killed."""
    return sorted([*repository.glob(f"{PREFIX}*"), *repository.glob(f"[!.]*/{PREFIX}*")])


def temporary_name() -> str:
    """Return a name for a file, in the root or in a model's folder, that `locked` clears away."""
    return f"{PREFIX}{secrets.token_hex(6)}"


def _finish(repository: Path) -> None:
    """Make the journal's remaining renames, and clear up.

    Where the owner has since changed what a rename relies on, the rest is dropped.
    """
    journal = repository / _JOURNAL
    with contextlib.suppress(OSError, ValidationError):
        for step in _STEPS.validate_json(journal.read_bytes()):
            step.apply(repository)
    with contextlib.suppress(OSError):  # a repository may be read-only, and up to date
        journal.unlink()
    for path in [] if journal.exists() else leftovers(repository):
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
