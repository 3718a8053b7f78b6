"""The segmentation engine: one scan in, its mask and its report out."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from monai_triton.core.contract import Limits, check_affine, format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.report import MODES, Report, warning
from monai_triton_server.engine import findings, memory
from monai_triton_server.engine.geometry.preprocess import Prepared, Preprocessor, Route
from monai_triton_server.engine.mask.labels import Region, contour_of, labelled_box, measure
from monai_triton_server.engine.mask.postprocess import MaskBuilder, Postprocessor, is_argmax
from monai_triton_server.engine.scores import FiniteNetwork
from monai_triton_server.engine.stopwatch import Stopwatch
from monai_triton_server.engine.tiling.blend import SLAB_BYTES, blend, slab_fits
from monai_triton_server.engine.tiling.cells import blend_cells, in_cell_order
from monai_triton_server.engine.tiling.fast import Doubt, body_tiles
from monai_triton_server.engine.tiling.windows import (
    Inferer,
    Network,
    Windows,
    air_windows,
    run_windows,
)
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import Export, PipelineSpec


@dataclass(frozen=True)
class Segmented:
    mask: torch.Tensor
    contour: torch.Tensor | None
    report: Report


@dataclass
class _Job:
    """What one request carries from stage to stage."""

    grid: Grid
    placed: bool  # whether the grid is the scan's own, not an assumed one
    network: FiniteNetwork
    watch: Stopwatch
    mode: str = "exact"
    warnings: list[findings.Finding] = field(default_factory=list)
    windows_run: int = 0
    windows_skipped: int = 0


class Segmenter:
    """Runs a `PipelineSpec` on one device. With `fused` off, all transforms are stock MONAI's."""

    def __init__(
        self,
        spec: PipelineSpec,
        export: Export,
        device: torch.device,
        limits: Limits | None = None,
        *,
        fused: bool = True,
    ) -> None:
        self.spec = spec
        self.export = export
        self.device = device
        self._limits = limits or Limits()
        self._pre = Preprocessor(spec, fused=fused)
        self._post = Postprocessor(spec, fused=fused)
        self._inferer = Inferer.from_step(spec.inferer)
        # On the CPU, more windows than threads only take more memory.
        cpu_batch = min(
            self._inferer.sw_batch_size, max(torch.get_num_threads(), 2), spec.network.most_windows
        )
        self._batch = spec.network.gpu_batch if device.type == "cuda" else cpu_batch
        self._memory_bytes = self._limits.max_memory_bytes or memory.device_bytes(device)

    @property
    def has_fast_mode(self) -> bool:
        # Outside the body fast mode leaves equal scores, which only an argmax reads as background.
        argmax = any(is_argmax(step) for step in self.spec.postprocessing)
        return bool(self.export.stride and self._inferer.window and argmax)

    @torch.inference_mode()
    def __call__(
        self,
        scan: torch.Tensor,
        affine: NDArray[np.float64] | None,
        network: Network,
        *,
        mode: str = "exact",
        keep_largest: bool | None = None,
        contour: bool = False,
    ) -> Segmented:
        """Segment a channels-first scan. An affine that is None or all zero is assumed."""
        watch = Stopwatch(self.device)
        if mode not in MODES:
            raise ScanError(f"mode must be one of {', '.join(MODES)}, got {mode!r}", "parameter")
        keep_largest = self.spec.keep_largest if keep_largest is None else keep_largest
        placed = affine is not None and bool(affine.any())
        if affine is None or not placed:
            affine = np.diag([*self.spec.input.typical_spacing_mm, 1.0])
        job = _Job(Grid(tuple(scan.shape[1:]), affine), placed, FiniteNetwork(network), watch)
        route = self._admit(len(scan), job.grid)
        scan = memory.to_device(scan, self.device)
        job.warnings += findings.about_weights(self.export)
        job.warnings += findings.about_scan(
            self.spec, job.grid, findings.Values.of(scan), placed=placed
        )
        prepared = self._pre(scan, job.grid, route)
        watch.lap("pre")

        builder = self._infer(job, prepared, mode) if prepared else None
        job.network.check()
        if builder:
            mask = builder.finish(keep_largest=keep_largest)
        else:
            shape = (self.spec.mask_channels, *(self.spec.mask_shape or job.grid.shape))
            mask = torch.zeros(shape, dtype=self._post.dtype, device=self.device)
        removed_ml = dict(builder.removed_ml) if builder else {}
        filtering = keep_largest and not self._post.filters_itself
        labels = self._measure(job, mask, scan, removed_ml, filtering=filtering)
        outline = contour_of(mask) if contour else None
        watch.lap("post")
        report = {
            "mode": job.mode,
            "keep_largest": keep_largest,
            "labels": labels,
            "warnings": job.warnings,
            "windows": {"run": job.windows_run, "skipped": job.windows_skipped},
            "seconds": watch.seconds(),
        }
        return Segmented(mask, outline, report)

    def _admit(self, channels: int, grid: Grid) -> Route | None:
        """Refuse what cannot be done, before anything is allocated."""
        if channels != len(self.spec.input.channels):
            wanted = ", ".join(self.spec.input.channels)
            raise ScanError(f"the model takes the channels {wanted}; got {channels}", "channels")
        self._limits.check_shape((channels, *grid.shape) if channels > 1 else grid.shape)
        check_affine(grid.affine)
        resampled = math.prod(grid.shape)
        if self.spec.spacing_mm:
            resampled = self._limits.check_resampled(grid.shape, grid.affine, self.spec.spacing_mm)
        route = self._pre.route(grid)
        needed = self._estimate_bytes(grid, resampled, route)
        if needed > self._memory_bytes:
            raise ScanError(
                f"a scan of {format_shape(grid.shape)} voxels needs about {needed / 1e9:.1f} GB, "
                f"over the limit of {self._memory_bytes / 1e9:.1f} GB (max_memory_bytes)",
                "too_large",
            )
        return route

    def _estimate_bytes(self, grid: Grid, resampled: int, route: Route | None) -> int:
        voxels, inputs = math.prod(grid.shape), len(self.spec.input.channels)
        classes = self.spec.network.out_channels
        total = voxels * (8 * inputs + 3) + resampled * 12 * inputs
        slab = resampled * 4 * (classes + 1)
        if route and self._inferer.window:
            share = max(self._inferer.window) / max(route.grid.shape)
            slab = min(slab, max(SLAB_BYTES, int(slab * share)))
        if not self._post.restored_steps(route, self._pre.invertible_steps(route)):
            discrete = any(is_argmax(step) for step, _ in self._post.pointwise_steps())
            held = 1 if discrete else classes
            # Stock resampling holds three float64 coordinates a voxel, and works in float64.
            per_voxel = 8 * held if route else 32 + 12 * held
            total += (voxels + resampled) * per_voxel
        return total + slab

    def _infer(self, job: _Job, prepared: Prepared, mode: str) -> MaskBuilder:
        image = prepared.image.as_tensor().float()
        if mode == "fast" and not self.has_fast_mode:
            message = "this model has no fast mode, so exact windows were used"
            job.warnings.append(warning("fast_unavailable", message))
        elif mode == "fast" and self.export.stride:
            classes = self.spec.network.out_channels
            reason: str | None = "found nothing"
            if tiles := body_tiles(image, self.export.stride, classes, self._inferer):
                doubt = Doubt()
                builder = self._pass(job, prepared, tiles, doubt)
                if not (reason := doubt.reason()):
                    job.mode = "fast"
                    return builder
                del builder
            message = f"the fast pass {reason}, so exact windows were used"
            job.warnings.append(warning("fast_fallback", message))
        return self._pass(job, prepared, Windows.like_monai(image.shape[1:], self._inferer), None)

    def _pass(
        self, job: _Job, prepared: Prepared, windows: Windows, doubt: Doubt | None
    ) -> MaskBuilder:
        image = prepared.image.as_tensor().float()
        air = frozenset() if doubt else air_windows(image, windows)
        skipped = max(len(air) - 1, 0)
        job.windows_skipped += skipped
        job.windows_run += len(windows.starts) - skipped
        job.watch.lap("network")
        builder = MaskBuilder(self._post, prepared, job.grid, windows.axis)
        job.watch.lap("post")
        classes = self.spec.network.out_channels
        if not (doubt or builder.needs_slabs or slab_fits(windows, classes)):
            windows = in_cell_order(windows)
            results = run_windows(image, windows, job.network, self._batch, air)
            for cell in blend_cells(results, windows, self.device):
                builder.add_box(*cell)  # too small to time alone, on a GPU: it counts as blending
            job.watch.lap("network")
            return builder
        results = run_windows(image, windows, job.network, 1 if doubt else self._batch, air)
        for slab in blend(results, windows, classes, self.device):
            if doubt:
                doubt.add(slab[1])
            job.watch.lap("network")
            builder.add(slab)
            job.watch.lap("post")
        return builder

    def _measure(
        self,
        job: _Job,
        mask: torch.Tensor,
        scan: torch.Tensor,
        removed_ml: dict[tuple[int, int], float],
        *,
        filtering: bool,
    ) -> list[Report]:
        on_scan = self.spec.mask_shape is None
        grid, placed = Grid(tuple(mask.shape[1:]), job.grid.affine), job.placed and on_scan
        boxes = [labelled_box(channel) for channel in mask]
        entries = []
        for label in self.spec.labels:
            region = Region.find(mask[label.channel], label.value, boxes[label.channel])
            lost_ml = removed_ml.get((label.channel, label.value), 0.0)
            if region and filtering:
                region, erased = region.keep_largest(mask[label.channel])
                lost_ml = erased * grid.voxel_ml
            entry = measure(label, region, scan[0] if on_scan else None, grid, placed=placed)
            entry["removed_ml"] = round(lost_ml, 4) if placed else None
            share = lost_ml and lost_ml / (lost_ml + entry["voxels"] * grid.voxel_ml)
            job.warnings += findings.about_label(entry, share)
            entries.append(entry)
        job.warnings += findings.about_mask(entries)
        return entries
