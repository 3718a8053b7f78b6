"""Change several models of a repository as one, even if the process is killed half-way.

All bytes are first written to hidden files in the repository's root: files, since Triton takes
every folder there for a model. Then a journal lists the renames that put them in place, in an order
in which each state can be served. An error undoes the renames; after a kill, whoever next takes
the lock finishes them. Removals come last, since they alone cannot be undone.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from monai_triton.core.digests import Stamp, file_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository import layout
from monai_triton_server.repository.config_edits import edited

PREFIX = ".adding-"
_JOURNAL = f"{PREFIX}journal"

Content = str | bytes | Path  # a text, bytes, or a file to copy


class _Step(BaseModel):
    """One rename, of `staged` to `target`. Paths are from the repository's root."""

    staged: Path
    target: Path
    before: Path | None = None  # a copy of the file that is replaced
    # A folder is put together from these just before its rename. None stands for an empty folder.
    parts: dict[Path, Path | None] | None = None
    links: dict[Path, Path] = {}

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

    def _assemble(self, root: Path, parts: Mapping[Path, Path | None]) -> None:
        folder = root / self.staged
        folder.mkdir(exist_ok=True)
        for name, file in parts.items():
            (folder / name.parent if file else folder / name).mkdir(exist_ok=True)
            if file and not (folder / name).exists():
                (root / file).rename(folder / name)
        for name, destination in self.links.items():
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(destination)

    def undo(self, root: Path) -> None:
        if self.before:
            (root / self.before).replace(root / self.target)
        else:
            (root / self.target).rename(root / self.staged)


class _Removal(BaseModel):
    """A folder that vanishes whole, unless it has changed since it was chosen."""

    folder: Path
    contents: dict[Path, Stamp]

    def apply(self, root: Path) -> None:
        """Remove it, unless it is gone already."""
        folder = root / self.folder
        if not os.path.lexists(folder):
            return
        if _contents(folder) != self.contents:
            raise FileExistsError(0, f"{self.folder} was changed meanwhile")
        hidden = folder.rename(folder.with_name(temporary_name()))
        # Deleting large files is slow, and Triton would take this folder for a model meanwhile.
        for name in self.contents:
            if (hidden / name).is_file():
                with contextlib.suppress(OSError):
                    (hidden / name).rename(root / temporary_name())
        shutil.rmtree(hidden, ignore_errors=True)


def _contents(folder: Path) -> dict[Path, Stamp]:
    """Follows no link. The folder's own change time tells it from a restored copy."""
    contents: dict[Path, Stamp] = {Path(): (folder.lstat().st_ctime_ns,)}
    for top, _, names in os.walk(folder):
        for file in (Path(top, name) for name in names if not name.endswith(".pyc")):
            status = file.lstat()
            contents[file.relative_to(folder)] = status.st_ino, status.st_size, status.st_mtime_ns
    return contents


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
        self, target: Path, contents: Mapping[str, Content | None], links: Mapping[str, Path]
    ) -> None:
        """Write a new folder, which appears whole. None stands for an empty folder in it."""
        place = target.relative_to(self._root)
        step = _Step(
            staged=place.with_name(temporary_name()),
            target=place,
            parts={Path(n): None if c is None else self._stage(c) for n, c in contents.items()},
            links={Path(name): destination for name, destination in links.items()},
        )
        self._steps.append(step)

    def remove_folder(self, folder: Path) -> None:
        """Delete a folder with all that is in it now, after the other changes."""
        place = folder.relative_to(self._root)
        self._removals.append(_Removal(folder=place, contents=_contents(folder)))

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
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        with file.open("rb") as written:
            os.fsync(written.fileno())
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
    """On the folder itself, so that it leaves no file and ends with its process."""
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
    """What an `add` or a `remove` that is running, or was killed, has put in the repository."""
    return sorted([*repository.glob(f"{PREFIX}*"), *repository.glob(f"[!.]*/{PREFIX}*")])


def temporary_name() -> str:
    """For a file that the lock's holder clears away, in the root or in a model's folder."""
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
