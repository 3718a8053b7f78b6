"""What `add` asks of a source: a description, its networks, and a reference to prove them against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.sources.downloads import Download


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
    flips: tuple[Literal[0, 1, 2], ...] = ()


@dataclass(frozen=True)
class Scores:
    """A sample of what the networks gave, before any post-processing."""

    values: NDArray[np.float32]  # by fold, by class, and then every `step`th voxel along each axis
    shape: tuple[int, ...]  # of the network's whole grid
    step: int


@dataclass(frozen=True)
class Theirs:
    """What a model's makers' own code made of one scan."""

    runner: str  # such as "the bundle's own MONAI workflow"
    result: Path | NDArray[np.float32]  # the mask's NIfTI file, or a classifier's output
    scores: Scores | None
    caveats: tuple[str, ...] = ()  # all that was changed to run it, beyond paths and the device


# Takes a NIfTI file for each channel, and an empty folder to work in.
Reference = Callable[[Sequence[Path], Path], Theirs]


@dataclass(frozen=True)
class Trained:
    """A model's networks with their weights, in eval mode: one for each fold."""

    networks: Sequence[torch.nn.Module]
    files: Sequence[Path]  # that the weights came from
    reference: Reference
    keys: Sequence[str] = ()  # under which they lay there, where they had to be looked for


class Source(Protocol):
    """One model, in its makers' format."""

    name: str
    recipe: Recipe

    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> tuple[PipelineSpec, tuple[int, ...]]:
        """Its `pipeline.json`, and the shape of a typical input of its network, channels first."""

    def load(self, given: Path | None = None, key: str | None = None) -> Trained:
        """With the weights `given`, else its own, else the published ones; those under `key`."""


# Takes the arguments of `find_source`, and gives None if the text is not of its kind.
Finder = Callable[[str, Path, bool], Source | None]
