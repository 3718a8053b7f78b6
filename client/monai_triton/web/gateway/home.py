"""The gateway's folder, which no other account can read: its key, and its temporary files."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from monai_triton.core.errors import MonaiTritonError
from monai_triton.web.access import new_secret

KEY_FILE = "gateway.key"
_PARTS = ("uploads", "labels", "scans", "earlier")
_SCRATCH = ".monai-triton-scratch-"


def prepare(folder: Path) -> None:
    """The folder itself may be the user's, and is left as it is. Our parts of it are closed."""
    os.umask(0o077)
    folder.mkdir(parents=True, exist_ok=True)
    for part in _PARTS:
        (folder / part).mkdir(exist_ok=True)
        _close(folder / part)


def key_of(folder: Path) -> str:
    """It is made once, so that the address in a viewer's settings outlives a restart."""
    with filelock.FileLock(folder / ".key.lock"):
        (file := folder / KEY_FILE).touch(0o600)
        _close(file)
        if not (key := file.read_text(errors="replace").strip()):
            file.write_text(f"{(key := new_secret())}\n")
    if not re.fullmatch(r"[\w-]{16,}", key, re.ASCII):
        raise MonaiTritonError(
            f"{file} is no key of 16 or more letters and digits; delete it to get a new one"
        )
    return key


def _close(path: Path) -> None:
    if os.name == "posix" and (mode := path.stat().st_mode) & 0o077:
        with contextlib.suppress(OSError):
            path.chmod(mode & 0o700)
        if path.stat().st_mode & 0o077:
            raise MonaiTritonError(
                f"{path} cannot be closed to other accounts; choose a --folder of your own, "
                "on a disk that keeps permissions"
            )


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[None]:
    """Inside it, this process's temporary files lie where the next start finds what a kill left."""
    usual, top = Path(tempfile.gettempdir()), folder.resolve()
    if re.search("[\ud800-\udfff]", str(top)):  # ITK aborts on a path that is not UTF-8
        top = usual
    for left in _own(usual, "monai-triton-????????/volume"):  # where 0.2.0 had uploads
        left.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            left.parent.rmdir()
    for left in filter(Path.is_dir, _own(top, f"{_SCRATCH}*")):
        with contextlib.suppress(filelock.Timeout), _holding(left):  # unless its gateway still runs
            pass
    with _holding(own := top / f"{_SCRATCH}{new_secret()}"):
        own.mkdir(0o700)
        tempfile.tempdir = str(own)
        try:
            yield
        finally:
            tempfile.tempdir = str(usual)


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    """Deletes the folder afterwards. The lock lies beside it, so that it can be taken first."""
    with filelock.FileLock(lock := Path(f"{folder}.lock"), timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                lock.unlink()


def _own(folder: Path, pattern: str) -> Iterator[Path]:
    """The matches that are this account's, and are reached through no link."""
    for path in folder.resolve().glob(pattern):
        with contextlib.suppress(OSError):
            if path == path.resolve() and (
                os.name != "posix" or path.stat().st_uid == os.geteuid()
            ):
                yield path
