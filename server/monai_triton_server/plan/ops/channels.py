"""A step that a bundle gives to only one of the images that it joins as channels."""

from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from typing_extensions import override

from monai_triton_server.plan.ops.base import Intensity
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, MonaiStep, plain

CHANNEL = "_channel_"  # in a stored step


@dataclass(frozen=True)
class OnChannel(Intensity):
    """Runs a stock step on one channel. The step must leave the grid alone."""

    channel: int
    stock: MonaiStep

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        own = image[self.channel : self.channel + 1]
        own.copy_(plain(self.stock({IMAGE_KEY: MetaTensor(own)})[IMAGE_KEY]))
        return image
