"""Real series, awkward ones among them, against other readers."""

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from monai_triton import ScanError
from monai_triton.finding.reading import read_scan
from monai_triton_server.demo.phantom import Phantom
from tests.support import run, tool
from tests.support.dicom import on_grid


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("abdomen_512x512x109", marks=pytest.mark.slow),
        "abdomen_slab_jpeg2000",
        "enhanced_multiframe",
    ],
)
def test_real_series_agree_with_dcm2niix(data, tmp_path, name):
    run(tool("dcm2niix"), "-f", "converted", "-o", tmp_path, data / "data/dicom" / name)
    theirs = nibabel.as_closest_canonical(nibabel.load(tmp_path / "converted.nii"))
    scan = read_scan(data / "data/dicom" / name)
    ours = nibabel.as_closest_canonical(nibabel.Nifti1Image(scan.voxels, scan.affine))
    assert np.allclose(ours.affine, theirs.affine, atol=1e-3)
    assert np.array_equal(ours.get_fdata().clip(-1024), theirs.get_fdata().clip(-1024))


@pytest.mark.parametrize(
    "name", [pytest.param("head_tilted_uneven", marks=pytest.mark.slow), "uneven_step"]
)
def test_real_irregular_series_have_every_slice_at_its_true_position(data, name):
    scan = read_scan(data / "data/dicom" / name)
    assert scan.warnings[0]["code"] == "resampled_grid"
    for file in sorted((data / "data/dicom" / name).iterdir())[1:-1]:
        image = sitk.ReadImage(file)
        steps = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        lps = nibabel.affines.from_matvec(steps, image.GetOrigin())
        plane = Phantom(
            sitk.GetArrayFromImage(image).T.clip(-1000), None, np.diag([-1, -1, 1, 1]) @ lps
        )
        found = on_grid(scan.voxels.clip(-1000), scan.affine, plane, order=1)
        assert np.corrcoef(found.ravel(), plane.voxels.ravel())[0, 1] > 0.99, file


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("localizer", "localizer"),
        ("not_a_volume", "one position"),
        ("duplicate_positions", r"duplicate .* -90\.00 mm.*missing"),
    ],
)
def test_real_series_that_are_no_volume_are_refused(data, name, cause):
    with pytest.raises(ScanError, match=cause):
        read_scan(data / "data/dicom" / name)


def test_real_transfer_syntaxes_decode_alike_or_are_named(data, tmp_path):
    files = sorted((data / "data/dicom/transfer_syntaxes").iterdir())
    expected = sitk.GetArrayFromImage(
        sitk.ReadImage(next(f for f in files if f.name.endswith("1.2.1.dcm")))
    )[0].T
    unread = []
    for number, file in enumerate(files):
        (folder := tmp_path / str(number)).mkdir()
        dataset = pydicom.dcmread(file)
        for k in range(2):
            dataset.ImagePositionPatient[2] = k
            pydicom.dcmwrite(folder / str(k), dataset)
        syntax = dataset.file_meta.TransferSyntaxUID
        try:
            voxels = read_scan(folder).voxels[..., 0]
        except ScanError as error:
            assert syntax in str(error)
            unread.append(syntax[-2:])
            continue
        if syntax[-2:] not in ("50", "51", "53", "55", "81", "91"):
            assert np.array_equal(voxels.clip(-1024), expected.clip(-1024)), syntax.name
    assert set(unread) <= {"53", "55"}  # the retired JPEG processes
