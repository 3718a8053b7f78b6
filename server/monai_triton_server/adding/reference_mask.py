"""The mask that the makers' code has saved, on the scan's grid."""

import itertools
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import ResampleToMatch
from numpy.typing import NDArray

from monai_triton.core.geometry import Affine, same_grid
from monai_triton.core.scan import Scan
from monai_triton_server.plan.plan import Plan

Labels = NDArray[Any]  # channels first
_TIE = 1e-3  # in voxels: above the rounding of an affine that a NIfTI file holds


def read_mask(file: Path, plan: Plan, scan: Scan, ours: Labels) -> Labels:
    """Read the makers' labels onto the scan's grid, by their affine, with no background channel.

    A voxel of the scan that lies midway between their voxels has several right labels. If the label
    in our mask, `ours`, is among those, the voxel gets it.
    """
    image: Any = nibabel.load(file)
    values = np.asarray(image.dataobj, np.float32)
    saved = _labels(np.moveaxis(values.reshape(*(*values.shape, 1)[:3], -1), -1, 0), plan)
    assert scan.affine is not None
    same = saved.shape[1:] == scan.shape and same_grid(image.affine, scan.affine, scan.shape)
    if same or plan.mask_shape:
        return saved
    grid = MetaTensor(torch.zeros(1, *scan.shape), affine=torch.tensor(scan.affine))
    theirs = MetaTensor(saved, affine=torch.tensor(image.affine))
    moved = ResampleToMatch(mode="nearest", padding_mode="zeros")(theirs, grid)
    labels = np.asarray(moved).astype(np.int32)
    if labels.shape == ours.shape:
        _settle_ties(labels, ours, saved, np.linalg.solve(image.affine, scan.affine))
    return labels


def _labels(values: NDArray[Any], plan: Plan) -> Labels:
    labels: Labels = np.rint(values).astype(np.int32)
    if len(labels) == plan.mask_channels + 1:
        return labels[1:]
    return labels.argmax(0)[None] if len(labels) > 1 == plan.mask_channels else labels


def _settle_ties(labels: Labels, ours: Labels, saved: Labels, to_saved: Affine) -> None:
    differing = np.argwhere(labels != ours)
    channel, our_labels = differing[:, 0], ours[tuple(differing.T)]
    places = nibabel.affines.apply_affine(to_saved, differing[:, 1:])
    for shift in itertools.product((-_TIE, _TIE), repeat=3):
        near = np.rint(places + shift).astype(int)
        within = near.clip(0, np.subtract(saved.shape[1:], 1))
        right = our_labels == saved[(channel, *within.T)] * (near == within).all(1)
        labels[tuple(differing[right].T)] = our_labels[right]
