"""An earlier mask is read back: an edit is kept, and damage is mended."""

import json

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.support.cohort import AFFINE, TRUE, VOXEL_ML, block, edit_mask, masks, rows, volumes
from tests.support.dicom import assert_valid, itk_volume


def test_an_edit_is_kept_flagged_measured_and_carried_to_new_formats(
    bright, client, scans, out, no_inference
):
    voxels = edit_mask(out / "p2_mask.nii.gz")
    edited, picture = masks(out)["p2_mask.nii.gz"], (out / ".monai-triton/p2.jpg").read_bytes()
    # The server measures the same mask, if the scan is bright just there.
    expected = client.segment(np.where(voxels, 112, 0), affine=AFFINE, model="bright").report[
        "labels"
    ][0]
    no_inference()
    formats = [f"--format={name}" for name in ("nrrd", "dicom-seg", "rtstruct")]
    bright(scans / "p2", "-o", out, *formats, "--preview")
    assert "(edited)" in bright(scans / "p2", "-o", out, "--mode=fast").stdout
    assert masks(out)["p2_mask.nii.gz"] == edited and not (out / "set_aside").exists()
    assert [row["warnings"] for row in rows(out)] == ["", "", "edited"]
    (label,) = json.loads((out / "reports/p2.json").read_text())["report"]["labels"]
    assert label == expected | {"mean_intensity": round(block(2).voxels[voxels > 0].mean(), 3)}
    assert np.array_equal(itk_volume(out / "p2.seg.nrrd")[0], voxels)
    assert_valid(out / "p2_seg.dcm", voxels, AFFINE)
    assert (
        pydicom.dcmread(out / "p2_seg.dcm").SegmentSequence[0].SegmentAlgorithmType
        == "SEMIAUTOMATIC"
    )
    assert (out / ".monai-triton/p2.jpg").read_bytes() != picture
    assert "was edited" in (out / "index.html").read_text()


def as_slicer_saves_it(file):
    """Cropped, in another voxel order, and with its segment numbered anew."""
    image = sitk.ReadImage(file)
    image[4:6, 5:7, 3:5] = 0
    image = sitk.DICOMOrient((image * 7)[2:20, 3:20, 1:19], "SAR")
    for key, value in {"Name": "Spleen", "LabelValue": "7", "Layer": "0"}.items():
        image.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(image, file)
    return -8


def in_the_seg(file):
    seg = pydicom.dcmread(file)
    frames = seg.pixel_array.copy()
    frames[10, 16:18, 17:20] = 1
    seg.PixelData = pydicom.pixels.pack_bits(frames)
    seg.save_as(file)
    return 6


def in_the_rtstruct(file):
    structures = pydicom.dcmread(file)
    del structures.ROIContourSequence[0].ContourSequence[0]
    structures.save_as(file)
    return -int(block(2).spleen[..., 3].sum())


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("p2.seg.nrrd", as_slicer_saves_it),
        ("p2_seg.dcm", in_the_seg),
        ("p2_rtstruct.dcm", in_the_rtstruct),
    ],
)
def test_an_edit_in_any_format_reaches_the_others(bright, scans, tmp_path, name, edit):
    out, formats = (
        tmp_path / "out",
        [f"--format={f}" for f in ("nifti", "nrrd", "dicom-seg", "rtstruct")],
    )
    bright(scans / "p2", "-o", out, *formats)
    original, count = masks(out)[name], block(2).spleen.sum() + edit(out / name)
    edited = masks(out)[name]
    bright(scans / "p2", "-o", out)
    mask = nibabel.load(out / "p2_mask.nii.gz").get_fdata()
    assert masks(out)[name] == edited and volumes(out) == [pytest.approx(count * VOXEL_ML)]
    assert mask.sum() == count and (mask != block(2).spleen).sum() == abs(
        count - block(2).spleen.sum()
    )
    (out / name).write_bytes(original)
    bright(scans / "p2", "-o", out)
    assert volumes(out) == TRUE[2:] and rows(out)[0]["warnings"] == ""


def test_edits_that_cannot_be_used_are_kept_until_overwrite(bright, scans, out):
    bright(scans, "-o", out, "--format=nrrd")
    edit_mask(out / "p2_mask.nii.gz", value=2)
    as_slicer_saves_it(out / "p2.seg.nrrd")
    nibabel.save(
        nibabel.Nifti1Image(block().spleen.astype("u1"), np.eye(4)), out / "p0_mask.nii.gz"
    )
    edit_mask(out / "p1_mask.nii.gz", value=2)
    before = masks(out)
    said = bright(scans, "-o", out, status=1).stderr
    assert "edited in different ways" in said and "does not lie on the scan's grid" in said
    assert {name for name in before if masks(out)[name] != before[name]} == {"p1.seg.nrrd"}
    assert [(row["label"], row["warnings"]) for row in rows(out)] == [
        ("spleen", "edited;outdated"),
        ("spleen", "edited"),
        ("label 2", "edited"),
        ("spleen", "edited;outdated"),
    ]
    bright(scans, "-o", out, "--overwrite")
    assert volumes(out) == TRUE and not any(row["warnings"] for row in rows(out))


@pytest.mark.parametrize("format", ["nifti", "nrrd", "dicom-seg", "rtstruct"])
def test_an_empty_or_damaged_mask_is_made_again(bright, scans, tmp_path, format):
    call = (scans / "p2", "-o", tmp_path / "out", "--format", format)
    bright(*call)
    ((name, whole),) = masks(tmp_path / "out").items()
    for size in (0, 140, -40):
        (tmp_path / "out" / name).write_bytes(whole[:size])
        assert "done earlier" not in bright(*call).stdout, size
        assert abs(len(masks(tmp_path / "out")[name]) - len(whole)) < 8, size
        assert rows(tmp_path / "out")[0]["warnings"] == "", size
