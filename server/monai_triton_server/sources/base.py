"""What `add` asks of a source: a description, its networks, and a reference to prove them against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import nibabel.orientations
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from monai_triton.core.geometry import Affine
from monai_triton.core.report import AS_STORED
from monai_triton_server.messages import Say
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY
from monai_triton_server.plan.stored import About, PipelineSpec, SpecError, Step
from monai_triton_server.sources.downloads import Download

_GPU_BATCH_BYTES = 192 * 2**20
_MAX_GPU_BATCH = 16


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
    output: tuple[int | str, ...] = ()  # where the scores lie in what the network returns


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The options of `add` that say which of a source's models is meant, and how it is to run."""

    weights: Path | None = None
    weights_key: str | None = None
    configuration: str | None = None
    folds: tuple[str, ...] | None = None
    mirror: bool = True
    step: float | None = None
    same_network: bool = False


@dataclass(frozen=True)
class ReducedRun:
    """The share of a model's work that a reference has done, where all would take too long."""

    folds: int  # the first so many
    mirror_axes: tuple[int, ...]


@dataclass(frozen=True)
class ScoreSample:
    """A sample of what the networks gave, before any post-processing."""

    values: NDArray[np.float32]  # by fold, by class, and then every `step`th voxel along each axis
    shape: tuple[int, ...]  # of the network's whole grid
    step: int


@dataclass(frozen=True)
class ReferenceResult:
    """What a model's makers' own code made of one scan."""

    runner: str  # such as "the bundle's own MONAI workflow"
    result: Path | NDArray[np.float32]  # the mask's NIfTI file, or a classifier's output
    scores: ScoreSample | None
    caveats: tuple[str, ...] = ()  # all that was changed to run it, beyond paths and the device
    reduced_run: ReducedRun | None = None
    affine: Affine | None = None  # of the scan, to the last digit as their reader has it


# Takes a NIfTI file for each channel, and an empty folder to work in.
RunReference = Callable[[Sequence[Path], Path], ReferenceResult]


@dataclass(frozen=True)
class TrainedModel:
    """A model's networks with their weights, in eval mode: one for each fold."""

    networks: Sequence[torch.nn.Module]
    files: Sequence[Path]  # that the weights came from
    reference: RunReference | str  # or else why there is none
    keys: Sequence[str] = ()  # under which they lay there, where they had to be looked for
    changes: Sequence[str] = ()  # what of the source was left out or read otherwise, in words
    trained_in_half: bool = False  # and run so on a GPU by its makers
    needs_proof: str | None = None  # the refusal, if only a proof can tell that these are right
    about: About = field(default_factory=About)


class Source(Protocol):
    """One model, in its makers' format."""

    name: str
    recipe: Recipe

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Called first. Raises for an option that it has no use for."""

    def axis_order(self, stated: str | None, say: Say) -> str | None:
        """The one that the user has `stated`, or else its training set's, where that is needed."""

    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> tuple[PipelineSpec, tuple[int, ...]]:
        """Its `pipeline.json`, and the shape of a typical input of its network, channels first."""

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """With the weights `given`, else its own, else the published ones; those under `key`."""


# Takes the arguments of `find_source`, and gives None if the text is not of its kind.
Finder = Callable[[str, Path, bool], Source | None]


def orientation_step(axis_order: str) -> Step:
    """The step that puts a scan's axes in this order."""
    try:
        axes = nibabel.orientations.axcodes2ornt(axis_order.upper())[:, 0]
    except ValueError:
        axes = []
    if sorted(axes) != [0, 1, 2]:
        raise SpecError(
            f"--axis-order takes three codes such as LAS or LPS, or {AS_STORED}, not {axis_order}"
        )
    return {"_target_": "Orientationd", "keys": IMAGE_KEY, "axcodes": axis_order.upper()}


def texts(*entries: object) -> list[str]:
    """The distinct texts in entries of a model's metadata, which may each be one or a list."""
    items = (item for entry in entries for item in (entry if isinstance(entry, list) else [entry]))
    lines = (" ".join(item.split()) for item in items if isinstance(item, str))
    return list(dict.fromkeys(filter(None, lines)))


def gpu_batch(window: Sequence[int], channels: int) -> int:
    """How many windows go in one call on a GPU. `channels` are its input's and its scores'."""
    return max(min(_GPU_BATCH_BYTES // (4 * channels * math.prod(window)), _MAX_GPU_BATCH), 1)
