"""Connected components: the one step whose code depends on the device."""

import functools

import cc3d
import numpy as np
import torch

from monai_triton.extras import needs_extra
from monai_triton_server.engine.faults import cause_of


def components(inside: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Number the 26-connected parts of a boolean volume from 1 on, and return their count too."""
    inside = inside.contiguous()
    if inside.is_cuda and not cupy_fault(inside.device):
        return _parts_with_cupy(inside)
    parts, count = _parts_with_cc3d(inside.cpu())
    return parts.to(inside.device), count


def largest_component(inside: torch.Tensor) -> torch.Tensor:
    """Return the largest part of a boolean volume, which must not be empty."""
    parts, count = components(inside)
    return inside if count == 1 else parts == parts[inside].bincount().argmax()


@functools.cache
def cupy_fault(device: torch.device) -> str | None:
    """Return why CuPy cannot find components on this device, if it cannot. Compiles its kernels."""
    inside = torch.zeros((8, 8, 8), dtype=torch.bool, device=device)
    inside[:2, :2, :2] = inside[4:, 4:, 4:] = True
    try:
        sizes = _parts_with_cupy(inside)[0][inside].bincount().tolist()
    except Exception as error:
        return cause_of(error)
    return None if sorted(sizes) == [0, 8, 64] else "it gives a wrong result"


def _parts_with_cc3d(inside: torch.Tensor) -> tuple[torch.Tensor, int]:
    parts, count = cc3d.connected_components(inside.numpy(), connectivity=26, return_N=True)
    return torch.from_numpy(parts.astype(np.int32)), count


def _parts_with_cupy(inside: torch.Tensor) -> tuple[torch.Tensor, int]:
    with needs_extra(
        f"cuda{str(torch.version.cuda)[:2]}", "Keeping the largest component on a GPU"
    ):
        import cupy
        from cupyx.scipy import ndimage

    with cupy.cuda.Device(inside.device.index):
        flags = cupy.from_dlpack(inside.view(torch.uint8))
        parts, count = ndimage.label(flags, structure=np.ones((3, 3, 3), dtype=bool))
        return torch.from_dlpack(parts), int(count)
