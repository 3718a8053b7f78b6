"""Where the network's windows lie, and running them in batches."""

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from monai.data.utils import dense_patch_slices
from monai.utils.misc import ensure_tuple_rep, fall_back_tuple

from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import asks_for_less
from monai_triton_server.engine.geometry.boxes import Box, crop, maxima
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.tiling import Tiling

Start = tuple[int, ...]  # of a window; it may lie outside the image


@dataclass(frozen=True)
class Windows:
    """Windows of one size on an image. A window that reaches outside the image is padded."""

    shape: tuple[int, ...]
    size: tuple[int, ...]
    starts: tuple[Start, ...]
    tiling: Tiling

    @classmethod
    def over(cls, shape: Sequence[int], tiling: Tiling) -> "Windows":
        """Place the windows as the model's own inferer does: MONAI's, or with a `step` nnU-Net's."""
        size = fall_back_tuple(tiling.roi_size, tuple(shape))
        padded = [max(n, s) for n, s in zip(shape, size, strict=True)]
        if tiling.step:
            along = (_even_starts(p, s, tiling.step) for p, s in zip(padded, size, strict=True))
            firsts: list[Start] = list(itertools.product(*along))
        else:
            overlaps = ensure_tuple_rep(tiling.overlap, 3)
            steps = [max(int(s * (1 - o)), 1) for s, o in zip(size, overlaps, strict=True)]
            boxes = dense_patch_slices(padded, size, steps)
            firsts = [tuple(int(side.start) for side in box) for box in boxes]
        starts = tuple(
            tuple(a - (p - n) // 2 for a, p, n in zip(first, padded, shape, strict=True))
            for first in firsts
        )
        return cls(tuple(shape), size, starts, tiling).in_order()

    @property
    def axis(self) -> int:
        """The axis along which the windows advance."""
        return self.tiling.slab_axis(self.shape)

    @property
    def box(self) -> Box:
        """The smallest part of the image that holds all the windows."""
        along = zip(*map(self.in_image, self.starts), strict=True)
        return tuple(slice(min(s.start for s in rows), max(s.stop for s in rows)) for rows in along)

    def only(self, chosen: Collection[Start]) -> "Windows":
        """Return the windows that have one of these starts, in their order."""
        return replace(self, starts=tuple(start for start in self.starts if start in chosen))

    def in_order(self) -> "Windows":
        """Return the windows sorted along `axis`."""
        return replace(self, starts=tuple(sorted(self.starts, key=lambda s: s[self.axis])))

    def in_image(self, start: Start) -> Box:
        """Return the part of the image that a window covers."""
        return tuple(
            slice(max(a, 0), min(a + s, n))
            for a, s, n in zip(start, self.size, self.shape, strict=True)
        )

    def in_window(self, start: Start) -> Box:
        """Return the part of a window that is not padding."""
        box = self.in_image(start)
        return tuple(slice(s.start - a, s.stop - a) for s, a in zip(box, start, strict=True))

    def cut(self, image: torch.Tensor, start: Start) -> torch.Tensor:
        """Return a window's voxels, padded to its full size."""
        window = crop(image, self.in_image(start))
        sides = [
            (s.start, n - s.stop) for s, n in zip(self.in_window(start), self.size, strict=True)
        ]
        if window.shape[1:] != self.size:
            padding, mode = [*itertools.chain(*reversed(sides))], self.tiling.padding_mode
            window = F.pad(window, padding, mode, self.tiling.cval if mode == "constant" else None)
        return window


def _even_starts(size: int, side: int, step: float) -> list[int]:
    gaps = math.ceil((size - side) / (side * step)) if side > 1 else size - 1
    return sorted({round((size - side) / max(gaps, 1) * gap) for gap in range(gaps + 1)})


def air_windows(image: torch.Tensor, windows: Windows) -> frozenset[Start]:
    """Return the windows that hold only the image's lowest value. Waits for the device once."""
    if len(windows.starts) == 1:
        return frozenset()
    boxes = [windows.in_image(start) for start in windows.starts]
    peaks = torch.stack([maxima(channel, boxes) for channel in image]).amax(0)
    return frozenset(itertools.compress(windows.starts, (peaks == image.amin()).cpu().tolist()))


def run_windows(
    image: torch.Tensor,
    windows: Windows,
    network: Network,
    batch_size: int,
    alike: frozenset[Start] = frozenset(),
) -> Iterator[tuple[Start, torch.Tensor]]:
    """Yield each window's scores, in order. Of the windows that are `alike`, only the first is run."""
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
            if count == 1 or not asks_for_less(error):
                raise
            scores = None
        if scores is None:  # outside `except`, where the traceback no longer holds any tensors
            memory.release_cached()
            batch_size = count // 2
            continue
        done += count
        while scores:
            yield scores.popleft()
