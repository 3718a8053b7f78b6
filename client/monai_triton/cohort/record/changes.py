"""Changes to several files of a folder, made all together and without destroying anyone's work.

They are first written to a folder of their own. Once that is renamed to "ready" they count as
made: if the run is killed while it moves them into place, another finishes that.
"""

import contextlib
import filecmp
import itertools
import json
import os
import secrets
import shutil
import stat
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from monai_triton.cohort.record.storage import parse_json
from monai_triton.core.atomic import PARTIAL_PREFIX
from monai_triton.core.errors import OutputError
from monai_triton.formats.files import File
from monai_triton.formats.outputs.access import OPEN, PRIVATE
from monai_triton.formats.outputs.ours import HIDDEN, LABEL_FOLDERS, SET_ASIDE
from monai_triton.formats.outputs.replacing import backup_name, may_replace

ANYTHING, UNKNOWN = "*", ""  # as digests: one that fits every file, and one that fits none
_READY_PREFIX, _PLAN = "ready-", "plan.json"


@dataclass(frozen=True)
class Change:
    """One file to write or to remove."""

    name: str  # below the folder
    content: bytes | Path | None  # a path is copied, and None removes the file
    # The digest that we wrote the file with. A file that has another is set aside, unless the
    # user has passed --overwrite. With None, whatever is there is set aside in any case.
    disposable: str | None


class GivenUpError(OutputError):
    """The folder in which a process stages its changes was taken away, so it can make no more."""

    @classmethod
    def at(cls, root: Path) -> "GivenUpError":
        """Return the error for this results folder."""
        return cls(
            f"this run can no longer write to {root}: another took it for dead, since it stood "
            f"still for too long, or {HIDDEN} was removed. Run it again to go on"
        )


