"""Where an earlier stage's labels lie: the box to crop to, and the zone to confine a mask to."""

import functools
from collections.abc import Sequence

import torch

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, grow
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.labels import LabelPlace
from monai_triton_server.plan.ops.resizing import header_spacing_mm
from monai_triton_server.plan.plan import Around
from monai_triton_server.plan.stored import Label


def _inside(earlier: Mask, labels: Sequence[Label]) -> torch.Tensor:
    each = (earlier.values[label.channel] == label.value for label in labels)
    return functools.reduce(torch.Tensor.logical_or_, each)


def box_around(earlier: Mask, around: Around) -> Box | None:
    """Return the box around the labels, with as many whole voxels as fit in the margin, if any."""
    if not (box := bounding_box(_inside(earlier, around.labels))):
        return None
    margins = [int(around.margin_mm / mm) for mm in header_spacing_mm(earlier.grid)]
    return tuple(
        grow((side,), margin, (size,))[0]
        for side, margin, size in zip(box, margins, earlier.grid.shape, strict=True)
    )


def confine(mask: Mask, earlier: Mask, around: Around) -> None:
    """Erase, in place, all that is more steps from the labels than mean voxels fit in the margin."""
    zone, spacing_mm = _inside(earlier, around.labels), header_spacing_mm(earlier.grid)
    steps = int(around.margin_mm / float(torch.tensor(spacing_mm).mean()))
    if box := bounding_box(zone):
        near = crop(zone, grow(box, steps, zone.shape))
        for _ in range(steps):
            before = near.clone()
            for axis, size in enumerate(near.shape):
                for to in (0, 1):
                    near.narrow(axis, to, size - 1).logical_or_(
                        before.narrow(axis, 1 - to, size - 1)
                    )
    mask.values.mul_(zone)


def pasted(volume: torch.Tensor, box: Box, shape: Sequence[int]) -> torch.Tensor:
    """Return a volume of this shape that is zero outside the box. Its channels come first."""
    if tuple(volume.shape[1:]) == tuple(shape):
        return volume
    whole = volume.new_zeros((len(volume), *shape))
    crop(whole, box).copy_(volume)
    return whole


def places_at_sides(mask: Mask, box: Box) -> set[LabelPlace]:
    """Return the labels that reach a side of the box beyond which the scan goes on."""
    within, found = crop(mask.values, box), set[LabelPlace]()
    for axis, (side, size) in enumerate(zip(box, mask.grid.shape, strict=True)):
        for end in [0] * (side.start > 0) + [-1] * (side.stop < size):
            for channel, face in enumerate(within.select(1 + axis, end)):
                found.update(LabelPlace(channel, value) for value in face.unique().tolist())
    return found
