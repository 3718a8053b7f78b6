"""What is done with a finished mask: filter it, measure it, outline it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine

from monai_triton_server.engine.geometry.boxes import Box, bounding_box, crop, nested
from monai_triton_server.engine.mask.components import largest_component
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import Label

_CHUNK_VOXELS = 2**22  # summing converts them, and a label may span the whole scan


@dataclass(frozen=True)
class Region:
    """The voxels of one label: a box of the mask, and which voxels in it belong."""

    box: Box
    inside: torch.Tensor

    @classmethod
    def find(cls, channel: torch.Tensor, value: int, within: Box | None) -> "Region | None":
        return cls._tight(within, crop(channel, within) == value) if within else None

    @classmethod
    def _tight(cls, box: Box, inside: torch.Tensor) -> "Region | None":
        inner = bounding_box(inside)
        return cls(nested(box, inner), crop(inside, inner)) if inner else None

    def keep_largest(self, channel: torch.Tensor) -> tuple["Region | None", int]:
        """Erase all but the largest part from `channel`. Returns it, and the voxels erased."""
        largest = largest_component(self.inside)
        rest = self.inside ^ largest
        crop(channel, self.box).masked_fill_(rest, 0)
        return self._tight(self.box, largest), int(rest.count_nonzero())


def labelled_box(channel: torch.Tensor) -> Box | None:
    return bounding_box(channel if channel.dtype == torch.uint8 else channel != 0)


def measure(
    label: Label, region: Region | None, scan: torch.Tensor | None, grid: Grid, *, placed: bool
) -> dict[str, Any]:
    """A label's entry in the report. Unless the grid is truly `placed`, it has no units."""
    entry: dict[str, Any] = {
        **label.model_dump(),
        "voxels": 0,
        "volume_ml": 0.0 if placed else None,
        "mean_intensity": None,
        "centroid_mm": None,
        "extent_mm": None,
        "touches_edge": False,
    }
    if region is None:
        return entry
    box, inside = region.box, region.inside
    voxels, *moments = _moments(inside, None if scan is None else crop(scan, box)).cpu().tolist()
    entry["voxels"] = int(voxels)
    entry["mean_intensity"] = round(moments[3] / voxels, 3) if scan is not None else None
    entry["touches_edge"] = any(
        s.start == 0 or s.stop == n for s, n in zip(box, grid.shape, strict=True)
    )
    if placed:
        centre = [s.start + moment / voxels for s, moment in zip(box, moments[:3], strict=True)]
        entry["volume_ml"] = round(voxels * grid.voxel_ml, 4)
        entry["centroid_mm"] = apply_affine(grid.affine, centre).round(3).tolist()
        entry["extent_mm"] = (abs(grid.affine[:3, :3]) @ inside.shape).round(3).tolist()
    return entry


def _moments(inside: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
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


def outline(labels: torch.Tensor) -> torch.Tensor:
    """MONAI's `LabelToContour`, whose Laplacian is 27 times a voxel less its 3 x 3 x 3 sum."""
    labels = labels.to(torch.int16 if labels.dtype == torch.uint8 else torch.int32)
    sums = F.pad(labels, (1,) * 6)
    for dim, size in enumerate(labels.shape):
        sums = sums.narrow(dim, 0, size) + sums.narrow(dim, 1, size) + sums.narrow(dim, 2, size)
    return 27 * labels > sums


def contour_of(mask: torch.Tensor) -> torch.Tensor:
    contour = torch.zeros(mask.shape, dtype=torch.uint8, device=mask.device)
    for channel, target in zip(mask, contour, strict=True):
        if box := labelled_box(channel):
            crop(target, box).copy_(outline(crop(channel, box)))
    return contour
