"""What the rules for Hounsfield units need to know of a scan, and of a model."""

import torch

from monai_triton.core.errors import ScanError
from monai_triton.core.findings.hounsfield import NARROWEST_HU, ClipRange, ValueSummary
from monai_triton_server.plan.ops.normalising import ClipAndScale, NormaliseChannels
from monai_triton_server.plan.ops.scale_range import ScaleRange
from monai_triton_server.plan.plan import Plan


def summarise(scan: torch.Tensor) -> ValueSummary:
    """Summarise a scan, and refuse it if any channel holds NaN. Waits for the device once."""
    x, y, z = (max(side // 64, 1) for side in scan.shape[1:])
    sample = scan[0, ::x, ::y, ::z].float()
    ends = torch.stack([torch.stack(torch.aminmax(channel)) for channel in scan]).float()
    low, high = ends[0]
    shares = (part.float().mean() for part in ValueSummary.counted(sample, low, high))
    finite, *numbers = torch.stack([ends.isfinite().all(), low, high, *shares]).cpu().tolist()
    if not finite:
        raise ScanError("the scan holds NaN or infinite voxels", "not_finite")
    return ValueSummary(*numbers)


def window_of(plan: Plan) -> ClipRange | None:
    """Return the range to which the model clips a scan, or None if it does not clip."""
    for op in (*plan.shared, *plan.parts[0].prepare):
        if isinstance(op, ScaleRange) and op.clip and op.a_max - op.a_min >= NARROWEST_HU:
            return ClipRange(op.a_min, op.a_max)
        if isinstance(op, NormaliseChannels) and isinstance(first := op.channels[0], ClipAndScale):
            return ClipRange(first.low, first.high)
    return None
