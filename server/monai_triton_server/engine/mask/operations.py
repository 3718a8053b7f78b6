"""Operations on masks: merging, selecting labels, keeping the largest parts, and outlining."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from monai_triton.core.geometry import voxel_ml
from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.mask.components import components, largest_component
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.plan.ops.base import CleanUp
from monai_triton_server.plan.ops.decoding import KeepLargest
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import Label


def merge(masks: Iterator[Mask]) -> Mask:
    """Merge the masks of a plan's parts. Where they overlap, the later part's label counts."""
    merged = next(masks)
    for mask in masks:
        values = torch.where(mask.values != 0, mask.values, merged.values)
        merged = replace(merged, values=values)
        merged.removed_ml.update(mask.removed_ml)
    return merged


def cleaned(mask: Mask, ops: Sequence[CleanUp]) -> Mask:
    """Return a label map after these clean-ups."""
    for op in ops:
        mask = replace(mask, values=op(mask.values[0], mask.grid)[None])
    return mask


def keep_largest(op: KeepLargest, mask: Mask, plan: Plan) -> Mask:
    """Erase all but each label's largest part, in place where it can, and note what was erased."""
    places = dict(op.places or [((label.channel, label.value),) * 2 for label in plan.labels])
    wide = max(value for _, value in places) > 255
    mask, ml = mask.as_labels(plan, wide=wide), voxel_ml(mask.grid.affine)
    if stock := op.needs_stock(len(mask.values)):
        before = [(mask.values[channel] == value).count_nonzero() for channel, value in places]
        mask = replace(mask, values=stock.on_scores(mask.values)).as_labels(plan, wide=wide)
        for ((channel, value), final), count in zip(places.items(), before, strict=True):
            erased = count - (mask.values[channel] == value).count_nonzero()
            mask.removed_ml[final] += int(erased) * ml
        return mask
    if op.together:
        return _keep_largest_union(op.values, mask, ml)
    for place in [(0, value) for value in op.values] or places:
        if region := mask.region(*place):
            rest = region.inside ^ largest_component(region.inside)
            crop(mask.values[place[0]], region.box).masked_fill_(rest, 0)
            mask.removed_ml[places.get(place, place)] += int(rest.count_nonzero()) * ml
    return mask


def _keep_largest_union(values: Sequence[int], mask: Mask, ml: float) -> Mask:
    if not mask.boxes[0]:
        return mask
    labels = crop(mask.values[0], mask.boxes[0])
    inside = functools.reduce(torch.logical_or, (labels == value for value in values))
    parts, count = components(inside)
    if count > 1:
        sizes = parts[inside].bincount()
        rest = inside & (sizes < sizes.max())[parts]
        for value, erased in enumerate(labels[rest].int().bincount().tolist()):
            if erased:
                mask.removed_ml[0, value] += erased * ml
        labels.masked_fill_(rest, 0)
    return mask


def keep_only(labels: Sequence[Label], mask: Mask) -> None:
    """Erase all other labels, in place."""
    for channel, box in enumerate(mask.boxes):
        if box:
            values = crop(mask.values[channel], box)
            others = torch.ones_like(values, dtype=torch.bool)
            for label in (label for label in labels if label.channel == channel):
                others &= values != label.value
            values.masked_fill_(others, 0)


def outline(labels: torch.Tensor) -> torch.Tensor:
    """Do as MONAI's `LabelToContour`, whose Laplacian is 27 times a voxel less its 3 x 3 x 3 sum."""
    labels = labels.to(torch.int16 if labels.dtype == torch.uint8 else torch.int32)
    sums = F.pad(labels, (1, 1) * labels.ndim)
    for dim, size in enumerate(labels.shape):
        sums = sums.narrow(dim, 0, size) + sums.narrow(dim, 1, size) + sums.narrow(dim, 2, size)
    neighbours: int = 3**labels.ndim
    return neighbours * labels > sums


def contour_of(mask: Mask) -> torch.Tensor:
    """Return the outline of each channel, as zeros and ones."""
    contour = torch.zeros_like(mask.values, dtype=torch.uint8)
    for channel, box, target in zip(mask.values, mask.boxes, contour, strict=True):
        if box:
            flat = [axis for axis, size in enumerate(channel.shape) if size == 1]  # in a 2-D image
            crop(target, box).squeeze(flat).copy_(outline(crop(channel, box).squeeze(flat)))
    return contour
