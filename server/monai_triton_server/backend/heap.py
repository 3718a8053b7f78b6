"""A model's freed memory: kept while it works, and handed back when it rests."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_KEPT_BYTES = 512 * 2**20
REST_S = 60


class Heap:
    """Reuses freed memory. glibc maps each large tensor afresh, and the page faults would cost more
    than the arithmetic."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MXFAST, 0)  # small cached blocks would keep freed neighbours from merging
        self._last_work = time.monotonic()
        self._working = threading.Lock()
        self._used = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the model's work."""
        with self._working:
            try:
                yield
            finally:
                self._last_work = time.monotonic()
                self._used.set()

    def _watch(self) -> None:
        while self._used.wait():
            time.sleep(max(self._last_work + REST_S - time.monotonic(), 0))
            with self._working:
                if time.monotonic() >= self._last_work + REST_S:
                    self._used.clear()
                    release_freed_memory()


def release_freed_memory() -> None:
    """Hand the holes in the heap back to the system, which `free` does only for its end."""
    ctypes.CDLL(None).malloc_trim(0)
