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


def prepare(folder: Path) -> str:
    """Make private subfolders, and return the key. The folder may be the user's, and is left alone."""
    os.umask(0o077)
    folder.mkdir(parents=True, exist_ok=True)
    for part in _PARTS:
        (folder / part).mkdir(exist_ok=True)
        _make_private(folder / part)
    # The key is made once, so that the address in a viewer's settings outlives a restart.
    with filelock.FileLock(folder / ".key.lock"):
        (file := folder / KEY_FILE).touch(0o600)
        _make_private(file)
        if not (key := file.read_text(errors="replace").strip()):
            file.write_text(f"{(key := new_secret())}\n")
    if not re.fullmatch(r"[\w-]{16,}", key, re.ASCII):
        raise MonaiTritonError(
            f"{file} is no key of 16 or more letters and digits; delete it to get a new one"
        )
    return key


def _make_private(path: Path) -> None:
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
    """Keep this process's temporary files in the folder, where the next start deletes what a kill left."""
    usual, top = Path(tempfile.gettempdir()), folder.resolve()
    if re.search("[\ud800-\udfff]", str(top)):  # ITK aborts on a path that is not UTF-8
        top = usual
    for left in _our_files(usual, "monai-triton-????????/volume"):  # where 0.2.0 had uploads
        left.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            left.parent.rmdir()
    for left in filter(Path.is_dir, _our_files(top, f"{_SCRATCH}*")):
        with contextlib.suppress(filelock.Timeout), _locked_then_deleted(left):
            pass  # the lock times out if that folder's gateway still runs
    with _locked_then_deleted(ours := top / f"{_SCRATCH}{new_secret()}"):
        ours.mkdir(0o700)
        tempfile.tempdir = str(ours)
        try:
            yield
        finally:
            tempfile.tempdir = str(usual)


@contextlib.contextmanager
def _locked_then_deleted(folder: Path) -> Iterator[None]:
    """Lock a folder, and delete it afterwards. The lock lies beside it, so that it can come first."""
    with filelock.FileLock(lock := Path(f"{folder}.lock"), timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                lock.unlink()


def _our_files(folder: Path, pattern: str) -> Iterator[Path]:
    """Yield the matches that are this account's, and are reached through no link."""
    for path in folder.resolve().glob(pattern):
        with contextlib.suppress(OSError):
            if path == path.resolve() and (
                os.name != "posix" or path.stat().st_uid == os.geteuid()
            ):
                yield path
