"""The pass of all windows over one prepared image."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Protocol

import torch

from monai_triton_server.engine.geometry.boxes import Box, slab_box
from monai_triton_server.engine.geometry.prepare import PreparedImage
from monai_triton_server.engine.mask.decode import Decoder
from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.scores import Network
from monai_triton_server.engine.tiling.blend import blend, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.window_cache import WindowCache
from monai_triton_server.engine.tiling.windows import Start, Windows
from monai_triton_server.plan.plan import Part

NewDecoder = Callable[[int], Decoder]  # given the axis along which slabs will come


class ScoreReader(Protocol):
    """Anything that reads a pass's scores, besides the decoder."""

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Read the final scores of a box of the network's grid."""


class ExactPass:
    """Runs exact mode's pass, which gives a decoder that has had all the scores."""

    def __init__(
        self,
        part: Part,
        prepared: PreparedImage,
        network: Network,
        new: NewDecoder,
        timer: StageTimer,
    ) -> None:
        self._part, self._prepared, self._network = part, prepared, network
        self._new, self._timer = new, timer
        self._image = prepared.image
        self._windows = Windows.over(self._image.shape[1:], part.tiling)
        self._channels = part.classes * max(part.tiling.half_sums, 1)
        self._batch = batch_size(part, self._image.device)
        self.ran_all = False

    @cached_property
    def _cache(self) -> WindowCache:
        return WindowCache(
            self._image, self._windows, self._network, self._channels, self._batch, self._timer
        )

    def exact(self, readers: Sequence[ScoreReader] = ()) -> Decoder:
        """Run all of the inferer's windows."""
        windows, decoder = self._windows, self._decoder()
        self._timer.windows_to_come = 0
        if decoder.needs_slabs or slab_fits(windows, self._channels):
            self._in_slabs(self._cache.results(windows), windows, decoder, readers)
        else:
            windows = in_cell_order(windows)
            results = self._cache.results(windows)
            for box, scores in blend_cells(results, windows, self._image.device):
                for reader in (decoder, *readers):
                    reader.add_box(box, scores)  # too small to time on a GPU: counts as blending
            self._timer.lap("network")
        self._timer.windows_skipped += self._cache.never_run
        self.ran_all = True
        return decoder

    def _decoder(self) -> Decoder:
        self._timer.lap("network")
        decoder = self._new(self._windows.axis)
        self._timer.lap("post")
        return decoder

    def _in_slabs(
        self,
        results: Iterable[tuple[Start, torch.Tensor]],
        windows: Windows,
        decoder: Decoder,
        readers: Sequence[ScoreReader] = (),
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
