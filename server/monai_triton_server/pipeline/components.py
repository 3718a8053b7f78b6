"""The largest connected component: the one step whose code depends on the device."""

import cc3d
import numpy as np
import torch

from monai_triton._extras import needs_extra


def largest_component(inside: torch.Tensor) -> torch.Tensor:
    """The largest 26-connected part of a boolean volume that has at least one true voxel."""
    inside = inside.contiguous()
    if inside.is_cuda:
        return _largest_with_cupy(inside)
    parts, count = cc3d.connected_components(inside.numpy(), connectivity=26, return_N=True)
    if count == 1:
        return inside
    sizes = np.bincount(parts[inside.numpy()])
    return torch.from_numpy(parts == sizes.argmax())


def _largest_with_cupy(inside: torch.Tensor) -> torch.Tensor:
    with needs_extra(
        f"cuda{str(torch.version.cuda)[:2]}", "Keeping the largest component on a GPU"
    ):
        import cupy
        from cupyx.scipy import ndimage

    with cupy.cuda.Device(inside.device.index):
        flags = cupy.from_dlpack(inside.view(torch.uint8))
        parts, count = ndimage.label(flags, structure=np.ones((3, 3, 3), dtype=bool))
        if count == 1:
            return inside
        sizes = cupy.bincount(parts[parts > 0])
        return torch.from_dlpack((parts == sizes.argmax()).view(cupy.uint8)).view(torch.bool)
