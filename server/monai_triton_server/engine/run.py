"""The run of a plan's parts: prepare the image, pass windows over it, and decode their scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from monai_triton.core.report import Mode, ReportWarning, warning
from monai_triton_server.engine.faster_passes import FasterPasses
from monai_triton_server.engine.geometry.boxes import slab_box
from monai_triton_server.engine.geometry.earlier_labels import EarlierLabels
from monai_triton_server.engine.geometry.prepare import PreparedImage, prepare
from monai_triton_server.engine.mask.decode import AddingDecoder, Decoder, as_mask, run_ops
from monai_triton_server.engine.mask.ensemble import MemberScores, mean_of, vote_of
from monai_triton_server.engine.mask.operations import cleaned, merge
from monai_triton_server.engine.mask.probabilities import ProbabilityMaps
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.observer import StageTimer
from monai_triton_server.engine.passes import NewDecoder, ScoreReader, batch_size
from monai_triton_server.engine.scores import (
    FiniteNetwork,
    Network,
    averaged,
    mirrored,
    on_slices,
    side_by_side,
)
from monai_triton_server.engine.tiling.gaussian import HIGHEST_IN_HALF, rounded_as_nnunet
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.labels import LabelPlace
from monai_triton_server.plan.ops.ensemble import Mean
from monai_triton_server.plan.plan import Ensemble, Part, Plan
from monai_triton_server.plan.stored import Label

_UNAVAILABLE = {
    "fast": warning("fast_unavailable", "this model has no fast mode, so exact windows were used"),
    "focused": warning(
        "focused_unavailable", "this model has no focused mode, so exact windows were used"
    ),
}


@dataclass(frozen=True)
class Wanted:
    """What is wanted of a plan's run."""

    mode: Mode
    keep_largest: bool
    places: frozenset[LabelPlace] | None = None  # of the wanted labels; None: all
    maps_of: tuple[Label, ...] = ()  # these get probabilities
    as_member: bool = False  # its scores are kept instead, for an ensemble's mean


