"""Run a TorchScript file as Triton's libtorch backend does."""

import re
import warnings
from collections.abc import Mapping, Sequence

import torch

from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob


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

    def __call__(
        self, inputs: Mapping[str, torch.Tensor], room: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the network."""
        with torch.jit.optimized_execution(self._optimize):
            result = self._module(*(inputs[name] for name in self._order))
        results = [result] if isinstance(result, torch.Tensor) else result
        return [results[index] for index in self._outputs]


def _indices(names: Sequence[str]) -> list[int]:
    found = [int(match[1]) for name in names if (match := re.search(r"__(\d+)$", name))]
    return found if len(found) == len(names) else list(range(len(names)))
