"""The numbers, against SimpleITK from file to file, and against shapes of known size."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx
from scipy import ndimage
from scipy.spatial.distance import pdist

import monai_triton
from tests.client.cohort.measuring.bodies import (
    LESION_VOXELS,
    NAMES,
    OBLIQUE,
    STRAIGHT,
    body,
    save,
)
from tests.support.study import read_table

PIXEL_CM2, VOXEL_ML = 0.0088, 0.0022
L3 = "_at_vertebrae_L3"
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def shapes_by_itk(image):
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.ComputeFeretDiameterOn()
    shapes.Execute(image)
    return shapes


@pytest.mark.parametrize("affine", [STRAIGHT, OBLIQUE], ids=["anisotropic", "oblique"])
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_the_measures_are_simpleitks(measured, tmp_path, affine, dtype):
    ct, labels = body()
    ct = ct if dtype == np.int16 else ct * dtype(1.013)
    rows = measured(ct, labels, affine, hu=(-29, 150), slices=True, parts=True)
    scan, mask = (sitk.ReadImage(tmp_path / name) for name in ("ct.nii", "labels.nii"))
    theirs = sitk.LabelStatisticsImageFilter()
    theirs.Execute(scan, mask)
    shapes, within = map(shapes_by_itk, (mask, mask * sitk.BinaryThreshold(scan, -29, 150)))
    for value in (1, 2, 3):
        row, count = rows[NAMES[value]], theirs.GetCount(value)
        expected = {
            "voxels": count,
            "mean_intensity": theirs.GetMean(value),
            "sd_intensity": theirs.GetSigma(value) * np.sqrt(1 - 1 / count),  # theirs: of a sample
            "min_intensity": theirs.GetMinimum(value),
            "max_intensity": theirs.GetMaximum(value),
            "volume_ml": shapes.GetPhysicalSize(value) / 1000,
            "volume_ml_hu_-29_to_150": within.GetPhysicalSize(value) / 1000,
        }
        # SimpleITK's median comes from a histogram's bins.
        values = sitk.GetArrayFromImage(scan)[sitk.GetArrayFromImage(mask) == value].astype(float)
        expected |= {f"p{p}_intensity": np.percentile(values, p) for p in (5, 25, 75, 95)}
        expected["median_intensity"] = np.median(values)
        assert {name: row[name] for name in expected} == approx(expected, rel=1e-6)

    planes = [shapes_by_itk(mask[:, :, z]) for z in range(mask.GetDepth())]
    for value in (1, 2):
        longest = max(p.GetFeretDiameter(value) for p in planes if p.HasLabel(value))
        assert rows[NAMES[value]]["longest_axial_diameter_mm"] == approx(longest, abs=1e-3)
    areas = read_table(tmp_path / "m/measures_slices.csv")
    assert {
        (int(r["slice"]), int(r["label_value"])): float(r["area_cm2"]) for r in areas
    } == approx(
        {(z, v): p.GetPhysicalSize(v) / 100 for z, p in enumerate(planes) for v in p.GetLabels()}
    )

    separate = sitk.RelabelComponent(sitk.ConnectedComponent(mask == 3, True))
    lesions = sitk.LabelIntensityStatisticsImageFilter()
    lesions.Execute(separate, scan)
    parts = [r for r in read_table(tmp_path / "m/measures_parts.csv") if r["label"] == "lesion"]
    assert [int(part["voxels"]) for part in parts] == LESION_VOXELS
    assert rows["lesion"]["parts"] == lesions.GetNumberOfLabels() == 3
    for part in parts:
        number, place = int(part["part"]), [float(part[f"centroid_{a}_mm"]) for a in "ras"]
        assert place == approx(np.multiply(lesions.GetCentroid(number), (-1, -1, 1)), abs=1e-3)
        assert float(part["mean_intensity"]) == approx(lesions.GetMean(number))
        assert float(part["volume_ml"]) == approx(lesions.GetPhysicalSize(number) / 1000)


@pytest.mark.parametrize("affine", [STRAIGHT, OBLIQUE], ids=["anisotropic", "oblique"])
def test_a_ball_has_its_known_volume_diameter_and_area(measured, affine):
    shape, radius_mm = (80, 60, 31), 25
    places = (np.moveaxis(np.indices(shape), 0, -1) - (39.3, 29.6, 15)) @ affine[:3, :3].T
    ball = (np.linalg.norm(places, axis=-1) <= radius_mm).astype(np.uint8)
    row = measured(ball * np.int16(50), ball, affine, {1: "ball"}, levels="ball")["ball"]
    assert row["volume_ml"] == approx(4 / 3 * np.pi * radius_mm**3 / 1000, rel=0.005)
    assert 49.6 < row["longest_axial_diameter_mm"] <= 50
    assert row["area_cm2_at_ball"] == approx(np.pi * radius_mm**2 / 100, rel=0.005)
    assert row["slice_tilt_deg"] == (0 if affine is STRAIGHT else 16.6)


@pytest.mark.parametrize("seed", range(3))
def test_ragged_parts_on_a_sheared_grid_equal_a_search_of_all_pairs(measured, tmp_path, seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(30, 26, 7)), seed / 2)
    labels, affine = (noise > np.quantile(noise, 0.9)).astype(np.uint8), OBLIQUE.copy()
    affine[:3, 1] += 0.3 * affine[:3, 0]
    row = measured(labels * np.int16(9), labels, affine, parts=True)["muscle"]
    numbers, count = ndimage.label(labels, np.ones((3, 3, 3)))
    expected = []
    for number in range(1, count + 1):
        at = np.argwhere(numbers == number)
        apart = (pdist(at[at[:, 2] == z] @ affine[:3, :3].T).max(initial=0) for z in range(7))
        expected.append((len(at), max(apart)))
    parts = read_table(tmp_path / "m/measures_parts.csv")
    found = [(int(p["voxels"]), float(p["longest_axial_diameter_mm"])) for p in parts]
    assert count > 3 and np.array(sorted(found)) == approx(np.array(sorted(expected)), abs=1e-3)
    assert row["longest_axial_diameter_mm"] == max(mm for _, mm in found)


def test_no_measure_depends_on_the_order_of_the_voxels(measured, tmp_path):
    ct, labels = body()
    labels[30:37, 6:12, 12] = 2  # so that its middle lies between two slices
    options, seen = {"hu": "0:", "levels": "vertebrae_L3", "parts": True, "slices": True}, []
    for axes, signs in zip(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3), strict=False
    ):
        turn = np.column_stack([axes, signs])
        scan, mask = (nibabel.Nifti1Image(v, OBLIQUE).as_reoriented(turn) for v in (ct, labels))
        rows = measured(np.asarray(scan.dataobj), np.asarray(mask.dataobj), scan.affine, **options)
        assert rows["muscle"][f"slice{L3}"] == (10 if signs[2] > 0 else 9)
        details = [read_table(tmp_path / f"m/measures_{kind}.csv") for kind in ("parts", "slices")]
        details[1].sort(key=lambda row: (row["label"], float(row["slice_s_mm"])))
        cells = [
            cell
            for row in (*rows.values(), *details[0], *details[1])
            for name, cell in row.items()
            if name not in ("slice", f"slice{L3}")
        ]
        seen.append([float(c) if str(c).lstrip("-")[:1].isdigit() else c for c in cells])
    assert all(cells == approx(seen[0], abs=2e-3) for cells in seen)


def test_body_composition_at_a_level(measured):
    ct, labels = body()
    rows = measured(ct, labels, hu=[(-29, 150), ":-30"], levels="Vertebrae L3", labels="muscle,3")
    muscle, level = ct[:, :, 9][labels[:, :, 9] == 1], "_at_Vertebrae_L3"
    lean = muscle[(muscle >= -29) & (muscle <= 150)]
    expected = {
        "slice": 9,
        "area_cm2": len(muscle) * PIXEL_CM2,
        "mean_intensity": muscle.mean(),
        "area_cm2_hu_-29_to_150": len(lean) * PIXEL_CM2,
        "mean_intensity_hu_-29_to_150": lean.mean(),
        "area_cm2_hu_up_to_-30": (muscle <= -30).sum() * PIXEL_CM2,
    }
    assert {name: rows["muscle"][name + level] for name in expected} == approx(expected)
    assert list(rows) == ["muscle", "lesion"]
    assert (rows["lesion"][f"area_cm2{level}"], rows["lesion"][f"mean_intensity{level}"]) == (
        0,
        None,
    )


@pytest.mark.parametrize("code", ["level_absent", "level_cut", "level_split"])
def test_a_level_that_cannot_be_placed_gives_no_area(measured, code):
    ct, labels = body()
    if code != "level_cut":
        labels[labels == 2] = 0
    if code != "level_absent":
        labels[30:37, 6:12, np.s_[:8] if code == "level_cut" else [2, 16]] = 2
    with pytest.warns(UserWarning, match="ct: a level's label"):
        row = measured(ct, labels, levels="vertebrae_L3")["muscle"]
    assert row["warnings"] == code and row["voxels"]
    assert {cell for name, cell in row.items() if name.endswith(L3)} == {None}


def test_an_empty_label_has_no_volume_and_no_other_measure(measured):
    row = measured(*body(), hu="0:", parts=True)["absent"]
    numbers = {name: cell for name, cell in row.items() if type(cell) in (int, float)}
    zeros = dict.fromkeys(("voxels", "volume_ml", "volume_ml_hu_from_0", "parts"), 0)
    assert numbers == zeros | {"label_value": 4, "slice_tilt_deg": 0, "format_version": 1}


def test_voxels_without_a_value_count_only_in_the_shapes(measured):
    ct, labels = body()
    ct = ct.astype(np.float32)
    ct[10:14], ct[15], ct[labels == 2] = np.nan, np.inf, np.nan
    with pytest.warns(UserWarning, match="NaN or infinite"):
        rows = measured(ct, labels, hu="0:", levels="vertebrae_L3")
    known, row = (labels == 1) & np.isfinite(ct), rows["muscle"]
    assert (row["voxels"], row["warnings"]) == ((labels == 1).sum(), "not_finite")
    assert row["max_intensity"] == ct[known].max()
    assert row["volume_ml_hu_from_0"] == approx((ct[known] >= 0).sum() * VOXEL_ML)
    assert row[f"mean_intensity{L3}"] == approx(ct[:, :, 9][known[:, :, 9]].mean())
    for name in ("median_intensity", "volume_ml_hu_from_0", f"area_cm2_hu_from_0{L3}"):
        assert rows["vertebrae_L3"][name] is None


def test_a_scaled_file_gives_its_true_values_however_small(tmp_path):
    ct, labels = body()
    image = nibabel.Nifti1Image(ct, STRAIGHT)
    image.header.set_slope_inter(1e-6, 1e-3)
    nibabel.save(image, scan := tmp_path / "adc.nii")
    mask = save(labels, tmp_path / "labels.nii")
    row, *_ = monai_triton.measure(scans=scan, masks=mask, out=tmp_path / "m", percentiles=2.5)
    values = ct[labels == 1] * 1e-6 + 1e-3
    assert (row["label"], row["sd_intensity"]) == ("label 1", approx(values.std(), rel=1e-5))
    assert row["p2.5_intensity"] == approx(np.percentile(values, 2.5), rel=1e-6)


def test_each_channel_has_its_own_intensities(measured):
    ct, labels = body()
    row = measured(np.stack([ct, other := body(1)[0] * 2], -1), labels)["muscle"]
    assert row["median_intensity"] == np.median(ct[labels == 1])
    assert row["sd_intensity_channel_2"] == approx(other[labels == 1].std())


@pytest.mark.parametrize("change", [np.abs, lambda ct: ct / 300, lambda ct: ct + 1024])
def test_ranges_stay_empty_where_the_values_are_not_hounsfield_units(measured, change):
    ct, labels = body()
    with pytest.warns(UserWarning, match="--accept not_hounsfield"):
        row = measured(ct := change(ct), labels, hu="0:")["muscle"]
    assert (row["volume_ml_hu_from_0"], row["warnings"]) == (None, "not_hounsfield")
    row = measured(ct, labels, hu="0:", accept="not_hounsfield")["muscle"]
    assert row["volume_ml_hu_from_0"] == approx((ct[labels == 1] >= 0).sum() * VOXEL_ML)


def test_one_axial_slice_has_areas_and_a_coronal_one_or_a_picture_has_none(measured):
    ct, labels = body()
    axial = measured(ct[:, :, 9:10], labels[:, :, 9:10], levels="vertebrae_L3")["vertebrae_L3"]
    assert axial[f"area_cm2{L3}"] == approx(42 * PIXEL_CM2)
    assert measured(ct[:, 9:10], labels[:, 9:10])["muscle"]["longest_axial_diameter_mm"] is None
    picture = measured(ct[:, :, 9], labels[:, :, 9], np.eye(4))["vertebrae_L3"]
    assert (picture["voxels"], picture["volume_ml"]) == (42, None)
    assert picture["longest_axial_diameter_mm"] is None and picture["sd_intensity"]


def test_a_mask_may_have_channels_that_overlap_or_a_channel_of_background(measured):
    ct, labels = body()
    for layers in ([labels > 0, labels == 2], [labels == 0, labels == 1, labels > 1]):
        rows = measured(ct, np.stack(layers, -1).astype(np.uint8), names=None)
        found = {name: row["median_intensity"] for name, row in rows.items()}
        assert found == {f"label {n}": np.median(ct[layers[n - 3]]) for n in (1, 2)}
