"""What `add` asks of a source: a description, a network, and a reference to prove them against."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from monai_triton.core.geometry import Affine
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.sources.downloads import Download

Voxels = NDArray[Any]  # channels first, of any number type


class Recipe(BaseModel, frozen=True, extra="forbid"):
    """Where a model's weights are published, and the names and shapes that its clients expect."""

    download: Download | None = None
    demo: bool = False
    name: str | None = None
    network_name: str | None = None
    network_tensors: tuple[str, str] = ("INPUT__0", "OUTPUT__0")
    network_shape: tuple[int, ...] | None = None
    network_batch: int | None = None
    mask_shape: tuple[int, int, int] | None = None


class Reference(Protocol):
    """The model as its makers' own code runs it."""

    def scores(self, voxels: Voxels, affine: Affine) -> torch.Tensor:
        """The network's output, before any post-processing."""

    def mask(self, voxels: Voxels, affine: Affine, *, on_scan: bool = True) -> NDArray[np.int16]:
        """The labels, channels first: on the scan's grid, or else where the model leaves them."""


class Source(Protocol):
    """One model, in its makers' format."""

    name: str
    recipe: Recipe

    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> tuple[PipelineSpec, tuple[int, ...]]:
        """Its `pipeline.json`, and the shape of a typical input of its network, channels first."""

    def weights(self, given: Path | None) -> Path:
        """The weights' file: the one given, else its own, else the published one."""

    def network(self, weights: Path) -> torch.nn.Module:
        """The network with these weights, in eval mode."""

    def reference(self, network: torch.nn.Module) -> Reference:
        """The whole model around that network."""


# Takes the arguments of `find_source`, and gives None if the text is not of its kind.
Finder = Callable[[str, Path, bool], Source | None]
