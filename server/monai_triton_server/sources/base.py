"""What `add` asks of a source: a description, its networks, and a reference to prove them against."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from pydantic import BaseModel

from monai_triton_server.messages import Say
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY, PRED_KEY
from monai_triton_server.plan.stored import About, PipelineSpec, StageUse, Step
from monai_triton_server.sources.downloads import Download
from monai_triton_server.sources.references import RunReference

_GPU_BATCH_BYTES = 192 * 2**20
_MAX_GPU_BATCH = 16

# A `pipeline.json`, and the shape of a typical input of its network, channels first.
Description = tuple[PipelineSpec, tuple[int, ...]]


class Recipe(BaseModel, frozen=True, extra="forbid"):
    """Where a model's weights are published, and the names and shapes that its clients expect."""

    download: Download | None = None
    demo: bool = False
    on_demand: bool = False  # it is one of many that a repository may hold: see `START_ON_REQUEST`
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
class TrainedModel:
    """A model's networks with their weights, in eval mode: one for each fold."""

    networks: Sequence[torch.nn.Module]
    files: Sequence[Path]  # where the weights came from
    reference: RunReference | str  # of the model without its stages, or why there is none
    keys: Sequence[str] = ()  # under which the weights were found, if that took a search
    changes: Sequence[str] = ()  # what of the source was left out or read otherwise, in words
    trained_in_half: bool = False  # its makers train it, and run it on a GPU, in half precision
    needs_proof: str | None = None  # the refusal to give unless a proof succeeds
    about: About = field(default_factory=About)
    chain_reference: RunReference | None = None  # of the model with all its stages


@dataclass(frozen=True)
class ServedName:
    """A model of the repository. Without a version, its newest."""

    name: str
    version: int | None = None


@dataclass(frozen=True)
class StageSource:
    """A model that is to run before a source's own, and what the source's takes from it."""

    source: "Source | ServedName"  # a source has been selected already
    use: StageUse


class Source(Protocol):
    """One model, in its makers' format. `add` calls the methods in this order."""

    name: str
    recipe: Recipe = Recipe()

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Choose among the source's models. Raise for an option that the source has no use for."""

    def axis_order(self, stated: str | None, say: Say) -> str | None:
        """Return the axis order that the user has `stated`, unless the source has more to go by."""
        return stated

    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        """Return the model's `pipeline.json`, and the shape of its network's input."""

    def stages(self) -> Sequence[StageSource]:
        """Return the models that run first, in their order. `add` puts them into the description."""
        return ()

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """Load the weights under `key`: those `given`, else the model's own, else published ones."""


# Takes the arguments of `find_source`, and gives None if the text is not of its kind.
Finder = Callable[[str, Path, bool], Source | None]


def image_step(name: str, **arguments: Any) -> Step:
    """Return the step that runs a transform on the image."""
    return {"_target_": name, "keys": IMAGE_KEY, **arguments}


def pred_step(name: str, **arguments: Any) -> Step:
    """Return the step that runs a transform on the prediction."""
    return {"_target_": name, "keys": PRED_KEY, **arguments}


def composed(transforms: list[Any]) -> Step:
    """Return the component that runs these transforms in turn."""
    return {"_target_": "Compose", "transforms": transforms}


def texts(*entries: object) -> list[str]:
    """Return the distinct texts in entries of a model's metadata. An entry is a text or a list."""
    items = (item for entry in entries for item in (entry if isinstance(entry, list) else [entry]))
    lines = (" ".join(item.split()) for item in items if isinstance(item, str))
    return list(dict.fromkeys(filter(None, lines)))


def gpu_batch(window: Sequence[int], channels: int) -> int:
    """Return how many windows go in one call on a GPU. `channels` counts inputs and classes."""
    return max(min(_GPU_BATCH_BYTES // (4 * channels * math.prod(window)), _MAX_GPU_BATCH), 1)
