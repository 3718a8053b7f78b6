"""MONAI's resampling with its very roundings, for where those change the mask.

Where a new voxel lies on an old one, MONAI's coordinate misses it by about 1e-14, so a zero next to
tissue becomes 1e-12. A step such as `NormalizeIntensityd(nonzero=True)` then takes that voxel for
tissue, and the network was trained on the outcome. The engine's own sampling leaves it zero.
Likewise, on an oblique scan, rounding decides voxel by voxel which of two is the nearest.
"""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks.utils import to_norm_affine

from monai_triton_server.plan.grid import Grid

_VOXELS_PER_THREAD = 2**17


def resample_as_monai(
    image: torch.Tensor,
    source: Grid,
    target: Grid,
    dtype: torch.dtype = torch.float64,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> torch.Tensor:
    """Return `image` on the `target` grid. `dtype` is the one that `Spacingd` computes in.

    This runs on the CPU, since a GPU rounds otherwise. It takes a few rows at a time, where MONAI
    holds 56 bytes of coordinates for each voxel and uses one thread.
    """
    to_source = torch.from_numpy(np.linalg.solve(source.affine, target.affine)).to(dtype)
    theta = to_norm_affine(to_source[None], source.shape, target.shape, align_corners=False)[0]
    theta = theta[[2, 1, 0]][:, [2, 1, 0, 3]]  # torch's coordinates start with the last axis
    first, second, third = (_centres(size, dtype) for size in target.shape)
    rows, threads = torch.cartesian_prod(first, second).flip(1), torch.get_num_threads()
    result = torch.empty(len(image), len(rows), len(third))
    step = threads * math.ceil(_VOXELS_PER_THREAD / len(third))
    for channel, values in zip(result, image, strict=True):
        volume = values.to("cpu", dtype, memory_format=torch.contiguous_format)
        for some, into in zip(rows.split(step), channel.split(step), strict=True):
            places = torch.ones(len(some), len(third), 4, dtype=dtype)
            places[..., 0], places[..., 1:3] = third, some[:, None]
            places = places.view(1, -1, 4).bmm(theta.T[None])
            # torch gives each item of a batch to one thread.
            batch = math.gcd(threads, len(some))
            found = F.grid_sample(
                volume.expand(batch, 1, *source.shape),
                places.view(batch, 1, 1, -1, 3),
                mode,
                padding_mode="border",
                align_corners=False,
            )
            into.copy_(found.view(into.shape))
    return result.view(-1, *target.shape).to(image.device)


def _centres(size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return the voxels' centres along one axis, between -1 and 1."""
    line = torch.eye(2, 3, dtype=dtype)[None]
    return F.affine_grid(line, [1, 1, 1, size], align_corners=False)[0, 0, :, 0]
