"""One scan through a plan: admit it, run each part, finish the mask, and measure it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from monai_triton.core.contract import Limits
from monai_triton.core.geometry import Affine
from monai_triton.core.report import Finding, LabelEntry, Mode
from monai_triton_server.engine import findings, memory
from monai_triton_server.engine.admission import admit
from monai_triton_server.engine.mask.measure import measure
from monai_triton_server.engine.mask.operations import contour_of, keep_largest, merge
from monai_triton_server.engine.observer import Observer, Watch
from monai_triton_server.engine.run import Run
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Plan


@dataclass(frozen=True)
class Request:
    """A scan with its channels first, and what is wanted of it."""

    scan: torch.Tensor
    affine: Affine | None  # None or all zero: one is assumed
    mode: Mode = "exact"
    keep_largest: bool | None = None  # None: as the plan has it
    contour: bool = False


@dataclass(frozen=True)
class Segmented:
    """A mask with its channels first, and what there is to say of it."""

    mask: torch.Tensor
    contour: torch.Tensor | None
    mode: Mode  # the one that ran
    keep_largest: bool
    labels: list[LabelEntry]
    warnings: list[Finding]
    windows: dict[str, int]


@dataclass(frozen=True)
class Segmenter:
    """A plan on one device."""

    plan: Plan
    device: torch.device
    limits: Limits = field(default_factory=Limits)

    @torch.inference_mode()
    def __call__(
        self, request: Request, networks: Sequence[Network], observer: Observer | None = None
    ) -> Segmented:
        """`networks` has a callable for each of the plan's."""
        plan, watch = self.plan, Watch(observer or Observer(), self.device)
        affine = request.affine if request.affine is not None and request.affine.any() else None
        assumed = np.diag([*plan.input.typical_spacing_mm, 1.0])
        grid = Grid(tuple(request.scan.shape[1:]), assumed if affine is None else affine)
        admit(plan, len(request.scan), grid, self.limits, self.device)
        scan = memory.to_device(request.scan, self.device)
        warnings = [*findings.about_weights(plan)]
        warnings += findings.about_scan(plan, scan, grid, placed=affine is not None)

        filtering = plan.keep_largest if request.keep_largest is None else request.keep_largest
        run = Run(plan, watch, request.mode, filtering)
        mask = merge(run.masks(networks, scan, grid))
        for op in plan.finish if filtering else ():
            mask = keep_largest(op, mask, plan)

        # A mask of a fixed shape lies off the scan's grid, so it has no intensities and no units.
        under, placed = (None, None) if plan.mask_shape else (scan[0], affine)
        labels = measure(mask, plan.labels, under, placed)
        warnings += [*run.warnings, *findings.about_mask(mask, labels)]
        contour = contour_of(mask) if request.contour else None
        watch.lap("post")
        windows = {"run": watch.windows_done, "skipped": watch.windows_skipped}
        return Segmented(mask.values, contour, run.mode, filtering, labels, warnings, windows)
