"""An earlier stage's labels on their way to a later network, as in nnU-Net's cascade."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from typing_extensions import override

from monai_triton_server.engine.geometry.prepare import PreparedImage
from monai_triton_server.engine.geometry.resample import picked
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops import Op
from monai_triton_server.plan.ops.base import Intensity
from monai_triton_server.plan.ops.label_resizing import ResizeWithLabels
from monai_triton_server.plan.ops.normalising import NormaliseChannels, NormaliseWithin, body_of
from monai_triton_server.plan.sampling import Move

_OUTSIDE = -1  # nnU-Net's label for the zeros around the body, which competes with the others


@dataclass(frozen=True)
class EarlierLabels:
    """A `mask` on the scan's grid, of whose `values` each is a channel of a later network.

    To save memory, the prepared image has the labels in one channel, and only a window has them all.
    """

    mask: torch.Tensor
    values: Sequence[int]

    def prepare(self, ops: Sequence[Op], scan: torch.Tensor, grid: Grid) -> PreparedImage:
        """Return the scan after all the ops, with the labels as its last channel."""
        prepared, labels = PreparedImage(scan, grid), self.mask.to(torch.int16, copy=True)
        for op in ops:
            if isinstance(op, NormaliseChannels):
                if (body := body_of(prepared.image)) is not None:
                    labels.masked_fill_(~body.logical_or_(labels[0] != 0), _OUTSIDE)
                op = NormaliseWithin(op, body)
            source = prepared.grid
            prepared.apply(op)
            if prepared.grid is source:
                continue
            if isinstance(op, ResizeWithLabels):
                labels = op.resized_labels(labels[0], source)[None]
            else:
                labels = picked(labels, Move(source, prepared.grid).there())
        prepared.apply(_Append(labels))
        return prepared

    def spread_for(self, network: Network) -> Network:
        """Wrap a network, so that it gets a channel of 0 and 1 for each value in the last channel."""
        values = torch.tensor(self.values, dtype=torch.float32).to(self.mask.device)
        each = values.view(-1, 1, 1, 1)
        return lambda batch: network(torch.cat([batch[:, :-1], batch[:, -1:] == each], 1))


@dataclass(frozen=True)
class _Append(Intensity):
    labels: torch.Tensor

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        return torch.cat([image, self.labels])
