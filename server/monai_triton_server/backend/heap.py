"""A model's freed memory: kept while it works, and handed back when it rests."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator

import torch

from monai_triton_server.engine import memory

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_KEPT_BYTES = 512 * 2**20
REST_S = 60
_GPU_REST_S = 2  # another model may be waiting for that memory


class Heap:
    """Reuses freed memory, since the page faults of a new tensor cost more than its arithmetic."""

    def __init__(self, device: torch.device) -> None:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        libc.mallopt(_M_MXFAST, 0)  # small cached blocks would keep freed neighbours from merging
        self._last_work = time.monotonic()
        self._working = threading.Lock()
        self._device, self._used = device, list[threading.Event]()
        self._keepers: list[Callable[[], None]] = []
        self._after_rest(REST_S, self._release_host)
        if device.type == "cuda":
            self._after_rest(_GPU_REST_S, self._release_gpu)

    def on_rest(self, release: Callable[[], None]) -> None:
        """Have `release` called at each rest, to free what is kept between calls."""
        self._keepers.append(release)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark the model as working within the block, so that no memory is handed back."""
        with self._working:
            try:
                yield
            finally:
                self._last_work = time.monotonic()
                for used in self._used:
                    used.set()

    def _after_rest(self, seconds: float, release: Callable[[], None]) -> None:
        self._used.append(used := threading.Event())

        def watch() -> None:
            while used.wait():
                time.sleep(max(self._last_work + seconds - time.monotonic(), 0))
                with self._working:
                    if time.monotonic() >= self._last_work + seconds:
                        used.clear()
                        release()

        threading.Thread(target=watch, daemon=True).start()

    def _release_host(self) -> None:
        for release in self._keepers:
            release()
        release_freed_memory()

    def _release_gpu(self) -> None:
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0
            memory.release_cached()


def release_freed_memory() -> None:
    """Hand the holes in the heap back to the system, which `free` does only for its end."""
    ctypes.CDLL(None).malloc_trim(0)
