"""2-D images, read as volumes one voxel deep."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from monai.transforms import LoadImage
from PIL import Image

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton.finding.reading import read_scan
from tests.support.cohort import AFFINE
from tests.support.dicom import write_series

FLAT = Limits(min_depth=1)
PIXELS = np.random.default_rng(0).integers(0, 255, (12, 10, 3), np.uint8)  # row, column, colour


def refused_by_other_models(path):
    with pytest.raises(ScanError) as refusal:
        read_scan(path)
    return refusal.value.code in ("not_a_volume", "not_an_image")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["colour", "grey"])
def test_a_picture_is_read_as_monai_reads_it(tmp_path, name, pixels):
    Image.fromarray(pixels).save(file := tmp_path / name)
    stock = LoadImage(reader="PILReader", ensure_channel_first=True)(file)
    scan = read_scan(file, limits=FLAT)
    assert np.array_equal(scan.voxels.reshape(-1, 10, 12), stock.numpy())
    assert np.array_equal(scan.affine, stock.affine) and refused_by_other_models(file)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_palette_and_an_opaque_alpha_give_three_colours(tmp_path, mode):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_scan(tmp_path, limits=FLAT).voxels[..., 0].T, image.convert("RGB"))


def test_a_truncated_picture_is_unreadable(tmp_path):
    Image.fromarray(PIXELS).save(file := tmp_path / "a.png")
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ScanError, match="truncated"):
        read_scan(file, limits=FLAT)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_a_2d_volume_file_lies_where_itk_puts_it(tmp_path, name):
    image = sitk.GetImageFromArray(PIXELS[..., 0])
    image.SetSpacing((0.5, 2)), image.SetOrigin((3, -4)), image.SetDirection((0, 1, -1, 0))
    sitk.WriteImage(image, file := tmp_path / name)
    scan = read_scan(file, limits=FLAT)
    assert scan.flat and np.array_equal(scan.voxels, PIXELS[..., :1].transpose(1, 0, 2))
    lps = image.TransformIndexToPhysicalPoint((7, 5))
    assert np.allclose(nibabel.affines.apply_affine(scan.affine, (7, 5, 0))[:2], -np.array(lps))
    assert not scan.warnings and not scan.picture
    assert refused_by_other_models(file)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_a_2d_file_with_no_pixel_size_is_a_picture(tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(PIXELS[..., 0]), file := tmp_path / name)
    scan = read_scan(file, limits=FLAT)
    assert scan.picture and not scan.warnings


def test_a_single_dicom_slice_is_as_deep_as_it_is_thick(tmp_path):
    voxels = PIXELS[..., :1].astype(np.int16)
    write_series(voxels, AFFINE, tmp_path, SliceThickness=5)
    scan = read_scan(next(tmp_path.iterdir()), limits=FLAT)
    assert np.array_equal(scan.voxels, voxels) and np.allclose(scan.affine, AFFINE)
    assert not scan.warnings and refused_by_other_models(tmp_path)


@pytest.mark.parametrize(("kind", "bits"), [(np.uint16, 12), (np.uint16, 16), (np.int16, 16)])
@pytest.mark.parametrize("greys", ["MONOCHROME1", "MONOCHROME2"])
def test_a_radiograph_is_a_picture_as_itk_gives_it(tmp_path, greys, kind, bits):
    def unplace(dataset, _):
        del dataset.ImagePositionPatient, dataset.ImageOrientationPatient
        dataset.set_pixel_data(PIXELS[..., 0].astype(kind), greys, bits)

    write_series(PIXELS[..., :1].astype(np.int16), AFFINE, tmp_path, change=unplace, Modality="DX")
    scan = read_scan(file := next(tmp_path.iterdir()), limits=FLAT)
    assert scan.picture and not scan.warnings
    assert np.array_equal(scan.voxels, sitk.GetArrayFromImage(sitk.ReadImage(file)).T)
    assert refused_by_other_models(file)
