"""The run of a plan's parts: prepare the image, pass windows over it, and decode their scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch

from monai_triton.core.report import Finding, Mode, warning
from monai_triton_server.engine.geometry.boxes import Box, slab_box
from monai_triton_server.engine.geometry.prepare import Prepared, prepare
from monai_triton_server.engine.mask.decode import AddingDecoder, Decoder, as_mask, run_ops
from monai_triton_server.engine.mask.ensemble import mean_of, vote_of
from monai_triton_server.engine.mask.probabilities import ProbabilityMaps
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.observer import Watch
from monai_triton_server.engine.scores import FiniteNetwork, Network, averaged, on_slices
from monai_triton_server.engine.tiling.blend import blend, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.fast import Doubt, body_tiles
from monai_triton_server.engine.tiling.windows import Windows, air_windows, run_windows
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.ensemble import Mean
from monai_triton_server.plan.plan import Ensemble, Part, Plan
from monai_triton_server.plan.stored import Label

_NewDecoder = Callable[[int], Decoder]  # given the axis along which slabs will come


class _Reader(Protocol):
    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Read the final scores of a box of the network's grid."""


class Run:
    """One request's run. Its `mode` is fast only if a fast pass was trusted."""

    def __init__(
        self, plan: Plan, watch: Watch, wanted: Mode, keep_largest: bool, maps_of: Sequence[Label]
    ) -> None:
        """`maps_of` are the labels whose probabilities are wanted."""
        self._plan, self._watch = plan, watch
        self._wanted, self._keep_largest, self._maps_of = wanted, keep_largest, maps_of
        self.mode: Mode = "exact"
        self.warnings: list[Finding] = []
        self.probabilities: torch.Tensor | None = None

    def masks(self, networks: Sequence[Network], scan: torch.Tensor, grid: Grid) -> Iterator[Mask]:
        """The labels that each part finds in the scan, one part at a time."""
        remaining = iter(networks)
        for part in self._plan.parts:
            folds = [on_slices(next(remaining), part.tiling.slice_axis) for _ in part.networks]
            yield self._part(part, folds, scan, grid)

    def _part(self, part: Part, folds: list[Network], scan: torch.Tensor, grid: Grid) -> Mask:
        prepared = prepare(part.prepare, scan, grid)
        self._watch.lap("pre")
        if prepared is None:
            if self._maps_of:
                self.probabilities = scan.new_zeros((len(self._maps_of), *grid.shape)).half()
            return Mask.empty(self._plan, grid, scan.device)
        how = part.probabilities if self._maps_of else None
        maps = [ProbabilityMaps(how, self._maps_of, prepared)] if how else []
        if self._wanted == "fast" and not part.stride:
            message = "this model has no fast mode, so exact windows were used"
            self.warnings.append(warning("fast_unavailable", message))
        if part.ensemble:
            mask = self._fold_by_fold(part, part.ensemble, prepared, folds, maps)
        else:
            new = partial(Decoder, part.decode, part.classes, prepared)
            mask = self._decoded(part, new, prepared, folds, maps)
        self.probabilities = maps[0].finish() if maps else None
        return as_mask(mask, part, prepared, self._plan)

    def _fold_by_fold(
        self,
        part: Part,
        ensemble: Ensemble,
        prepared: Prepared,
        folds: list[Network],
        readers: Sequence[_Reader],
    ) -> Mask:
        joined = self._joined(part, ensemble, prepared, folds)
        if joined.grid is not prepared.grid or not joined.values.is_floating_point():
            return run_ops(part.decode.ops, joined, prepared, self._plan, self._keep_largest)
        decoder = Decoder(part.decode, part.classes, prepared, 0)
        decoder.add_slab(0, joined.values)
        for reader in readers:
            reader.add_box(slab_box(0, 0, joined.values), joined.values)
        del joined
        return decoder.finish(self._plan, keep_largest=self._keep_largest)

    def _joined(
        self, part: Part, ensemble: Ensemble, prepared: Prepared, folds: list[Network]
    ) -> Mask:
        new: _NewDecoder = partial(Decoder, ensemble.each, part.classes, prepared)
        each = (self._decoded(part, new, prepared, [fold], ()) for fold in folds)
        if not isinstance(ensemble.join, Mean):
            return vote_of(each, ensemble.join, part.classes)
        shares, total = ensemble.join.shares(len(folds)), None
        if ensemble.each.rest:
            return mean_of(each, shares)
        for fold, share in zip(folds, shares, strict=True):
            adding = partial(AddingDecoder, total, share, ensemble.each, prepared)
            total = self._decoded(part, adding, prepared, [fold], ())
        assert total is not None
        return total

    def _decoded(
        self,
        part: Part,
        new: _NewDecoder,
        prepared: Prepared,
        folds: list[Network],
        readers: Sequence[_Reader],
    ) -> Mask:
        network = FiniteNetwork(self._watch.follow(averaged(folds, part.mirror_axes, part.shares)))
        decoder = self._fast_pass(part, new, prepared, network) if self._wanted == "fast" else None
        readers = (*readers, self._watch.observer)
        decoder = decoder or self._exact_pass(part, new, prepared, network, readers)
        network.check()
        return decoder.finish(self._plan, keep_largest=self._keep_largest)

    def _fast_pass(
        self, part: Part, new: _NewDecoder, prepared: Prepared, network: Network
    ) -> Decoder | None:
        """None if there is no such pass, or, with a warning, if it cannot be trusted."""
        if not part.stride:
            return None
        reason: str | None = "found nothing"
        if tiles := body_tiles(prepared.image, part.stride, part.classes, part.tiling):
            decoder, doubt = self._start(new, tiles, skipped=0), Doubt()
            results = run_windows(prepared.image, tiles, network, 1)
            for first, scores in blend(results, tiles, part.classes, prepared.image.device):
                doubt.add(scores)
                self._watch.lap("network")
                decoder.add_slab(first, scores)
                self._watch.lap("post")
            if not (reason := doubt.reason()):
                self.mode = "fast"
                return decoder
        message = f"the fast pass {reason}, so exact windows were used"
        self.warnings.append(warning("fast_fallback", message))
        return None

    def _exact_pass(
        self,
        part: Part,
        new: _NewDecoder,
        prepared: Prepared,
        network: Network,
        readers: Sequence[_Reader],
    ) -> Decoder:
        image = prepared.image
        windows = Windows.like_monai(image.shape[1:], part.tiling)
        air, batch = air_windows(image, windows), _batch_size(part, image.device)
        decoder = self._start(new, windows, skipped=max(len(air) - 1, 0))
        if decoder.needs_slabs or slab_fits(windows, part.classes):
            results = run_windows(image, windows, network, batch, air)
            for first, scores in blend(results, windows, part.classes, image.device):
                self._watch.lap("network")
                decoder.add_slab(first, scores)
                for reader in readers:
                    reader.add_box(slab_box(windows.axis, first, scores), scores)
                self._watch.lap("post")
        else:
            windows = in_cell_order(windows)
            results = run_windows(image, windows, network, batch, air)
            for box, scores in blend_cells(results, windows, image.device):
                for reader in (decoder, *readers):
                    reader.add_box(box, scores)  # too small to time on a GPU: counts as blending
            self._watch.lap("network")
        return decoder

    def _start(self, new: _NewDecoder, windows: Windows, *, skipped: int) -> Decoder:
        self._watch.windows_planned += len(windows.starts) - skipped
        self._watch.windows_skipped += skipped
        self._watch.lap("network")
        decoder = new(windows.axis)
        self._watch.lap("post")
        return decoder


def _batch_size(part: Part, device: torch.device) -> int:
    if device.type == "cuda":
        return min(network.gpu_batch for network in part.networks)
    # On the CPU, more windows than threads only take more memory.
    most = (network.most_windows for network in part.networks)
    return min(part.tiling.sw_batch_size, max(torch.get_num_threads(), 2), *most)
