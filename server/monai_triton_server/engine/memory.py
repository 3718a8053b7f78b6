"""How much memory there is, and bringing a scan to the device."""

import sys

import torch

from monai_triton.allowance import usable_memory

_STAGING_VALUES = 2**22


def device_bytes(device: torch.device) -> int:
    """Return all the memory that the device has, whether free or not."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return usable_memory()


def release_cached() -> None:
    """Give unused GPU memory back to the driver, or the other model's process can never have it."""
    torch.cuda.empty_cache()
    if torch.cuda.is_initialized() and (cupy := sys.modules.get("cupy")):
        cupy.get_default_memory_pool().free_all_blocks()


def to_device(scan: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the scan as float32 on `device`. The scan crosses the bus in its own type."""
    if device.type != "cuda" or scan.is_cuda:
        return scan.to(device).float()
    uploaded = torch.empty(scan.shape, dtype=scan.dtype, device=device)
    # Each piece is on its way while the next is pinned; torch reuses the pinned buffers.
    pieces = (t.reshape(-1).split(_STAGING_VALUES) for t in (uploaded, scan))
    for target, piece in zip(*pieces, strict=True):
        target.copy_(piece.pin_memory(), non_blocking=True)
    return uploaded.float()
