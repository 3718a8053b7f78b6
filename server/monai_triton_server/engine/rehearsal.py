"""Run all that a real scan will run, so that a fault shows at load and fails no request."""

import numpy as np
import torch

from monai_triton_server.engine.faults import is_out_of_memory
from monai_triton_server.engine.segment import Segmenter
from monai_triton_server.plan.stored import Export, PipelineSpec, SpecError

_SHAPE = (10, 12, 14)
_AIR_TO_METAL_HU = (-1000, 3000)


def rehearse(spec: PipelineSpec, device: torch.device) -> tuple[float, float]:
    """Segment a small scan with a made-up network. Returns the range of that network's input."""
    seen = []

    def two_parts(batch: torch.Tensor) -> torch.Tensor:
        """The last class in a large and a small corner, so that one is found and one removed."""
        seen.append(torch.stack(torch.aminmax(batch)))
        scores = batch.new_full((len(batch), spec.network.out_channels, *batch.shape[2:]), -10)
        scores[:, :-1][:, :1] = 10  # the background, where there is a channel for it
        large = [slice(0, max(size // 2, 1)) for size in batch.shape[2:]]
        small = [slice(size - max(size // 4, 1), size) for size in batch.shape[2:]]
        for x, y, z in (large, small):
            scores[:, 0, x, y, z] = -10
            scores[:, -1, x, y, z] = 10
        return scores

    # One small window, whatever the model's are.
    whole = spec.model_copy(update={"inferer": {"_target_": "SimpleInferer"}})
    shape = (len(spec.input.channels), *_SHAPE)
    try:
        scan = torch.linspace(*_AIR_TO_METAL_HU, int(np.prod(shape))).view(shape)
        affine = np.diag([*np.multiply(spec.spacing_mm or 1, (-1.1, 1.2, 1.3)), 1])
        Segmenter(whole, Export(), device)(scan, affine, two_parts, keep_largest=True, contour=True)
    except SpecError:
        raise
    except Exception as error:
        if device.type == "cuda" and is_out_of_memory(error):
            raise  # no fault of the model's
        raise SpecError(f"the transforms fail on a small scan: {error!r}") from error
    low, high = seen[0].tolist() if seen else (0.0, 1.0)
    return low, high
