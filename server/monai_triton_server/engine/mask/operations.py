"""What makes a mask of masks: merging, keeping the largest parts, and outlining."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F

from monai_triton.core.geometry import voxel_ml
from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.mask.components import largest_component
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.ops.decoding import KeepLargest
from monai_triton_server.plan.plan import Plan


def merge(masks: Iterator[Mask]) -> Mask:
    """The masks of a plan's parts as one. Where they overlap, the later one's label counts."""
    merged = next(masks)
    for mask in masks:
        values = torch.where(mask.values != 0, mask.values, merged.values)
        merged = replace(merged, values=values)
        merged.removed_ml.update(mask.removed_ml)
    return merged


def keep_largest(op: KeepLargest, mask: Mask, plan: Plan) -> Mask:
    """Erase all but each label's largest part, in place where it can, and note what was erased."""
    mask, ml = mask.as_labels(plan), voxel_ml(mask.grid.affine)
    places = [(label.channel, label.value) for label in plan.labels]
    if stock := op.needs_stock(len(mask.values)):
        before = [(mask.values[channel] == value).count_nonzero() for channel, value in places]
        mask = replace(mask, values=stock.on_scores(mask.values)).as_labels(plan)
        for (channel, value), count in zip(places, before, strict=True):
            erased = count - (mask.values[channel] == value).count_nonzero()
            mask.removed_ml[channel, value] += int(erased) * ml
        return mask
    for channel, value in [(0, value) for value in op.values] or places:
        if region := mask.region(channel, value):
            rest = region.inside ^ largest_component(region.inside)
            crop(mask.values[channel], region.box).masked_fill_(rest, 0)
            mask.removed_ml[channel, value] += int(rest.count_nonzero()) * ml
    return mask


def outline(labels: torch.Tensor) -> torch.Tensor:
    """MONAI's `LabelToContour`, whose Laplacian is 27 times a voxel less its 3 x 3 x 3 sum."""
    labels = labels.to(torch.int16 if labels.dtype == torch.uint8 else torch.int32)
    sums = F.pad(labels, (1,) * 6)
    for dim, size in enumerate(labels.shape):
        sums = sums.narrow(dim, 0, size) + sums.narrow(dim, 1, size) + sums.narrow(dim, 2, size)
    return 27 * labels > sums


def contour_of(mask: Mask) -> torch.Tensor:
    """The outline of each channel, as zeros and ones."""
    contour = torch.zeros_like(mask.values, dtype=torch.uint8)
    for channel, box, target in zip(mask.values, mask.boxes, contour, strict=True):
        if box:
            crop(target, box).copy_(outline(crop(channel, box)))
    return contour
