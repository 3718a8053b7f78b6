"""Scans that cannot give a right result, beside those that can, on the real server."""

import os
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage
from PIL import Image

from monai_triton import ScanError
from monai_triton.core.findings import REFUSED
from monai_triton.finding.reading import read_scan
from tests.support import ROOT, codes, dice, run, save_nifti
from tests.support.dicom import posed, write_series


def nifti(voxels, affine, folder, **fields):
    image = nibabel.Nifti1Image(voxels, affine)
    image.set_qform(affine, "scanner")
    for name, value in fields.items():
        image.header[name] = value
    nibabel.Nifti1Image(voxels, None, image.header).to_filename(folder / "ct.nii")
    return folder / "ct.nii"


def dicom(voxels, affine, folder, **options):
    write_series(voxels, affine, folder, **options)
    return folder


def with_blank_slices(voxels, affine, folder):
    for file in write_series(voxels, affine, folder)[15:22]:
        size = voxels[..., 0].nbytes
        file.write_bytes(file.read_bytes()[:-size] + bytes(size))
    return folder


def alternating(voxels):
    return np.where(np.arange(voxels.shape[2]) % 2, voxels, voxels[::-1])


DOUBTFUL = {
    "alternating_slices": lambda v, a, f: dicom(alternating(v), a, f),
    "assumed_geometry": lambda v, a, f: v,
    "assumed_spacing": lambda v, a, f: nifti(v, np.eye(4), f),
    "blank_slices": with_blank_slices,
    "implausible_spacing": lambda v, a, f: nifti(v, a @ np.diag([0.03, 0.03, 0.03, 1]), f),
    "inverted_greys,not_hounsfield": lambda v, a, f: dicom(
        1000 - v, a, f, PhotometricInterpretation="MONOCHROME1"
    ),
    "no_orientation": lambda v, a, f: nifti(v, a, f, sform_code=0, qform_code=0),
    "not_hounsfield": lambda v, a, f: nifti(v - 1024, a, f),
    "orientation_conflict": lambda v, a, f: nifti(v, a, f, srow_x=-a[0]),
    "spacing_conflict": lambda v, a, f: nifti(v, a, f, srow_z=a[2] * 0.6),
    "wrong_modality": lambda v, a, f: dicom(v, a, f, Modality="MR"),
}


@pytest.mark.parametrize("accept", DOUBTFUL)
def test_a_doubtful_scan_is_refused_until_its_own_code_is_accepted(client, flank, tmp_path, accept):
    scan, own = DOUBTFUL[accept](flank.voxels, flank.affine, tmp_path), accept.split(",")
    for others in ((), set(REFUSED) - {own[0]}):
        with pytest.raises(ScanError, match=f"--accept {own[0]}$") as refusal:
            client.segment(scan, accept=others)
        assert refusal.value.code == own[0] and refusal.value.accept == (own[0],)
        assert "--accept" not in refusal.value.reason
    report = client.segment(scan, accept=[accept]).report
    assert report["accepted"] == own and codes(report) >= set(own)


def test_a_clipped_ct_gives_its_mask_and_accepts_nothing(client, flank):
    result = client.segment(flank.voxels.clip(-125, 275), affine=flank.affine, accept=REFUSED)
    assert dice(result.mask, flank.spleen) > 0.95
    assert codes(result.report) == {"demo_weights"} and "accepted" not in result.report


def test_a_mistyped_code_is_named(client, flank):
    with pytest.raises(ValueError, match="did you mean not_hounsfield"):
        client.segment(flank.voxels, affine=flank.affine, accept="not-hounsfield")


@pytest.mark.parametrize("pose", ["supine", "sagittal", "prone"])
def test_an_image_in_memory_gives_the_mask_of_its_file(client, tmp_path, pose):
    phantom = posed(pose)
    file = save_nifti(phantom, tmp_path / "ct.nii")
    in_lps = LoadImage()(file)
    in_lps.affine = torch.tensor(np.diag([-1.0, -1, 1, 1])) @ in_lps.affine
    in_lps.meta["space"] = "LPS"
    expected = client.segment(file, model="bright")
    assert dice(expected.mask, phantom.spleen) > 0.9
    for image in (sitk.ReadImage(file), LoadImage()(file), in_lps):
        result = client.segment(image, model="bright")
        assert np.array_equal(result.mask, expected.mask) and not result.report["warnings"]
        assert np.allclose(result.affine, phantom.affine, atol=1e-4)


@pytest.mark.parametrize("vector", [True, False])
def test_a_simpleitk_image_may_have_channels(flank, tmp_path, vector):
    first = sitk.ReadImage(save_nifti(flank, tmp_path / "ct.nii"))
    scan = read_scan((sitk.Compose if vector else sitk.JoinSeries)([first, first + 1]))
    assert np.array_equal(scan.voxels, [flank.voxels, flank.voxels + 1])
    assert np.allclose(scan.affine, flank.affine)


def test_an_image_that_has_lost_its_geometry_is_doubted_like_its_file(flank, tmp_path):
    unoriented = nifti(flank.voxels, flank.affine, tmp_path, sform_code=0, qform_code=0)
    for image, code in [
        (sitk.GetImageFromArray(flank.voxels.T), "assumed_spacing"),
        (MetaTensor(flank.voxels), "assumed_spacing"),
        (sitk.ReadImage(unoriented), "no_orientation"),
        (nibabel.AnalyzeImage(flank.voxels, flank.affine), "no_orientation"),
    ]:
        assert [warning["code"] for warning in read_scan(image).warnings] == [code]


def test_another_librarys_object_needs_an_affine(flank):
    class Volume:
        affine = np.diag([2.0, 2, 2, 1])  # in a space that we do not know

        def __array__(self, *_, **__):
            return flank.voxels

    for image in (Volume(), Image.new("L", (9, 8))):
        with pytest.raises(ScanError, match="would be lost"):
            read_scan(image)
    assert np.array_equal(read_scan(Volume(), affine=flank.affine).affine, flank.affine)
    with pytest.raises(ValueError, match="has its own"):
        read_scan(sitk.Image(4, 5, 6, sitk.sitkInt16), affine=flank.affine)


_WITH_ITK = """
import sys, itk, numpy as np
from monai_triton.finding.reading import read_scan

voxels = np.arange(4 * 5 * 6, dtype=np.int16).reshape(6, 5, 4)
image = itk.image_from_array(voxels)
image.SetSpacing((0.5, 2, 3)), image.SetOrigin((7, -8, 9))
image.SetDirection(itk.matrix_from_array(np.array([[0.0, 0, -1], [1, 0, 0], [0, -1, 0]])))
region = image.GetLargestPossibleRegion()
region.SetIndex((10, 20, 30))
image.SetRegions(region)
scan = read_scan(image)
assert scan.voxels[1, 2, 3] == image.GetPixel((11, 22, 33)) and not scan.warnings
lps = np.array(image.TransformIndexToPhysicalPoint((11, 22, 33)))
assert np.allclose((scan.affine @ (1, 2, 3, 1))[:3], lps * (-1, -1, 1))
assert read_scan(itk.array_view_from_image(image), affine=scan.affine).shape == (6, 5, 4)
image["qform_code"] = image["sform_code"] = "0"
assert read_scan(image).warnings[0]["code"] == "no_orientation"
"""


@pytest.mark.slow
def test_an_itk_image_has_each_voxel_where_itk_says():
    if not Path(folder := ROOT / "build/itk").exists():
        pytest.skip("only `make test-full` installs ITK")
    run(sys.executable, "-c", _WITH_ITK, env=os.environ | {"PYTHONPATH": str(folder)})
