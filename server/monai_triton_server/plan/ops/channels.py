"""The ops that treat channels apart: picking some, and running a step on only one."""

from dataclasses import dataclass

import torch
from monai.data import MetaTensor
from typing_extensions import override

from monai_triton_server.plan.ops.base import Intensity, OwnOp, VoxelOp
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


class PickChannelsd(OwnOp, Intensity, VoxelOp):
    """Keeps these channels of the image or the mask, in this order. A channel may be named twice."""

    keys: str
    channels: tuple[int, ...]

    @override
    def __call__(self, values: torch.Tensor, /) -> torch.Tensor:
        return torch.cat([values[c : c + 1] for c in self.channels])
