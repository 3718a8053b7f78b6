"""The description of a runtime. The launcher and `--help` read this module, so it needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

ModelConfig = Any  # config.pbtxt, parsed; protobuf's generated classes have no types


class LoadedNetwork(ABC):
    """A network that a runtime has loaded."""

    form: str  # the form of the network that ran the last call, as a report names it

    @abstractmethod
    def __call__(
        self, inputs: Mapping[str, "torch.Tensor"], room: "torch.Tensor | None" = None
    ) -> Sequence["torch.Tensor"]:
        """Take the inputs by name, and give the outputs in the config's order.

        `room` is flat float32 host memory. A network may write its first output at the start of it.
        """

    def rest(self) -> None:  # noqa: B027
        """Free any working memory that is kept between calls."""


@dataclass(frozen=True)
class Runtime:
    """A format that Triton serves. Its exporter and loader are named as `module:name`, to import late."""

    title: str
    backend: str
    file: str  # in each version's folder
    parameters: Mapping[str, str]  # of the network's config
    exporter: str  # a subclass of `export.Exporter`
    loader: str  # a subclass of `LoadedNetwork`, which is made from a `LoadJob`
    platform: str = ""  # only for Triton's built-in backends; Triton refuses any other
    looks_whole: Callable[[Path], bool] = Path.exists  # a quick check of a stored file
    takes_gpu_tensors: bool = False
    has_tensorrt: bool = False
    has_folds: bool = False  # the exporter can `join` an ensemble's networks
    is_compiled: bool = False  # the file is machine code, for one device and one size of input
    tensor_names: tuple[str, str] | None = None  # if its backend takes no other input and output
    first_triton: str = ""  # as YY.MM, if some of the containers that `pack` knows cannot run it


@dataclass(frozen=True)
class LoadJob:
    """A network to load, for `add` or for the embedded server, and what its config says."""

    file: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    parameters: Mapping[str, str]
    device: "torch.device"
    fall_back: Callable[[str], None]  # takes the reason, if the CPU must stand in for a GPU
    log: Callable[[str], None]  # takes a line on which form of the network runs, and why
