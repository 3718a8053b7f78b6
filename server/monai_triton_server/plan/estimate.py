"""How much memory a plan needs for a scan, before any of it is taken."""

import math

from monai.utils.misc import ensure_tuple_rep

from monai_triton.core.contract import Limits, format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.report import Mode
from monai_triton_server.plan.budgets import (
    FOLD_SUMS_BYTES,
    SLAB_BYTES,
    TILE_BYTES,
    WINDOW_CACHE_BYTES,
)
from monai_triton_server.plan.focus import BLOCK_SIDE, COARSE_SCALE, MOST_STRUCTURES
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.base import Geometric
from monai_triton_server.plan.ops.decoding import Argmax
from monai_triton_server.plan.ops.ensemble import Mean
from monai_triton_server.plan.ops.geometric import Resample
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.plan import Part, Plan


def check_room(
    plan: Plan,
    scan: Grid,
    limits: Limits,
    device_bytes: int,
    maps: int = 0,
    mode: Mode = "exact",
    crop: Grid | None = None,
) -> None:
    """Refuse a scan that is too large for any stage. A plan that is cropped is checked with its `crop`."""
    for own in plan.chain:
        if own.spacing_mm and (grid := (crop if own is plan else None) if own.is_cropped else scan):
            limits.check_resampled(grid.shape, grid.affine, own.spacing_mm)
    needed, most = (
        needed_bytes(plan, scan, maps, mode, crop),
        limits.max_memory_bytes or device_bytes,
    )
    if needed > most:
        fewer = f"; ask for the probabilities of fewer labels than {maps}" if maps > 1 else ""
        if mode != "exact" and needed_bytes(plan, scan, crop=crop) <= most:
            fewer = "; exact mode needs less, and would fit"
        raise ScanError(
            f"a scan of {format_shape(scan.shape)} voxels needs about {needed / 1e9:.1f} GB, "
            f"over the limit of {most / 1e9:.1f} GB (max_memory_bytes, or else all that the job or "
            f"the GPU has){fewer}",
            "too_large",
        )


def needed_bytes(
    plan: Plan, scan: Grid, maps: int = 0, mode: Mode = "exact", crop: Grid | None = None
) -> int:
    """Estimate the peak: the scan, its masks, `maps` probability maps, and the largest part's run.

    The parts of a plan that is cropped count only once its `crop` is known.
    """
    voxels, inputs = math.prod(scan.shape), len(plan.input.channels)
    kept = voxels * (8 * inputs + 3 + 4 * maps)  # half precision, and Triton's copy
    if grid := crop if plan.is_cropped else scan:
        if labels := sum(len(stage.channels) for stage in plan.stages):
            # They are one more channel of the image, and one each of a window in three processes.
            inputs, window = inputs + 1, plan.parts[0].tiling.window or grid.shape
            kept += 8 * math.prod(grid.shape) + 3 * 4 * labels * math.prod(window)
        for op in plan.shared:
            grid = op.target(grid) if isinstance(op, Geometric) else grid
        kept += math.prod(grid.shape) * (4 * inputs + 3 + 2 * maps) * bool(plan.shared)
        own_maps = maps if plan.members == 1 else 0  # an ensemble makes them a few rows at a time
        kept += max(_part_bytes(part, grid, inputs, own_maps, mode) for part in plan.parts)
    earlier = [needed_bytes(stage.plan, scan) for stage in plan.stages]
    members = [plan, *(stage.plan for stage in plan.stages if stage.averaged)]
    scores = sum(_scores_bytes(member.parts[0], scan) for member in members) if members[1:] else 0
    return voxels * 2 * len(plan.chain[1:]) + scores + max([kept, *earlier])


def _scores_bytes(part: Part, grid: Grid) -> int:
    """Return the size of an ensemble member's scores, which wait in half precision for the mean."""
    for op in part.prepare:
        grid = op.target(grid) if isinstance(op, Geometric) else grid
    return 2 * part.classes * math.prod(grid.shape)


