"""`--format dicom-sr`: the volumes, beside the very SEG that they refer to."""

import io
import shutil

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from benchmarks.peers import Orthanc
from monai_triton import OutputError
from monai_triton.formats.outputs.dicom import encode_dicom
from tests.support import snapshot, tool
from tests.support.cohort import AFFINE, TRUE, VOXEL_ML, block, edit_mask
from tests.support.dicom import sr_volumes, write_series
from tests.support.labels import relabelled


def volumes(out):
    return sr_volumes(out / "p2_sr.dcm", out / "p2_seg.dcm")


def test_it_comes_with_its_seg_and_follows_an_edit_of_any_mask(bright, scans, out, no_inference):
    no_inference()
    call = (scans / "p2", "-o", out, "--format=dicom-sr")
    bright(*call)
    assert volumes(out) == {"spleen": TRUE[2]}
    listed_as = pydicom.dcmread(out / "p2_sr.dcm").SeriesDescription
    assert listed_as == f"spleen {TRUE[2]:.1f} ml; Research only: bright"
    before = snapshot(out)
    bright(*call)
    assert snapshot(out)["p2_sr.dcm"] == before["p2_sr.dcm"]
    edited = edit_mask(out / "p2_mask.nii.gz")
    bright(scans / "p2", "-o", out)
    assert volumes(out) == {"spleen": pytest.approx(edited.sum() * VOXEL_ML)}
    assert "not a format" not in bright(out.parent, "--dry-run", "--series=all").stdout


def test_it_refers_to_a_seg_that_a_viewer_has_saved_anew(bright, scans, tmp_path):
    call = (scans / "p2", "-o", out := tmp_path / "out", "--format=dicom-sr")
    bright(*call)
    seg = pydicom.dcmread(out / "p2_seg.dcm")
    seg.SOPInstanceUID = generate_uid()
    seg.save_as(out / "p2_seg.dcm")
    bright(*call)
    assert pydicom.dcmread(out / "p2_seg.dcm").SOPInstanceUID == seg.SOPInstanceUID
    assert volumes(out) == {"spleen": TRUE[2]}
    (out / "p2_seg.dcm").unlink()
    bright(*call)
    assert volumes(out) == {"spleen": TRUE[2]}


def test_each_volume_is_its_own_segments_and_a_cut_one_says_so(client, tmp_path):
    write_series(block().voxels, AFFINE, tmp_path / "ct")
    mask = np.zeros(block().voxels.shape, np.uint8)
    mask[2:5, 2:5, 2:5], mask[8:10, 8:10, :4] = 2, 3
    result = relabelled(
        client.segment(tmp_path / "ct", model="bright"), mask, ["liver", "kidney_left", "Läsion"]
    )
    for entry in result.report["labels"]:
        entry |= {"volume_ml": entry["voxels"] * VOXEL_ML, "touches_edge": entry["value"] == 3}
    result.report["warnings"].append({"code": "spacing_conflict", "message": "/home/Müller"})
    seg, sr = (result.save(tmp_path / name, name)[0] for name in ("dicom-seg", "dicom-sr"))
    assert sr_volumes(sr, seg) == pytest.approx({"kidney_left": 1.62, "Läsion": 0.96})
    report = pydicom.dcmread(sr)
    texts = [element.value for element in report.iterall() if element.keyword == "TextValue"]
    assert [text for text in texts if "edge" in text] == [
        "Läsion is cut by the scan's edge; its volume is too low"
    ]
    assert pydicom.dcmread(seg).ImageComments == "Warnings: spacing_conflict"
    assert "Warnings: spacing_conflict" in texts and report.PatientName == "Müller^Jane"


def test_other_volumes_give_another_uid_and_one_name_for_two_segments_is_refused(client, tmp_path):
    write_series(block().voxels, AFFINE, tmp_path / "ct")
    mask = block().spleen * np.uint8(2)
    mask[0, 0, 0] = 1
    result = relabelled(client.segment(tmp_path / "ct", model="bright"), mask, ["spleen", "liver"])
    uids = set()
    for ml in (1, 1, 2):
        result.report["labels"][0]["volume_ml"] = ml
        uids.add(pydicom.dcmread(*result.save(tmp_path / "sr", "dicom-sr")).SOPInstanceUID)
    assert len(uids) == 2
    seg = result.save(tmp_path / "seg.dcm")[0].read_bytes().replace(b"liver ", b"spleen")
    with pytest.raises(OutputError, match="several segments called 'spleen'"):
        encode_dicom("dicom-sr", mask, result._scan, result.report, seg=seg)


def test_it_is_known_again_without_its_record(bright, scans, tmp_path):
    bright(scans / "p2", "-o", tmp_path / "out", "--format=dicom-sr")
    (bare := tmp_path / "bare").mkdir()
    for file in (tmp_path / "out").glob("*.dcm"):
        shutil.copy(file, bare)
    bright(scans / "p2", "-o", bare, "--format=dicom-sr")
    assert volumes(bare) == {"spleen": TRUE[2]}


def test_it_needs_dicom_and_a_folder(bright, scans, tmp_path):
    said = bright(scans / "p0.nii.gz", "-o", tmp_path / "out", "--format=dicom-sr", status=1)
    assert "is not DICOM" in said.stdout + said.stderr
    said = bright(scans / "p2", "-o", tmp_path / "a.dcm", "--format=dicom-sr", status=2)
    assert "give -o a folder" in said.stderr


@pytest.mark.ci
def test_it_is_stored_with_its_seg_also_when_it_is_asked_for_later(bright, scans, tmp_path):
    tool("Orthanc")
    first = pydicom.dcmread(scans / "p2/IM0000")
    with Orthanc(tmp_path / "orthanc") as pacs:
        pacs.hold(list((scans / "p2").iterdir()))
        call = (
            first.SeriesInstanceUID,
            f"--pacs={pacs.url}/dicom-web",
            "--store",
            "-o",
            tmp_path / "o",
        )
        bright(*call)
        bright(*call, "--format=dicom-sr")
        *images, seg, sr = pacs.files(first.StudyInstanceUID)
    (tmp_path / "sr").write_bytes(sr)
    assert len(images) == 20 and sr_volumes(tmp_path / "sr", io.BytesIO(seg)) == {"spleen": TRUE[2]}
