"""How the voxels of one grid read those of another, and how several such steps become one.

Where two grids have parallel axes, each axis is sampled alone: a voxel is a weighted sum of a few
source voxels, its taps. Taps of taps are taps again, so a chain of moves composes exactly.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import SpatialResample
from numpy.typing import NDArray

from monai_triton.core.geometry import is_oblique
from monai_triton_server.plan.grid import Grid

# Headers store affines in float32, so no real pair of grids is exactly aligned.
_ALIGNED_VOXELS = 2e-3
_TIE_VOXELS = 1e-4  # so near the middle between two voxels, that rounding decides the nearest

# A cubic spline's weights fall by this factor with each voxel, so further ones are under 1e-6.
_SPLINE_POLE, _SPLINE_REACH = 3**0.5 - 2, 11

_Positions = NDArray[np.float64]


@dataclass(frozen=True)
class Taps:
    """Along one axis, voxel i is the sum of the source's voxels `indices[i]` times `weights[i]`."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]

    @classmethod
    def whole(cls, positions: _Positions, size: int) -> "Taps":
        """Return taps that copy one of the source's `size` voxels, and give zero outside the source."""
        indices = np.rint(positions).astype(np.int64)[:, None]
        return cls(indices.clip(0, size - 1), ((indices >= 0) & (indices < size)).astype(float))

    @classmethod
    def linear(cls, positions: _Positions, size: int) -> "Taps":
        """Return taps that interpolate between two voxels, and repeat the border outside the source."""
        positions = positions.clip(0, size - 1).round(9)  # so that whole positions are whole
        share = positions - np.floor(positions)
        if not share.any():
            return cls.whole(positions, size)
        indices = np.stack([np.floor(positions), np.ceil(positions)], 1).astype(np.int64)
        return cls(indices, np.stack([1 - share, share], 1))

    @classmethod
    def nearest(cls, positions: _Positions, size: int) -> "Taps":
        """Return taps that copy the nearest voxel. Of two that are equally near, they take the later."""
        return cls.whole(np.floor(positions + 0.5).clip(0, size - 1), size)

    @classmethod
    def spline(cls, positions: _Positions, size: int) -> "Taps":
        """Return the taps of SciPy's cubic B-spline through the source's voxels. The border repeats."""
        knots = np.floor(positions).astype(np.int64)[:, None] + np.arange(-1, 3)
        apart = np.abs(positions[:, None] - knots)
        basis = ((2 - apart) ** 3 - 4 * np.maximum(1 - apart, 0) ** 3) / 6
        indices = knots[:, :1] + np.arange(2 - _SPLINE_REACH, 2 + _SPLINE_REACH)
        prefilter = _SPLINE_POLE ** np.abs(indices[:, None] - knots[..., None])
        weights = (basis[..., None] * prefilter).sum(1)
        return cls(indices.clip(0, size - 1), weights / weights.sum(1, keepdims=True))

    def __len__(self) -> int:
        return len(self.indices)

    def then(self, following: "Taps") -> "Taps":
        """Return this sampling and the `following` one, composed into one."""
        indices = self.indices[following.indices].reshape(len(following), -1)
        weights = self.weights[following.indices] * following.weights[..., None]
        order = indices.argsort(1, kind="stable")
        indices = np.take_along_axis(indices, order, 1)
        return Taps(indices, np.take_along_axis(weights.reshape(order.shape), order, 1))

    def rows(self, wanted: slice) -> tuple["Taps", slice]:
        """Return the taps of the `wanted` voxels, and the part of the source that they count from."""
        indices = self.indices[wanted]
        first, last = int(indices.min()), int(indices.max())
        return Taps(indices - first, self.weights[wanted]), slice(first, last + 1)


@dataclass(frozen=True)
class Sampling:
    """Target axis t runs along source axis `axes[t]`, and reads it by `taps[t]`."""

    axes: tuple[int, ...]
    taps: tuple[Taps, ...]

    @property
    def only_copies(self) -> bool:
        """Whether no voxel mixes several of the source's."""
        return all(taps.indices.shape[1] == 1 for taps in self.taps)

    def then(self, following: "Sampling") -> "Sampling":
        """Return this sampling and the `following` one, composed into one."""
        pairs = zip(following.axes, following.taps, strict=True)
        return Sampling(
            tuple(self.axes[axis] for axis in following.axes),
            tuple(self.taps[axis].then(taps) for axis, taps in pairs),
        )


