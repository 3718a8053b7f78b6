"""Measure a finished mask. Nothing here changes it."""

from collections.abc import Sequence

import numpy as np
import torch

from monai_triton.core.geometry import Affine
from monai_triton.core.measures import LabelVoxels, label_entry
from monai_triton.core.report import LabelEntry
from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.mask.regions import LabelRegion, Mask
from monai_triton_server.plan.stored import Label

_CHUNK_VOXELS = 2**22  # summing converts them to float, and a label may span the whole scan
# More labels than a few are counted in one pass, which takes a bin for each value up to the highest.
_FEW_LABELS, _MOST_BINS = 3, 1024


def measure(
    mask: Mask, labels: Sequence[Label], scan: torch.Tensor | None, affine: Affine | None
) -> list[LabelEntry]:
    """Return each label's entry in the report. `scan` and `affine` are None for a mask on another grid."""
    entries, top = [], max(label.value for label in labels)
    at_once = len(mask.values) == 1 and len(labels) > _FEW_LABELS and top < _MOST_BINS
    counted = _all_voxels(mask.values[0], top + 1, scan) if at_once else {}
    for label in labels:
        region = None if at_once else mask.region(label.channel, label.value)
        voxels = _voxels(region, scan) if region else counted.get(label.value)
        removed_ml = mask.removed_ml.get((label.channel, label.value), 0.0)
        entries.append(label_entry(label.published(), voxels, mask.grid.shape, affine, removed_ml))
    return entries


def _all_voxels(
    labels: torch.Tensor, top: int, scan: torch.Tensor | None
) -> dict[int, LabelVoxels]:
    """Measure all values at once, from their counts in each plane. Values above `top` count as `top`."""
    profiles = [labels.new_zeros((size, top + 1), dtype=torch.float64) for size in labels.shape]
    sums = torch.zeros_like(profiles[0][:1])
    rows = max(_CHUNK_VOXELS // max(labels[0].numel(), max(labels.shape[1:]) * (top + 1)), 1)
    for first in range(0, len(labels), rows):
        bins = labels[first : first + rows].long().clamp_(max=top)
        ones = bins.new_ones((), dtype=torch.float32).expand_as(bins)
        lines = ones.new_zeros((*bins.shape[:2], top + 1)).scatter_add_(2, bins, ones)
        profiles[0][first : first + rows] = lines.sum(1, dtype=torch.float64)
        profiles[1] += lines.sum(0)
        across = ones.new_zeros((len(bins), top + 1, bins.shape[2])).scatter_add_(1, bins, ones)
        profiles[2] += across.sum(0).T
        if scan is not None:
            values = scan[first : first + rows]
            sums += lines.zero_().scatter_add_(2, bins, values).sum((0, 1), dtype=torch.float64)
    *counts, totals = np.split(torch.cat([*profiles, sums]).cpu().numpy(), np.cumsum(labels.shape))
    found = {}
    for value in np.flatnonzero(counts[0].sum(0)).tolist():
        along = [profile[:, value] for profile in counts]
        box = tuple(slice(int(h[0]), int(h[-1]) + 1) for h in map(np.flatnonzero, along))
        count = float(along[0].sum())
        centre = [float(line @ np.arange(len(line))) / count for line in along]
        mean = None if scan is None else float(totals[0, value]) / count
        found[value] = LabelVoxels(int(count), box, centre, mean)
    return found


def _voxels(region: LabelRegion, scan: torch.Tensor | None) -> LabelVoxels:
    values = None if scan is None else crop(scan, region.box)
    count, *sums = _sums(region.inside, values).cpu().tolist()
    centre = [side.start + total / count for side, total in zip(region.box, sums[:3], strict=True)]
    return LabelVoxels(int(count), region.box, centre, None if scan is None else sums[3] / count)


def _sums(inside: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    """Return the count, the sums of the three indices, and the sum of `values`, over the true voxels."""
    rows = max(_CHUNK_VOXELS // inside[0].numel(), 1)
    chunks = []
    for first in range(0, len(inside), rows):
        flags = inside[first : first + rows].float()
        plane = flags.sum(0).double()
        profiles = [flags.sum(2).double().sum(1), plane.sum(1), plane.sum(0)]
        count = profiles[0].sum()
        sums = [(p * torch.arange(len(p), device=p.device)).sum() for p in profiles]
        sums[0] += first * count
        if values is not None:
            sums.append(flags.mul_(values[first : first + rows]).sum(2).double().sum())
        chunks.append(torch.stack([count, *sums]))
    return torch.stack(chunks).sum(0)
