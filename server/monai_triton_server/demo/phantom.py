"""A procedural abdominal CT with a known spleen.

The anatomy is defined in RAS+ millimetres, so one seed gives the same body on any grid. The
liver and the kidneys are as bright as the spleen: only shape and side tell them apart.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

AIR_HU = -1000.0


@dataclass(frozen=True)
class Phantom:
    """Hounsfield units, the spleen's true mask, and the affine that both share."""

    voxels: NDArray[np.int16]
    spleen: NDArray[np.bool_]
    affine: NDArray[np.float64]


def centred_affine(
    shape: tuple[int, ...], spacing_mm: ArrayLike, centre_mm: ArrayLike = (0, 0, 0)
) -> NDArray[np.float64]:
    """Return the affine of an RAS grid whose middle lies at `centre_mm`."""
    affine = np.diag([*np.asarray(spacing_mm, dtype=float), 1.0])
    affine[:3, 3] = np.asarray(centre_mm) - affine[:3, :3] @ (np.array(shape) - 1) / 2
    return affine


def make_phantom(
    seed: int = 0,
    shape: tuple[int, ...] = (256, 200, 64),
    affine: NDArray[np.float64] | None = None,
    spleen_scale: float = 1.0,
) -> Phantom:
    """Sample body number `seed` on a grid; by default an RAS one of 1.4 x 1.45 x 3 mm."""
    if affine is None:
        affine = centred_affine(shape, (1.4, 1.45, 3.0))
    random = np.random.default_rng(seed)
    body = _Body(shape, affine, random)
    organ_hu = random.uniform(85, 135)

    def paint(inside: NDArray[np.bool_], hu: float) -> None:
        voxels[inside] = hu + random.uniform(-10, 10)

    voxels = np.full(shape, AIR_HU, dtype=np.float32)
    paint(body.column((0, -128), (150, 3)), 150)  # the table
    paint(body.column((0, 0), (160, 115)), -100)  # fat
    paint(body.column((0, 0), (148, 103)), 45)  # muscle
    cavity = body.column((0, 0), (138, 93))
    paint(cavity, -80)
    for side in (-1, 1):
        paint(cavity & body.ellipsoid((side * 70, -10, 175), (70, 90, 105)), -820)  # lung
        paint(cavity & body.ellipsoid((side * 58, -45, -60), (24, 22, 48)), organ_hu)  # kidney
    for _ in range(10):
        centre_mm = random.uniform((-100, 0, -160), (100, 70, -20))
        paint(cavity & body.ellipsoid(centre_mm, random.uniform(10, 28, 3)), 35)  # bowel
    paint(cavity & body.ellipsoid((70, 12, 35), (72, 72, 62)), organ_hu)  # liver
    stomach = cavity & body.ellipsoid((-48, 28, 35), (40, 38, 45))
    paint(stomach, 20)
    spleen = cavity & ~stomach
    spleen &= body.ellipsoid((-98, -35, 22), spleen_scale * np.array((28, 46, 48)), turn=0.6)
    paint(spleen, organ_hu)
    midline = body.column((0, -62), (19, 19))
    paint(midline, 450)  # spine
    aorta = body.column((-12, -28), (11, 11))
    paint(aorta, 190)
    voxels += random.uniform(6, 18) * random.standard_normal(shape, dtype=np.float32)
    return Phantom(np.rint(voxels).astype(np.int16), spleen & ~midline & ~aorta, affine)


class _Body:
    """Solids in the frame of one body, whose size, place and organs vary with the seed."""

    def __init__(
        self, shape: tuple[int, ...], affine: NDArray[np.float64], random: np.random.Generator
    ) -> None:
        self._random = random
        size, shift_mm = random.uniform(0.9, 1.05, 3), random.uniform(-8, 8, 3)
        indices = np.ix_(*(np.arange(n) for n in shape))
        self._x, self._y, self._z = (
            np.asarray(
                (sum(a * i for a, i in zip(row[:3], indices, strict=True) if a) + row[3] - shift)
                / scale,
                dtype=np.float32,
            )
            for row, shift, scale in zip(affine[:3], shift_mm, size, strict=True)
        )
        self._shape = shape

    def column(
        self, centre_mm: tuple[float, float], radii_mm: tuple[float, float]
    ) -> NDArray[np.bool_]:
        x, y = (self._x - centre_mm[0]) / radii_mm[0], (self._y - centre_mm[1]) / radii_mm[1]
        return np.broadcast_to(x * x + y * y < 1, self._shape)

    def ellipsoid(
        self, centre_mm: ArrayLike, radii_mm: ArrayLike, turn: float = 0.0
    ) -> NDArray[np.bool_]:
        centre = np.asarray(centre_mm) + self._random.uniform(-7, 7, 3)
        radii = np.asarray(radii_mm) * self._random.uniform(0.88, 1.12, 3)
        turn += self._random.uniform(-0.2, 0.2)
        x, y, z = self._x - centre[0], self._y - centre[1], self._z - centre[2]
        u = (x * np.cos(turn) + y * np.sin(turn)) / radii[0]
        v = (y * np.cos(turn) - x * np.sin(turn)) / radii[1]
        return np.asarray(u * u + v * v < 1 - (z / radii[2]) ** 2)
