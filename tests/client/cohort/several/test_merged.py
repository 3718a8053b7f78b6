"""`--merge`: one mask for each case, which follows the models' masks."""

import json

import highdicom
import numpy as np
import pydicom
import pytest

from monai_triton import Client, segment_cohort
from tests.client.cohort.several.bodies import rough, scan, spots, voxels_of
from tests.support import save_nifti, snapshot
from tests.support.cohort import command, contents, edit_mask, rows

FAR = np.s_[3:5, 3:5, 3:5]


def test_the_later_model_wins_and_the_folder_remembers_the_order(segment, scans, out, no_inference):
    assert str(out / "merged/p0_mask.nii.gz") in segment("rough", "spots", "--merge").stdout
    save_nifti(scan(2), scans / "p2.nii.gz")
    segment("spots", "rough")
    for seed in range(3):
        merged = voxels_of(out / f"merged/p{seed}_mask.nii.gz")
        assert np.array_equal(merged, np.where(spots(seed), 3, rough(seed)))
    assert json.loads((out / "provenance.json").read_text())["merged"] == ["rough", "spots"]
    no_inference()
    before = snapshot(out)
    assert len(rows(out)) == 9 and "merged" not in segment().stdout and snapshot(out) == before
    assert "take" not in command("segment", out / "merged", "--dry-run", status=None).stdout
    segment("spots", "rough", "--merge", source=[scans / "p1"])
    assert np.array_equal(voxels_of(out / "merged/p0_mask.nii.gz"), np.choose(rough(0), [0, 2, 3]))
    segment("--no-merge")
    assert not any((out / "merged").iterdir()) and not (out / "set_aside").exists()


def test_it_follows_a_correction_and_an_edit_of_its_own_is_never_lost(segment, scans, out):
    segment("rough", "spots", "--merge")
    edit_mask(file := out / "merged/p0_mask.nii.gz", np.s_[:2], 2)
    edited = file.read_bytes()
    segment()
    assert file.read_bytes() == edited
    edit_mask(out / "p0.spots_mask.nii.gz", FAR)
    said = command("evaluate", out, "--reference", out / "{case}.rough_mask.nii.gz").stderr
    assert "set aside" in said and edited in contents(out / "set_aside")
    assert (voxels_of(file)[FAR] == 3).all() and not voxels_of(file)[:2].any()

    edit_mask(out / "p0.rough_mask.nii.gz", FAR, 3)  # this would be taken for a lesion
    assert "cannot be merged" in segment(status=1).stderr and not file.exists()


def test_a_case_that_lacks_a_models_mask_has_no_merged_one(segment, scans, out):
    segment("rough", "spots", "--merge")
    save_nifti(scan(3), scans / "p0.nii.gz")
    assert "1 case(s) have no merged mask" in segment("rough").stderr
    assert {file.name for file in (out / "merged").iterdir()} == {"order.json", "p1_mask.nii.gz"}


def test_one_seg_holds_all_the_models_in_a_folder_or_as_one_file(segment, scans, tmp_path):
    one = {"source": [scans / "p1"], "out": tmp_path / "one.dcm"}
    assert "--merge" in segment("rough", "spots", **one, status=2).stderr
    segment("rough", "spots", "--merge", **one)
    segment("rough", "spots", "--merge", "--format=dicom-seg", source=one["source"])
    for file in (one["out"], tmp_path / "out/merged/p1_seg.dcm"):
        seg = highdicom.seg.segread(file)
        assert [s.SegmentLabel for s in seg.SegmentSequence] == ["organ", "spot", "lesion"]
        counts = seg.get_volume().array.astype(bool).sum((0, 1, 2))
        assert counts.tolist() == [(rough(1) == 1).sum(), 27, 18]
    one["out"] = tmp_path / "none.nii.gz"
    assert "for MR" in segment("rough", "mr", "--merge", **one, status=1).stderr
    assert not one["out"].exists()


def test_a_merged_seg_follows_the_headers_of_a_series_that_is_anonymised_in_place(
    segment, scans, tmp_path
):
    segment("rough", "spots", "--merge", "--format=dicom-seg", source=[scans / "p1"])
    for file in (scans / "p1").iterdir():
        image = pydicom.dcmread(file)
        image.PatientName = "Anonymous"
        image.save_as(file)
    segment(source=[scans / "p1"])
    assert pydicom.dcmread(tmp_path / "out/merged/p1_seg.dcm").PatientName == "Anonymous"


def test_the_order_of_a_run_that_made_nothing_binds_no_later_one(segment, scans, tmp_path):
    (bad := tmp_path / "bad.nii").write_bytes(b"cut")
    segment("mr", "tissue", "--merge", source=[bad], status=1)
    assert "merged" not in segment("rough", source=[scans / "p1"]).stderr


@pytest.mark.filterwarnings("ignore:.*not yet whole")
def test_jobs_side_by_side_add_a_model_and_merge_as_one_job_does(segment, url, scans, tmp_path):
    for folder in (tmp_path / "one", tmp_path / "out"):
        segment("rough", out=folder)
    segment("rough", "spots", "--merge", out=tmp_path / "one")
    with Client(url) as client:
        options = {"models": ["rough", "spots"], "merge": True, "shard": "1/2"}
        next(first := segment_cohort(client, scans, out=tmp_path / "out", **options))
        assert "must agree" in segment("rough", "--shard=2/2", status=1).stderr
        segment("rough", "spots", "--merge", "--shard=2/2")
        list(first)
    for name in ("results.csv", "provenance.json", *(f"merged/p{n}_mask.nii.gz" for n in (0, 1))):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
