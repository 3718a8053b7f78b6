"""A bundle's small functions as values. Each is tried on samples, and refused unless it fits."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np
import torch
from monai.data import MetaTensor

from monai_triton_server.messages import explained
from monai_triton_server.plan.ops.monai_step import ThresholdSelector
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.sources.bundle.config import Config

Function = Callable[[torch.Tensor], object]
_MAX_SWITCHES = 4
_POSITIVE = np.union1d(np.geomspace(1e-30, 1e30, 601), np.arange(1, 2**14) / 4).astype(np.float32)
_VALUES = torch.from_numpy(np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE], dtype=np.float32))


def of_lambda(component: Config) -> Function:
    """Return the function of a `Lambdad`."""
    if component.get("overwrite", True) is not True or "inv_func" in component:
        raise SpecError("Lambdad cannot be served with overwrite or inv_func")
    function: Function = component["func"]
    return function


def _call(function: Function, values: torch.Tensor, what: str) -> torch.Tensor:
    with explained(f"{what} cannot be served"):
        return torch.from_numpy(np.asarray(function(MetaTensor(values.clone())), np.float32))


def _mixed(count: int) -> torch.Tensor:
    """Return a volume of indices with no symmetry, which shows if a function reads neighbours."""
    return torch.randint(count, (9, 10, 11), generator=torch.Generator().manual_seed(0))


def as_table(function: Function, inputs: torch.Tensor) -> list[int]:
    """Return the label that `function` gives each column of `inputs`. Raise if it reads more."""
    table = _call(function, inputs[..., None, None], "Lambdad").flatten()
    labels = table.round().clamp(0, 32767)
    # Also without the last column, which shows a function that looks at the whole, as by its max.
    for count in (inputs.shape[1], inputs.shape[1] - 1):
        mixed = _mixed(count)
        found = _call(function, inputs[:, mixed], "Lambdad").flatten()
        if len(table) != inputs.shape[1] or not torch.equal(found, labels[mixed.flatten()]):
            raise SpecError("Lambdad cannot be served: it is not a table from labels to one label")
    return labels.int().tolist()


def nan_replacement(function: Function) -> float:
    """Return the value that `function` puts for NaN. Raise if it changes anything else."""
    values = _VALUES[_mixed(len(_VALUES))][None]
    values[0, 0, 0, 0] = torch.nan
    found = _call(function, values, "Lambdad")
    replacement = float(found.flatten()[0])
    if found.shape != values.shape or not torch.equal(found, values.nan_to_num(replacement)):
        raise SpecError("Lambdad cannot be served before the network, unless it only replaces NaN")
    return replacement


def as_selector(function: Function, what: str) -> Config:
    """Return the arguments of the `ThresholdSelector` that selects the same voxels."""

    def selected(values: Sequence[float] | torch.Tensor) -> list[float]:
        return _call(function, torch.as_tensor(values).view(1, -1, 1, 1), what).flatten().tolist()

    def last_before_turn(low: float, high: float) -> float:
        while low < (middle := float(np.float32(low / 2 + high / 2))) < high:
            first, there = selected([low, middle])
            low, high = (middle, high) if first == there else (low, middle)
        return low

    answers = selected(_VALUES)
    pairs = itertools.pairwise(zip(_VALUES.tolist(), answers, strict=False))
    turns = [(low, high) for (low, a), (high, b) in pairs if a != b][:_MAX_SWITCHES]
    selector = ThresholdSelector([last_before_turn(*turn) for turn in turns], bool(answers[0]))
    ramp = _mixed(4000)[None] / 4000
    for sample in (_VALUES.view(1, -1, 1, 1), ramp, 4000 * ramp - 1024, 300 * ramp + 100):
        if not torch.equal(_call(function, sample, what), selector(sample).float()):
            raise SpecError(f"{what} cannot be served: it is not a fixed threshold on each voxel")
    return asdict(selector)
