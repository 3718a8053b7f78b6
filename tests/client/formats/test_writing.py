"""What we write, read back by programs that did not write it."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import generate_uid

from monai_triton import OutputError, Segmentation
from monai_triton.finding.reading import read_scan
from tests.client.formats.test_reading import enhanced
from tests.support import dice, run, save_nifti, tool
from tests.support.cohort import block, rows
from tests.support.dicom import (
    LPS,
    assert_valid,
    itk_volume,
    on_grid,
    posed,
    raw,
    save_valid,
    seg_volume,
    write_enhanced,
    write_series,
)


def drawn_on(scan, bright_client):
    """A result with a box off the scan's centre. A real scan would take any network long."""
    mask = np.zeros(scan.shape, np.uint8)
    mask[tuple(slice(n // 3, n // 2 + 1) for n in scan.shape)] = 1
    return Segmentation(
        mask, bright_client.segment(block().voxels, affine=block().affine).report, None, scan
    )


def with_holes_and_islands(result):
    mask = result.mask.copy()
    x, y, _ = np.argwhere(mask).mean(0).astype(int)
    mask[x - 5 : x - 1, y - 4 : y + 4] = mask[x + 2 : x + 5, y - 2 : y + 2] = 0
    mask[1:8, 2:12, 10:30] = 1
    return Segmentation(mask, result.report, None, result._scan)


@pytest.mark.parametrize("pose", ["supine", "prone", "feet first", "coronal", "sagittal"])
def test_seg_and_rtstruct_are_valid_and_give_the_mask_back(bright_client, tmp_path, pose):
    phantom = posed(pose)
    files = write_series(phantom.voxels, phantom.affine, tmp_path / "ct")
    result = with_holes_and_islands(bright_client.segment(tmp_path / "ct"))
    expected = on_grid(result.mask, result.affine, phantom)
    for file in save_valid(result, tmp_path):
        assert pydicom.dcmread(file).PatientName == "Müller^Jane"
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", phantom), expected)
    seg = pydicom.dcmread(tmp_path / "dicom-seg.dcm")
    assert seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeValue == "78961009"
    sources = {
        pydicom.dcmread(f).SOPInstanceUID: pydicom.dcmread(f).ImagePositionPatient for f in files
    }
    for groups in seg.PerFrameFunctionalGroupsSequence:
        uid = groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(sources.pop(uid), groups.PlanePositionSequence[0].ImagePositionPatient)
    assert not sources, "a frame for every slice"
    if pose in ("coronal", "sagittal"):
        return  # plastimatch reads axial contours only; the next test covers the rest
    reference = save_nifti(posed("supine"), tmp_path / "reference.nii")
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(reference), "LPS"), reference)
    run(
        tool("plastimatch"),
        "convert",
        "--input",
        tmp_path / "rtstruct.dcm",
        "--fixed",
        reference,
        "--output-prefix",
        tmp_path / "back",
    )
    assert dice(on_grid(*itk_volume(tmp_path / "back/spleen.mha"), phantom), expected) >= 0.98


@pytest.mark.parametrize("pose", ["coronal", "sagittal", "tilted"])
def test_dicom_outputs_lie_on_the_original_slices(bright_client, tmp_path, pose):
    from skimage.draw import polygon

    phantom, keep = posed(pose), [*range(24), *range(24, 46, 2)]
    write_series(phantom.voxels, phantom.affine, tmp_path / "ct", keep=keep)
    result = bright_client.segment(tmp_path / "ct")
    save_valid(result, tmp_path)
    seg, drawn = (
        seg_volume(tmp_path / "dicom-seg.dcm", phantom),
        np.zeros(phantom.voxels.shape, bool),
    )
    assert dice(seg[..., keep], phantom.spleen[..., keep]) > 0.94
    for contour in pydicom.dcmread(tmp_path / "rtstruct.dcm").ROIContourSequence[0].ContourSequence:
        points = np.reshape(contour.ContourData, (-1, 3)).astype(float)
        x, y, z, _ = np.linalg.solve(
            LPS @ phantom.affine, np.column_stack([points, np.ones(len(points))]).T
        )
        assert np.ptp(z) < 0.01
        drawn[(*polygon(x, y), round(z[0]))] = True
    assert np.array_equal(drawn, seg)


def test_a_multi_frame_source_gives_valid_objects(bright_client, tmp_path):
    result = bright_client.segment(enhanced(block(), tmp_path))
    save_valid(result, tmp_path)
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", block()), result.mask)


def test_an_empty_mask_of_an_anonymised_scan_is_valid(bright_client, tmp_path):
    def anonymise(dataset, _):
        for keyword in (
            "PatientName",
            "PatientID",
            "PatientSex",
            "PatientBirthDate",
            "StudyDate",
            "StudyID",
            "AccessionNumber",
            "FrameOfReferenceUID",
            "SliceThickness",
        ):
            delattr(dataset, keyword)

    write_series(block().voxels * 0 - 1000, block().affine, tmp_path / "ct", change=anonymise)
    result = bright_client.segment(tmp_path / "ct")
    save_valid(result, tmp_path)
    seg = pydicom.dcmread(tmp_path / "dicom-seg.dcm")
    assert seg.SegmentSequence[0].SegmentLabel == "spleen" and not seg.pixel_array.any()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("abdomen_slab_jpeg2000", marks=pytest.mark.slow),
        pytest.param("abdomen_512x512x109", marks=pytest.mark.slow),
        pytest.param("head_tilted_uneven", marks=pytest.mark.slow),
        "enhanced_multiframe",
    ],
)
def test_real_series_give_valid_objects(bright_client, data, tmp_path, name):
    result = drawn_on(read_scan(data / "data/dicom" / name), bright_client)
    save_valid(result, tmp_path)
    if "abdomen" in name:
        assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", result._scan), result.mask)


