"""Measure a finished mask. Nothing here changes it."""

from collections.abc import Sequence

import torch

from monai_triton.core.geometry import Affine
from monai_triton.core.measures import Voxels, label_entry
from monai_triton.core.report import LabelEntry
from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.mask.regions import Mask, Region
from monai_triton_server.plan.stored import Label

_CHUNK_VOXELS = 2**22  # summing converts them to float, and a label may span the whole scan


def measure(
    mask: Mask, labels: Sequence[Label], scan: torch.Tensor | None, affine: Affine | None
) -> list[LabelEntry]:
    """Each label's entry in the report. `scan` and `affine` are None where they are not the mask's."""
    entries = []
    for label in labels:
        region = mask.region(label.channel, label.value)
        voxels = _voxels(region, scan) if region else None
        removed_ml = mask.removed_ml.get((label.channel, label.value), 0.0)
        entries.append(label_entry(label.published(), voxels, mask.grid.shape, affine, removed_ml))
    return entries


def _voxels(region: Region, scan: torch.Tensor | None) -> Voxels:
    values = None if scan is None else crop(scan, region.box)
    count, *sums = _sums(region.inside, values).cpu().tolist()
    centre = [side.start + total / count for side, total in zip(region.box, sums[:3], strict=True)]
    return Voxels(int(count), region.box, centre, None if scan is None else sums[3] / count)


def _sums(inside: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
    """The count, the sums of the three indices, and the sum of `values`, over the true voxels."""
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
