"""Following a run: its time, its progress, and whether anyone still waits for it."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeVar

import torch
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.geometry.boxes import Box
from monai_triton_server.engine.scores import Network

Stage = Literal["pre", "network", "post"]
_T = TypeVar("_T")
# For the progress: a network's voxel takes about as long as so many scores on their way back.
_RESTORED_PER_VOXEL = 800
_STEPS = 1000  # in which the progress of several models is told


class CancelledError(MonaiTritonError):
    """The observer has cancelled the run."""

    code = "cancelled"


class Observer:
    """Adds up the time of each stage. A subclass may also follow the progress, and cancel."""

    def __init__(self) -> None:
        self._seconds = {"pre": 0.0, "network": 0.0, "post": 0.0}

    def timed(self, stage: Stage, seconds: float) -> None:
        """Add some seconds to a stage's time."""
        self._seconds[stage] += seconds

    def progressed(self, done: float, total: int) -> None:
        """Note that the work of `done` inputs of a network is done. The total may change with each pass."""

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Read a box of exact mode's blended scores. Folds that run one by one each give theirs."""

    def is_cancelled(self) -> bool:
        """Whether to stop the run. The engine asks before each call of a network, and during a long finish."""
        return False

    def seconds(self) -> dict[str, float]:
        """Return each stage's time so far, and the total."""
        stages = self._seconds | {"total": sum(self._seconds.values())}
        return {stage: round(seconds, 5) for stage, seconds in stages.items()}


class ShareOfRun(Observer):
    """Follows one model among several, whose progress is the `whole` run's from `first` to `last`."""

    def __init__(self, whole: Observer, first: float, last: float) -> None:
        super().__init__()
        self._whole, self._first, self._last = whole, first, last

    @override
    def timed(self, stage: Stage, seconds: float) -> None:
        super().timed(stage, seconds)
        self._whole.timed(stage, seconds)

    @override
    def progressed(self, done: float, total: int) -> None:
        share = self._first + (self._last - self._first) * done / max(done, total, 1)
        self._whole.progressed(share * _STEPS, _STEPS)

    @override
    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        if self._last == 1:  # a chain's scores are those of its last stage
            self._whole.add_box(box, scores)

    @override
    def is_cancelled(self) -> bool:
        return self._whole.is_cancelled()


def shares_of(whole: Observer, works: Sequence[float]) -> list[Observer]:
    """Return an observer for each of the models that run in turn, and take about so much work."""
    ends = [0.0, *itertools.accumulate(works)]
    return [ShareOfRun(whole, a / ends[-1], b / ends[-1]) for a, b in itertools.pairwise(ends)]


class StageTimer:
    """Times a run's stages and counts its windows, and tells an observer of both."""

    def __init__(self, observer: Observer, device: torch.device) -> None:
        self.observer, self._device = observer, device
        self._last = time.perf_counter()
        self.windows_done = self.windows_planned = self.windows_skipped = 0
        self.coarse_windows = 0  # done for a coarse pass, and not among the inferer's windows
        self.inputs_per_window = 1  # folds times flips
        self.windows_to_come = 0  # at most, in a pass that is not planned yet
        self._inputs_done, self._turn, self._turns = 0, 1, 1
        self._finished, self._finishing = 0.0, 0  # done and planned, as so many inputs

    def in_turn(self, shares: Sequence[_T]) -> Iterator[_T]:
        """Yield the parts or the folds. For the progress, each one left costs as much as those done."""
        for turn, share in enumerate(shares, 1):
            self._turn, self._turns = turn, len(shares)
            yield share

    def go_on(self, observer: Observer, windows: int) -> None:
        """Go on with another observer, after earlier stages that have run so many windows."""
        self.observer, self._last = observer, time.perf_counter()
        self.windows_done += windows

    def lap(self, stage: Stage) -> None:
        """Book the time since the last lap, queued kernels included, to `stage`."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self.observer.timed(stage, now - self._last)
        self._last = now

    def follow(self, network: Network) -> Network:
        """Wrap a network, so that each call counts as progress, and may be cancelled."""

        def followed(batch: torch.Tensor) -> torch.Tensor:
            self._stop_if_cancelled()
            scores = network(batch)
            self._inputs_done += len(batch)
            self._tell_progress()
            return scores

        return followed

    def follow_slabs(
        self,
        slabs: Iterable[tuple[int, torch.Tensor]],
        shape: Sequence[int],
        window: Sequence[int],
        restored_per_voxel: float,
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield an image's slabs. If their way back takes as long as a window, it counts as progress."""
        voxels = math.prod(shape)
        inputs = int(voxels * restored_per_voxel / _RESTORED_PER_VOXEL / math.prod(window))
        self._finishing += inputs
        for first, scores in slabs:
            yield first, scores
            if inputs:
                self._finished += inputs * scores[0].numel() / voxels
                self._tell_progress()
                self._stop_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        if self.observer.is_cancelled():
            raise CancelledError("the request was cancelled")

    def _tell_progress(self) -> None:
        inputs = (self.windows_planned + self.windows_to_come) * self.inputs_per_window
        planned = (inputs + self._finishing) * self._turns // self._turn
        done = self._inputs_done + round(self._finished, 6)
        self.observer.progressed(done, max(planned, math.ceil(done)))

    def count(self, network: Network) -> Network:
        """Wrap a network with all its folds and flips, so that each input counts as a window."""

        def counted(batch: torch.Tensor) -> torch.Tensor:
            scores = network(batch)
            self.windows_done += len(batch)
            return scores

        return counted
