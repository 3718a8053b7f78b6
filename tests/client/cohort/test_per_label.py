"""The folder of a scan's labels keeps the promises of the results folder."""

import contextlib
import shutil

import nibabel
import numpy as np
import pytest

from monai_triton import evaluate, segment_cohort
from monai_triton.cohort.review.cohort import CohortReview
from tests.support import save_nifti, snapshot
from tests.support.cohort import block, command, contents, edit_mask, rows
from tests.support.study import write_manifest, write_study

PER_LABEL = "--format=per-label"


def voxels_of(file):
    return np.asarray(nibabel.load(file).dataobj)


@pytest.fixture
def again(bright, scans, out, no_inference):
    """Runs the command once more, after the labels' files were made from the masks alone."""
    no_inference()
    bright(scans, "-o", out, PER_LABEL)
    return lambda *arguments, **options: bright(scans, "-o", out, *arguments, **options)


def test_alone_it_brings_the_mask_that_is_scored_and_reviewed(bright, tmp_path):
    out = tmp_path / "results"
    bright("--manifest", write_study(tmp_path), "-o", out, PER_LABEL)
    assert rows(out)[0]["outputs"] == "001_mask.nii.gz;001_labels/"
    mask = voxels_of(out / "001_mask.nii.gz")
    assert mask.any() and np.array_equal(voxels_of(out / "001_labels/spleen.nii.gz"), mask)
    assert [row["status"] for row in evaluate(out)] == ["ok"] * 3
    with contextlib.closing(CohortReview(out, print)) as cohort:
        first = cohort.listing()["cases"][0]
        assert "mask" in cohort.view(first["id"], first["state"]).volumes


def test_a_cohort_from_python_gets_it(bright_client, scans, tmp_path):
    (row,) = segment_cohort(bright_client, scans / "p1.nii.gz", out=tmp_path, formats="per-label")
    assert row["outputs"] == "p1_mask.nii.gz;p1_labels/"
    assert np.array_equal(voxels_of(tmp_path / "p1_labels/spleen.nii.gz"), block(1).spleen)


def test_only_what_is_missing_is_made_again(again, out):
    assert np.array_equal(voxels_of(out / "p2_labels/spleen.nii.gz"), block(2).spleen)
    before = snapshot(out)
    assert again(PER_LABEL).stdout.count("done earlier") == 3
    shutil.rmtree(out / "p0_labels")
    assert again(PER_LABEL).stdout.count("done earlier") == 2
    assert snapshot(out) == before


def test_it_follows_an_edit_of_the_mask(again, out):
    edit_mask(out / "p0_mask.nii.gz")
    edited = edit_mask(out / "p0_mask.nii.gz", np.s_[0, 0, 0], 7)
    again()
    assert np.array_equal(voxels_of(out / "p0_labels/spleen.nii.gz"), edited == 1)
    assert np.array_equal(voxels_of(out / "p0_labels/label_7.nii.gz"), edited == 7)
    assert not (out / "set_aside").exists()


def test_an_edited_file_reaches_the_mask_and_the_table_until_it_is_undone(again, out):
    original = (file := out / "p0_labels/spleen.nii.gz").read_bytes()
    edit_mask(file)
    edited, saved = edit_mask(file, np.s_[4:6], 0), file.read_bytes()
    again()
    assert np.array_equal(voxels_of(out / "p0_mask.nii.gz"), edited) and file.read_bytes() == saved
    assert (rows(out)[0]["voxels"], rows(out)[0]["warnings"]) == (str(edited.sum()), "edited")
    file.write_bytes(original)
    again()
    assert np.array_equal(voxels_of(out / "p0_mask.nii.gz"), block(0).spleen)
    assert rows(out)[0]["warnings"] == ""


def test_an_edited_file_takes_voxels_from_another_label_unless_that_was_edited_too(again, out):
    both = edit_mask(out / "p0_mask.nii.gz", np.s_[16:20, 14:18, 8:10], 7)
    again()
    edit_mask(out / "p0_labels/spleen.nii.gz", np.s_[16, 14, 8])
    again()
    both[16, 14, 8] = 1
    assert np.array_equal(voxels_of(out / "p0_mask.nii.gz"), both)
    assert np.array_equal(voxels_of(out / "p0_labels/label_7.nii.gz"), both == 7)
    for name in ("spleen", "label_7"):
        edit_mask(out / f"p0_labels/{name}.nii.gz", np.s_[0, 0, 0])
    before = contents(out / "p0_labels")
    assert "overlap" in again(status=1).stderr and contents(out / "p0_labels") == before


