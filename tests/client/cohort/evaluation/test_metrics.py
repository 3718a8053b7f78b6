"""Our scores beside MONAI's, which reads the same files for itself."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.parts.scoring import monai_scores
from monai_triton import evaluate, segment_cohort
from monai_triton.cohort.evaluation.metrics import compare
from monai_triton.formats.drawn.regions import DrawnRegion, regions_by_value
from tests.support.study import save_labels

TURNED = nibabel.eulerangles.euler2mat(0.3, 0.2, 0.1)


def blob(seed, shape=(40, 34, 22)):
    """Several parts, with holes, that touch the edges."""
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3) > 0.02


def scored_both_ways(client, top, mask, reference, affine, tolerance_mm):
    """`bright` gives back the mask of a scan that is bright just there."""
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.int16) * 100, affine), top / "a.nii")
    list(segment_cohort(client, top / "a.nii", out=top / "out", keep_largest=False))
    file = save_labels(reference, top / "labels/a.nii.gz", affine)
    (row,) = evaluate(top / "out", reference=file, tolerance_mm=tolerance_mm)
    dice, hd95_mm, surface_dice = monai_scores(top / "out/a_mask.nii.gz", file, tolerance_mm)
    assert 0 < dice < 1 and 0 < surface_dice < 1
    assert row["dice"] == pytest.approx(dice, abs=1e-5)
    assert row["hd95_mm"] == pytest.approx(hd95_mm, abs=1e-3)
    assert row["surface_dice"] == pytest.approx(surface_dice, abs=1e-5)
    voxel_ml = np.prod(nibabel.affines.voxel_sizes(affine)) / 1000
    assert row["volume_error_ml"] == pytest.approx(
        (mask.sum() - reference.sum()) * voxel_ml, abs=1e-3
    )


@pytest.mark.parametrize(
    ("spacing_mm", "turn", "tolerance_mm"),
    [
        ((0.7, 1.3, 5), np.eye(3), 2),
        ((0.8, 0.8, 2.5), np.eye(3), 1.6),  # many distances equal the tolerance
        ((3, 1, 2), TURNED, 2),
        ((-1, 4, 0.6), np.eye(3)[[2, 0, 1]], 0),
    ],
)
@pytest.mark.parametrize("alike", [True, False])
def test_synthetic_masks(bright_client, tmp_path, spacing_mm, turn, tolerance_mm, alike):
    affine = nibabel.affines.from_matvec(turn @ np.diag(spacing_mm), (10, -20, 30))
    reference = np.roll(blob(0), (2, -1, 1), (0, 1, 2)) if alike else blob(1)
    scored_both_ways(bright_client, tmp_path, blob(0), reference, affine, tolerance_mm)


@pytest.mark.parametrize("name", ["abdomen_3mm_spleen", "abdomen_slab_spleen"])
def test_real_masks(bright_client, data, tmp_path, name):
    image = nibabel.load(data / f"data/scans/{name}.nii.gz")
    reference = np.asarray(image.dataobj) > 0
    mask = ndimage.binary_opening(np.roll(reference, (2, 1), (0, 2)), iterations=2)
    mask[5:9, 5:9, 2:4] = True  # a far speck
    affine = image.affine * (1, 0.8, 1.5, 1)
    scored_both_ways(bright_client, tmp_path, mask, reference, affine, 3)


def test_a_2d_image_has_an_outline_and_not_two_faces():
    square, larger = np.zeros((2, 30, 30, 1), bool)
    square[10:20, 10:20], larger[7:23, 7:23] = True, True
    agreement = compare(DrawnRegion.of(square), DrawnRegion.of(larger), square.shape, np.eye(4), 2)
    assert agreement.surface_dice == 0 and 3 <= agreement.hd95_mm <= 3 * 2**0.5


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, :, ::-1]])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_regions_hold_each_values_voxels_in_any_memory_order(view, axes):
    voxels = np.pad(blob(2) * 300 + blob(3) * 2, 3).astype(np.uint16).transpose(axes)[view]
    regions, whole = regions_by_value(voxels), tuple(slice(0, n) for n in voxels.shape)
    assert list(regions) == [2, 300, 302]
    assert all(np.array_equal(r.within(whole), voxels == value) for value, r in regions.items())
