"""The node's folder. Each change is on the disk by the time that its method returns.

    spool.json                  the format's version
    series/ID/state.json        a `SpoolEntry`
    series/ID/images/KEY.dcm    as they came
    series/ID/refused/UID       empty: an image that was too large, or had no space
    series/ID/results/*.dcm
    expired/ID.json             what is remembered of a series whose files are gone
    retry/ID[,CODE...]          empty: a request of `monai-triton spool`, with the codes it accepts
    scratch/                    files on their way in or out

IDs, KEYs and UIDs here are digests, so nothing that a sender writes becomes a path.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
from pydantic import BaseModel, PositiveInt

from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.node.entries import FORMAT_VERSION, SpoolEntry

_MARKER, _STATE = "spool.json", "state.json"
_FOLDERS = ("series", "expired", "retry", "scratch")


class _Marker(BaseModel):
    format_version: PositiveInt


class ImageKey(NamedTuple):
    """Digests of what tells an image from the others. Anonymisers reuse UIDs, so a UID is not enough."""

    uid: str
    number: str
    position: str

    def __str__(self) -> str:
        return f"{'-'.join(self)}.dcm"

    def replaces(self, name: str) -> bool:
        """Return whether the file of this name is an earlier form of this image."""
        return name.startswith(self.uid) and (self.number in name or self.position in name)


class Spool:
    """The files of a spool. One node changes them, and others only read or ask for retries."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._marker = _Marker.model_validate_json((path / _MARKER).read_bytes())
        except (OSError, ValueError) as error:
            raise MonaiTritonError(
                f"{path} is no spool of `monai-triton receive`: it has no readable {_MARKER}"
            ) from error
        if self._marker.format_version > FORMAT_VERSION:
            raise MonaiTritonError(f"{path} is a spool of a newer release; upgrade monai-triton")

    @classmethod
    @contextlib.contextmanager
    def owned(cls, path: Path) -> Iterator["Spool"]:
        """Open the spool for a node, making it if need be, and lock it against any second node."""
        with contextlib.ExitStack() as stack:
            try:
                marker = _Marker(format_version=FORMAT_VERSION).model_dump_json().encode()
                if not any(os.path.lexists(path / name) for name in (_MARKER, *_FOLDERS)):
                    _write(path / _MARKER, marker)
                spool = cls(path)
                stack.enter_context(filelock.FileLock(path / "spool.lock", timeout=0, mode=0o600))
                if spool._marker.format_version < FORMAT_VERSION:
                    _write(path / _MARKER, marker)
                shutil.rmtree(path / "scratch", ignore_errors=True)
                for name in _FOLDERS:
                    _make(path / name)
                    if (path / name).stat().st_mode & 0o007:  # a copy may have lost its modes
                        (path / name).chmod(0o700)
            except filelock.Timeout as error:
                raise MonaiTritonError(f"another node is using {path}") from error
            except OSError as error:
                raise OutputError.of(path, error) from error
            yield spool

    def entries(self) -> dict[str, SpoolEntry]:
        """Return each series' state by its ID. A series whose state is lost starts anew."""
        folders = (folder for folder in (self.path / "series").glob("*-*") if folder.is_dir())
        return {folder.name: _read(folder / _STATE) for folder in folders}

    def has(self, id: str) -> bool:
        """Return False once the series has expired, or someone has deleted its folder."""
        return self._folder(id).is_dir()

    def remembered(self, id: str) -> SpoolEntry:
        """Return the state that was kept of an expired series, or a blank one for any other."""
        return _read(self._tombstone(id))

    def save(self, id: str, entry: SpoolEntry) -> None:
        """Replace a series' state."""
        _write(self._folder(id) / _STATE, entry.model_dump_json(indent=1).encode())

    def images(self, id: str) -> Path:
        """Return the folder of a series' images."""
        return self._folder(id) / "images"

    def count(self, id: str) -> int:
        """Return how many images a series has."""
        return len(_names(self.images(id)))

    def is_empty(self, id: str) -> bool:
        """Return whether a series has no image, without listing them all as `count` does."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.images(id)) as files:
            return next(files, None) is None
        return True

    def has_image(self, id: str, key: ImageKey, content: bytes) -> bool:
        """Return whether this very image is safe on the disk, and no other form of it was refused."""
        file, refused = self.images(id) / str(key), self._folder(id) / "refused" / key.uid
        if same := file.exists() and not refused.exists() and file.read_bytes() == content:
            _sync(file.parent)  # a kill may have come between its renaming and that
        return same

    @contextlib.contextmanager
    def staged(self, content: bytes) -> Iterator[Path]:
        """Write an image to a temporary file for `place`. This is the slow part, and needs no lock."""
        file = self._scratch()
        try:
            file.touch(0o600)
            file.write_bytes(content)
            _sync(file)
            yield file
        finally:
            file.unlink(missing_ok=True)

    def place(self, id: str, key: ImageKey, staged: Path) -> bool:
        """Move a staged image into its series. Return False if it replaces an earlier form."""
        _make(folder := self.images(id))
        file = folder / str(key)
        if not file.exists() and (earlier := next(filter(key.replaces, _names(folder)), None)):
            (folder / earlier).rename(file)  # first, so that no kill leaves both
        added = not file.exists()
        staged.replace(file)
        _sync(folder)
        if (refused := self._folder(id) / "refused" / key.uid).exists():
            refused.unlink()
            _sync(refused.parent)
        return added

    def note_refused(self, id: str, uids: Iterable[str]) -> None:
        """Remember images that the series lacks."""
        _make(folder := self._folder(id) / "refused")
        for uid in uids:
            (folder / uid).touch(0o600)
        _sync(folder)

    def count_refused(self, id: str) -> int:
        """Return how many of a series' refused images have not come since."""
        return len(_names(self._folder(id) / "refused"))

    def result(self, id: str, name: str) -> Path:
        """Return the path of one of a series' result files."""
        return self._folder(id) / "results" / name

    def put_results(self, id: str, files: Mapping[str, bytes]) -> None:
        """Write a series' result files, which count only once its state names them."""
        for name, content in files.items():
            _write(self.result(id, name), content)

    def expire(self, id: str, entry: SpoolEntry) -> None:
        """Move a series to the trash, keeping only what tells a late or repeated series from a new one."""
        shutil.rmtree(self._folder(id) / "results", ignore_errors=True)  # room on a full disk
        if kept := entry.kept(self.count(id)):
            _write(self._tombstone(id), kept.model_dump_json(exclude_defaults=True).encode())
        self._folder(id).rename(self._scratch().with_suffix(".trash"))
        _sync(self.path / "series")

    def empty_trash(self) -> None:
        """Free the space of what has expired."""
        for folder in (self.path / "scratch").glob("*.trash"):
            shutil.rmtree(folder)

    def ask_retry(self, id: str, accept: Iterable[str] = ()) -> None:
        """Ask for a series to be run again, at once or when the node next starts."""
        _write(self.path / "retry" / ",".join([id, *accept]), b"")

    def retries(self) -> list[tuple[str, list[str]]]:
        """Return each ID that is to be run again, with the codes to accept."""
        names = (name for name in _names(self.path / "retry") if not name.startswith("."))
        return [(id, accept) for id, *accept in (name.split(",") for name in names)]

    def end_retry(self, id: str, accept: Iterable[str]) -> None:
        """Delete a request that the node has taken up."""
        (self.path / "retry" / ",".join([id, *accept])).unlink(missing_ok=True)

    def _folder(self, id: str) -> Path:
        return self.path / "series" / id

    def _tombstone(self, id: str) -> Path:
        return self.path / "expired" / f"{id}.json"

    def _scratch(self) -> Path:
        return self.path / "scratch" / secrets.token_hex(8)


def _read(file: Path) -> SpoolEntry:
    try:
        return SpoolEntry.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return SpoolEntry()


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()


def _write(file: Path, content: bytes) -> None:
    _make(file.parent)
    atomic.write_bytes(file, content, 0o600)
    _sync(file.parent)


def _make(folder: Path) -> None:
    """Make a private folder. A new folder outlives a power cut only once its parent is synced."""
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
