"""The clean-ups of a label map, beside TotalSegmentator's own functions and on shapes that are known."""

import importlib

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.nnunet import programs
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops import cleanup
from monai_triton_server.plan.ops.resizing import WholeNumbers
from tests.server.sources.oracles import require_oracles

BODY = [cleanup.KeepLargestPiece(value=1), cleanup.RemoveSmallPieces(value=2, up_to_mm3=50_000)]
RENUMBER = cleanup.RenumberVertebrae(lowest=24, least_mm3=100)
SPINE = [RENUMBER, cleanup.GrowLabels(radius_mm=3)]


@pytest.fixture
def theirs(monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)
    return importlib.import_module("totalsegmentator.postprocessing")


def cleaned(ops, labels, spacing_mm=(1.5, 1.5, 1.5)):
    """The labels lie in memory in another order, as they may after a turn."""
    grid, values = Grid(labels.shape, np.diag([*spacing_mm, 1])), torch.tensor(labels.T.copy())
    values = values.permute(2, 1, 0)
    for op in ops:
        values = op(values, grid)
    assert values.dtype == torch.uint8
    return values.numpy()


def blobs(values, share, seed=0):
    """About this share of a volume has labels, which meet inside its pieces."""
    noise = np.random.default_rng(seed).standard_normal((2, 30, 34, 38))
    where, which = ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 1.5))
    ranks = which.argsort(None).argsort().reshape(which.shape) * len(values) // which.size
    return np.uint8(np.take(values, ranks) * (where > np.quantile(where, 1 - share)))


def column(*values):
    """A body of 216 mm3 for each value from the bottom up. A pair is one body with two labels."""
    labels = np.zeros((6, 6, 6 * len(values)), np.uint8)
    for level, value in enumerate(values):
        labels[1:5, 1:5, 6 * level : 6 * level + 4] = np.repeat(value, 4 // np.size(value))
    return labels


def test_the_body_keeps_its_trunk_and_its_large_limbs(theirs):
    labels, names = blobs([1, 2], 0.4), {1: "trunk", 2: "limbs"}
    expected = theirs.keep_largest_blob_multilabel(labels.copy(), names, ["trunk"], quiet=True)
    theirs.remove_small_blobs_multilabel(
        expected, names, ["limbs"], [50_000 / 216, 1e10], quiet=True
    )
    assert np.array_equal(cleaned(BODY, labels, (6, 6, 6)), expected)
    assert all(0 < (expected == value).sum() < (labels == value).sum() for value in (1, 2))


def test_a_piece_of_just_the_limit_goes_and_the_first_of_two_largest_stays():
    labels = np.zeros((9, 10, 11), np.uint8)
    labels[0, :5, :10] = labels[2, :5, :10] = labels[2, 5, 0] = 2
    labels[5, 5, :3] = labels[6, 6, :3] = 1  # these share only an edge
    expected = labels.copy()
    expected[0] = expected[6] = 0
    assert np.array_equal(cleaned(BODY, labels, (10, 10, 10)), expected)


@pytest.mark.parametrize(
    ("found", "counted"),
    [
        ((24, (23, 22), 22, 20), (24, 23, 22, 21)),
        ((9, (12, 11), 10), (12, 11, 10)),  # from the lowest label, wherever that lies
        ((7, (3, 2), 2, 1), (4, 3, 2, 1)),  # from C1, since there is no L5
        ((24, (3, 2), 1), (24, 23, 22)),
        ((3, (3, 2), 2, 2), (3, 2, 1, 0)),
        ((24, 22, 22, 5), (24, 22, 22, 5)),  # no two labels touch
        (((5, 6),), (6,)),
    ],
)
def test_vertebrae_are_counted_by_their_height(found, counted):
    assert np.array_equal(cleaned([RENUMBER], column(*found)), column(*counted))


@pytest.mark.parametrize("values", [range(1, 25), range(1, 20), range(8, 15), [7]], ids=str)
def test_vertebrae_are_renumbered_and_grown_as_in_totalsegmentator(theirs, values):
    labels, names = blobs(list(values), 0.08), theirs.class_map["vertebrae_pp"]
    expected = theirs.postprocess_vertebrae_pp(labels.copy(), names, 100, 1.5**3, (1.5,) * 3)
    assert np.array_equal(cleaned(SPINE, labels), expected) and (expected != labels).mean() > 0.05


@pytest.mark.parametrize(
    "spacing_mm",
    [(1, 1, 1), (0.78125, 0.78125, 1.25), (0.8, 0.4, 2), (1.7, 0.6, 0.9), (0.7, 0.7, 5)],
)
def test_labels_grow_as_in_totalsegmentator_on_any_grid(theirs, spacing_mm):
    labels = blobs([3, 4, 200, 255], 0.05)
    expected = theirs.dilate_vertebrae_labels(labels, [3, 4, 200, 255], np.float32(spacing_mm), 2)
    assert np.array_equal(cleaned([cleanup.GrowLabels(radius_mm=2)], labels, spacing_mm), expected)


@pytest.mark.parametrize("shape", [(5, 6, 7), (1, 2, 1)])
def test_an_empty_mask_stays_empty_and_crumbs_go(shape):
    labels = np.zeros(shape, np.uint8)
    assert not cleaned([*BODY, *SPINE], labels).any()
    labels[0, :2, 0] = 3, 4
    assert not cleaned(SPINE, labels).any()
    assert cleaned(SPINE[1:], labels)[0, :2, 0].tolist() == [3, 4]


def test_fractions_are_dropped_towards_zero_unless_they_are_all_that_there_is():
    assert WholeNumbers()(torch.tensor([-100.9, 0.9, 100.9])).tolist() == [-100, 0, 100]
    small = WholeNumbers()(torch.tensor([0.1234, 0.9876]))
    assert small.tolist() == pytest.approx([0.123, 0.987])
