"""What we write, read back by programs that did not write it."""

import json

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicomweb_client import DICOMwebClient

from monai_triton import OutputError, Segmentation
from monai_triton.formats import read_scan
from tests.dicom_support import LPS, on_grid, posed, write_series
from tests.support import background, dice, free_port, run, save_nifti, tool
from tests.test_reading import enhanced


def itk_volume(file):
    image = sitk.ReadImage(file)
    lps = np.eye(4)
    lps[:3] = np.column_stack(
        [np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
    )
    return sitk.GetArrayFromImage(image).T, LPS @ lps


def seg_volume(file, like):
    """A SEG's frames, placed on the voxels of `like` by their patient coordinates alone."""
    seg = pydicom.dcmread(file)
    (shared,) = seg.SharedFunctionalGroupsSequence
    across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    volume = np.zeros(like.voxels.shape, np.uint8)
    for groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        rows, columns = np.nonzero(frame)
        corner = np.array(groups.PlanePositionSequence[0].ImagePositionPatient, float)
        points = (
            corner
            + np.outer(rows * float(row_mm), down)
            + np.outer(columns * float(column_mm), across)
        )
        at = np.linalg.solve(LPS @ like.affine, np.column_stack([points, np.ones(len(points))]).T)[
            :3
        ]
        assert np.allclose(at, np.rint(at), atol=0.01)
        volume[tuple(np.rint(at).astype(int))] = 1
    return volume


def assert_valid(file):
    said = run(tool("dciodvfy"), file, status=None).stderr
    assert "Segmentation" in said or "RTStructureSet" in said
    assert [line for line in said.splitlines() if line.startswith("Error")] == []
    numbers = [
        e.value for e in pydicom.dcmread(file).iterall() if e.VR == "DS" and e.value is not None
    ]
    assert all(
        len(str(n)) <= 16
        for value in numbers
        for n in (value if isinstance(value, pydicom.multival.MultiValue) else [value])
    )


def with_holes_and_islands(result):
    mask = result.mask.copy()
    x, y, _ = np.argwhere(mask).mean(0).astype(int)
    mask[x - 5 : x - 1, y - 4 : y + 4] = mask[x + 2 : x + 5, y - 2 : y + 2] = 0
    mask[1:8, 2:12, 10:30] = 1
    return Segmentation(mask, result.report, None, result._scan)


@pytest.mark.parametrize("pose", ["supine", "prone", "feet first", "coronal", "sagittal"])
def test_seg_and_rtstruct_are_valid_and_give_the_mask_back(client, tmp_path, pose):
    phantom = posed(pose)
    files = write_series(phantom.voxels, phantom.affine, tmp_path / "ct")
    result = with_holes_and_islands(client.segment(tmp_path / "ct"))
    expected = on_grid(result.mask, result.affine, phantom)
    for format in ("dicom-seg", "rtstruct"):
        assert_valid(result.save(tmp_path / f"{format}.dcm", format)[0])
        assert pydicom.dcmread(tmp_path / f"{format}.dcm").PatientName == "Müller^Jane"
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
def test_dicom_outputs_lie_on_the_original_slices(client, tmp_path, pose):
    from skimage.draw import polygon

    phantom, keep = posed(pose), [*range(24), *range(24, 46, 2)]
    write_series(phantom.voxels, phantom.affine, tmp_path / "ct", keep=keep)
    result = client.segment(tmp_path / "ct")
    for format in ("dicom-seg", "rtstruct"):
        assert_valid(result.save(tmp_path / f"{format}.dcm", format)[0])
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


def test_a_multi_frame_source_gives_valid_objects(client, flank, tmp_path):
    result = client.segment(enhanced(flank, tmp_path))
    for format in ("dicom-seg", "rtstruct"):
        assert_valid(result.save(tmp_path / f"{format}.dcm", format)[0])
    assert np.array_equal(seg_volume(tmp_path / "dicom-seg.dcm", flank), result.mask)


def test_an_empty_mask_of_an_anonymised_scan_is_valid(client, flank, tmp_path):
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

    write_series(flank.voxels * 0 - 1000, flank.affine, tmp_path / "ct", change=anonymise)
    result = client.segment(tmp_path / "ct")
    for format in ("dicom-seg", "rtstruct"):
        assert_valid(result.save(tmp_path / f"{format}.dcm", format)[0])
    seg = pydicom.dcmread(tmp_path / "dicom-seg.dcm")
    assert seg.SegmentSequence[0].SegmentLabel == "spleen" and not seg.pixel_array.any()


@pytest.mark.parametrize(
    "name",
    ["abdomen_slab_jpeg2000", "abdomen_512x512x109", "head_tilted_uneven", "enhanced_multiframe"],
)
def test_real_series_give_valid_objects(client, data, tmp_path, name):
    result = client.segment(data / "data/dicom" / name, model="standin", mode="fast")
    for format in ("dicom-seg", "rtstruct"):
        assert_valid(result.save(tmp_path / f"{format}.dcm", format)[0])
    if "abdomen" in name:
        assert result.mask.any()
        assert np.array_equal(
            seg_volume(tmp_path / "dicom-seg.dcm", read_scan(data / "data/dicom" / name)),
            result.mask,
        )


def test_seg_nrrd_has_slicers_names_and_colours(client, tmp_path):
    phantom = posed("sagittal")
    result = client.segment(phantom.voxels, affine=phantom.affine)
    (file,) = result.save(tmp_path / "mask.seg.nrrd")
    mask, affine = itk_volume(file)
    assert np.array_equal(mask, result.mask) and np.allclose(affine, phantom.affine)
    for field in (b"Segment0_Name:=spleen", b"Segment0_LabelValue:=1", b"Segment0_Color:=1.000"):
        assert field in file.read_bytes()


def test_dicom_output_needs_a_dicom_source_and_leaves_nothing(client, flank, tmp_path):
    with pytest.raises(OutputError, match="is not DICOM"):
        client.segment(flank.voxels, affine=flank.affine).save(tmp_path / "mask.dcm")
    assert not list(tmp_path.iterdir())


def test_a_series_comes_from_orthanc_and_its_seg_goes_back(server, tmp_path):
    port, phantom = free_port(), posed("supine")
    settings = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "StorageDirectory": str(tmp_path / "pacs"),
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"reader": "hunter2"},
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    slices = [
        pydicom.dcmread(f) for f in write_series(phantom.voxels, phantom.affine, tmp_path / "ct")
    ]
    url, study, uid = (
        f"http://reader:hunter2@127.0.0.1:{port}/dicom-web",
        slices[0].StudyInstanceUID,
        slices[0].SeriesInstanceUID,
    )
    with background(tool("Orthanc"), tmp_path / "orthanc.json", port=port):
        pacs = DICOMwebClient(url)
        pacs.store_instances(slices)
        common = ("-o", tmp_path / "out", "--url", server.grpc_url)
        said = run(
            "monai-triton", "segment", uid, "1.2.3", "--pacs", url, "--store", *common, status=1
        )
        (stored,) = pacs.search_for_series(study, search_filters={"Modality": "SEG"})
        pacs.retrieve_series(study, stored["0020000E"]["Value"][0])[0].save_as(
            tmp_path / "stored.dcm"
        )
        refused = run(
            "monai-triton", "segment", uid, "--pacs", url.replace("hunter2", "x"), *common, status=1
        )
    assert "0 series with the UID 1.2.3" in said.stderr and "HTTP 401" in refused.stderr
    assert "hunter2" not in said.stdout + said.stderr + (tmp_path / "out/results.csv").read_text()
    seg = seg_volume(tmp_path / "stored.dcm", phantom)
    assert dice(seg, phantom.spleen) > 0.95
    assert np.array_equal(seg, itk_volume(tmp_path / f"out/{uid}_mask.nii.gz")[0])
