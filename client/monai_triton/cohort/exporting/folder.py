"""A training set's folder: which of its files are ours, and how one export replaces another.

New files wait in the hidden folder until all are ready. dataset.json and the lists are taken away
before the first is moved into place, and come back after the last, so a mix never looks whole.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path

import filelock
from pydantic import Field

from monai_triton.cohort.exporting.lists import DATALIST, DATASET, MASKS, ORIGIN, SPLITS, SUFFIX
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json, read_bytes
from monai_triton.core import atomic
from monai_triton.core.digests import sha256
from monai_triton.core.errors import OutputError
from monai_triton.formats.outputs.ours import EXPORTED, IMAGES, SET_ASIDE
from monai_triton.formats.outputs.replacing import digest_at

FORMAT_VERSION = 1
_LISTS = (DATASET, DATALIST, ORIGIN, SPLITS)


class WrittenFiles(StoredModel):
    """What exports wrote into a folder. It names no path, and no case but by its exported name."""

    format_version: int = FORMAT_VERSION
    numbered: bool | None = None  # None before the first export
    cases: dict[str, str | None] = Field(default_factory=dict)  # with its voxels' checksum
    # By name. A file has several while one export replaces another.
    digests: dict[str, list[str]] = Field(default_factory=dict)


class DatasetFolder:
    """A context manager that keeps a second export out. Threads may stage files at once."""

    def __init__(self, path: Path, access: int) -> None:
        """`access` is the most that anything in the folder may allow, as a folder's mode."""
        self.path, self._access = path, access
        self._hidden = path / EXPORTED
        self._state, self._staging = self._hidden / "files.json", self._hidden / "staged"
        self._lock = filelock.FileLock(self._hidden / "lock", timeout=0, thread_local=False)
        self._staged: dict[str, tuple[str, Path | None]] = {}  # no path if the file is in place
        self._modes = {access}
        self.earlier = WrittenFiles()
        self.set_aside: list[str] = []
        self.changed = False

    def __enter__(self) -> "DatasetFolder":
        try:
            self._is_new = not os.path.lexists(self.path)
            self._refuse_foreign()
            for folder in (self.path, self._hidden):
                folder.mkdir(self._access, parents=True, exist_ok=True)
            self._lock.acquire()
            with contextlib.suppress(LookupError, TypeError, ValueError):  # then no file is ours
                stored = parse_json(read_bytes(self._state))
                check_version(stored, self._state, FORMAT_VERSION)
                self.earlier = WrittenFiles.model_validate(stored)
            shutil.rmtree(self._staging, ignore_errors=True)  # of an export that was killed
            self._staging.mkdir(self._access)
        except BaseException as error:
            self._lock.release()
            if isinstance(error, filelock.Timeout):
                raise OutputError(f"another export is writing to {self.path}") from error
            if isinstance(error, OSError):
                raise OutputError.of(self.path, error) from error
            raise
        numbered = (self.path / SET_ASIDE / str(number) for number in itertools.count(1))
        self.aside = next(folder for folder in numbered if not os.path.lexists(folder))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        self._lock.release()
        with contextlib.suppress(OSError):
            if os.listdir(self.path) == [EXPORTED] and not self._state.exists():
                shutil.rmtree(self._hidden)
                if self._is_new:
                    self.path.rmdir()

    def _refuse_foreign(self) -> None:
        if self._is_new:
            return
        if not self.path.is_dir() or not (self._hidden.is_dir() or not os.listdir(self.path)):
            raise OutputError(
                f"{self.path} is neither an empty folder nor an earlier export; choose another -o"
            )
        for folder in (self.path / name for name in (IMAGES, MASKS, SET_ASIDE)):
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                raise OutputError(f"{folder} is a file or a link, not a folder; move it away")

    def stage(self, name: str, content: bytes, access: int) -> None:
        """Have a file ready for `commit`, unless the folder holds it already."""
        self._modes.add(access := access & self._access)
        digest, target, ready = sha256(content), self.path / name, None
        if digest_at(target) != digest or target.stat().st_mode & ~access & 0o666:
            try:
                atomic.write_bytes(ready := self._staging / secrets.token_hex(8), content, access)
            except OutputError as error:
                raise OutputError(str(error).replace(str(ready), str(target)), error.code) from None
        self._staged[name] = digest, ready

    def commit(
        self,
        cases: Mapping[str, str | None],
        lists: Mapping[str, bytes],
        left_out: Container[str],
        *,
        numbered: bool,
    ) -> None:
        """Make the folder hold these lists and cases, which come with their scans' checksums.

        Only our own files are removed, and only if their case is `left_out` or keeps its scan.
        Any other may be the last copy, and is set aside.
        """
        self._staged = {n: ready for n, ready in self._staged.items() if _case_of(n) in cases}
        for mode in self._modes:
            self._access &= mode
        for name, content in lists.items():
            self.stage(name, content, self._access)
        digests = {name: [digest] for name, (digest, _) in self._staged.items()}
        now = WrittenFiles(numbered=numbered, cases=dict(cases), digests=digests)
        try:
            moves = {name: ready for name, (_, ready) in self._staged.items() if ready}
            gone = [name for name in self._present() if name not in self._staged]
            if moves or gone:
                self.changed = True
                self._save(self._along_with(now))
                self._replace(cases, moves, gone, lists, left_out)
        except OSError as error:
            raise OutputError.of(error.filename or self.path, error) from error
        self._save(now)

    def _present(self) -> Iterable[str]:
        """Yield the files that nnU-Net would take for cases, and our lists."""
        for folder in (IMAGES, MASKS):
            names = os.listdir(self.path / folder) if (self.path / folder).is_dir() else []
            yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith(SUFFIX))
        for name in _LISTS:
            if os.path.lexists(self.path / name) and (name != SPLITS or self._is_ours(name)):
                yield name

    def _replace(
        self,
        cases: Mapping[str, str | None],
        moves: Mapping[str, Path],
        gone: Collection[str],
        lists: Mapping[str, bytes],
        left_out: Container[str],
    ) -> None:
        for name in (name for name in _LISTS if name in lists or name in gone):
            self._remove(name)
        for name in (name for name in gone if name not in _LISTS):
            self._remove(name, keep=_case_of(name) not in left_out)
        earlier = self.earlier.cases
        rescanned = {case for case, scan in cases.items() if earlier.get(case) not in (None, scan)}
        for name in (name for name in sorted(moves) if name not in lists):
            self._remove(name, keep=_case_of(name) in rescanned)
            (self.path / name).parent.mkdir(self._access, exist_ok=True)
            moves[name].replace(self.path / name)
        for name, content in lists.items():
            atomic.write_bytes(self.path / name, content, self._access)

    def _remove(self, name: str, *, keep: bool = False) -> None:
        if not os.path.lexists(file := self.path / name):
            return
        if not keep and self._is_ours(name):
            file.unlink()
        else:
            self.aside.mkdir(self._access, parents=True, exist_ok=True)
            (self.aside / name).parent.mkdir(exist_ok=True)
            file.rename(self.aside / name)
            self.set_aside.append(name)

    def _is_ours(self, name: str) -> bool:
        staged = self._staged.get(name, ())
        return digest_at(self.path / name) in (*self.earlier.digests.get(name, ()), *staged[:1])

    def _along_with(self, now: WrittenFiles) -> WrittenFiles:
        """Return a state that holds for the earlier files and for the new ones."""
        was = self.earlier
        digests = {name: [*was.digests.get(name, ()), *new] for name, new in now.digests.items()}
        return now.replace(cases=now.cases | was.cases, digests=was.digests | digests)

    def _save(self, state: WrittenFiles) -> None:
        content = json.dumps(state.model_dump(), sort_keys=True).encode()
        atomic.write_bytes(self._state, content, self._access)


def _case_of(name: str) -> str:
    folder, _, stem = name.removesuffix(SUFFIX).partition("/")
    return stem.rpartition("_")[0] if folder == IMAGES else stem
