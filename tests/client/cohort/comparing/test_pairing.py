"""Cases are paired by what their scans hold, and by nothing else."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.stored.archives import RELEASES, home_of, unpack
from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, block, command, contents, edit_mask
from tests.support.dicom import write_series
from tests.support.study import read_table, write_manifest


def test_renamed_converted_and_repeated_scans_pair_and_namesakes_do_not(bright, tmp_path):
    scans = {seed: save_nifti(block(seed), tmp_path / f"{seed}.nii.gz") for seed in range(4)}
    write_series(block(4).voxels, AFFINE, series := tmp_path / "Müller_Jane")
    read = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)), sitk.sitkFloat32
    )
    sitk.WriteImage(sitk.DICOMOrient(read, "SAL"), converted := tmp_path / "converted.nrrd")
    moved = nibabel.Nifti1Image(block(3).voxels, AFFINE + np.eye(4, k=3) * 7)
    nibabel.save(moved, elsewhere := tmp_path / "moved.nii")
    a = {"=x": scans[0], "same": scans[1], "t1": scans[2], "t2": scans[2], "t3": scans[2]}
    b = {"y": shutil.copy(scans[0], tmp_path / "copy.nii.gz"), "same": scans[3], "a": scans[2]}
    a |= {"series": series, "shifted": elsewhere}
    b |= {"t1": scans[2], "volume": converted}
    for name, cases in {"a": a, "b": b}.items():
        file = write_manifest(tmp_path / f"{name}.csv", ("case", "image"), *cases.items())
        bright("--manifest", file, "-o", tmp_path / name)
    call = ("compare", tmp_path / "a", tmp_path / "b", "-o", out := tmp_path / "out")
    assert "these have one scan, and each counts as a case: t1 = t2" in command(*call).stderr
    rows = read_table(out / "agreement.csv")
    pairs = {"'=x": "y", "series": "volume", "t1": "t1", "t2": "a"}
    assert {row["case"]: row["case_b"] for row in rows} == pairs
    assert {row["dice"] for row in rows} == {"1.0"}
    assert {
        (row["folder"], row["name"]): row["reason"] for row in read_table(out / "unpaired.csv")
    } == {
        ("A", "same"): "its namesake in B has another scan",
        ("B", "same"): "its namesake in A has another scan",
        ("A", "shifted"): "its scan is not in B",
        ("A", "t3"): "it repeats the scan of another case",
    }
    shutil.rmtree(series)
    said = command(*call)
    assert "(its scan cannot be checked): series" in said.stderr and "3 case(s)" in said.stdout
    assert not any("ller" in file.read_text() for file in out.glob("*.*") if file.is_file())


def test_two_scans_with_equal_voxels_are_told_apart_by_their_files(bright, tmp_path):
    files = [save_nifti(block(), tmp_path / name) for name in ("1.nii", "2.nii.gz")]
    for side, names in {"a": "pq", "b": "zy"}.items():
        lines = zip(names, files, strict=True)
        file = write_manifest(tmp_path / f"{side}.csv", ("case", "image"), *lines)
        bright("--manifest", file, "-o", tmp_path / side)
    command("compare", tmp_path / "a", tmp_path / "b", "-o", out := tmp_path / "out")
    assert [row["case_b"] for row in read_table(out / "agreement.csv")] == ["z", "y"]


def test_only_two_identified_folders_give_a_comparison_that_names_patients(bright, tmp_path):
    for seed, name in enumerate(["DOE_JANE", "ROE_BOB"]):
        folder = tmp_path / "scans" / name
        write_series(block(seed).voxels, AFFINE, folder, PatientName=name.replace("_", "^"))
    bright(tmp_path / "scans", "-o", named := tmp_path / "named", "--identify")
    bright(tmp_path / "scans/DOE_JANE", "-o", plain := tmp_path / "plain")
    edit_mask(named / "DOE_JANE_mask.nii.gz")
    for pair, shown in {(named, plain): False, (plain, named): False, (named, named): True}.items():
        command("compare", *pair, "-o", tmp_path / "out")
        assert any(b"OE_" in content for content in contents(tmp_path / "out")) == shown


def test_a_case_that_the_manifest_calls_by_its_patients_id_is_called_so_in_errors(bright, tmp_path):
    write_series(block().voxels, AFFINE, tmp_path / "SECRET123")
    file = write_manifest(tmp_path / "cases.csv", ("case", "image"), ("SECRET123", "SECRET123"))
    bright("--manifest", file, "-o", a := tmp_path / "a")
    (a / "SECRET123_mask.nii.gz").unlink()
    assert "error: SECRET123: " in command("compare", a, a, "-o", tmp_path / "c", status=1).stderr


def test_folders_of_other_scans_are_refused(bright, top):
    bright(save_nifti(block(9), top / "001.nii"), "-o", top / "other")
    said = command("compare", top / "a", top / "other", "-o", top / "out", status=1).stderr
    assert "have no scan in common" in said and not (top / "out").exists()


def test_a_case_off_the_manifest_is_in_no_figure_before_any_run_has_seen_that(top):
    lines = (file := top / "cases.csv").read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:-1]))
    said = command("compare", top / "a", top / "b", "-o", top / "out", "--corrected")
    assert (
        "4 case(s) in common" in said.stdout and "(withdrawn from its manifest): 005" in said.stderr
    )


@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_results_pair_with_todays(bright, release, tmp_path):
    new, out = tmp_path / "new", tmp_path / "out"
    with home_of(release) as home:
        study = unpack(release, home) / "study"
        bright(study / "scans", "-o", new)
        before, call = snapshot(study), ("compare", study / "results", new, "-o", out)
        assert "001: in A, the model's own mask was not kept" in command(*call, status=1).stderr
        assert [row["dice"] for row in read_table(out / "agreement.csv")] == ["", "1.0", "1.0"]
        if (study / "results/evaluation.csv").exists():
            command("evaluate", new, "--reference", study / "labels/{case}.nii.gz")
            command(*call, "--corrected")
            edited, *same = (
                row["dice_difference"] for row in read_table(out / "paired_scores.csv")
            )
            assert float(edited) and same == ["0.0", "0.0"]
        assert snapshot(study) == before