class Changes:
    """Makes the changes to one folder, and lists what it had to set aside."""

    def __init__(self, root: Path, inputs: Container[Path], overwrite: bool) -> None:
        """`inputs` are the real paths of files that the run reads."""
        self._root, self._inputs, self._overwrite = root, inputs, overwrite
        self.set_aside: list[str] = []
        self.staging = root / HIDDEN  # where they are first written

    @cached_property
    def access(self) -> int:
        """The most that new files may allow. It is the hidden folder's mode, which `chmod` changes."""
        hidden = self._root / HIDDEN
        return (hidden.stat().st_mode | PRIVATE) & OPEN if hidden.exists() else OPEN

    def restrict(self, access: int) -> None:
        """Narrow `access`, also for later commands unless the folder is another account's."""
        self.access &= access
        _narrow(self._root / HIDDEN, access)

    @cached_property
    def aside(self) -> Path:
        """This run's own folder for what it must not destroy. Making it takes its number."""
        (top := self._root / SET_ASIDE).mkdir(exist_ok=True)
        numbers = itertools.count(1)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder := top / str(next(numbers))).mkdir(self.access)
                return folder

    def recover(self, staging: Path) -> None:
        """Finish the changes that a killed run had ready there, and drop the rest."""
        for leftover in staging.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        for ready in sorted(staging.glob(f"{_READY_PREFIX}*")):
            if ready.is_dir():
                self._finish(ready)

    def make(self, changes: Sequence[Change]) -> None:
        """Make all of the changes, or none."""
        changes = [c for c in changes if c.content is not None or self._may_remove(c.name)]
        if not changes:
            return
        token = secrets.token_hex(6)
        staged, name = self.staging / f"{PARTIAL_PREFIX}{token}", changes[0].name
        plan = [[c.name, c.content is not None, self._disposable(c)] for c in changes]
        try:
            staged.mkdir()
            for index, change in enumerate(changes):
                if change.content is not None:
                    name = change.name
                    _write(staged / str(index), change.content)
                    _narrow(staged / str(index), self.access)
            _write(staged / _PLAN, json.dumps(plan).encode())
            _move(staged, ready := staged.with_name(f"{_READY_PREFIX}{token}"))
            self._finish(ready)
        except OSError as error:
            if not os.path.isdir(self.staging):
                raise GivenUpError.at(self._root) from error
            raise OutputError.of(error.filename2 or self._root / name, error) from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _disposable(self, change: Change) -> str | None:
        return ANYTHING if self._overwrite and change.disposable is not None else change.disposable

    def _may_remove(self, name: str) -> bool:
        """Return False for an input, and for a label's file whose folder is a link."""
        path = self._root / name
        elsewhere = self._is_of_a_label(path) and path.parent.is_symlink()
        return not elsewhere and Path(os.path.realpath(path.parent), path.name) not in self._inputs

    def _is_of_a_label(self, path: Path) -> bool:
        return path.parent.name.endswith((*LABEL_FOLDERS,)) and path.parent != self._root

    def _finish(self, ready: Path) -> None:
        plan = parse_json((ready / _PLAN).read_bytes()) if (ready / _PLAN).exists() else None
        for index, (name, writes, disposable) in enumerate(plan or []):
            new, target = ready / str(index), self._root / name
            ready.stat()  # raises if this process stood still, and another has taken over
            if (writes and not new.exists()) or ".." in Path(name).parts or Path(name).anchor:
                continue
            # With None, not even an equal file is replaced in its place.
            equal = File(new) if writes and disposable is not None else None
            anything = disposable == ANYTHING and not target.is_dir()
            if not (anything or may_replace(target, equal, disposable or UNKNOWN)):
                self._put_aside(name, to_be_replaced=writes)
            if writes:
                target.parent.mkdir(self.access, exist_ok=True)
                _move(new, target)
            else:
                target.unlink(missing_ok=True)
                if self._is_of_a_label(target):
                    with contextlib.suppress(OSError):
                        target.parent.rmdir()  # with its last file
        (ready / _PLAN).unlink(missing_ok=True)
        shutil.rmtree(ready)

    def _put_aside(self, name: str, *, to_be_replaced: bool) -> None:
        source, place = self._root / name, self.aside / name
        self.aside.mkdir(self.access, parents=True, exist_ok=True)
        place.parent.mkdir(parents=True, exist_ok=True)
        if not (place.is_file() and source.is_file() and filecmp.cmp(source, place, shallow=False)):
            place = backup_name(place) if os.path.lexists(place) else place
            if to_be_replaced and not source.is_symlink():
                # With a second name, the file is in its place until the new one is.
                with contextlib.suppress(OSError):  # a folder, or a disk that has no hard links
                    place.hardlink_to(source)
            if not place.exists():
                source.rename(place)
        if not name.startswith(HIDDEN):
            self.set_aside.append(name)

    def copy_aside(self, name: str) -> None:
        """Keep a file as it is now, once in a run, and leave it in place."""
        if os.access(self._root / name, os.R_OK) and not os.path.lexists(self.aside / name):
            self.aside.mkdir(self.access, parents=True, exist_ok=True)  # the user may tidy up
            shutil.copyfile(self._root / name, self.aside / name)


def has_ready_changes(staging: Path) -> bool:
    """Return whether changes that count as made are still to be moved into place from there."""
    return any(staging.glob(f"{_READY_PREFIX}*"))


def _move(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except FileNotFoundError:
        # NFS may send a request twice, and then reports the failure of the second.
        if source.exists() or not (source.parent.exists() and target.exists()):
            raise


def _narrow(path: Path, access: int) -> None:
    if (mode := path.stat().st_mode) & (closed := OPEN & ~access):
        with contextlib.suppress(PermissionError):  # as on a disk that has no modes
            path.chmod(stat.S_IMODE(mode) & ~closed)


def _write(path: Path, content: bytes | Path) -> None:
    with path.open("wb") as file:
        if isinstance(content, Path):
            with content.open("rb") as source:  # in blocks, since a table of slices is large
                shutil.copyfileobj(source, file)
        else:
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
