"""The op that joins an ensemble's folds. What comes before it is done for each fold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from monai_triton_server.plan.ops.base import VoxelOp
from monai_triton_server.plan.ops.decoding import Discretise
from monai_triton_server.plan.ops.monai_step import PRED_KEY, MonaiStep, plain
from monai_triton_server.plan.stored import SpecError


@dataclass(frozen=True)
class Mean:
    """The mean of the folds' values."""

    weights: tuple[float, ...] | None = None

    def shares(self, folds: int) -> tuple[float, ...]:
        """What each fold counts for. They add up to one."""
        weights = self.weights or (1.0,) * folds
        if len(weights) != folds or not sum(weights) > 0:
            raise SpecError(f"MeanEnsembled needs a positive weight for each of {folds} folds")
        return tuple(weight / sum(weights) for weight in weights)


@dataclass(frozen=True)
class Vote:
    """The label that most folds give; of several, the lowest."""

    stock: MonaiStep

    def __call__(self, votes: Sequence[torch.Tensor]) -> torch.Tensor:
        """Takes the same voxels of each fold's labels."""
        return plain(self.stock.transform({PRED_KEY: list(votes)})[PRED_KEY])


Join = Mean | Vote


def mean(step: MonaiStep) -> list[Mean]:
    """For `MeanEnsembled`."""
    weights = step.transform.ensemble.weights
    if weights is not None and weights.ndim != 1:
        raise SpecError("MeanEnsembled cannot be served with weights for each class")
    return [Mean(None if weights is None else tuple(weights.tolist()))]


def vote(step: MonaiStep) -> list[Join | VoxelOp]:
    """For `VoteEnsembled`, which without `num_classes` rounds the mean."""
    if step.arguments.get("num_classes") is not None:
        return [Vote(step)]
    rounding = MonaiStep("AsDiscreted", {"keys": PRED_KEY, "rounding": "torchrounding"})
    return [Mean(), Discretise(rounding, one_hot=False)]