@dataclass(frozen=True)
class Move:
    """One geometric op on one scan. Unless it interpolates, what lies outside a grid is zero."""

    source: Grid
    target: Grid
    interpolates: bool = False
    # Gives the target's voxels from the source's, where `there` would round them otherwise.
    carry: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def is_separable(self) -> bool:
        """Whether the grids' axes are parallel. They are not where a sheared scan is resampled."""
        return bool(_positions(self.source, self.target) and _positions(self.target, self.source))

    @property
    def has_oblique_ties(self) -> bool:
        """Whether the nearest way back differs between lines of voxels, which taps cannot express."""
        if not (self.interpolates and is_oblique(self.source.affine)):
            return False
        positions = (_positions(self.target, self.source) or {}).values()
        return any((np.abs(along % 1 - 0.5) < _TIE_VOXELS).any() for along in positions)

    def there(self) -> Sampling:
        """Return the sampling from the source's voxels to the target's."""
        found = _positions(self.source, self.target)
        assert found
        read = Taps.linear if self.interpolates else Taps.whole
        return Sampling(
            tuple(found), tuple(read(p, self.source.shape[a]) for a, p in found.items())
        )

    def back(self, *, nearest: bool) -> Sampling:
        """Return the sampling from the target's voxels to the source's, as in MONAI's `Invertd`."""
        linear = Move(self.target, self.source, self.interpolates).there()
        if not (nearest and self.interpolates):
            return linear
        return Sampling(linear.axes, tuple(map(self._nearest, linear.axes, linear.taps)))

    def _nearest(self, axis: int, linear: Taps) -> Taps:
        """Return the nearest voxels along one axis, with ties settled as MONAI settles them.

        Between common spacings whole planes lie exactly half-way, and rounding noise decides them.
        So MONAI itself resamples one line of indices along the axis.
        """
        scan, spaced = self.source, self.target
        line, size = [1, 1, 1], [1, 1, 1]
        line[axis], size[axis] = spaced.shape[axis], scan.shape[axis]
        indices = torch.arange(line[axis]).view(1, *line)
        indices = MetaTensor(indices, affine=torch.tensor(spaced.affine))
        chosen = SpatialResample(mode="nearest")(indices, torch.tensor(scan.affine), size)
        monais, exact = chosen.numpy().ravel(), (linear.indices * linear.weights).sum(1)
        return Taps.whole(np.where(abs(monais - exact) < 0.5 + 1e-6, monais, exact), line[axis])


def there(moves: list[Move]) -> Sampling:
    """Return one sampling that makes all the moves."""
    return functools.reduce(Sampling.then, (move.there() for move in moves))


def as_tracked(moves: list[Move]) -> list[Move]:
    """Return the moves with MONAI's affines of the way back, whose last digits decide ties.

    MONAI multiplies an image's affine by each step's matrix, and then by the inverse of each.
    """
    steps = [np.linalg.solve(move.source.affine, move.target.affine) for move in moves]
    steps = [s if move.interpolates else np.rint(s) for move, s in zip(moves, steps, strict=True)]
    tracked = list(moves)
    for at, move in enumerate(moves):
        if move.interpolates:
            later = steps[at + 1 :]
            factors = [move.source.affine, steps[at], *later, *map(np.linalg.inv, reversed(later))]
            # In torch, as MONAI does it: NumPy rounds a product of matrices otherwise.
            affine = functools.reduce(torch.matmul, map(torch.tensor, factors)).numpy()
            tracked[at] = replace(move, target=Grid(move.target.shape, affine))
    return tracked


def back(moves: list[Move], *, nearest: bool) -> Sampling:
    """Return one sampling that undoes all the moves."""
    return functools.reduce(Sampling.then, (move.back(nearest=nearest) for move in moves[::-1]))


def _positions(source: Grid, target: Grid) -> dict[int, _Positions] | None:
    """Map the source's axis along each target axis to the positions of the target's voxels on it."""
    target_to_source = np.linalg.solve(source.affine, target.affine)
    linear = target_to_source[:3, :3]
    axes = [int(axis) for axis in np.abs(linear).argmax(axis=0)]
    drift = linear.copy()
    drift[axes, range(3)] = 0
    middle = (np.array(target.shape) - 1) / 2
    if len(set(axes)) < 3 or (np.abs(drift) @ middle).max() > _ALIGNED_VOXELS:
        return None
    offsets = target_to_source[:3, 3] + drift @ middle
    return {a: linear[a, t] * np.arange(target.shape[t]) + offsets[a] for t, a in enumerate(axes)}
