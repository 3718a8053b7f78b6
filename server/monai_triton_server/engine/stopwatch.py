"""Time per stage."""

import time

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = time.perf_counter()
        self._seconds = {"pre": 0.0, "network": 0.0, "post": 0.0}

    def lap(self, stage: str) -> None:
        """Book the time since the last lap, queued kernels included, to `stage`."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self._seconds[stage] += now - self._last
        self._last = now

    def seconds(self) -> dict[str, float]:
        stages = self._seconds | {"total": sum(self._seconds.values())}
        return {stage: round(seconds, 5) for stage, seconds in stages.items()}
