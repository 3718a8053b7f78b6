"""The memory of a group of processes, with all of /dev/shm."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from monai_triton_server.backend.rooms import NAME_PREFIX

Processes = Callable[[], list[psutil.Process]]


def shm_bytes() -> int:
    """All that is in /dev/shm, whoever put it there."""
    return shutil.disk_usage("/dev/shm").used


def room_bytes(processes: list[psutil.Process]) -> int:
    """What the pipelines share with their networks, which is neither private nor in /dev/shm."""
    rooms = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"/proc/{process.pid}/fd"):
                with contextlib.suppress(OSError):
                    if NAME_PREFIX in (name := os.readlink(entry)):
                        rooms[name] = entry.stat().st_blocks * 512
    return sum(rooms.values())


def private_bytes(processes: list[psutil.Process]) -> int:
    """With their rooms. Without mapped libraries, which can be dropped, and without /dev/shm."""
    total = room_bytes(processes)
    for process in processes:
        with contextlib.suppress(OSError):
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            total += int(found[1]) * 1024 if found else 0
    return total


class Peak:
    """Samples while its block runs."""

    def __init__(self, now: Callable[[], int], every_s: float) -> None:
        self._now, self._every_s = now, every_s
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self.idle = self.peak = self._now()

    def _sample(self) -> None:
        while not self._done.wait(self._every_s):
            self.peak = max(self.peak, self._now())

    def __enter__(self) -> "Peak":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()


class PeakMemory(Peak):
    """Of some processes and /dev/shm together."""

    def __init__(self, processes: Processes, every_s: float = 0.005) -> None:
        group = processes()
        super().__init__(lambda: private_bytes(group) + shm_bytes(), every_s)
