"""The passes of windows over one prepared image: exact, fast or focused."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F

from monai_triton.core.geometry import voxel_ml
from monai_triton_server.engine.geometry.boxes import Box, crop, slab_box
from monai_triton_server.engine.geometry.prepare import PreparedImage
from monai_triton_server.engine.mask.decode import Decoder
from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.tiling.blend import BLANK, blend, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.coarse_pass import coarse_inputs, reduced
from monai_triton_server.engine.tiling.fast import DoubtCounter, body_box, body_tiles
from monai_triton_server.engine.tiling.focus import WindowChoice, reach
from monai_triton_server.engine.tiling.label_counts import LabelCounts
from monai_triton_server.engine.tiling.window_cache import WindowCache
from monai_triton_server.engine.tiling.windows import Start, Windows, run_windows
from monai_triton_server.plan.focus import Structure
from monai_triton_server.plan.plan import Part

NewDecoder = Callable[[int], Decoder]  # given the axis along which slabs will come

# A coarse pass that would cost more than this share of all the windows cannot pay for itself.
_MAX_COARSE_COST = 2 / 3


class ScoreReader(Protocol):
    """Anything that reads a pass's scores, besides the decoder."""

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Read the final scores of a box of the network's grid."""


class Passes:
    """Runs each mode's pass, which gives a decoder that has had all the scores.

    `structures` are those that the wanted labels depend on.
    """

    def __init__(
        self,
        part: Part,
        prepared: PreparedImage,
        network: Network,
        new: NewDecoder,
        structures: Sequence[Structure],
        timer: StageTimer,
    ) -> None:
        self._part, self._prepared, self._network = part, prepared, network
        self._new, self._structures, self._timer = new, structures, timer
        self._image = prepared.image
        self._windows = Windows.over(self._image.shape[1:], part.tiling)
        self._channels = part.classes * max(part.tiling.half_sums, 1)
        self._fast_counts: LabelCounts | None = None
        self.ran_all = False
        # How much of each filtered label the coarse pass saw where not all windows have run.
        self.unsettled_ml: dict[tuple[int, int], float] = {}

    @cached_property
    def _cache(self) -> WindowCache:
        batch = batch_size(self._part, self._image.device)
        return WindowCache(self._image, self._windows, self._network, batch, self._timer)

    @cached_property
    def _block(self) -> tuple[int, ...]:
        return reach(self._prepared.grid, self._prepared.scan_grid)

    def exact(self, readers: Sequence[ScoreReader] = ()) -> Decoder:
        """Run all of the inferer's windows."""
        decoder = self._over(frozenset(self._windows.starts), readers, cache=False)
        self._timer.windows_skipped += self._cache.never_run
        self.ran_all = True
        return decoder

    def fast(self) -> Decoder | str:
        """Run one pass over the body. If its result cannot be trusted, return the reason."""
        if not (body := body_box(self._image)):
            return "found nothing"
        tiles = body_tiles(self._image, body, self._part)
        decoder, doubt = self._decoder(), DoubtCounter()
        self._fast_counts = self._label_counts(tiles.box, self._block) if self._structures else None
        readers: list[ScoreReader] = [doubt, self._fast_counts] if self._fast_counts else [doubt]
        self._in_slabs(self._tile_results(self._image, tiles), tiles, decoder, readers)
        if reason := doubt.reason():
            self._timer.coarse_windows += len(tiles.starts)
        return reason or decoder

    def focused(self) -> Decoder:
        """Run the windows that the structures touch. An earlier fast pass serves as the coarse pass."""
        windows = self._windows
        coarse = self._fast_counts.counts(windows.shape) if self._fast_counts else None
        self._timer.windows_to_come = self._cache.cost(windows.starts)
        coarse = self._coarse_pass() if coarse is None else coarse
        self._fast_counts, self._timer.windows_to_come = None, 0
        if coarse is None:
            return self.exact()
        choice = WindowChoice(windows, self._structures, self._block, coarse)
        most = self._timer.windows_done + self._cache.cost(windows.starts)
        # Scores that the cache has no room for are computed again in each round, so limit the cost.
        while (
            not choice.is_all and self._timer.windows_done + self._cache.cost(choice.chosen) <= most
        ):
            label_counts = self._label_counts(windows.only(choice.chosen).box, self._block)
            decoder = self._over(choice.chosen, [label_counts], cache=True)
            if not choice.widen(label_counts.counts(windows.shape), label_counts.largest()):
                self._timer.windows_skipped += self._cache.never_run
                for structure, voxels in zip(self._structures, choice.left_out(), strict=True):
                    if place := structure.largest_of:
                        self.unsettled_ml[place] = voxels * voxel_ml(self._prepared.grid.affine)
                return decoder
            del decoder, label_counts
        return self.exact()

    def _coarse_pass(self) -> torch.Tensor | None:
        """Return a coarse pass's label counts, or None if there is no body or no cheap pass."""
        windows, focus = self._windows, self._part.focus
        # Only where each organ is followed alone does it show if the coarse pass missed one.
        organs = (
            focus
            and focus.reduced_coarse_pass
            and all(len(s.classes) == 1 for s in self._structures)
        )
        every_part = not (organs or all(s.largest_of for s in self._structures))
        # Small parts are lost at a smaller scale, which is no loss where only the largest counts.
        image = self._image if every_part else reduced(self._image, windows.size)
        if not (inputs := coarse_inputs(image, self._part, every_part=every_part)):
            return None
        as_windows = image is self._image and inputs.size == windows.size
        extra = [start for start in inputs.starts if not (as_windows and start in windows.starts)]
        cost = len(extra) * math.prod(inputs.size) / math.prod(windows.size)
        if cost > _MAX_COARSE_COST * self._cache.cost(windows.starts):
            return None
        if as_windows:
            results = self._cache.results(inputs, inputs.starts, None, cache=True)
        else:
            results = self._tile_results(image, inputs)
        block = self._block if image is self._image else (1, 1, 1)
        label_counts = self._label_counts(inputs.box, block)
        # Where the inputs overlap, the later one counts: a coarse pass needs no blend.
        for start, scores in results:
            label_counts.add_box(inputs.in_image(start), crop(scores, inputs.in_window(start)))
            del scores
        self._timer.coarse_windows += len(extra)
        counts = label_counts.counts(inputs.shape)
        if image is not self._image:
            blocks = [-(-size // n) for size, n in zip(windows.shape, self._block, strict=True)]
            counts = F.adaptive_avg_pool3d(counts, blocks) * math.prod(self._block)  # type: ignore[arg-type]
        return counts

    def _label_counts(self, within: Box, block: Sequence[int]) -> LabelCounts:
        assert self._part.focus
        threshold = self._part.focus.threshold
        return LabelCounts(self._structures, threshold, within, block, self._image.device)

    def _tile_results(
        self, image: torch.Tensor, tiles: Windows
    ) -> Iterator[tuple[Start, torch.Tensor]]:
        self._timer.windows_planned += len(tiles.starts)
        batch = 1 if self._part.stride else batch_size(self._part, image.device)
        return run_windows(image, tiles, self._network, batch)

    def _decoder(self) -> Decoder:
        self._timer.lap("network")
        decoder = self._new(self._windows.axis)
        self._timer.lap("post")
        return decoder

    def _over(
        self, chosen: Collection[Start], readers: Sequence[ScoreReader], *, cache: bool
    ) -> Decoder:
        """Run the `chosen` windows. A voxel that also lies in any other window becomes background."""
        windows, decoder, blank = self._windows, self._decoder(), None
        if focus := self._part.focus:
            blank = self._image.new_full((self._part.classes, 1, 1, 1), -BLANK)
            blank[: focus.threshold is None].fill_(BLANK)  # the background's own class
            blank = blank.expand(-1, *windows.size)
        if decoder.needs_slabs or slab_fits(windows, self._channels):
            results = self._cache.results(windows, chosen, blank, cache=cache)
            self._in_slabs(results, windows, decoder, readers)
            return decoder
        windows = in_cell_order(windows)
        results = self._cache.results(windows, chosen, blank, cache=cache)
        for box, scores in blend_cells(results, windows, self._image.device):
            for reader in (decoder, *readers):
                reader.add_box(box, scores)  # too small to time on a GPU: counts as blending
        self._timer.lap("network")
        return decoder

    def _in_slabs(
        self,
        results: Iterable[tuple[Start, torch.Tensor]],
        windows: Windows,
        decoder: Decoder,
        readers: Sequence[ScoreReader],
    ) -> None:
        slabs = blend(results, windows, self._channels, self._image.device)
        sizes = windows.shape, windows.size, decoder.restored_per_voxel
        for first, scores in self._timer.follow_slabs(slabs, *sizes):
            self._timer.lap("network")
            decoder.add_slab(first, scores)
            for reader in readers:
                reader.add_box(slab_box(windows.axis, first, scores), scores)
            self._timer.lap("post")


def batch_size(part: Part, device: torch.device) -> int:
    """Return how many inputs a network gets in one call."""
    if device.type == "cuda":
        return min(network.gpu_batch for network in part.networks)
    # On the CPU, more windows than threads only take more memory.
    most = (network.most_windows for network in part.networks)
    return min(part.tiling.sw_batch_size, max(torch.get_num_threads(), 2), *most)
