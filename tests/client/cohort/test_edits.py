"""A correction reaches the table with no server, and the model's own mask is kept beside it."""

import contextlib
import shutil

import nibabel
import numpy as np
import pydicom
import pytest

from monai_triton import evaluate
from monai_triton.cohort.review.cohort import CohortReview
from tests.support import save_nifti, snapshot
from tests.support.cohort import block, command, edit_mask, rows
from tests.support.dicom import itk_volume, posed, write_series
from tests.support.study import column, save_labels, shifted, write_manifest

NO_SERVER = ("--url", "grpc://127.0.0.1:1")
OWN_DICE = [4 / 5, 5 / 6, 6 / 7]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def segment(study, status=0):
    manifest = study.parent / "cases.csv"
    return command("segment", "--manifest", manifest, "-o", study, *NO_SERVER, status=status)


def review(study):
    CohortReview(study, print).close()


@pytest.mark.parametrize(
    ("how", "name"),
    [
        (segment, "001_mask.nii.gz"),
        (evaluate, "001_labels/spleen.nii.gz"),
        (review, "001_mask.nii.gz"),
    ],
)
def test_an_edit_reaches_the_table_and_the_other_files(study, how, name):
    formats = ("--format=per-label", "--format=nrrd", *NO_SERVER)
    command("segment", "--manifest", study.parent / "cases.csv", "-o", study, *formats)
    voxels = edit_mask(study / name)
    how(study)
    row = rows(study)[0]
    assert (row["voxels"], row["warnings"]) == (str(voxels.sum()), "edited")
    assert float(row["mean_intensity"]) == round(block(0).voxels[voxels > 0].mean(), 3)
    assert np.array_equal(itk_volume(study / "001.seg.nrrd")[0], voxels)
    assert not (study / "set_aside").exists()


def test_only_the_run_after_an_edit_calls_it_done_earlier(study):
    edit_mask(study / "001_mask.nii.gz")
    first, second = segment(study), segment(study)
    assert "(edited) ->" in first.stdout and "was edited; it is kept" in first.stderr
    assert "(edited) (done earlier) ->" in second.stdout


def test_an_edit_is_measured_even_where_its_scan_is_gone(study):
    count = edit_mask(study / "001_mask.nii.gz").sum()
    shutil.rmtree(study.parent / "scans")
    evaluate(study)
    assert (rows(study)[0]["voxels"], rows(study)[0]["mean_intensity"]) == (str(count), "")


def test_a_file_that_is_still_being_saved_is_left_alone(study):
    command("segment", study.parent / "scans", "-o", study, "--format=nrrd", *NO_SERVER)
    (file := study / "001_mask.nii.gz").write_bytes(half := file.read_bytes()[:200])
    review(study)
    assert file.read_bytes() == half


def test_a_scan_that_needs_the_server_fails_and_costs_no_edit(study):
    count = edit_mask(study / "003_mask.nii.gz").sum()
    save_nifti(block(7), study.parent / "scans/s0.nii.gz")
    assert "127.0.0.1:1" in segment(study, status=1).stderr
    assert column(study, "voxels")["003"] == str(count)
    assert (rows(study)[0]["warnings"], rows(study)[0]["volume_ml"]) == ("outdated", "")


def test_a_review_of_an_untouched_folder_writes_nothing(study):
    before = snapshot(study)
    review(study)
    assert snapshot(study) == before


def test_a_verdict_on_an_edit_holds_once_the_edit_is_recorded(study):
    with contextlib.closing(CohortReview(study, print)) as cohort:
        edit_mask(study / "001_mask.nii.gz")
        cohort.judge("001", cohort.listing()["cases"][0]["state"], "accepted", None, "")
    assert (rows(study)[0]["verdict"], rows(study)[0]["warnings"]) == ("accepted", "edited")


def test_the_models_own_mask_is_scored_whatever_became_of_it(study):
    for seed in (0, 1):
        save_labels(shifted(seed), study / f"00{seed + 1}_mask.nii.gz")
    segment(study)
    edit_mask(study / "002_mask.nii.gz")
    lines = [(name, f"scans/s{n}.nii.gz", f"labels/r{n}.nii.gz") for n, name in enumerate("abc")]
    write_manifest(study.parent / "cases.csv", ("case", "image", "reference"), *lines)
    segment(study)
    scores = evaluate(study)
    assert [row["dice"] for row in scores] == pytest.approx(OWN_DICE, abs=1e-6)
    assert [row["edited"] for row in scores] == [True, True, False]
    first = evaluate(study, corrected=True)[0]
    assert (first["dice"], first["scored_mask"]) == (1, "corrected")
    kept = nibabel.load(study / "model_masks/a_mask.nii.gz")
    assert np.array_equal(kept.dataobj, block(0).spleen)


def test_a_folder_without_the_copies_gains_them_and_leaves_out_what_it_cannot(study):
    shutil.rmtree(study / ".monai-triton/masks")
    save_labels(shifted(0), study / "001_mask.nii.gz")
    said = command("evaluate", study).stdout
    assert "2 of 3 cases scored" in said and "Left out: 1 corrected" in said
    shutil.rmtree(study / ".monai-triton/masks")
    review(study)
    save_labels(shifted(1), study / "002_mask.nii.gz")
    assert [row["dice"] for row in evaluate(study)] == pytest.approx(
        [None, *OWN_DICE[1:]], abs=1e-6
    )


@pytest.mark.parametrize("fate", ["deleted", "resampled"])
def test_the_models_score_does_not_depend_on_what_became_of_a_correction(study, fate):
    before = [row["dice"] for row in evaluate(study)]
    voxels = edit_mask(file := study / "001_mask.nii.gz")
    if fate == "deleted":
        evaluate(study)
        file.unlink()
    else:
        nibabel.save(nibabel.Nifti1Image(voxels[::2], np.diag([8.0, 3, 5, 1])), file)
    assert [row["dice"] for row in evaluate(study)] == before


def test_a_corrected_mask_that_is_lost_is_made_again_from_its_labels_files(study):
    command("segment", study.parent / "scans", "-o", study, "--format=per-label", *NO_SERVER)
    voxels = edit_mask(study / "001_labels/spleen.nii.gz")
    segment(study)
    (study / "001_mask.nii.gz").unlink()
    segment(study)
    assert np.array_equal(nibabel.load(study / "001_mask.nii.gz").dataobj, voxels)
    assert rows(study)[0]["voxels"] == str(voxels.sum()) and not (study / "set_aside").exists()


@pytest.mark.slow
def test_the_models_seg_of_a_tilted_series_is_scored_after_a_correction(bright, tmp_path):
    phantom = posed("tilted")
    write_series(phantom.voxels, phantom.affine, tmp_path / "scans/p")
    bright(tmp_path / "scans", "-o", tmp_path / "truth")
    bright(tmp_path / "scans", "-o", out := tmp_path / "out", "--format=dicom-seg")
    reference = f"{tmp_path}/truth/{{case}}_mask.nii.gz"
    (before,) = evaluate(out, reference=reference)
    seg = pydicom.dcmread(out / "p_seg.dcm")
    seg.PixelData = bytes(len(seg.PixelData) // 2) + seg.PixelData[len(seg.PixelData) // 2 :]
    seg.save_as(out / "p_seg.dcm")
    (after,) = evaluate(out, reference=reference)
    assert after["edited"] and after["dice"] == before["dice"] > 0.9
