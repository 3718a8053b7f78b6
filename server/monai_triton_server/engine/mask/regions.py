"""A mask on the device, and where in it each label lies."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, nested
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Plan


@dataclass(frozen=True)
class LabelRegion:
    """The voxels of one label: the smallest box around them, and which voxels in it belong."""

    box: Box
    inside: torch.Tensor


@dataclass(frozen=True)
class Mask:
    """A volume of labels with its channels first. While it is being decoded, it may hold scores."""

    values: torch.Tensor
    grid: Grid
    # What keeping the largest parts has erased, by channel and value.
    removed_ml: dict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))

    @classmethod
    def empty(cls, plan: Plan, scan: Grid, device: torch.device) -> "Mask":
        """Return a mask with no labels, for a scan that a crop has left nothing of."""
        grid = Grid(plan.mask_shape or scan.shape, scan.affine)
        shape = (plan.mask_channels, *grid.shape)
        return cls(torch.zeros(shape, dtype=_dtype(plan), device=device), grid)

    def as_labels(self, plan: Plan, *, wide: bool = False) -> "Mask":
        """Return the mask in the plan's integer type, or if `wide` in 16 bits. Fractions are rounded."""
        values = self.values.round_() if self.values.is_floating_point() else self.values
        values = values.to(torch.int16 if wide else _dtype(plan)).contiguous()
        return self if values is self.values else replace(self, values=values)

    @cached_property
    def boxes(self) -> list[Box | None]:
        """A box around each channel's labels. The box stays valid when some voxels are erased."""
        return [bounding_box(c if c.dtype == torch.uint8 else c != 0) for c in self.values]

    def region(self, channel: int, value: int) -> LabelRegion | None:
        """Return a label's voxels and their bounding box, or None if no voxel has the label."""
        if not (outer := self.boxes[channel]):
            return None
        inside = crop(self.values[channel], outer) == value
        inner = bounding_box(inside)
        return LabelRegion(nested(outer, inner), crop(inside, inner)) if inner else None


def _dtype(plan: Plan) -> torch.dtype:
    return torch.int16 if plan.wide_labels else torch.uint8