def test_seg_nrrd_has_slicers_names_and_colours(bright_client, tmp_path):
    phantom = posed("sagittal")
    result = bright_client.segment(phantom.voxels, affine=phantom.affine)
    (file,) = result.save(tmp_path / "mask.seg.nrrd")
    mask, affine = itk_volume(file)
    assert np.array_equal(mask, result.mask) and np.allclose(affine, phantom.affine)
    for field in (b"Segment0_Name:=spleen", b"Segment0_LabelValue:=1", b"Segment0_Color:=1.000"):
        assert field in file.read_bytes()


def test_dicom_output_needs_a_dicom_source_and_leaves_nothing(bright_client, tmp_path):
    with pytest.raises(OutputError, match="is not DICOM"):
        bright_client.segment(block().voxels, affine=block().affine).save(tmp_path / "mask.dcm")
    assert not list(tmp_path.iterdir())


def jitter(dataset, k):
    dataset.ImageOrientationPatient = [1, f"{k % 3}e-5", 0, f"-{k % 3}e-5", 1, f"{k % 2}e-5"]


def hashed(dataset, k):
    for keyword in ("SOPClassUID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(dataset, keyword, f"05703841{len(keyword)}ab")
    dataset.SOPInstanceUID = f"9f{k}c"


def cyrillic(dataset, _):
    code = pydicom.Dataset()
    code.CodeValue, code.CodingSchemeDesignator, code.CodeMeaning = "1", "99X", "Брюшная полость"
    dataset.SpecificCharacterSet, dataset.ProcedureCodeSequence = "ISO_IR 144", [code]
    dataset.PatientName, dataset.StudyDescription = "Иванов^Иван", "Брюшная полость" * 4


def rounded(dataset, k):
    dataset.ImagePositionPatient[2] = f"{dataset.ImagePositionPatient[2] + 0.04 * (k % 3 == 1):.2f}"


LONG_NAME = "Александрова^Екатерина^Константиновна"
SOURCES = {
    "jittering cosines": (jitter, {}),
    "rounded positions": (rounded, {}),
    "a frame of reference each": (
        lambda d, _: setattr(d, "FrameOfReferenceUID", generate_uid()),
        {},
    ),
    "one UID for all": (lambda d, _: d.update({"FrameOfReferenceUID": d.StudyInstanceUID}), {}),
    "hashed UIDs": (hashed, {}),
    "non-Latin text": (cyrillic, {"PatientName": "Иванов^Иван"}),
    "a name of 72 bytes in UTF-8": (
        lambda d, _: d.update({"SpecificCharacterSet": "ISO_IR 144", "PatientName": LONG_NAME}),
        {"PatientName": LONG_NAME},
    ),
    "a hashed ID that is too long": (raw("PatientID", b"c0ffee" * 20), {"PatientID": ""}),
    "a date of zeros": (raw("PatientBirthDate", b"00000000"), {"PatientBirthDate": ""}),
    "a date with slashes": (raw("StudyDate", b"00/00/0000"), {"StudyDate": ""}),
    "a time with colons": (
        raw("StudyTime", b"12:30:00"),
        {"StudyTime": "", "StudyDate": "20240102"},
    ),
    "a hashed accession": (raw("AccessionNumber", b"c0ffee" * 8), {"AccessionNumber": ""}),
    "a word for a sex": (raw("PatientSex", b"female"), {"PatientSex": ""}),
    "an age in words": (raw("PatientAge", b"90+"), {"PatientID": "SECRET123"}),
    "two names": (raw("PatientName", b"A^B\\C^D^E^F^G^H"), {}),
    "a stale spacing": (raw("SpacingBetweenSlices", b"20"), {}),
    "a spacing of zero": (raw("SpacingBetweenSlices", b"0"), {}),
    "a thickness with a comma": (raw("SliceThickness", b"5,25"), {}),
    "a pixel spacing with commas": (raw("PixelSpacing", b"3,00\\4,00"), {}),
    "lossy": (raw("LossyImageCompression", b"01"), {}),
    "anonymised": (raw("PatientIdentityRemoved", b"YES"), {"PatientIdentityRemoved": "YES"}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_series_that_is_read_gives_valid_objects(bright_client, tmp_path, source):
    phantom, (change, expected) = block(), SOURCES[source]
    write_series(phantom.voxels, phantom.affine, tmp_path / "ct", change=change)
    result = bright_client.segment(tmp_path / "ct")
    seg, structures = map(pydicom.dcmread, save_valid(result, tmp_path))
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", phantom), phantom.spleen)
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    assert measures.SpacingBetweenSlices == pytest.approx(5, abs=0.003)
    for keyword, value in expected.items():
        assert seg[keyword].value == structures[keyword].value == value


def test_a_series_with_no_sop_class_gives_valid_objects(bright_client, tmp_path):
    for file in write_series(block().voxels, block().affine, tmp_path / "ct"):
        dataset = pydicom.dcmread(file)
        del dataset.SOPClassUID, dataset.file_meta.MediaStorageSOPClassUID
        dataset.save_as(file)
    save_valid(bright_client.segment(tmp_path / "ct"), tmp_path)
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", block()), block().spleen)


@pytest.mark.parametrize("files", [1, 2])
def test_each_volume_of_an_enhanced_series_refers_to_its_own_frames(bright_client, tmp_path, files):
    water, fat = block(1), block(2)
    frames = [(p, k, kind) for k in range(20) for p, kind in ((water, "WATER"), (fat, "FAT"))][::-1]
    uid, parts = generate_uid(), [frames] if files == 1 else [frames[:16], frames[16:]]
    uids = [write_enhanced(tmp_path / f"mr/{n}", part, uid, n + 1) for n, part in enumerate(parts)]
    result = bright_client.segment(tmp_path / "mr", series="description=water")
    seg = pydicom.dcmread(save_valid(result, tmp_path)[0])
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", water), water.spleen)
    assert seg.NumberOfFrames == 20
    for groups in seg.PerFrameFunctionalGroupsSequence:
        (image,) = groups.DerivationImageSequence[0].SourceImageSequence
        _, k, kind = parts[uids.index(image.ReferencedSOPInstanceUID)][
            image.ReferencedFrameNumber - 1
        ]
        assert (kind, -20 + 5 * k) == (
            "WATER",
            groups.PlanePositionSequence[0].ImagePositionPatient[2],
        )


def test_a_real_enhanced_mr_gets_a_frame_for_each_of_its_own(bright_client, data, tmp_path):
    result = drawn_on(read_scan(data / "cases/seg_enhanced_philips/series"), bright_client)
    assert pydicom.dcmread(save_valid(result, tmp_path)[0]).NumberOfFrames == 8


def test_a_format_that_fails_costs_neither_the_others_nor_the_cohort(bright, tmp_path, monkeypatch):
    for seed in range(2):
        write_series(block(seed).voxels, block().affine, tmp_path / f"in/p{seed}")
    monkeypatch.setattr("highdicom.seg.Segmentation", lambda **_: {}["surprise"])
    formats = [f"--format={name}" for name in ("dicom-seg", "rtstruct", "nifti")]
    said = bright(tmp_path / "in", "-o", tmp_path / "out", *formats, status=1)
    assert said.stderr.count("no valid dicom-seg can be made") == 2
    assert [row["outputs"] for row in rows(tmp_path / "out")] == [
        f"p{n}_rtstruct.dcm;p{n}_mask.nii.gz" for n in range(2)
    ]
    monkeypatch.undo()
    bright(tmp_path / "in", "-o", tmp_path / "out", *formats)
    assert_valid(tmp_path / "out/p1_seg.dcm", block(1).spleen, block().affine)