def test_a_file_and_its_mask_that_disagree_are_both_kept(again, out):
    for case, value in (("p0", 1), ("p1", 0)):  # p1's file is only saved again
        edit_mask(out / f"{case}_labels/spleen.nii.gz", np.s_[0, 0, 0], value)
        edited = edit_mask(out / f"{case}_mask.nii.gz")
    edit_mask(out / "p2_labels/spleen.nii.gz", value=2)
    again(status=1)
    first, second, third = rows(out)
    assert "in different ways" in first["error"] and "several labels" in third["error"]
    assert voxels_of(out / "p0_labels/spleen.nii.gz")[0, 0, 0] and not second["error"]
    assert np.array_equal(voxels_of(out / "p1_labels/spleen.nii.gz"), edited)


def test_an_edited_file_outlives_its_mask_and_a_damaged_one_is_made_again(again, out):
    edited = edit_mask(out / "p0_labels/spleen.nii.gz")
    (out / "p0_mask.nii.gz").unlink()
    (out / "p1_labels/spleen.nii.gz").write_bytes(b"cut")
    again()
    assert np.array_equal(voxels_of(out / "p0_mask.nii.gz"), edited)
    assert np.array_equal(voxels_of(out / "p1_labels/spleen.nii.gz"), block(1).spleen)


def test_what_is_not_ours_stays_and_costs_only_that_format(bright, scans, out):
    theirs = save_nifti(block(5), out / "p0_labels/spleen.nii.gz").read_bytes()
    (out / "p1_labels").write_text("mine")
    said = bright(scans, "-o", out, PER_LABEL, "--format=nrrd", status=1)
    assert "did not write it" in said.stderr and "not a folder" in said.stderr
    assert {theirs, b"mine"} <= contents(out) and not (out / "set_aside").exists()
    assert len(list(out.glob("*.seg.nrrd"))) == 3 and (out / "p2_labels/spleen.nii.gz").exists()

    file = out / "p0_labels/spleen.nii.gz"
    said = bright(scans / "p0.nii.gz", file, "-o", out, PER_LABEL, "--overwrite", status=1)
    assert "is an input" in said.stderr and file.read_bytes() == theirs
    bright(scans / "p0.nii.gz", "-o", out, PER_LABEL, "--overwrite")
    assert np.array_equal(voxels_of(file), block(0).spleen)


@pytest.mark.filterwarnings("ignore:.*without scores")
def test_a_corrected_file_that_has_become_a_reference_stays(bright, scans, out, tmp_path):
    bright(scans, "-o", out, PER_LABEL)
    edited = edit_mask(file := out / "p0_labels/spleen.nii.gz")
    lines = ("case", "image", "reference"), ("p0", scans / "p0.nii.gz", file)
    call = ("--manifest", write_manifest(tmp_path / "cases.csv", *lines), "-o", out)
    bright(*call)
    count = block(0).spleen.sum()
    assert evaluate(out)[0]["dice"] == pytest.approx(2 * count / (count + edited.sum()), abs=1e-6)
    said = bright(*call, "--overwrite", status=1)
    assert "is an input" in said.stderr and np.array_equal(voxels_of(file), edited)


def test_another_models_files_are_set_aside_but_not_through_a_link(bright, scans, tmp_path):
    first, second, scan = tmp_path / "first", tmp_path / "second", scans / "p0.nii.gz"
    bright(scan, "-o", first, PER_LABEL)
    shutil.copyfile(first / "p0_labels/spleen.nii.gz", other := first / "p0_labels/liver.nii.gz")
    second.mkdir()
    (second / "p0_labels").symlink_to(other.parent)
    bright(scan, "-o", second, "--overwrite")
    assert len(list(other.parent.iterdir())) == 2
    for name in ("p0_mask.nii.gz", "reports/p0.json"):
        (first / name).unlink()
    bright(scan, "-o", first, PER_LABEL, "--overwrite")
    assert not other.exists() and (first / "set_aside/1/p0_labels/liver.nii.gz").exists()


def test_its_files_are_no_scans_even_when_edited(again, out):
    edit_mask(out / "p0_labels/spleen.nii.gz")
    scan = save_nifti(block(5), out / "p1_labels/scan.nii.gz")
    assert command("segment", out, "--dry-run").stdout.splitlines() == [f"take {scan}"]


def test_it_is_renamed_with_its_case(bright, again, scans, out, tmp_path):
    (manifest := tmp_path / "cases.csv").write_text(f"case,image\nfirst,{scans}/p0.nii.gz\n")
    assert "done earlier" in bright("--manifest", manifest, "-o", out, PER_LABEL).stdout
    assert np.array_equal(voxels_of(out / "first_labels/spleen.nii.gz"), block(0).spleen)
    assert not (out / "p0_labels").exists() and not (out / "set_aside").exists()


def test_one_file_cannot_hold_it(bright, scans, tmp_path):
    said = bright(scans / "p0.nii.gz", "-o", tmp_path / "mask.nii.gz", PER_LABEL, status=2)
    assert "give -o a folder" in said.stderr
