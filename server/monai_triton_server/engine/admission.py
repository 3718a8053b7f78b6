"""Refuse what cannot be done, before anything is allocated."""

from dataclasses import replace

import torch

from monai_triton.core.contract import Limits, check_affine, format_shape
from monai_triton.core.errors import ScanError
from monai_triton_server.engine import memory
from monai_triton_server.plan.estimate import needed_bytes
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Plan


def admit(
    plan: Plan, channels: int, grid: Grid, limits: Limits, device: torch.device, maps: int = 0
) -> None:
    """Raise unless the plan takes a scan with these channels on this grid, within the limits.

    `maps` is the number of labels whose probabilities are wanted.
    """
    if channels != len(plan.input.channels):
        wanted = ", ".join(plan.input.channels)
        raise ScanError(f"the model takes the channels {wanted}; got {channels}", "channels")
    if plan.planar and grid.shape[2] != 1:
        raise ScanError(
            f"the model takes one 2-D image, as X x Y x 1, and not {format_shape(grid.shape)}",
            "not_a_volume",
        )
    limits = replace(limits, min_depth=1 if plan.takes_2d else 2)
    limits.check_shape((channels, *grid.shape) if channels > 1 else grid.shape)
    check_affine(grid.affine)
    if plan.spacing_mm:
        limits.check_resampled(grid.shape, grid.affine, plan.spacing_mm)
    needed, most = (
        needed_bytes(plan, grid, maps),
        limits.max_memory_bytes or memory.device_bytes(device),
    )
    if needed > most:
        fewer = f"; ask for the probabilities of fewer labels than {maps}" if maps > 1 else ""
        raise ScanError(
            f"a scan of {format_shape(grid.shape)} voxels needs about {needed / 1e9:.1f} GB, "
            f"over the limit of {most / 1e9:.1f} GB (max_memory_bytes){fewer}",
            "too_large",
        )
