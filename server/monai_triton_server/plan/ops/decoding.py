"""The ops after the network: from its scores to labels on the scan's grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from typing_extensions import override

from monai_triton_server.plan.ops.base import OwnOp, VoxelOp
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.stored import LabelValue, SpecError

_Place = tuple[int, int]  # a channel and a value


@dataclass(frozen=True)
class Activate(VoxelOp):
    """Scores to probabilities: of one class among all (softmax), or of each alone (sigmoid)."""

    softmax: bool

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return values.float().softmax(0) if self.softmax else values.float().sigmoid()


@dataclass(frozen=True)
class Argmax(VoxelOp):
    """The number of the class with the highest score."""

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if not (values.is_cpu and values.ndim == 4 and values.dtype == torch.float32):
            return values.max(0, keepdim=True).indices.float()
        # Of torch's ways to find an index on the CPU, only pooling works on many voxels at once.
        classes, rows, *sides = values.shape
        planes = values.contiguous().view(1, classes, rows, -1).permute(0, 3, 1, 2)
        _, places = F.max_pool2d(planes, (classes, 1), return_indices=True)
        return places.permute(0, 2, 3, 1).reshape(1, rows, *sides).add(0.5).div_(rows).floor_()


class PaintRegions(OwnOp, VoxelOp):
    """Each class whose score is positive paints its entry of `values`, over those before it."""

    values: tuple[LabelValue, ...]

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        labels = torch.zeros_like(values[:1])
        for scores, value in zip(values, self.values, strict=True):
            labels.masked_fill_(scores > 0, value)
        return labels


@dataclass(frozen=True)
class VoxelStep(VoxelOp):
    """A stock step that looks at each voxel alone."""

    stock: MonaiStep

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.stock.on_scores(values)

    def of_values(self, values: Sequence[int]) -> list[int]:
        """Return the values that the step gives to these labels."""
        given = self(torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)).float().flatten()
        if not torch.equal(given, given.round().clamp(0, 32767)):
            raise SpecError(
                f"{self.stock.name} cannot be served: it gives values that are no labels, which "
                "are whole numbers from 0 to 32767"
            )
        return given.int().tolist()


@dataclass(frozen=True)
class Relabel(VoxelStep):
    """Gives labels other values."""

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self.stock.on_scores(values.float())  # a new value may not fit the old type


@dataclass(frozen=True)
class Discretise(VoxelStep):
    """What `AsDiscreted` does besides an argmax: a threshold, rounding, or a channel per class."""

    one_hot: bool


class LookupRegionsd(OwnOp, VoxelOp):
    """Overlapping regions to one label: `table[i]`, where bit c of i is set if region c is on."""

    keys: str
    table: tuple[LabelValue, ...]

    @override
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        index = sum((values[c : c + 1] > 0).long() << c for c in range(len(values)))
        table = torch.tensor(self.table, dtype=torch.int16).to(values.device, non_blocking=True)
        return table[index]


@dataclass(frozen=True)
class Restore:
    """Back to the scan's grid, by undoing the ops before the network."""

    nearest: bool


@dataclass(frozen=True)
class KeepLargest:
    """Erases all but the largest part of each label, unless the request says not to."""

    values: tuple[int, ...] = ()  # none: all labels
    stock: MonaiStep | None = None
    # Each label as this op sees it, and as the finished mask has it. None: the plan's labels.
    places: tuple[tuple[_Place, _Place], ...] | None = None
    together: bool = False  # the values' union is one structure, and parts of equal size all stay

    def needs_stock(self, channels: int) -> MonaiStep | None:
        """Return the stock step, if that would do more than this op says."""
        plain = not self.stock or (channels == 1 and self.stock.has_only("applied_labels"))
        return None if plain else self.stock


class KeepLargestUnion(OwnOp):
    """The stored form of a `KeepLargest` that takes its values `together`."""

    values: tuple[LabelValue, ...] = Field(min_length=1)


def activations(step: MonaiStep) -> list[VoxelOp]:
    """Return the op for `Activationsd`."""
    softmax, sigmoid = step.transform.softmax[0], step.transform.sigmoid[0]
    one = bool(softmax) != bool(sigmoid) and step.has_only("softmax", "sigmoid", other=None)
    return [Activate(bool(softmax)) if one else VoxelStep(step)]


def as_discrete(step: MonaiStep) -> list[VoxelOp]:
    """Return the ops for `AsDiscreted`, which takes its argmax first."""
    given = step.transform
    one_hot = given.to_onehot[0] is not None
    free = ("argmax", "to_onehot", "threshold", "rounding", "dtype")
    if not (given.argmax[0] and step.has_only(*free, dim=0, keepdim=True)):
        return [Discretise(step, one_hot)]
    if not one_hot and given.threshold[0] is None and given.rounding[0] is None:
        return [Argmax()]
    return [
        Argmax(),
        Discretise(MonaiStep(step.name, {**step.arguments, "argmax": False}), one_hot),
    ]


def voxel_step(step: MonaiStep) -> list[VoxelOp]:
    """Return the op for any stock step that looks at each voxel alone."""
    return [VoxelStep(step)]


def relabel(step: MonaiStep) -> list[VoxelOp | MonaiStep]:
    """Return the op for a stock step that maps each value, whatever its channel and neighbours."""
    return [step if step.arguments.get("merge_channels") else Relabel(step)]


def invert(step: MonaiStep) -> list[Restore]:
    """Return the op for `Invertd`."""
    return [Restore(nearest=bool(step.transform.nearest_interp[0]))]


def keep_largest(step: MonaiStep) -> list[KeepLargest]:
    """Return the op for `KeepLargestConnectedComponentd`."""
    values = np.atleast_1d(step.arguments.get("applied_labels") or []).tolist()
    return [KeepLargest(tuple(values), step)]
