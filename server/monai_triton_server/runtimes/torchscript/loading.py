"""Run a TorchScript file as Triton's libtorch backend does."""

import re
import warnings
from collections.abc import Mapping, Sequence

import torch

from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob


def load(job: LoadJob) -> LoadedNetwork:
    """Load the network. Inputs go by `forward`'s argument names, else by `__<index>`, else in order."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        module = torch.jit.load(job.file, map_location=job.device)
    arguments = [argument.name for argument in module.forward.schema.arguments[1:]]
    named = set(job.inputs) <= set(arguments)
    places = [arguments.index(name) for name in job.inputs] if named else _indices(job.inputs)
    order = [name for _, name in sorted(zip(places, job.inputs, strict=True))]
    optimize = job.parameters.get("DISABLE_OPTIMIZED_EXECUTION", "").lower() != "true"

    def run(inputs: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.jit.optimized_execution(optimize):
            result = module(*(inputs[name] for name in order))
        results = [result] if isinstance(result, torch.Tensor) else result
        return [results[index] for index in _indices(job.outputs)]

    return run


def _indices(names: Sequence[str]) -> list[int]:
    found = [int(match[1]) for name in names if (match := re.search(r"__(\d+)$", name))]
    return found if len(found) == len(names) else list(range(len(names)))
