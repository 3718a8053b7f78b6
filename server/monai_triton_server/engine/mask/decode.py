"""From blended scores to one part's mask, in the plan's order of ops."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from monai.data import MetaTensor
from typing_extensions import override

from monai_triton_server.engine.geometry.boxes import Box, crop, nested, slab_box
from monai_triton_server.engine.geometry.prepare import (
    PreparedImage,
    grid_of,
    on_grid,
    require_grid,
)
from monai_triton_server.engine.mask import operations
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.mask.restore import SlabRestore
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops import DecodeOp
from monai_triton_server.plan.ops.base import VoxelOp
from monai_triton_server.plan.ops.decoding import KeepLargest, PaintRegions, Restore
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY, SCAN_KEY, MonaiStep, plain
from monai_triton_server.plan.plan import Decode, Part, Plan
from monai_triton_server.plan.stored import SpecError

_CHUNK_VALUES, _GPU_CHUNK_VALUES = 2**20, 2**24


class Decoder:
    """Turns scores into labels. Add each slab or box of scores once it is final, and then `finish`."""

    def __init__(self, decode: Decode, classes: int, prepared: PreparedImage, axis: int) -> None:
        self._decode, self._classes, self._prepared, self._axis = decode, classes, prepared, axis
        self._collected: torch.Tensor | None = None
        self._box = tuple(slice(0, size) for size in prepared.grid.shape)
        self._restore, self._rest = None, decode.rest
        if not ((streamed := decode.streamed) and (back := prepared.linear_way_back())):
            return
        choice = streamed.choice
        if back.only_copies and not streamed.activation:  # so labels may go back in place of scores
            self._decode, self._rest = Decode((choice,)), (Restore(nearest=True), *streamed.rest)
            return
        wide = max(choice.values if isinstance(choice, PaintRegions) else [classes - 1]) > 255
        shape = (1, *prepared.scan_grid.shape)
        mask = prepared.image.new_zeros(shape, dtype=torch.int16 if wide else torch.uint8)
        self._restore = SlabRestore(back, axis, streamed, mask)
        self._rest = streamed.rest

    @property
    def restored_per_voxel(self) -> float:
        """How many scores on the scan's grid come from each voxel of a slab."""
        scan, own = self._prepared.scan_grid.shape, self._prepared.grid.shape
        return self._classes * math.prod(scan) / math.prod(own) if self._restore else 0

    @property
    def needs_slabs(self) -> bool:
        """Whether the decoder takes only whole slabs, in order, and no boxes."""
        return self._restore is not None

    def narrow(self, box: Box, background: torch.Tensor) -> None:
        """Give all voxels one voxel's scores. From now on, slabs are those of the box alone."""
        self._box = box
        if self._restore:
            self._restore.origin = tuple(rows.start for rows in box)
            return
        for op in self._decode.per_voxel:
            background = op(background)
        self._keep(background, (slice(None),) * 3, slice(None))

    def add_slab(self, first: int, scores: torch.Tensor) -> None:
        """Take the scores from row `first` on, along the windows' axis."""
        if self._restore:
            self._restore.add(first, scores)
        else:
            self.add_box(nested(self._box, slab_box(self._axis, first, scores)), scores)

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        """Take the scores of any box of the network's grid."""
        most = _CHUNK_VALUES if scores.is_cpu else _GPU_CHUNK_VALUES
        rows = max(most * scores.shape[1] // scores.numel(), 1)
        for first in range(0, scores.shape[1], rows):
            values = scores[:, first : first + rows]
            for op in self._decode.per_voxel:
                values = op(values)
            self._keep(values, box, slice(first, first + rows))

    def _keep(self, values: torch.Tensor, box: Box, rows: slice) -> None:
        if self._collected is None:
            self._collected = values.new_empty((len(values), *self._prepared.grid.shape))
        crop(self._collected, box)[:, rows].copy_(values)

    def finish(self, plan: Plan, *, keep_largest: bool) -> Mask:
        """Run the ops that need the whole volume."""
        if self._restore:
            mask = Mask(self._restore.mask, self._prepared.scan_grid)
        else:
            assert self._collected is not None
            mask, self._collected = Mask(self._collected, self._prepared.grid), None
        return run_ops(self._rest, mask, self._prepared, plan, keep_largest)


class AddingDecoder(Decoder):
    """Decodes one fold by per-voxel ops, and adds a `share` of the result to the folds' `total`."""

    def __init__(
        self, total: Mask | None, share: float, decode: Decode, prepared: PreparedImage, axis: int
    ) -> None:
        super().__init__(Decode(decode.per_voxel), 0, prepared, axis)
        self._collected, self._share = total.values if total else None, share

    @override
    def _keep(self, values: torch.Tensor, box: Box, rows: slice) -> None:
        if self._collected is None:
            self._collected = self._prepared.image.new_zeros(
                len(values), *self._prepared.grid.shape
            )
        crop(self._collected, box)[:, rows].add_(values, alpha=self._share)


def run_ops(
    ops: Sequence[DecodeOp], mask: Mask, prepared: PreparedImage, plan: Plan, keep_largest: bool
) -> Mask:
    """Run the ops on a whole volume of scores or labels."""
    for op in ops:
        if isinstance(op, KeepLargest):
            mask = operations.keep_largest(op, mask, plan) if keep_largest else mask
        elif isinstance(op, Restore):
            values, grid = prepared.restore(mask.values, nearest=op.nearest)
            mask = replace(mask, values=values, grid=grid)
        elif isinstance(op, MonaiStep):
            mask = _run_stock(op, mask, prepared)
        else:
            assert isinstance(op, VoxelOp), "the compiler takes out what joins folds"
            mask = replace(mask, values=op(mask.values))
    return mask


def _run_stock(step: MonaiStep, mask: Mask, prepared: PreparedImage) -> Mask:
    scan = prepared.scan_grid
    data = {
        PRED_KEY: on_grid(mask.values.float(), mask.grid),
        SCAN_KEY: on_grid(mask.values.new_zeros(()).expand(1, *scan.shape), scan),
        IMAGE_KEY: on_grid(prepared.image, prepared.grid),
    }
    pred = step(data)[PRED_KEY]
    pred = pred if isinstance(pred, MetaTensor) else on_grid(pred, mask.grid)
    return replace(mask, values=plain(pred), grid=grid_of(pred))


def as_mask(mask: Mask, part: Part, prepared: PreparedImage, plan: Plan) -> Mask:
    """Return a part's result as a mask. Raise unless it has the plan's labels, on the scan's grid."""
    if part.label_map:
        table = torch.tensor(part.label_map, dtype=torch.int16).to(mask.values.device)
        classes = mask.values.to(torch.int32, memory_format=torch.contiguous_format)
        mask = replace(mask, values=table.index_select(0, classes.view(-1)).view_as(classes))
    if len(mask.values) != plan.mask_channels:
        raise SpecError(
            f"the post-transforms give {len(mask.values)} channels, but the labels need "
            f"{plan.mask_channels}"
        )
    if mask.values.is_floating_point():
        low, high = torch.stack(torch.aminmax(mask.values)).cpu().tolist()
        if not -0.5 < low <= high < max(label.value for label in plan.labels) + 0.5:
            raise SpecError(
                f"the post-transforms give values from {low:g} to {high:g}, which are no labels"
            )
    fixed = plan.mask_shape and Grid(plan.mask_shape, mask.grid.affine)
    require_grid(mask.grid, fixed or prepared.scan_grid)
    return mask.as_labels(plan)