class ScanRun:
    """One run through a plan's own parts. `mode` is the mode that has made the mask."""

    def __init__(
        self, plan: Plan, timer: StageTimer, wanted: Wanted, labels: EarlierLabels | None
    ) -> None:
        self._plan, self._timer, self._wanted, self._labels = plan, timer, wanted, labels
        self._wanted_mode, self._keep_largest = wanted.mode, wanted.keep_largest
        self._places = None if plan.cleanup else wanted.places  # a clean-up reads all the labels
        self.mode: Mode = "exact"
        self.warnings: list[ReportWarning] = []
        self.probabilities: torch.Tensor | None = None
        self.scores: MemberScores | None = None

    def mask(self, networks: Sequence[Network], scan: torch.Tensor, grid: Grid) -> Mask:
        """Return the labels that the plan's parts find in the scan."""
        if not self._plan.shared:
            return merge(self._masks(networks, scan, grid))
        if not (shared := prepare(self._plan.shared, scan, grid)):
            return Mask.empty(self._plan, grid, scan.device)
        mask = merge(self._masks(networks, shared.image, shared.grid))
        mask = cleaned(mask, [op for op in self._plan.cleanup if not op.on_scan_grid])
        if self.probabilities is not None:
            self.probabilities = shared.restore_labels(self.probabilities)
        return replace(mask, values=shared.restore_labels(mask.values), grid=grid)

    def _masks(self, networks: Sequence[Network], scan: torch.Tensor, grid: Grid) -> Iterator[Mask]:
        """Yield the mask of each part that gives a wanted label, one at a time."""
        remaining = iter(networks)
        parts = [(part, [next(remaining) for _ in part.networks]) for part in self._plan.parts]
        parts = [(part, folds) for part, folds in parts if self._is_wanted(part)] or parts[:1]
        for part, folds in self._timer.in_turn(parts):
            mask = self._part(part, [self._fold(part, f, scan.device) for f in folds], scan, grid)
            self._timer.lap("post")
            yield mask

    def _is_wanted(self, part: Part) -> bool:
        places = self._places
        return not (places and part.label_map) or any(p.value in part.label_map for p in places)

    def _fold(self, part: Part, network: Network, device: torch.device) -> Network:
        """Return one fold with all its flips, as a network for 3-D windows."""
        fold = on_slices(self._timer.follow(network), part.tiling.slice_axis)
        fold = self._labels.spread_for(fold) if self._labels else fold
        return mirrored(fold, part.mirror_axes, batch_size(part, device))

    def _part(self, part: Part, folds: list[Network], scan: torch.Tensor, grid: Grid) -> Mask:
        prepared = (self._labels.prepare if self._labels else prepare)(part.prepare, scan, grid)
        self._timer.lap("pre")
        if prepared is None:
            return Mask.empty(self._plan, grid, scan.device)
        self.scores = MemberScores(part, prepared) if self._wanted.as_member else None
        maps = [] if self.scores else self._maps(part, prepared)
        if self._wanted_mode not in part.modes and not self.warnings:
            self.warnings.append(_UNAVAILABLE[self._wanted_mode].copy())
        if part.ensemble:
            mask = self._fold_by_fold(part, part.ensemble, prepared, folds, maps)
        else:
            new = partial(Decoder, part.decode, part.classes, prepared)
            mask = self._decoded(part, new, prepared, folds, [self.scores] if self.scores else maps)
        if maps:
            self._keep(part, maps[0].finish())
        return as_mask(mask, part, prepared, self._plan)

    def _maps(self, part: Part, prepared: PreparedImage) -> list[ProbabilityMaps]:
        if not (how := part.probabilities):
            return []
        sums = [how.classes[label] for label in self._wanted.maps_of if label in how.classes]
        return [ProbabilityMaps(how, sums, prepared)] if sums else []

    def _keep(self, part: Part, maps: torch.Tensor) -> None:
        """Put one part's maps in their places among those of all the wanted labels."""
        wanted = self._wanted.maps_of
        if len(maps) == len(wanted):
            self.probabilities = maps
            return
        assert part.probabilities
        if self.probabilities is None:
            self.probabilities = maps.new_zeros((len(wanted), *maps.shape[1:]))
        places = [at for at, label in enumerate(wanted) if label in part.probabilities.classes]
        self.probabilities[places] = maps

    def _fold_by_fold(
        self,
        part: Part,
        ensemble: Ensemble,
        prepared: PreparedImage,
        folds: list[Network],
        readers: Sequence[ScoreReader],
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
        self, part: Part, ensemble: Ensemble, prepared: PreparedImage, folds: list[Network]
    ) -> Mask:
        new: NewDecoder = partial(Decoder, ensemble.each, part.classes, prepared)
        each = (
            self._decoded(part, new, prepared, [fold], ()) for fold in self._timer.in_turn(folds)
        )
        if not isinstance(ensemble.join, Mean):
            return vote_of(each, ensemble.join, part.classes)
        shares, total = ensemble.join.shares(len(folds)), None
        if ensemble.each.rest:
            return mean_of(each, shares)
        for fold, share in zip(self._timer.in_turn(folds), shares, strict=True):
            adding = partial(AddingDecoder, total, share, ensemble.each, prepared)
            total = self._decoded(part, adding, prepared, [fold], ())
        assert total is not None
        return total

    def _joined_folds(self, part: Part, folds: list[Network]) -> FiniteNetwork:
        self._timer.inputs_per_window = len(folds) * 2 ** len(part.mirror_axes)
        if part.tiling.half_sums:
            return FiniteNetwork(self._timer.count(side_by_side(folds)), HIGHEST_IN_HALF)
        each = list(map(rounded_as_nnunet, folds)) if part.tiling.step else folds
        return FiniteNetwork(self._timer.count(averaged(each, part.shares)))

    def _decoded(
        self,
        part: Part,
        new: NewDecoder,
        prepared: PreparedImage,
        folds: list[Network],
        readers: Sequence[ScoreReader],
    ) -> Mask:
        mode = self._wanted_mode if self._wanted_mode in part.modes else "exact"
        if mode == "exact" or len(folds) == 1:  # a coarse pass reads one score for each class
            tiling = part.tiling.for_folds(len(folds), part.classes, prepared.grid.shape)
            part = replace(part, tiling=tiling)
        network = self._joined_folds(part, folds)
        focus = part.focus if mode != "exact" else None
        structures = focus.structures(self._places, self._keep_largest) if focus else []
        passes = FasterPasses(part, prepared, network, new, structures, self._timer)
        decoder = passes.fast() if mode == "fast" else None
        if not isinstance(decoder, Decoder):
            doubt = decoder
            decoder = passes.focused() if focus else passes.exact((*readers, self._timer.observer))
            if doubt:
                mode = "exact" if passes.ran_all else "focused"
                message = f"the fast pass {doubt}, so {mode} windows were used"
                self.warnings.append(warning("fast_fallback", message))
        self.mode, unsettled_ml = mode, passes.unsettled_ml
        del passes  # frees the cached scores
        network.check()
        mask = decoder.finish(self._plan, keep_largest=self._keep_largest)
        for place, ml in unsettled_ml.items():
            mask.removed_ml[place] += ml
        return mask
