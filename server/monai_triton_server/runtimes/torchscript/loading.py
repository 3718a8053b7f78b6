"""Run a TorchScript file as Triton's libtorch backend does, or on a CPU in its native form."""

import re
import warnings
from collections.abc import Mapping, Sequence

import torch

from monai_triton_server.plan.stored import FOLD
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob
from monai_triton_server.runtimes.native.form import NativeForm


class TorchScriptNetwork(LoadedNetwork):
    """Inputs go by `forward`'s argument names, else by `__<index>`, else in order."""

    form = "torchscript"

    def __init__(self, job: LoadJob) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self._module = torch.jit.load(job.file, map_location=job.device)
        arguments = [argument.name for argument in self._module.forward.schema.arguments[1:]]
        named = set(job.inputs) <= set(arguments)
        places = [arguments.index(name) for name in job.inputs] if named else _indices(job.inputs)
        self._order = [name for _, name in sorted(zip(places, job.inputs, strict=True))]
        self._outputs = _indices(job.outputs)
        self._optimize = job.parameters.get("DISABLE_OPTIMIZED_EXECUTION", "").lower() != "true"
        self._windows, *others = job.inputs
        suits = job.device.type == "cpu" and others in ([], [FOLD]) and len(job.outputs) == 1
        self._native = NativeForm(self._one_fold, job.log) if suits else None

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], room: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the network."""
        batch, scores = inputs[self._windows], None
        if self._native and batch.dtype == torch.float32 and batch.dim() == 5:
            folds = inputs[FOLD].flatten().tolist() if FOLD in inputs else [0] * len(batch)
            scores = self._native.scores(batch, folds, room)
        self.form = "torchscript" if scores is None else "native"
        with torch.jit.optimized_execution(self._optimize):
            return self._portable(inputs) if scores is None else [scores]

    def rest(self) -> None:
        """Free the native form's working memory."""
        if self._native:
            self._native.rest()

    def _portable(self, inputs: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        result = self._module(*(inputs[name] for name in self._order))
        results = [result] if isinstance(result, torch.Tensor) else result
        return [results[index] for index in self._outputs]

    def _one_fold(self, batch: torch.Tensor, fold: int) -> torch.Tensor:
        folds = torch.full((len(batch), 1), fold, dtype=torch.int32)
        with torch.jit.optimized_execution(False):  # which would fuse the operators that are traced
            return self._portable({self._windows: batch, FOLD: folds})[0]


def _indices(names: Sequence[str]) -> list[int]:
    found = [int(match[1]) for name in names if (match := re.search(r"__(\d+)$", name))]
    return found if len(found) == len(names) else list(range(len(names)))
