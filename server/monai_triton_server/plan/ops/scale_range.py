"""A window of intensities, such as the soft tissue of a CT, mapped to the network's range."""

from dataclasses import dataclass

import torch
from typing_extensions import override

from monai_triton_server.plan.ops.base import Intensity
from monai_triton_server.plan.ops.monai_step import MonaiStep

_ENDS = ("a_min", "a_max", "b_min", "b_max")


@dataclass(frozen=True)
class ScaleRange(Intensity):
    """Maps `a_min` to `b_min` and `a_max` to `b_max`, in place."""

    a_min: float
    a_max: float
    b_min: float
    b_max: float
    clip: bool

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        image.sub_(self.a_min).div_(self.a_max - self.a_min)
        if (self.b_min, self.b_max) != (0, 1):
            image.mul_(self.b_max - self.b_min).add_(self.b_min)
        return image.clamp_(self.b_min, self.b_max) if self.clip else image


def scale_range(step: MonaiStep) -> list[Intensity | MonaiStep]:
    """Return the op for `ScaleIntensityRanged`."""
    ends = {name: step.arguments[name] for name in _ENDS if step.arguments.get(name) is not None}
    if len(ends) < 4 or ends["a_min"] == ends["a_max"] or not step.has_only(*_ENDS, "clip"):
        return [step]
    return [ScaleRange(**ends, clip=bool(step.arguments.get("clip")))]
