"""The scores of the windows that have run, so that a later pass need not run them again."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.tiling.windows import Start, Windows, air_windows, run_windows
from monai_triton_server.plan.budgets import WINDOW_CACHE_BYTES


class WindowCache:
    """Runs the inferer's windows on one image, and caches as many of their scores as fit."""

    def __init__(
        self,
        image: torch.Tensor,
        windows: Windows,
        network: Network,
        channels: int,
        batch: int,
        timer: StageTimer,
    ) -> None:
        self._image, self._network, self._batch, self._timer = image, network, batch, timer
        self._air, self._count = air_windows(image, windows), len(windows.starts)
        self._room = WINDOW_CACHE_BYTES // (4 * channels * math.prod(windows.size))
        self._cached: dict[Start, torch.Tensor] = {}
        self._ran: set[Start] = set()

    def cost(self, chosen: Collection[Start]) -> int:
        """Return how many windows the network would still have to run for the `chosen` ones."""
        return len(set(map(self._key, chosen)) - self._cached.keys())

    def has_room(self, chosen: Collection[Start]) -> bool:
        """Whether the scores of all these windows can be cached."""
        return len(self._cached) + self.cost(chosen) <= self._room

    @property
    def never_run(self) -> int:
        """How many of the inferer's windows the network has not been given."""
        return self._count - len(self._ran)

    def results(
        self, windows: Windows, *, keep: bool = False
    ) -> Iterator[tuple[Start, torch.Tensor]]:
        """Yield each window's scores, in order. Unless they are to be kept, the cache lets them go."""
        missing = tuple(s for s in windows.starts if self._key(s) not in self._cached)
        self._ran.update(map(self._key, missing))
        self._timer.windows_planned += self.cost(missing)
        to_run, fresh = set(missing), replace(windows, starts=missing)
        results = run_windows(self._image, fresh, self._network, self._batch, self._air)
        for start in windows.starts:
            if start in to_run:
                yield self._store(*next(results)) if keep else next(results)
            elif keep or start in self._air:
                yield start, self._cached[self._key(start)]
            else:
                yield start, self._cached.pop(start)

    def _key(self, start: Start) -> Start:
        return () if start in self._air else start  # the windows of air all give the same scores

    def _store(self, start: Start, scores: torch.Tensor) -> tuple[Start, torch.Tensor]:
        if self._key(start) not in self._cached and len(self._cached) < self._room:
            # A copy, since the network's own buffer is soon used again.
            scores = scores.clone(memory_format=torch.contiguous_format)
            self._cached[self._key(start)] = scores
        return start, scores
