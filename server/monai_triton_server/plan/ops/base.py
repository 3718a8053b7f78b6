"""The kinds of op. The engine knows these, and never which MONAI transform one stands for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch

from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.sampling import Move
from monai_triton_server.plan.stored import FrozenModel, Step

Voxels = Callable[[], torch.Tensor]  # the image so far, which is sampled only when asked for


class OwnOp(FrozenModel):
    """An op that MONAI has no transform for. A stored step is its name and its fields."""

    def step(self) -> Step:
        """Return the op as a step of `pipeline.json`."""
        return {"_target_": type(self).__name__, **self.model_dump(mode="json")}


class Geometric(ABC):
    """An op that gives the image another grid. Neighbouring ones compose into one sampling."""

    @abstractmethod
    def target(self, grid: Grid) -> Grid:
        """Return the new grid. Where the voxels decide that grid, return the largest possible."""

    def move(self, grid: Grid, voxels: Voxels) -> Move | MonaiStep:
        """Return the way there and back on this scan, or the stock step if no sampling can do it."""
        return Move(grid, self.target(grid))

    def then(self, move: Move, voxels: Voxels) -> "Intensity | None":
        """Return an op for the values after the `move`, if any. `voxels` are those before the move."""
        return None


class Intensity(ABC):
    """An op that changes the image's values, and leaves its grid alone."""

    @abstractmethod
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """Return the new values. `image` is float32, channels first, and may be changed in place."""


class VoxelOp(ABC):
    """An op that turns each voxel's scores into others or a label, on any piece of a volume."""

    @abstractmethod
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Return the new values. `values` has channels first, and must not be changed."""


class CleanUp(OwnOp, ABC):
    """An op on the merged labels of a model's parts. It is a step of the model, and always runs."""

    on_scan_grid: bool = False  # and not on the grid that the parts share

    @abstractmethod
    def __call__(self, labels: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Return the new labels. `labels` has no axis of channels, and may be changed in place."""

    @abstractmethod
    def sentence(self, names: Mapping[int, str]) -> str:
        """Return what the op does, for a paper's methods. `names` has the labels' names by value."""
