"""How `remove` learns that a running server is done with a pipeline's version.

The server holds a shared lock on the version's folder. A lock leaves no file, ends with its
process, and outlasts the folder, so `remove` can delete a version and then wait to take its network.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable
from pathlib import Path

_POLL_S = 0.1


class Holds:
    """Open folders. One that is missing, or on a file system without locks, counts as free."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    @property
    def folders(self) -> set[Path]:
        """Those that are open."""
        return set(self._descriptors)

    def watch(self, folders: Iterable[Path]) -> None:
        """Open these, so that `wait` can ask about them when they are gone."""
        for folder in folders:
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                self.release({folder} & self.folders)
                self._descriptors[folder] = descriptor

    def hold(self, folders: set[Path]) -> None:
        """Mark these as served, until they are released."""
        self.watch(folders)
        for folder in folders & self.folders:
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptors[folder], fcntl.LOCK_SH | fcntl.LOCK_NB)

    def release(self, folders: Iterable[Path]) -> None:
        """Close these."""
        for folder in folders:
            os.close(self._descriptors.pop(folder))

    def wait(self, seconds: float) -> bool:
        """Until no server holds a watched folder. Returns False if one still does."""
        deadline = time.monotonic() + seconds
        while any(map(_is_held, self._descriptors.values())):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
