"""Write a network in a runtime's format, checked against the original at each step."""

import copy
import functools
import pkgutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.engine.scores import Network
from monai_triton_server.messages import Say, explained
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import FOLD, Export
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob, ModelConfig, Runtime


@dataclass(frozen=True)
class NetworkProbe:
    """What trial runs have shown of a network, before it is written."""

    sample: torch.Tensor  # a small batch of noise from 0 to 1
    expected: torch.Tensor  # the original network's scores for the sample
    input_range: tuple[float, float]  # of what the transforms really give the network
    stride: int | None  # see `probes.find_stride`


@dataclass(frozen=True)
class Exporter(ABC):
    """Exports one model's network. Each runtime has a subclass."""

    runtime: Runtime
    plan: Plan
    shape: tuple[int, ...]  # of a typical input, channels first
    config: ModelConfig  # the network's
    say: Say
    trained_in_half: bool = False
    # Each makes a network faster in place, and says whether it changed anything.
    rewrites: ClassVar[Sequence[Callable[[nn.Module], bool]]] = ()

    @classmethod  # noqa: B027
    def check_tools(cls) -> None:
        """Raise if this machine lacks a program that the export needs."""

    @property
    def device(self) -> torch.device:
        """Where `add` runs the file that it has written."""
        return torch.device("cpu")

    def open(self, job: LoadJob) -> LoadedNetwork:
        """Load a file as the embedded server does."""
        network: LoadedNetwork = pkgutil.resolve_name(self.runtime.loader)(job)
        return network

    @abstractmethod
    def write(self, network: nn.Module, file: Path, probe: NetworkProbe) -> bool:
        """Write the file. Return whether the network computes in half precision on a GPU."""

    @abstractmethod
    def check(self, file: Path) -> None:
        """Raise if NVIDIA's backend would refuse the file."""

    def tune(  # noqa: B027
        self,
        network: ModelConfig,
        pipeline: ModelConfig,
        plans: Sequence[Plan],
        tensorrt: bool,
        recorded: bool,
    ) -> None:
        """Fit the two configs to every version's plan, the newest last.

        `recorded` says that each stored network has its digest in an export.json.
        """

    def join(self, folds: Sequence[Path], file: Path) -> None:
        """Write one file that holds these folds, and runs the fold that its input FOLD names."""
        raise NotImplementedError  # `add` asks only a runtime that `has_folds`

    def export_folds(
        self, originals: Sequence[nn.Module], file: Path
    ) -> tuple[Export, list[Network]]:
        """Export all folds to one file, so that they share one process and its working memory."""
        if len(originals) == 1:
            export, network = self.export(originals[0], file)
            return export, [network]
        files = [file.with_stem(f"fold{fold}") for fold in range(len(originals))]
        each = [self.export(*fold)[0] for fold in zip(originals, files, strict=True)]
        self.join(files, file)
        if fault := self.fault(file, *originals):
            raise MonaiTritonError(f"the folds cannot be joined: {fault}")
        stride = each[0].stride if all(e.stride == each[0].stride for e in each) else None
        shared = {"stride": stride, "half_on_gpu": any(e.half_on_gpu for e in each)}
        return each[0].model_copy(update=shared), self.load(file, len(originals))

    @torch.no_grad()
    def export(self, original: nn.Module, file: Path) -> tuple[Export, Network]:
        """Write one network. Return its record, and the network as loaded from the file."""
        part, segmenting = self.plan.parts[0], self.plan.task == "segmentation"
        input_range = rehearse(self.plan, torch.device("cpu")) if segmenting else (0, 1)
        sample = probes.small_input(original, self.shape)
        with explained(f"the network cannot run on an input of {tuple(sample.shape)}"):
            expected = original(sample.clone())
        wanted = (len(sample), part.classes, *(sample.shape[2:] if segmenting else ()))
        if (given := getattr(expected, "shape", None)) != wanted:
            found = tuple(given) if given else type(expected).__name__
            raise MonaiTritonError(
                f"for {self.plan.task} the network must return one tensor of {wanted}, not {found}"
            )
        network, rewrites = self._rewrite(original, sample, expected)
        tiled = part.tiling.window and part.tiling.slice_axis is None and not part.tiling.step
        any_size = tiled and not self.runtime.is_compiled
        stride = probes.find_stride(network, *sample.shape[1:3]) if any_size else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch deprecates the formats that Triton serves
            half = self.write(network, file, NetworkProbe(sample, expected, input_range, stride))
        (loaded,) = self.load(file)
        if not self._gives(loaded, sample, expected):
            # A traced network may work only for the size that it was traced with.
            stride, sample = None, probes.noise(2, *self.shape)
            if not self._gives(loaded, sample, original(sample.clone())):
                raise MonaiTritonError("the exported network does not give the original's scores")
        probe = self.shape if min(self.config.input[0].dims) > 0 else tuple(sample.shape[1:])
        return Export(half_on_gpu=half, stride=stride, rewrites=rewrites, probe_shape=probe), loaded

    @torch.no_grad()
    def fault(self, file: Path, *originals: nn.Module) -> str | None:
        """Return why a stored network cannot stand for these folds, if it cannot."""
        try:
            folds = self.load(file, len(originals))
        except Exception as error:
            return cause_of(error)
        for stored, original in zip(folds, originals, strict=True):
            samples = (probes.small_input(original, self.shape), probes.noise(1, *self.shape))
            if not any(self._gives(stored, s, original(s.clone())) for s in samples):
                return "it does not give the scores of this bundle with these weights"
        return None

    def load(self, file: Path, folds: int = 1) -> list[Network]:
        """Load each fold of a stored network. Each takes and gives the host's tensors."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.check(file)
        ref, parameters, device = self.plan.networks[0], self.runtime.parameters, self.device
        inputs = [ref.input, FOLD] if folds > 1 else [ref.input]
        job = LoadJob(file, inputs, [ref.output], parameters, device, self.say, lambda _: None)
        run = self.open(job)

        def call(fold: int, batch: torch.Tensor) -> torch.Tensor:
            chosen = torch.full((len(batch), 1), fold, dtype=torch.int32)
            return run(dict(zip(inputs, (batch.to(device), chosen), strict=False)))[0].cpu()

        return [functools.partial(call, fold) for fold in range(folds)]

    def _gives(self, loaded: Network, sample: torch.Tensor, expected: torch.Tensor) -> bool:
        scores = probes.attempt(loaded, sample)
        return probes.agree(scores, expected, probes.tolerance_on(self.device))

    def _rewrite(
        self, network: nn.Module, sample: torch.Tensor, expected: torch.Tensor
    ) -> tuple[nn.Module, tuple[str, ...]]:
        kept = []
        # The layers of a network that came as TorchScript cannot be replaced.
        for rewrite in () if isinstance(network, torch.jit.ScriptModule) else self.rewrites:
            if not rewrite(candidate := copy.deepcopy(network)):
                continue
            if probes.agree(probes.attempt(candidate.eval(), sample), expected):
                network = candidate
                kept.append(rewrite.__name__)
            else:
                self.say(
                    f"Dropped the rewrite {rewrite.__name__}: it changes this network's scores."
                )
        return network, tuple(kept)
