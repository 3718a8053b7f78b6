"""The kinds of op. The engine knows these, and never which MONAI transform one stands for."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.sampling import Move
from monai_triton_server.plan.stored import FrozenModel, Step

Voxels = Callable[[], torch.Tensor]  # the image so far, which is sampled only when asked for


class OwnOp(FrozenModel):
    """An op that MONAI has no transform for. A stored step is its name and its fields."""

    def step(self) -> Step:
        """As `pipeline.json` has it."""
        return {"_target_": type(self).__name__, **self.model_dump(mode="json")}


class Geometric(ABC):
    """Gives the image another grid. Neighbouring ones compose into one sampling."""

    @abstractmethod
    def target(self, grid: Grid) -> Grid:
        """The grid that it gives; where the voxels decide that, one that stands for the largest."""

    def move(self, grid: Grid, voxels: Voxels) -> Move | MonaiStep:
        """Its way there and back on this scan, or the stock step if no sampling can do it."""
        return Move(grid, self.target(grid))

    def then(self, move: Move, voxels: Voxels) -> "Intensity | None":
        """What is done to the values after the `move`. `voxels` are those before it."""
        return None


class Intensity(ABC):
    """Changes the image's values, and leaves its grid alone."""

    @abstractmethod
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """`image` is float32 with channels first, and may be changed in place."""


class VoxelOp(ABC):
    """Turns one voxel's scores into others, or into a label. It can run on any part of a volume."""

    @abstractmethod
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """`values` has channels first, and must not be changed."""
