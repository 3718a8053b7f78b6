"""Scans of many kinds, on which the modes are compared."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from monai_triton.core.scan import Scan
from monai_triton_server.demo.phantom import centred_affine, make_phantom

SECOND_SCAN = "data/scans/abdomen_3mm.nii.gz"
Field = Literal["whole", "long", "short", "no organ"]  # of view
_WARP_MM = 70
_SHAPE, _SPACING_MM = (240, 190, 60), (1.6, 1.65, 3.5)


def phantoms() -> Iterator[Scan]:
    """Tiny, usual and huge spleens, whole and cut by either end of the scan."""
    for seed, (scale, centre_mm) in enumerate(itertools.product((0.4, 0.7, 1, 1.7), (0, -75, 125))):
        affine = centred_affine(_SHAPE, _SPACING_MM, (0, 0, centre_mm))
        phantom = make_phantom(1000 + seed, _SHAPE, affine, scale)
        yield Scan(phantom.voxels, affine)


def odd_phantoms() -> Iterator[Scan]:
    """With no spleen; and two bodies end to end, whose spleens are of nearly one size."""
    affine = centred_affine(_SHAPE, _SPACING_MM)
    yield Scan(make_phantom(2000, _SHAPE, affine, 0.001).voxels, affine)
    for scales in ((1, 0.99), (0.99, 1)):
        bodies = [make_phantom(2001, _SHAPE, affine, scale).voxels for scale in scales]
        yield Scan(np.concatenate(bodies, 2), affine)


def variations(
    scan: Scan, organ: NDArray[Any], fields: Sequence[Field], seed: int
) -> Iterator[Scan]:
    """The scan itself, and one for each field of view. Focused mode's rules were set on seeds under 1,000."""
    yield scan
    for number, field in enumerate(fields if organ.any() else ()):
        yield varied(scan, organ, seed + number, field)


def varied(scan: Scan, organ: NDArray[Any], seed: int, field: Field = "whole") -> Scan:
    """Another CT from this one: the seed draws its organ's size, contrast, noise and voxels."""
    draw, affine = np.random.default_rng(seed), np.asarray(scan.affine)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    inside = np.argwhere(organ) * spacing_mm
    centre, extent = inside.mean(0), np.array(scan.shape) * spacing_mm
    first, last = np.zeros(3), extent.copy()
    first[:2], last[:2] = (
        extent[:2] * draw.uniform(-0.08, 0.1, 2),
        extent[:2] * draw.uniform(0.9, 1.08, 2),
    )
    # Heights count from the feet's end, whichever way the slices are stored.
    upward = affine[2, 2] > 0
    heights = inside[:, 2] if upward else extent[2] - inside[:, 2]
    first[2], last[2] = {
        "whole": (draw.uniform(0, 0.2) * extent[2], extent[2]),
        "long": (-draw.uniform(0.4, 0.9) * extent[2], extent[2]),
        "short": (heights.mean() - draw.uniform(30, 100), min(heights.mean() + 60, extent[2])),
        "no organ": (-draw.uniform(0, 0.3) * extent[2], heights.min() - 25),
    }[field]
    step = np.array([*[draw.uniform(0.8, 1.3)] * 2, draw.choice([2, 2.5, 3, 5])])
    along = [np.arange(a, b, d) for a, b, d in zip(first, last, step, strict=True)]
    along[2] = np.abs(along[2])  # a longer scan continues with its own mirror image
    along[2] = along[2] if upward else extent[2] - along[2]
    offsets = torch.stack(
        torch.meshgrid(
            *(torch.tensor(a - c).float() for a, c in zip(along, centre, strict=True)),
            indexing="ij",
        ),
        -1,
    )
    # The organ shrinks or grows about its centre, and its surroundings give way.
    near = offsets.square().sum(-1, keepdim=True).div_(-2 * _WARP_MM**2).exp_()
    offsets *= near.mul_(1 / draw.uniform(0.62, 1.35) - 1).add_(1)
    places = (
        offsets.add_(torch.tensor(centre + spacing_mm / 2).float())
        .mul_(torch.tensor(2 / extent).float())
        .sub_(1)
    )
    above_air = (
        torch.from_numpy(np.array(scan.voxels, np.float32, order="C")).clamp_(min=-1000) + 1000
    )
    voxels = (
        F.grid_sample(above_air[None, None], places.flip(-1)[None], align_corners=False)[0, 0]
        - 1000
    )
    voxels += voxels.clamp(0, 300) * draw.uniform(-0.25, 0.35)
    voxels += torch.from_numpy(draw.standard_normal(voxels.shape, np.float32)) * draw.uniform(0, 20)
    zoom = np.diag([*(step / spacing_mm * (1, 1, 1 if upward else -1)), 1])
    return Scan(voxels.round_().short().numpy(), affine @ zoom)
