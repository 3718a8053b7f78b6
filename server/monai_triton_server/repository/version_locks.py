"""How `remove` learns that a running server is done with a pipeline's version.

The server holds a shared lock on the version's folder. A lock leaves no file, ends with its
process, and outlasts the folder, so `remove` can delete a version and then wait to take its network.
While the server loads a model it holds the model's folder too, so that no file goes from under it.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable
from pathlib import Path

_POLL_S = 0.1


class FolderLocks:
    """Locks on folders. A folder that is missing, or on a file system without locks, is free."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    @property
    def folders(self) -> set[Path]:
        """The folders that are open."""
        return set(self._descriptors)

    def watch(self, folders: Iterable[Path]) -> None:
        """Open these folders, so that `wait` can ask about them even when they are gone."""
        for folder in folders:
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                self.release({folder} & self.folders)
                self._descriptors[folder] = descriptor

    def hold(self, folders: set[Path]) -> bool:
        """Mark folders as in use until they are released. Returns False if `remove` has locked one."""
        self.watch(folders)
        taken = [_take(self._descriptors[f], fcntl.LOCK_SH) for f in folders & self.folders]
        return all(taken)

    def release(self, folders: Iterable[Path]) -> None:
        """Close these folders, which ends their locks."""
        for folder in folders:
            os.close(self._descriptors.pop(folder))

    def close(self) -> None:
        """Release all folders."""
        self.release(self.folders)

    def wait(self, seconds: float) -> bool:
        """Take the watched folders when no server holds them. Returns False if one still does."""
        deadline = time.monotonic() + seconds
        while not all(_take(opened, fcntl.LOCK_EX) for opened in self._descriptors.values()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        return True


def _take(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
