"""Choose the kernel for a pass."""

import numpy as np
import torch.nn.functional as F

from monai_triton_server.runtimes.native.direct import DirectConvolution
from monai_triton_server.runtimes.native.graph import Interpolate
from monai_triton_server.runtimes.native.layout import JobLayout
from monai_triton_server.runtimes.native.library import KernelJob, ResampleJob
from monai_triton_server.runtimes.native.lowering import MemoryPass
from monai_triton_server.runtimes.native.winograd import WinogradConvolution

_MIX = np.dtype([("first", "i8"), ("second", "i8"), ("first_share", "f4"), ("second_share", "f4")])


def job_for(step: MemoryPass, layout: JobLayout) -> KernelJob:
    """Return a job with all but the addresses of what the pass reads and writes."""
    if isinstance(layer := step.operation, Interpolate):
        return _resample_job(step, layer, layout)
    ways: list[DirectConvolution | WinogradConvolution] = [DirectConvolution(step, layer, layout)]
    ways += WinogradConvolution.ways(step, layer, layout)
    return min(ways, key=lambda way: way.cut.cycles).job()


def _resample_job(step: MemoryPass, layer: Interpolate, layout: JobLayout) -> ResampleJob:
    job = ResampleJob(box=(2, 8, step.size[2]), blocks_each=1)
    for axis, shares in enumerate(layer.maps):
        largest, positions = F.pad(shares, (0, 1)).topk(2)
        columns = [*positions.clamp(max=shares.shape[1] - 1).T.numpy(), *largest.T.numpy()]
        job.mixes[axis] = layout.pointer(np.rec.fromarrays(columns, dtype=_MIX))
    return job
