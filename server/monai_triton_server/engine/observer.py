"""Following a run: its time, its progress, and whether anyone still waits for it."""

import time
from typing import Literal

import torch

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.geometry.boxes import Box
from monai_triton_server.engine.scores import Network

Stage = Literal["pre", "network", "post"]


class CancelledError(MonaiTritonError):
    """The observer has cancelled the run."""

    code = "cancelled"


class Observer:
    """Adds up the time of each stage. A subclass may also follow the progress, and cancel."""

    def __init__(self) -> None:
        self._seconds = {"pre": 0.0, "network": 0.0, "post": 0.0}

    def timed(self, stage: Stage, seconds: float) -> None:
        """Some more time was spent in `stage`."""
        self._seconds[stage] += seconds

    def progressed(self, done: int, total: int) -> None:
        """So many windows have run. The total grows when another pass starts."""

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Exact windows gave these blended scores; where folds run one by one, one fold's."""

    def is_cancelled(self) -> bool:
        """Asked before each call of a network."""
        return False

    def seconds(self) -> dict[str, float]:
        """Each stage's time so far, and the total."""
        stages = self._seconds | {"total": sum(self._seconds.values())}
        return {stage: round(seconds, 5) for stage, seconds in stages.items()}


class Watch:
    """The engine's side of an observer."""

    def __init__(self, observer: Observer, device: torch.device) -> None:
        self.observer, self._device = observer, device
        self._last = time.perf_counter()
        self.windows_done = self.windows_planned = self.windows_skipped = 0
        self.windows_scouted = 0  # those of the done that were none of MONAI's

    def lap(self, stage: Stage) -> None:
        """Book the time since the last lap, queued kernels included, to `stage`."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self.observer.timed(stage, now - self._last)
        self._last = now

    def follow(self, network: Network) -> Network:
        """The network, whose every call now counts as progress, and may be cancelled."""

        def followed(batch: torch.Tensor) -> torch.Tensor:
            if self.observer.is_cancelled():
                raise CancelledError("the request was cancelled")
            scores = network(batch)
            self.windows_done += len(batch)
            self.observer.progressed(self.windows_done, self.windows_planned)
            return scores

        return followed
