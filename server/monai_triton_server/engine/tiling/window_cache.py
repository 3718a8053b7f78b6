"""The scores of the windows that have run, so that a later pass need not run them again."""

from collections.abc import Collection, Iterator

import torch

from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.tiling.windows import Start, Windows, air_windows, run_windows
from monai_triton_server.plan.budgets import WINDOW_CACHE_BYTES


class WindowCache:
    """Runs the inferer's windows on one image, and caches as many of their scores as fit."""

    def __init__(
        self, image: torch.Tensor, windows: Windows, network: Network, batch: int, timer: StageTimer
    ) -> None:
        self._image, self._network, self._batch, self._timer = image, network, batch, timer
        self._air, self._starts = air_windows(image, windows), frozenset(windows.starts)
        self._cached: dict[Start, torch.Tensor] = {}
        self._ran: set[Start] = set()

    def cost(self, chosen: Collection[Start]) -> int:
        """Return how many windows the network would still have to run for the `chosen` ones."""
        return len(self._distinct([start for start in chosen if start not in self._cached]))

    @property
    def never_run(self) -> int:
        """How many of the inferer's windows the network has not been given."""
        return len(self._starts - self._ran)

    def results(
        self,
        windows: Windows,
        chosen: Collection[Start],
        blank: torch.Tensor | None,
        *,
        cache: bool,
    ) -> Iterator[tuple[Start, torch.Tensor]]:
        """Yield each window's scores, in order. A window that is not `chosen` gets the `blank` scores."""
        missing = windows.only(set(chosen) - self._cached.keys())
        distinct = self._distinct(missing.starts)
        self._ran.update(distinct)
        self._timer.windows_planned += len(distinct)
        fresh = run_windows(self._image, missing, self._network, self._batch, self._air)
        for start in windows.starts:
            if start not in chosen:
                assert blank is not None
                yield start, blank
            elif start in self._cached:
                yield start, self._cached[start] if cache else self._cached.pop(start)
            else:
                yield self._store(*next(fresh)) if cache else next(fresh)

    def _distinct(self, starts: Collection[Start]) -> list[Start]:
        air = [start for start in starts if start in self._air]
        return [start for start in starts if start not in self._air] + air[:1]

    def _store(self, start: Start, scores: torch.Tensor) -> tuple[Start, torch.Tensor]:
        if start in self._starts and (len(self._cached) + 1) * scores.nbytes <= WINDOW_CACHE_BYTES:
            self._cached[start] = scores.clone()  # the network's own buffer is soon used again
        return start, scores
