"""How an image is cut into the network's windows, and how their scores are blended."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from monai_triton_server.plan.budgets import FOLD_SUMS_BYTES
from monai_triton_server.plan.stored import FrozenModel

_MOST_FOR_ORDER = 4  # times the thinnest slab

_Overlap = Annotated[float, Field(ge=0, lt=1)]
_Sigma = Annotated[float, Field(gt=0)]
_Side = Annotated[int, Field(le=4096)]


class Tiling(FrozenModel):
    """The arguments of MONAI's `SlidingWindowInferer`. The defaults make a `SimpleInferer`."""

    roi_size: _Side | tuple[_Side, _Side, _Side] = -1
    sw_batch_size: PositiveInt = 1
    overlap: _Overlap | tuple[_Overlap, _Overlap, _Overlap] = 0.25
    mode: Literal["constant", "gaussian"] = "constant"
    sigma_scale: _Sigma | tuple[_Sigma, _Sigma, _Sigma] = 0.125
    padding_mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    cval: float = 0.0
    # The axis along which a 2-D network's windows are one voxel deep.
    slice_axis: Literal[0, 1, 2] | None = None
    # nnU-Net's windows, with its own weights: spread evenly, at most this share of a side apart.
    step: Annotated[float, Field(gt=0, le=1)] | None = None
    # How many folds are each summed apart in half precision, as in nnU-Net. `for_folds` sets this.
    half_sums: int = 0

    @property
    def window(self) -> tuple[int, ...] | None:
        """The window's size, or None if that follows the scan's size."""
        size = self.roi_size if isinstance(self.roi_size, tuple) else (self.roi_size,) * 3
        return size if min(size) > 0 else None

    @property
    def network_window(self) -> tuple[int, ...] | None:
        """The window's size as the network gets it, which for a 2-D network has two sides."""
        return self.window and tuple(n for a, n in enumerate(self.window) if a != self.slice_axis)

    def slab_axis(self, shape: Sequence[int]) -> int:
        """Return the axis along which windows advance: the one that holds most, to save memory."""
        counts = [size / side for size, side in zip(shape, self.window or (1, 1, 1), strict=False)]
        # How half sums are rounded depends on the windows' order, which is worth some memory.
        in_order = self.half_sums and max(counts) <= _MOST_FOR_ORDER * max(counts[0], 1)
        return 0 if in_order else counts.index(max(counts))

    def for_folds(self, folds: int, classes: int, shape: Sequence[int]) -> "Tiling":
        """Return the tiling with nnU-Net's sums in half precision, unless they take too much memory."""
        if not (self.step and self.window):
            return self
        own = self.model_copy(update={"half_sums": folds})
        axis = own.slab_axis(shape)
        slab = math.prod(shape) // shape[axis] * min(self.window[axis], shape[axis])
        needed = folds * classes * (2 * slab + 4 * math.prod(self.window))
        return own if folds == 1 or needed <= FOLD_SUMS_BYTES else self
