"""How a process that writes to a results folder shows that it is alive, and how others can tell.

A file lock may be local to one node without saying so, as on NFS with `nolock` and on Lustre with
`localflock`. So it counts only between processes of one machine. From any other machine, a process
is alive while the number in its beat file changes. No clock and no process ID is ever compared.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import threading
import time
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import IO

from monai_triton.cohort.record.storage import StoredModel, read_bytes

FORMAT_VERSION = 1
_NOTE, _BEAT = "process.json", "beat"
_BEAT_S, _SILENCE_S = 1.0, 30.0
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Life(Enum):
    """What is known of another process."""

    ALIVE = auto()
    DEAD = auto()
    UNSURE = auto()


class ProcessNote(StoredModel):
    """What a process says of itself."""

    format_version: int = FORMAT_VERSION
    who: str = "a process"  # for messages
    alone: bool = False  # it keeps its turn for all of its work, which may take long
    machine: str | None = None  # where its lock on this file is sure to be seen

    @classmethod
    def read(cls, home: Path) -> "ProcessNote":
        """Return the note in a process's folder, or a blank one while that is not yet whole."""
        try:
            return cls.model_validate_json(read_bytes(home / _NOTE) or b"")
        except ValueError:
            return cls()


class Presence:
    """Makes this process's own folder, `home`, and shows signs of life there until `stop`."""

    def __init__(self, home: Path, what: str, *, alone: bool) -> None:
        self._home, self._stopped = home, threading.Event()
        make_like_parent(home)
        (home / _BEAT).touch()
        self._file = file = (home / _NOTE).open("wb", buffering=0)
        try:
            # Some file systems grant every lock, so see that this one keeps another out.
            locks = _try_lock(file, shared=False) and _is_locked(home / _NOTE)
            note = ProcessNote(
                format_version=FORMAT_VERSION,
                who=f"{what}, process {os.getpid()} on {socket.gethostname()}",
                alone=alone,
                machine=_machine(home) if locks else None,
            )
            file.write(json.dumps(note.as_json()).encode())
            os.fsync(file.fileno())
        except BaseException:
            file.close()
            raise
        if not locks:
            file.close()  # Windows moves no folder in which a file is open
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        # In place: NFS checks a file anew whenever it is opened, but may remember a name for long.
        for number in count(1):
            with contextlib.suppress(OSError), (self._home / _BEAT).open("r+b") as file:
                file.write(b"%012d" % number)
            if self._stopped.wait(_BEAT_S):
                return

    def stop(self) -> None:
        """Show no more signs of life."""
        self._stopped.set()
        self._file.close()
        self._thread.join()


class Watch:
    """Watches one other process. Ask again and again, until the answer is sure."""

    def __init__(self, home: Path) -> None:
        self.home, self._beat = home, read_bytes(home / _BEAT)
        self._asked_at, self._silent_s = time.monotonic(), 0.0

    def life(self) -> Life:
        """Return what can be told of the process by now."""
        with contextlib.suppress(OSError):
            if ProcessNote.read(self.home).machine == _machine(self.home):
                return Life.ALIVE if _is_locked(self.home / _NOTE) else Life.DEAD
        beat, now = read_bytes(self.home / _BEAT), time.monotonic()
        # A time in which the file system or this process stood still says nothing of the other.
        self._silent_s += min(now - self._asked_at, 1.0)
        self._asked_at = now
        if beat != self._beat:
            self._beat, self._silent_s = beat, 0.0
            return Life.ALIVE
        return Life.DEAD if self._silent_s > _SILENCE_S else Life.UNSURE


def make_like_parent(folder: Path) -> None:
    """Make a folder that any account which may write beside it can also clear away."""
    folder.mkdir()
    with contextlib.suppress(OSError):  # as on a disk that has no modes
        shutil.copymode(folder.parent, folder)


def _machine(home: Path) -> str:
    """Return a text that is the same only under one running kernel, and through one mount."""
    return f"{socket.gethostname()} {read_bytes(_BOOT_ID)!r} {home.stat().st_dev}"


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        return not _try_lock(file, shared=True)


def _try_lock(file: IO[bytes], *, shared: bool) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:  # it is held, or the file system has no locks
        return False
    return True
