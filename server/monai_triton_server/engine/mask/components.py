"""The largest connected component: the one step whose code depends on the device."""

import functools

import cc3d
import numpy as np
import torch

from monai_triton.core.extras import needs_extra
from monai_triton_server.engine.faults import cause_of


def largest_component(inside: torch.Tensor) -> torch.Tensor:
    """The largest 26-connected part of a boolean volume that has at least one true voxel."""
    inside = inside.contiguous()
    if inside.is_cuda and not cupy_fault(inside.device):
        return _largest_with_cupy(inside)
    return _largest_with_cc3d(inside.cpu()).to(inside.device)


@functools.cache
def cupy_fault(device: torch.device) -> str | None:
    """Why CuPy cannot find components on this device, if it cannot. Compiles its kernels."""
    inside = torch.zeros((8, 8, 8), dtype=torch.bool, device=device)
    inside[:2, :2, :2] = inside[4:, 4:, 4:] = True
    try:
        voxels = int(_largest_with_cupy(inside).count_nonzero())
    except Exception as error:
        return cause_of(error)
    return None if voxels == 64 else "it gives a wrong result"


def _largest_with_cc3d(inside: torch.Tensor) -> torch.Tensor:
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
