"""The run of a plan's parts: prepare the image, pass windows over it, and decode their scores."""

from collections.abc import Iterator, Sequence

import torch

from monai_triton.core.report import Finding, Mode, warning
from monai_triton_server.engine.geometry.prepare import Prepared, prepare
from monai_triton_server.engine.mask.decode import Decoder
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.observer import Watch
from monai_triton_server.engine.scores import FiniteNetwork, Network, averaged
from monai_triton_server.engine.tiling.blend import blend, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.fast import Doubt, body_tiles
from monai_triton_server.engine.tiling.windows import Windows, air_windows, run_windows
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Part, Plan


class Run:
    """One request's run. Its `mode` is fast only if a fast pass was trusted."""

    def __init__(self, plan: Plan, watch: Watch, wanted: Mode, keep_largest: bool) -> None:
        self._plan, self._watch = plan, watch
        self._wanted, self._keep_largest = wanted, keep_largest
        self.mode: Mode = "exact"
        self.warnings: list[Finding] = []

    def masks(self, networks: Sequence[Network], scan: torch.Tensor, grid: Grid) -> Iterator[Mask]:
        """The labels that each part finds in the scan, one part at a time."""
        remaining = iter(networks)
        for part in self._plan.parts:
            folds = [next(remaining) for _ in part.networks]
            yield self._part(part, averaged(folds, part.mirror_axes), scan, grid)

    def _part(self, part: Part, network: Network, scan: torch.Tensor, grid: Grid) -> Mask:
        prepared = prepare(part.prepare, scan, grid)
        self._watch.lap("pre")
        if prepared is None:
            return Mask.empty(self._plan, grid, scan.device)
        finite = FiniteNetwork(self._watch.follow(network))
        decoder = self._fast_pass(part, prepared, finite) if self._wanted == "fast" else None
        decoder = decoder or self._exact_pass(part, prepared, finite)
        finite.check()
        return decoder.finish(self._plan, keep_largest=self._keep_largest)

    def _fast_pass(self, part: Part, prepared: Prepared, network: Network) -> Decoder | None:
        """None, with a warning, if there is no such pass or it cannot be trusted."""
        if not part.stride:
            message = "this model has no fast mode, so exact windows were used"
            self.warnings.append(warning("fast_unavailable", message))
            return None
        reason: str | None = "found nothing"
        if tiles := body_tiles(prepared.image, part.stride, part.classes, part.tiling):
            decoder, doubt = self._start(part, prepared, tiles, skipped=0), Doubt()
            results = run_windows(prepared.image, tiles, network, 1)
            for first, scores in blend(results, tiles, part.classes, prepared.image.device):
                doubt.add(scores)
                self._decode(decoder, first, scores)
            if not (reason := doubt.reason()):
                self.mode = "fast"
                return decoder
        message = f"the fast pass {reason}, so exact windows were used"
        self.warnings.append(warning("fast_fallback", message))
        return None

    def _exact_pass(self, part: Part, prepared: Prepared, network: Network) -> Decoder:
        image = prepared.image
        windows = Windows.like_monai(image.shape[1:], part.tiling)
        air, batch = air_windows(image, windows), _batch_size(part, image.device)
        decoder = self._start(part, prepared, windows, skipped=max(len(air) - 1, 0))
        if decoder.needs_slabs or slab_fits(windows, part.classes):
            results = run_windows(image, windows, network, batch, air)
            for first, scores in blend(results, windows, part.classes, image.device):
                self._decode(decoder, first, scores)
        else:
            windows = in_cell_order(windows)
            results = run_windows(image, windows, network, batch, air)
            for box, scores in blend_cells(results, windows, image.device):
                decoder.add_box(box, scores)  # too small to time on a GPU, so it counts as blending
            self._watch.lap("network")
        return decoder

    def _start(self, part: Part, prepared: Prepared, windows: Windows, *, skipped: int) -> Decoder:
        self._watch.windows_planned += len(windows.starts) - skipped
        self._watch.windows_skipped += skipped
        self._watch.lap("network")
        decoder = Decoder(part, prepared, windows.axis)
        self._watch.lap("post")
        return decoder

    def _decode(self, decoder: Decoder, first: int, scores: torch.Tensor) -> None:
        self._watch.lap("network")
        decoder.add_slab(first, scores)
        self._watch.lap("post")


def _batch_size(part: Part, device: torch.device) -> int:
    if device.type == "cuda":
        return min(network.gpu_batch for network in part.networks)
    # On the CPU, more windows than threads only take more memory.
    most = (network.most_windows for network in part.networks)
    return min(part.tiling.sw_batch_size, max(torch.get_num_threads(), 2), *most)
