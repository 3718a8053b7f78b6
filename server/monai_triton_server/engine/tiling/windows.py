"""Where the network's windows lie, and running them in batches."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from monai.data.utils import dense_patch_slices
from monai.utils.misc import ensure_tuple_rep, fall_back_tuple
from pydantic import Field, PositiveInt, ValidationError

from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import BatchTooLargeError, is_out_of_memory
from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.plan.stored import Part, SpecError, Step, arguments

Network = Callable[[torch.Tensor], torch.Tensor]
Start = tuple[int, ...]
_Overlap = Annotated[float, Field(ge=0, lt=1)]
_Sigma = Annotated[float, Field(gt=0)]
_Side = Annotated[int, Field(le=4096)]


class Inferer(Part):
    """The arguments of MONAI's `SlidingWindowInferer`. The defaults make a `SimpleInferer`."""

    roi_size: _Side | tuple[_Side, _Side, _Side] = -1
    sw_batch_size: PositiveInt = 1
    overlap: _Overlap | tuple[_Overlap, _Overlap, _Overlap] = 0.25
    mode: Literal["constant", "gaussian"] = "constant"
    sigma_scale: _Sigma | tuple[_Sigma, _Sigma, _Sigma] = 0.125
    padding_mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    cval: float = 0.0

    @classmethod
    def from_step(cls, step: Step) -> "Inferer":
        if step.get("_target_") not in ("SlidingWindowInferer", "SimpleInferer"):
            raise SpecError(
                f"the inferer {step.get('_target_')} cannot be served; "
                "SlidingWindowInferer and SimpleInferer can"
            )
        try:
            return cls(**arguments(step))
        except ValidationError as error:
            first = error.errors()[0]
            raise SpecError(f"the inferer's {first['loc'][0]}: {first['msg']}") from error

    @property
    def window(self) -> tuple[int, ...] | None:
        """The window's size, unless it follows the scan's."""
        size = ensure_tuple_rep(self.roi_size, 3)
        return size if min(size) > 0 else None


@dataclass(frozen=True)
class Windows:
    """Windows of one size on an image. Where one reaches outside the image, it is padded."""

    shape: tuple[int, ...]
    size: tuple[int, ...]
    starts: tuple[Start, ...]
    inferer: Inferer

    @classmethod
    def like_monai(cls, shape: Sequence[int], inferer: Inferer) -> "Windows":
        size = fall_back_tuple(inferer.roi_size, tuple(shape))
        padded = [max(n, s) for n, s in zip(shape, size, strict=True)]
        overlaps = ensure_tuple_rep(inferer.overlap, 3)
        steps = [max(int(s * (1 - o)), 1) for s, o in zip(size, overlaps, strict=True)]
        starts = tuple(
            tuple(int(s.start) - (p - n) // 2 for s, p, n in zip(box, padded, shape, strict=True))
            for box in dense_patch_slices(padded, size, steps)
        )
        return cls(tuple(shape), size, starts, inferer).in_order()

    @property
    def axis(self) -> int:
        """Windows advance along the longest axis, so that memory does not grow with it."""
        return self.shape.index(max(self.shape))

    def in_order(self) -> "Windows":
        return replace(self, starts=tuple(sorted(self.starts, key=lambda s: s[self.axis])))

    def in_image(self, start: Start) -> Box:
        return tuple(
            slice(max(a, 0), min(a + s, n))
            for a, s, n in zip(start, self.size, self.shape, strict=True)
        )

    def in_window(self, start: Start) -> Box:
        box = self.in_image(start)
        return tuple(slice(s.start - a, s.stop - a) for s, a in zip(box, start, strict=True))

    def cut(self, image: torch.Tensor, start: Start) -> torch.Tensor:
        window = crop(image, self.in_image(start))
        sides = [
            (s.start, n - s.stop) for s, n in zip(self.in_window(start), self.size, strict=True)
        ]
        if padding := [*itertools.chain(*reversed(sides))] if window.shape[1:] != self.size else []:
            mode = self.inferer.padding_mode
            window = F.pad(window, padding, mode, self.inferer.cval if mode == "constant" else None)
        return window


def air_windows(image: torch.Tensor, windows: Windows) -> frozenset[Start]:
    """The windows that hold nothing but the image's lowest value. Waits for the device once."""
    if len(windows.starts) == 1:
        return frozenset()
    peaks = torch.stack([crop(image, windows.in_image(s)).amax() for s in windows.starts])
    return frozenset(itertools.compress(windows.starts, (peaks == image.amin()).cpu().tolist()))


def run_windows(
    image: torch.Tensor,
    windows: Windows,
    network: Network,
    batch_size: int,
    alike: frozenset[Start] = frozenset(),
) -> Iterator[tuple[Start, torch.Tensor]]:
    """Each window's scores, in order. Of the windows that are `alike`, only the first is run."""
    first_alike = next((start for start in windows.starts if start in alike), None)
    distinct = [start for start in windows.starts if start not in alike or start == first_alike]
    results = _in_batches(image, windows, distinct, network, batch_size)
    shared = None
    for start in windows.starts:
        if start == first_alike:
            shared = next(results).clone()
        yield start, shared if shared is not None and start in alike else next(results)


def _in_batches(
    image: torch.Tensor, windows: Windows, starts: list[Start], network: Network, batch_size: int
) -> Iterator[torch.Tensor]:
    done = 0
    while left := len(starts) - done:
        # Batches of even size: on the CPU, torch runs a last batch of one several times slower.
        count = math.ceil(left / math.ceil(left / batch_size))
        try:
            scores = deque(
                network(torch.stack([windows.cut(image, s) for s in starts[done : done + count]]))
            )
        except (MemoryError, RuntimeError) as error:
            if count == 1 or not (is_out_of_memory(error) or isinstance(error, BatchTooLargeError)):
                raise
            scores = None
        if scores is None:  # out here the traceback is gone, and the tensors that it held
            memory.release_cached()
            batch_size = count // 2
            continue
        done += count
        while scores:
            yield scores.popleft()