def _mode_bytes(part: Part, shape: tuple[int, ...], inputs: int, mode: Mode) -> int:
    """Return what focused or fast mode holds beyond exact mode. Fast mode may go on as focused."""
    tiling, voxels = part.tiling, math.prod(shape)
    if mode == "exact" or mode not in part.modes or not (window := tiling.window):
        return 0
    whole = math.prod(map(max, shape, window)) * 4 * (part.classes + inputs)
    tile = min(TILE_BYTES // (1 if mode == "fast" else 2), whole) if part.stride else 0
    looks = 3 * tile + int(COARSE_SCALE**3 * voxels) * 4 * inputs  # a tile crosses three processes
    if not part.focus:
        return looks
    overlaps = ensure_tuple_rep(1 - tiling.step if tiling.step else tiling.overlap, 3)
    windows = math.prod(
        math.ceil(max(size - side, 0) / max(int(side * (1 - overlap)), 1)) + 1
        for size, side, overlap in zip(shape, window, overlaps, strict=True)
    )
    cache = min(WINDOW_CACHE_BYTES, windows * 4 * part.classes * math.prod(window))
    # Each structure has six numbers a block, and its lead in the window that is being read.
    blocks = voxels // math.prod(min(side, BLOCK_SIDE) for side in window)
    structures = min(len(part.focus.classes), MOST_STRUCTURES)
    survey = blocks * (24 * structures + 48) + 8 * (structures + 1) * math.prod(window)
    return looks + cache + survey


def _part_bytes(part: Part, scan: Grid, inputs: int, maps: int, mode: Mode) -> int:
    grid, largest, doubles, stock_resamples, stock_moves = scan, 0, 0, False, False
    for op in part.prepare:
        if isinstance(op, Resample) and op.rounds_as_monai:  # takes a channel as float64
            doubles = max(doubles, math.prod(grid.shape))
        stock_resamples |= isinstance(op, Resample) and not op.sampled(grid)
        stock_moves |= isinstance(op, MonaiStep) and op.moves_voxels
        if isinstance(op, Geometric):
            grid = op.target(grid)
        if isinstance(op, Resample):
            largest = max(largest, math.prod(grid.shape))
    resampled = max(largest, math.prod(grid.shape))
    slab = resampled * 4 * (part.classes + 1)
    if window := part.tiling.window:
        tiling = part.tiling.for_folds(len(part.networks), part.classes, grid.shape)
        axis = tiling.slab_axis(grid.shape)
        slab = min(slab, max(SLAB_BYTES, slab * window[axis] // max(grid.shape[axis], 1)))
    total = resampled * 12 * inputs + max(slab, 8 * doubles)
    total += _mode_bytes(part, grid.shape, inputs, mode)
    if window and part.tiling.step:  # nnU-Net's large windows cross three processes
        total += 3 * 4 * part.classes * math.prod(window) + FOLD_SUMS_BYTES * (tiling.half_sums > 1)
    both = math.prod(scan.shape) + resampled
    if maps and part.probabilities:
        copied = part.probabilities.zero_outside and sorted(grid.shape) == sorted(scan.shape)
        late = part.probabilities.after_restore and not copied
        total += both * 8 * part.classes if late else resampled * 4 * maps + both * 8
    if part.ensemble and isinstance(part.ensemble.join, Mean):
        total += (both * 8 if part.ensemble.each.rest else resampled * 4) * part.classes
    elif part.ensemble:
        total += both * len(part.networks) * (1 if part.ensemble.each.has_argmax else part.classes)
    decode = part.ensemble.each if part.ensemble and part.ensemble.each.has_argmax else part.decode
    if decode.streamed and not (stock_resamples or stock_moves):
        return total
    collected = 1 if Argmax() in decode.per_voxel else part.classes
    # Stock resampling holds three float64 coordinates a voxel, and works in float64.
    return total + both * (32 + 12 * collected if stock_resamples else 8 * collected)
