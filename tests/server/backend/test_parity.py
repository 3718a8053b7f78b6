"""The served mask is stock MONAI's mask, wherever the scan lies in space."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from benchmarks.serve import Serve
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from tests.support import DEMO_BUNDLE, codes, dice, left_flank
from tests.support.stock import stock_mask

PARITY = 0.9995


@pytest.fixture(scope="module")
def standin(data, tmp_path_factory):
    """A client of the published spleen bundle, with test weights of its full size."""
    folder, options = (
        tmp_path_factory.mktemp("standin"),
        AddOptions("spleen_seg", keep_largest=True, check=False),
    )
    add(f"{data}/bundles/spleen_standin", folder / "models", options, print)
    with Serve(folder / "models", folder / "log") as server, Client(server.grpc_url) as client:
        yield client


def test_phantom_agrees_with_stock_monai_and_with_its_truth(client):
    phantom = make_phantom()
    result = client.segment(phantom.voxels, affine=phantom.affine, keep_largest=False)
    assert (
        dice(result.mask, stock_mask(DEMO_BUNDLE, phantom.voxels[None], phantom.affine)[0])
        >= PARITY
    )
    assert dice(result.mask, phantom.spleen) > 0.97


def test_the_phantom_shows_a_mirrored_scan_up(client):
    phantom = make_phantom()
    mirrored = client.segment(phantom.voxels[::-1], affine=phantom.affine)
    assert dice(mirrored.mask[::-1], phantom.spleen) < 0.3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dicom/abdomen_512x512x109", marks=pytest.mark.slow),
        pytest.param("scans/abdomen_3mm.nii.gz", marks=pytest.mark.ci),
    ],
)
def test_real_scan_agrees_with_stock_monai(standin, data, tmp_path, name):
    source = file = data / "data" / name
    if source.is_dir():  # stock MONAI's side reads it with another library than ours
        file = tmp_path / "scan.nii"
        sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(source)), file)
    image = nibabel.load(file)
    expected = stock_mask(data / "bundles/spleen_standin", image.get_fdata()[None], image.affine)
    result = standin.segment(source, keep_largest=False)
    print(f"Dice {dice(result.mask, expected[0]):.6f}")
    assert dice(result.mask, expected[0]) >= PARITY
    assert np.allclose(result.affine, image.affine, atol=1e-3)
    spine_mm = nibabel.affines.apply_affine(
        image.affine, np.argwhere(image.get_fdata() > 300).mean(0)
    )
    assert result.report["labels"][0]["centroid_mm"][0] < spine_mm[0] - 40, "on the patient's left"


@pytest.mark.ci
def test_all_48_axis_orders_give_one_mask_in_world_space(client, flank):
    image = nibabel.Nifti1Image(flank.voxels, flank.affine)
    expected = client.segment(image)
    assert dice(expected.mask, flank.spleen) > 0.95
    for axes, flips in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        turned = image.as_reoriented(np.array([axes, flips]).T)
        # Contiguous, or the client would send the same bytes for all six permutations.
        result = client.segment(np.ascontiguousarray(turned.dataobj), affine=turned.affine)
        back = nibabel.as_closest_canonical(nibabel.Nifti1Image(result.mask, result.affine))
        assert np.array_equal(back.dataobj, expected.mask), (axes, flips)
        centroids = [r.report["labels"][0]["centroid_mm"] for r in (result, expected)]
        assert np.allclose(*centroids, atol=0.01)


def tilted(shape, degrees, shear):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    turn[1, 2] += shear
    affine = turn @ centred_affine(shape, (2.1, 2.4, 3.3))
    affine[:3, 3] += (-85, -28, 20)
    return affine.astype(np.float32).astype(float)  # as a header stores it


@pytest.mark.parametrize(
    ("degrees", "shear"),
    [((8, -5, 12), 0), ((0, 0, 0), 0.02), ((4, 3, -9), 1e-4), ((0, 0, 0), 0.25)],
)
def test_oblique_and_sheared_scans_agree_with_stock_monai(client, degrees, shear):
    phantom = make_phantom(3, (80, 66, 44), tilted((80, 66, 44), degrees, shear))
    result = client.segment(phantom.voxels, affine=phantom.affine, keep_largest=False)
    assert (
        dice(result.mask, stock_mask(DEMO_BUNDLE, phantom.voxels[None], phantom.affine)[0])
        >= PARITY
    )
    assert dice(result.mask, phantom.spleen) > 0.9


@pytest.mark.parametrize(
    ("shape", "spacing_mm"),
    [
        ((61, 57, 23), (2.0, 2.0, 3.0)),
        ((120, 96, 9), (1.2, 1.3, 5.0)),
        ((96, 96, 96), (1.5, 1.5, 2.0)),
    ],
    ids=["smaller than a window", "thin slab", "already on the network's grid"],
)
def test_small_scans_agree_with_stock_monai(client, shape, spacing_mm):
    phantom = left_flank(2, shape, spacing_mm)
    result = client.segment(phantom.voxels, affine=phantom.affine, keep_largest=False)
    assert (
        dice(result.mask, stock_mask(DEMO_BUNDLE, phantom.voxels[None], phantom.affine)[0])
        >= PARITY
    )


@pytest.mark.parametrize(
    ("scale", "centre_z"),
    [(0.5, 0), (1.0, 0), (1.6, 0), (1.0, -70)],
    ids=["tiny", "usual", "huge", "cut"],
)
@pytest.mark.slow
def test_fast_mode_is_as_near_the_truth_as_exact_mode(client, scale, centre_z):
    shape = (180, 140, 60)
    phantom = make_phantom(5, shape, centred_affine(shape, (2, 2.1, 4), (0, 0, centre_z)), scale)
    exact, fast = (
        client.segment(phantom.voxels, affine=phantom.affine, mode=m) for m in ("exact", "fast")
    )
    ran = "focused" if scale < 1 else "fast"  # one pass is not trusted with so small an organ
    assert (exact.report["mode"], fast.report["mode"]) == ("exact", ran)
    assert (fast.report["windows"]["run"] == 1) == (ran == "fast")
    assert fast.report["windows"]["run"] < exact.report["windows"]["run"]
    assert dice(fast.mask, phantom.spleen) > dice(exact.mask, phantom.spleen) - 0.01


def test_focused_mode_gives_exact_modes_mask_from_fewer_windows(client):
    shape = (180, 140, 60)
    phantom = make_phantom(5, shape, centred_affine(shape, (2, 2.1, 4)))
    exact, focused = (
        client.segment(phantom.voxels, affine=phantom.affine, mode=m) for m in ("exact", "focused")
    )
    windows = focused.report["windows"]
    assert exact.mask.any() and np.array_equal(exact.mask, focused.mask)
    assert windows["run"] + windows["skipped"] == sum(exact.report["windows"].values())
    assert (focused.report["mode"], windows["scout"]) == ("focused", 1)
    assert windows["run"] <= exact.report["windows"]["run"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["dicom/abdomen_512x512x109", "scans/abdomen_3mm.nii.gz", "dicom/abdomen_slab_jpeg2000"]
)
def test_focused_mode_on_real_scans(standin, data, name):
    exact, focused = (
        standin.segment(data / "data" / name, mode=mode, keep_largest=True)
        for mode in ("exact", "focused")
    )
    assert dice(exact.mask, focused.mask) >= 0.9995


@pytest.mark.slow
def test_fast_mode_on_real_scans(standin, data):
    def both(name):
        return [standin.segment(data / "data" / name, mode=m) for m in ("exact", "fast")]

    exact, fast = both("dicom/abdomen_512x512x109")
    assert fast.report["mode"] == "fast"
    assert dice(exact.mask, fast.mask) >= 0.97
    exact, fast = both("scans/abdomen_3mm.nii.gz")
    label = nibabel.load(data / "data/scans/abdomen_3mm_spleen.nii.gz").dataobj
    assert dice(fast.mask, label) >= dice(exact.mask, label) - 0.005
    exact, fast = both("dicom/abdomen_slab_jpeg2000")
    assert "fast_fallback" in codes(fast.report)
    assert np.array_equal(exact.mask, fast.mask)
