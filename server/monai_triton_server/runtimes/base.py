"""The description of a runtime. The launcher and `--help` read this module, so it needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

ModelConfig = Any  # config.pbtxt, parsed; protobuf's generated classes have no types
# A loaded network. It takes its inputs by name, and gives its outputs in the config's order.
LoadedNetwork = Callable[[Mapping[str, "torch.Tensor"]], Sequence["torch.Tensor"]]


@dataclass(frozen=True)
class Runtime:
    """One of Triton's backends. Its exporter and loader are named as `module:name`, to import late."""

    title: str
    backend: str
    file: str  # in each version's folder
    parameters: Mapping[str, str]  # of the network's config
    exporter: str  # a subclass of `export.Exporter`
    loader: str  # a function from a `LoadJob` to a `LoadedNetwork`
    platform: str = ""  # only for Triton's built-in backends; Triton refuses any other
    looks_whole: Callable[[Path], bool] = Path.exists  # a quick check of a stored file
    takes_gpu_tensors: bool = False
    has_tensorrt: bool = False
    has_folds: bool = False  # the exporter can `join` an ensemble's networks


@dataclass(frozen=True)
class LoadJob:
    """A network to load, for `add` or for the embedded server, and what its config says."""

    file: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    parameters: Mapping[str, str]
    device: "torch.device"
    fall_back: Callable[[str], None]  # takes the reason, if the CPU must stand in for a GPU
