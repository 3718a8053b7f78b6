"""Scans for the models of conftest.py, and what each model must make of them."""

import nibabel
import numpy as np

from tests.support.cohort import rows
from tests.support.thresholds import body

NEAR = np.s_[:24]  # holds the organ with its spot, and not the far spot


def scan(seed, organ=True):
    """Each seed has its own volume of the organ."""
    phantom = body(organ)
    phantom.voxels[18 : 18 + seed * organ, 12:20, 8:14] = 100
    return phantom


def rough(seed):
    return np.digitize(scan(seed).voxels, [50, 200])


def spots(seed):
    mask = np.zeros_like(rough(seed))
    mask[NEAR] = rough(seed)[NEAR] == 2
    return mask


def voxels_of(file):
    """In the scan's own order, in which a DICOM scan's mask is not stored."""
    image, want = nibabel.load(file), nibabel.io_orientation(body().affine)
    turn = nibabel.orientations.ornt_transform(nibabel.io_orientation(image.affine), want)
    return np.asarray(image.as_reoriented(turn).dataobj)


def cells(out, column):
    """By case, model and label."""
    return {(row["case"], row["model"], row["label"]): row[column] for row in rows(out)}
