"""One scan through a plan: admit it, run its chain, and measure the mask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from monai_triton.core.card import select_labels
from monai_triton.core.contract import Limits, check_affine, format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.findings import REFUSED, refuse
from monai_triton.core.geometry import Affine
from monai_triton.core.report import LabelEntry, Mode, ReportWarning, cut_by_crop
from monai_triton_server.engine import findings, memory
from monai_triton_server.engine.chain import ChainRun, Results
from monai_triton_server.engine.mask.measure import measure
from monai_triton_server.engine.mask.operations import contour_of, keep_only
from monai_triton_server.engine.mask.vicinity import places_at_sides
from monai_triton_server.engine.observer import Observer, StageTimer
from monai_triton_server.engine.run import Wanted
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.estimate import check_room
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.labels import LabelPlace
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import Label


@dataclass(frozen=True)
class ScanRequest:
    """A scan with its channels first, and the options of its request."""

    scan: torch.Tensor
    affine: Affine | None  # None or all zero: an affine is assumed
    mode: Mode = "exact"
    keep_largest: bool | None = None  # None: as the plan has it
    contour: bool = False
    labels: Sequence[str] | None = None  # by name or value; None: all
    probabilities: bool = False
    accept: Collection[str] = REFUSED  # a caller that delivers the mask passes its user's codes


@dataclass(frozen=True)
class SegmentedScan:
    """A scan's mask, with its channels first, and what goes into its report."""

    mask: torch.Tensor
    contour: torch.Tensor | None
    probabilities: torch.Tensor | None  # a channel for each of `labels`
    mode: Mode  # the mode that ran
    keep_largest: bool
    labels: list[LabelEntry]
    warnings: list[ReportWarning]
    windows: dict[str, int]


@dataclass(frozen=True)
class Segmenter:
    """Runs one plan on one device."""

    plan: Plan
    device: torch.device
    limits: Limits = field(default_factory=Limits)

    @torch.inference_mode()
    def __call__(
        self,
        request: ScanRequest,
        networks: Sequence[Network],
        observer: Observer | None = None,
        done: Results | None = None,
    ) -> SegmentedScan:
        """Segment a scan. `networks` has a callable for each network of the plan's chain.

        Models that get the same scan may share `done`, so that a stage that they share runs once.
        """
        plan, timer = self.plan, StageTimer(observer or Observer(), self.device)
        affine = request.affine if request.affine is not None and request.affine.any() else None
        assumed = np.diag([*plan.input.typical_spacing_mm, 1.0])
        grid = Grid(tuple(request.scan.shape[1:]), assumed if affine is None else affine)
        wanted = _wanted_labels(plan, request)
        maps_of = wanted if request.probabilities else ()
        admit(plan, len(request.scan), grid, self.limits, self.device, len(maps_of), request.mode)
        scan = memory.to_device(request.scan, self.device)
        # Where the plan replaces NaN itself, that must not spoil the report's numbers.
        finite = scan.nan_to_num(0, 0, 0) if plan.fills_nan else scan
        warnings = [*findings.about_weights(plan)]
        warnings += findings.about_scan(plan, finite, grid, placed=affine is not None)
        for earlier in plan.chain[1:]:
            known = {"implausible_spacing", *(entry["code"] for entry in warnings)}  # it is coarse
            own = finite if earlier.fills_nan else scan
            found = findings.about_scan(earlier, own, grid, placed=affine is not None)
            warnings += [entry for entry in found if entry["code"] not in known]
        refuse(warnings, request.accept)

        filtering = plan.keep_largest if request.keep_largest is None else request.keep_largest
        places = frozenset(LabelPlace(w.channel, w.value) for w in wanted)
        asked = Wanted(request.mode, filtering, None if wanted == plan.labels else places, maps_of)
        chain = ChainRun(scan, grid, self.limits, {} if done is None else done)
        run = chain.result(plan, networks, asked, timer)
        mask, shares = run.mask, run.probabilities
        if wanted != plan.labels:  # no stage is run for only some labels, so none has this mask
            keep_only(wanted, mask)
        if maps_of and shares is None:  # a crop has left nothing of the scan
            shares = scan.new_zeros((len(maps_of), *grid.shape), dtype=torch.float16)

        # A mask of a fixed shape lies off the scan's grid, so it has no intensities and no units.
        under, placed = (None, None) if plan.mask_shape else (finite[0], affine)
        labels = measure(mask, wanted, under, None if run.not_found else placed)
        warnings += [*run.warnings, *findings.about_mask(mask, labels, run.not_found)]
        cut = places_at_sides(mask, run.box) if run.box else ()
        for entry in labels:
            if (entry["channel"], entry["value"]) in cut:
                entry["touches_edge"] = True
                warnings.append(cut_by_crop(entry["name"]))
        contour = contour_of(mask) if request.contour else None
        timer.lap("post")
        windows = {"run": timer.windows_done, "skipped": timer.windows_skipped}
        if run.mode == "focused":
            windows |= {
                "run": windows["run"] - timer.coarse_windows,
                "scout": timer.coarse_windows,
            }
        return SegmentedScan(
            mask.values, contour, shares, run.mode, filtering, labels, warnings, windows
        )


def admit(
    plan: Plan,
    channels: int,
    grid: Grid,
    limits: Limits,
    device: torch.device,
    maps: int = 0,
    mode: Mode = "exact",
) -> None:
    """Raise unless the plan takes such a scan within the limits, before anything is allocated.

    `maps` is the number of labels whose probabilities are wanted.
    """
    if channels != len(plan.input.channels):
        wanted = ", ".join(plan.input.channels)
        raise ScanError(f"the model takes the channels {wanted}; got {channels}", "channels")
    if plan.planar and grid.shape[2] != 1:
        raise ScanError(
            f"the model takes one 2-D image, as X x Y x 1, and not {format_shape(grid.shape)}",
            "not_a_volume",
        )
    limits = replace(limits, min_depth=1 if all(own.takes_2d for own in plan.chain) else 2)
    limits.check_shape((channels, *grid.shape) if channels > 1 else grid.shape)
    check_affine(grid.affine)
    check_room(plan, grid, limits, memory.device_bytes(device), maps, mode)


def _wanted_labels(plan: Plan, request: ScanRequest) -> tuple[Label, ...]:
    """Return the labels that were asked for. Raise if the plan cannot give what is asked."""
    if request.probabilities and not plan.has_probabilities:
        raise ScanError("the model's labels do not come from probabilities", "parameter")
    if request.probabilities and request.mode != "exact":
        raise ScanError("only exact mode gives probabilities", "parameter")
    if request.labels is None:
        return plan.labels
    chosen = select_labels([label.published() for label in plan.labels], request.labels)
    return tuple(label for label in plan.labels if label.published() in chosen)
