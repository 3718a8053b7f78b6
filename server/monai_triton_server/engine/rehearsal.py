"""Run all that a real scan will run, so that a fault shows at load and fails no request."""

import functools
from dataclasses import replace

import numpy as np
import torch

from monai_triton_server.engine.faults import is_out_of_memory
from monai_triton_server.engine.geometry.boxes import crop
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.plan.tiling import Tiling

_SHAPE = (10, 12, 14)
_AIR_TO_METAL_HU = (-1000, 3000)


def rehearse(plan: Plan, device: torch.device) -> tuple[float, float]:
    """Segment a small scan with a made-up network. Return the range of that network's input."""
    for stage in plan.stages:
        rehearse(stage.plan, device)
    whole, seen = _small(plan), []

    def two_parts(is_own: bool, classes: int, batch: torch.Tensor) -> torch.Tensor:
        """Score the last class in a large and a small corner, so that one part is removed."""
        if is_own:
            seen.append(torch.stack(torch.aminmax(batch)))
        scores = batch.new_full((len(batch), classes, *batch.shape[2:]), -10)
        scores[:, :-1][:, :1] = 10  # the background, where there is a channel for it
        large = [slice(0, max(size // 2, 1)) for size in batch.shape[2:]]
        small = [slice(size - max(size // 4, 1), size) for size in batch.shape[2:]]
        for box in (large, small):
            crop(scores[:, 0], tuple(box)).fill_(-10)
            crop(scores[:, -1], tuple(box)).fill_(10)
        return scores

    networks = [
        functools.partial(two_parts, own is whole, network.out_channels)
        for own in whole.chain
        for network in own.networks
    ]
    shape = (len(plan.input.channels), *_SHAPE[:2], 1 if plan.planar else _SHAPE[2])
    try:
        ends = (0, 255) if plan.takes_bytes else _AIR_TO_METAL_HU
        scan = torch.linspace(*ends, int(np.prod(shape))).view(shape)
        affine = np.diag([*np.multiply(plan.working_spacing_mm or 1, (-1.1, 1.2, 1.3)), 1])
        Segmenter(whole, device)(
            ScanRequest(scan, affine, keep_largest=True, contour=True), networks
        )
    except SpecError:
        raise
    except Exception as error:
        if device.type == "cuda" and is_out_of_memory(error):
            raise  # no fault of the model's
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise SpecError(f"the transforms fail on a small scan: {cause}") from error
    low, high = seen[0].tolist() if seen else (0.0, 1.0)
    return low, high


def _small(plan: Plan) -> Plan:
    """Return the plan with one window, and with no crop: a made-up network finds no organ."""
    tiling = Tiling(slice_axis=2 if plan.planar else None)
    parts = tuple(replace(part, tiling=tiling) for part in plan.parts)
    joined = (stage for stage in plan.stages if stage.channels or stage.averaged)
    stages = tuple(replace(s, plan=_small(s.plan), crop=None, confine=None) for s in joined)
    return replace(plan, parts=parts, stages=stages)
