"""nnU-Net's and TotalSegmentator's resampling, against SciPy and scikit-image."""

import numpy as np
import pytest
import torch
from nibabel.eulerangles import euler2mat
from scipy import ndimage
from skimage.transform import resize

from monai_triton_server.engine.geometry.prepare import prepare
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.label_resizing import ResizeWithLabels
from monai_triton_server.plan.ops.normalising import NormaliseChannels
from monai_triton_server.plan.ops.resizing import ResizeByCentres, ResizeByFaces, header_spacing_mm

VOXELS = np.random.default_rng(0).integers(-1000, 1000, (70, 23, 9)).astype(np.float64)


def prepared(op, spacing_mm, voxels=VOXELS):
    grid = Grid(voxels.shape, np.diag([*spacing_mm, 1]))
    return prepare([op], torch.from_numpy(voxels).float()[None], grid)


def resized(voxels, shape, order):
    return resize(voxels, shape, order, mode="edge", anti_aliasing=False)


def test_a_spline_goes_there_and_a_line_back():
    found = prepared(ResizeByFaces(spacing_mm=(0.7, 2, 1.1)), (1, 1.2, 2))
    expected = resized(VOXELS, (100, 14, 16), 3)
    assert np.allclose(found.image[0], expected, atol=0.02)
    back, _ = found.restore(found.image, nearest=False)
    assert np.allclose(back[0], resized(expected, VOXELS.shape, 1), atol=0.02)


def test_thick_slices_are_resized_one_by_one():
    voxels = VOXELS * np.arange(1, 10) / 9  # so that each has a range of its own
    found = prepared(ResizeByFaces(spacing_mm=(0.7, 2, 2.5)), (1, 1, 5), voxels)
    slices = np.stack([resized(voxels[..., k], (100, 12), 3) for k in range(9)], 2)
    assert np.allclose(found.image[0], slices.repeat(2, 2), atol=0.02)


def test_by_centres_the_fractions_are_dropped_and_labels_go_back_whole():
    voxels, spacing_mm = VOXELS.clip(-100, None), np.float32([0.8, 3, 2.5])  # with equal neighbours
    found = prepared(ResizeByCentres(spacing_mm=(1.5, 1.5, 1.5)), spacing_mm, voxels)
    expected = ndimage.zoom(voxels, spacing_mm.astype(float) / 1.5, order=1, mode="nearest")
    assert np.array_equal(found.image[0], expected.astype(int))
    labels = np.random.default_rng(1).integers(0, 118, expected.shape, np.uint8)
    back = ndimage.zoom(labels, np.divide(VOXELS.shape, labels.shape), order=0, mode="nearest")
    assert np.array_equal(found.restore_labels(torch.from_numpy(labels)[None])[0], back)
    untouched = prepared(ResizeByCentres(spacing_mm=(3, 3, 3)), (3, 3, 3), VOXELS / 8)
    assert np.array_equal(untouched.image[0], VOXELS / 8)


@pytest.mark.parametrize(
    ("voxels", "factor"),
    [
        (abs(VOXELS) / 1024, 1000),  # from 0 to 1
        (abs(VOXELS) / 256, 1000),
        (VOXELS / 512, 1000),  # as if z-scored
        (abs(VOXELS) / 2**19, 1000**2),  # an ADC map in mm²/s
        (abs(VOXELS) / 8, 1),  # an ordinary scan in floats
        (abs(VOXELS) // 100, 1),  # whole numbers already
        (np.full_like(VOXELS, 0.5), 1),
    ],
)
def test_by_centres_a_scan_of_fractions_keeps_them(voxels, factor):
    spacing_mm = np.float32([0.8, 3, 2.5])
    found = prepared(ResizeByCentres(spacing_mm=(1.5, 1.5, 1.5)), spacing_mm, voxels)
    zoomed = ndimage.zoom(voxels, spacing_mm.astype(float) / 1.5, order=1, mode="nearest")
    assert np.array_equal(found.image[0], np.float32((zoomed * factor).astype(int) / factor))


@pytest.mark.parametrize("angle", np.linspace(0.01, 0.7, 8))
def test_an_oblique_scan_has_its_headers_spacing(angle):
    affine = np.eye(4)
    affine[:3, :3] = (euler2mat(angle, 0.2, 0.1) * (0.8, 0.8, 2.4)).astype(np.float32)
    assert header_spacing_mm(Grid((2, 2, 2), affine)) == np.float32([0.8, 0.8, 2.4]).tolist()


def test_the_masked_z_score_counts_enclosed_zeros():
    voxels = np.pad(VOXELS, 2)
    voxels[10:20, 8:12, 5:7] = voxels[:, 15:17, 5:7] = 0  # a hole, and a tunnel
    body, expected = ndimage.binary_fill_holes(voxels != 0), voxels.copy()
    expected[body] = (voxels[body] - voxels[body].mean()) / voxels[body].std()
    found = prepared(NormaliseChannels(channels=("masked_z_score",)), (1, 1, 1), voxels)
    assert np.allclose(found.image[0], expected, atol=1e-5) and expected[15, 10, 5] != 0


def winners(labels, shape):
    """As batchgenerators resizes a segmentation: most weight, or else the nearest, or the lowest."""
    values = np.unique(labels)
    weights = np.stack([resized((labels == value).astype(float), shape, 1) for value in values])
    nearest = resized(labels.astype(float), shape, 0)
    own = np.take_along_axis(weights, np.searchsorted(values, nearest)[None], 0)[0]
    return np.where(own == weights.max(0), nearest, values[weights.argmax(0)])


@pytest.mark.parametrize("spacing_mm", [(2, 2, 2), (1.5, 0.75, 2), (0.7, 1, 1.3)])
def test_an_earlier_stages_labels_win_by_their_weight_even_where_they_tie(spacing_mm):
    labels = np.random.default_rng(2).integers(-1, 3, (24, 18, 12), np.int16)
    op, grid = ResizeWithLabels(spacing_mm=spacing_mm), Grid(labels.shape, np.eye(4))
    found = op.resized_labels(torch.from_numpy(labels), grid).numpy().T
    assert np.array_equal(found, winners(labels.T, found.shape))


def test_an_earlier_stages_labels_of_thick_slices_are_resized_one_by_one():
    labels = np.random.default_rng(2).integers(0, 4, (24, 18, 5), np.int16)
    op, grid = ResizeWithLabels(spacing_mm=(2, 0.75, 2)), Grid(labels.shape, np.diag([1, 1, 4, 1]))
    slices = np.stack([winners(plane, (24, 12)) for plane in labels.T])
    assert np.array_equal(op.resized_labels(torch.from_numpy(labels), grid), slices.repeat(2, 0).T)
