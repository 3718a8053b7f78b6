"""The ops that join an ensemble's folds. The ops before the join run for each fold."""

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
        """Return each fold's share of the mean. The shares add up to one."""
        weights = self.weights or (1.0,) * folds
        if len(weights) != folds or not sum(weights) > 0:
            raise SpecError(f"MeanEnsembled needs a positive weight for each of {folds} folds")
        return tuple(weight / sum(weights) for weight in weights)


@dataclass(frozen=True)
class Vote:
    """The label that most folds give. The lowest label wins a tie."""

    stock: MonaiStep

    def __call__(self, votes: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the winning labels. `votes` has the same voxels of each fold's labels."""
        return plain(self.stock.transform({PRED_KEY: list(votes)})[PRED_KEY])


Join = Mean | Vote


def mean(step: MonaiStep) -> list[Mean]:
    """Return the ops for `MeanEnsembled`."""
    weights = step.transform.ensemble.weights
    if weights is not None and weights.ndim != 1:
        raise SpecError("MeanEnsembled cannot be served with weights for each class")
    return [Mean(None if weights is None else tuple(weights.tolist()))]


def vote(step: MonaiStep) -> list[Join | VoxelOp]:
    """Return the ops for `VoteEnsembled`, which without `num_classes` rounds the mean."""
    if step.arguments.get("num_classes") is not None:
        return [Vote(step)]
    rounding = MonaiStep("AsDiscreted", {"keys": PRED_KEY, "rounding": "torchrounding"})
    return [Mean(), Discretise(rounding, one_hot=False)]
