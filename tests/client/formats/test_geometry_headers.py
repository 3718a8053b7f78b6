"""Headers whose geometry contradicts itself, or is absent."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from monai.transforms import LoadImage
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from benchmarks.real_model import as_nifti
from monai_triton import ScanError
from monai_triton.finding.reading import read_scan
from tests.support.dicom import write_series


def write(file, pixdim, sform=None, qform=None):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4, 5, 6))
    if qform is not None:
        header.set_qform(np.diag([*qform, 1.0]), 1)
    if sform is not None:
        header.set_sform(np.diag([*sform, 1.0]), 1)
    header["pixdim"][1:4], header["vox_offset"] = pixdim, 352
    file.write_bytes(header.binaryblock + bytes(4 + 4 * 120))
    return file


@pytest.mark.parametrize("qform", [None, (2, 2, 2), (-2, -2, 2)])
def test_a_placeholder_sform_gives_way_to_pixdim_as_in_monai(tmp_path, qform):
    file = write(tmp_path / "ct.nii", (2, 2, 2), (1, 1, 1), qform)
    for source in (file, nibabel.load(file)):
        scan = read_scan(source)
        assert np.allclose(scan.affine, LoadImage()(file).affine)
        assert abs(np.linalg.det(scan.affine)) == pytest.approx(8)
        assert scan.warnings[0]["code"] == "spacing_conflict"


@pytest.mark.parametrize(
    ("pixdim", "sform", "qform", "voxel_mm3", "expected"),
    [
        ((2, 2, 3), (2, 2, 3), None, 12, []),
        ((1, 1, 1), (2, 2, 3), None, 12, ["spacing_conflict"]),
        ((2, 2, 5), (2, 2, 3), None, 12, ["spacing_conflict"]),
        ((0, 0, 0), (2, 2, 3), None, 12, []),
        ((2, 2, 0), None, (2, 2, 3), 4, ["assumed_spacing"]),
        ((0, 0, 0), None, None, 1, ["no_orientation", "assumed_spacing"]),
        ((1, 1, 1), (1, 1, 1), None, 1, ["assumed_spacing"]),
    ],
)
def test_a_nifti_says_what_was_assumed(tmp_path, pixdim, sform, qform, voxel_mm3, expected):
    scan = read_scan(write(tmp_path / "ct.nii", pixdim, sform, qform))
    assert abs(np.linalg.det(scan.affine)) == pytest.approx(voxel_mm3)
    assert [warning["code"] for warning in scan.warnings] == expected


@pytest.mark.parametrize("name", ["a.nii", "a.nrrd", "a.mha"])
def test_itks_default_geometry_is_a_placeholder_and_any_other_millimetre_is_not(tmp_path, name):
    image = sitk.Image(4, 5, 6, sitk.sitkInt16)
    sitk.WriteImage(image, file := tmp_path / name)
    assert [w["code"] for w in read_scan(file).warnings] == ["assumed_spacing"]
    image.SetOrigin((0, -239, 0))
    sitk.WriteImage(image, file)
    assert not read_scan(file).warnings


@pytest.mark.parametrize(("lowest", "doubted"), [(0, False), (-1000, True)], ids=["MR", "CT"])
def test_a_brain_mr_may_state_the_identity(lowest, doubted):
    image = nibabel.Nifti1Image(np.full((4, 5, 6), lowest, np.int16), np.eye(4))
    assert read_scan(image).warnings
    image.set_qform(np.eye(4), "scanner"), image.header.set_xyzt_units("mm", "sec")
    assert bool(read_scan(image).warnings) == doubted


def test_a_qform_that_was_never_filled_in_contradicts_nothing():
    image = nibabel.Nifti1Image(np.zeros((4, 5, 6)), from_matvec(np.diag([-2, -2, 3]), (9, 8, 7)))
    image.header["qform_code"], image.header["quatern_d"] = 1, 0
    image.header["qoffset_x"] = image.header["qoffset_y"] = image.header["qoffset_z"] = 0
    assert [w["code"] for w in read_scan(image).warnings] == ["sform_qform_differ"]


def oblique(file, degrees):
    """An axial MR of the prostate, as SimpleITK writes it."""
    image = sitk.Image(384, 384, 19, sitk.sitkUInt8)
    image.SetSpacing((0.5, 0.5, 3))
    image.SetDirection(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix().ravel())
    sitk.WriteImage(image, file)
    return nibabel.load(file, mmap=False)


def test_forms_that_differ_by_their_rounding_agree(tmp_path):
    random, apart_mm = np.random.default_rng(0), []
    for _ in range(40):
        header = oblique(tmp_path / "a.nii", random.normal(0, (15, 0.05, 0.05))).header
        apart_mm.append(np.abs((header.get_sform() - header.get_qform()) @ (383, 383, 18, 1)).max())
        assert not read_scan(tmp_path / "a.nii").warnings
    assert max(apart_mm) > 0.15, "far more than a tenth of a voxel"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (from_matvec(np.eye(3), (0.2, 0, 0)), "sform_qform_differ"),
        (
            from_matvec(Rotation.from_euler("z", 0.2, degrees=True).as_matrix()),
            "sform_qform_differ",
        ),
        (from_matvec(Rotation.from_euler("x", 25, degrees=True).as_matrix()), "sform_qform_differ"),
        (np.diag([-1, 1, 1, 1]), "orientation_conflict"),
        (np.diag([-1, -1, 1, 1]), "orientation_conflict"),
    ],
    ids=["moved by 0.2 mm", "turned by 1 mm at a corner", "registered", "mirrored", "LPS for RAS"],
)
def test_forms_that_differ_by_more_disagree(tmp_path, change, code):
    image = oblique(tmp_path / "a.nii", (10, 0.05, 0.03))
    image.set_qform(change @ image.affine, 1, update_affine=False)
    nibabel.save(image, tmp_path / "b.nii")
    assert [w["code"] for w in read_scan(tmp_path / "b.nii").warnings] == [code]


@pytest.mark.parametrize("degrees", [(0, 0, 0), (11, 0, 0), (7, -2, 3), (-90, 0.04, 31)])
def test_a_model_is_told_of_a_series_what_its_nifti_from_simpleitk_says(tmp_path, degrees):
    turn = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    affine = from_matvec(turn * (-0.5, -0.5, 3), (118.955304, 65.839781, -33.365889))
    write_series(np.zeros((6, 7, 9), np.int16), affine, tmp_path / "series")
    stored = nibabel.load(as_nifti(tmp_path / "series", tmp_path / "a.nii")).affine
    scan = read_scan(tmp_path / "series")
    assert np.array_equal(scan.affine_for_model, stored) and np.allclose(stored, affine, atol=1e-4)
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path / "series")
    for name in ("a.nrrd", "a.mha"):
        sitk.WriteImage(sitk.ReadImage(files), tmp_path / name)
        assert np.array_equal(read_scan(tmp_path / name).affine_for_model, stored)


NRRD = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4 5 6\nencoding: raw\n{}\n"
MHA = "ObjectType = Image\nNDims = 3\nDimSize = 4 5 6\n{}ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
TURNED = "TransformMatrix = 1 0 0 0 1 0 0 0 {}\n"


@pytest.mark.parametrize(
    ("name", "header", "expected"),
    [
        ("a.nrrd", NRRD.format(""), ["no_orientation", "assumed_spacing"]),
        ("a.nrrd", NRRD.format("spacings: 2 2 3\n"), ["no_orientation"]),
        ("a.nrrd", NRRD.format("spacings: 2 2 nan\n"), ["no_orientation", "assumed_spacing"]),
        (
            "a.nrrd",
            NRRD.format("space: LPS\nspace directions: (2,0,0) (0,2,0) none\n"),
            ["assumed_spacing"],
        ),
        ("a.mha", MHA.format(TURNED.format(1)), ["assumed_spacing"]),
        ("a.mha", MHA.format(TURNED.format(1) + "ElementSpacing = 2 2 3\n"), []),
        ("a.mha", MHA.format(TURNED.format(3) + "ElementSpacing = 2 2 3\n"), ["spacing_conflict"]),
    ],
)
def test_nrrd_and_metaimage_say_what_was_assumed(tmp_path, name, header, expected):
    (tmp_path / name).write_bytes(header.encode() + bytes(120))
    assert [warning["code"] for warning in read_scan(tmp_path / name).warnings] == expected


def test_a_metaimage_in_centimetres_gives_millimetres(tmp_path):
    header = MHA.format("ElementSpacing = 0.2 0.2 0.3\nDistanceUnits = cm\n")
    (tmp_path / "a.mha").write_bytes(header.encode() + bytes(120))
    assert np.linalg.det(read_scan(tmp_path / "a.mha").affine) == pytest.approx(12)


@pytest.mark.parametrize("spacing", ["4 4 0", "1,5 1,5 2,5"])
def test_an_unusable_spacing_is_named(tmp_path, spacing):
    header = MHA.format(f"ElementSpacing = {spacing}\n")
    (tmp_path / "a.mha").write_bytes(header.encode() + bytes(120))
    with pytest.raises(ScanError, match="voxel size is zero or malformed"):
        read_scan(tmp_path / "a.mha")
