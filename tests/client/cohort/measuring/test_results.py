"""`measure` on a results folder."""

import json
import shutil

import numpy as np
import pytest
import trimesh

import monai_triton
from tests.support import save_nifti, snapshot
from tests.support.cohort import (
    AFFINE,
    TRUE,
    VOXEL_ML,
    block,
    command,
    edit_mask,
    masks,
    rows,
    save_rows,
)
from tests.support.dicom import write_series
from tests.support.study import column, read_table, write_manifest, write_study


def measures(folder, name):
    return column(folder, name, "measures.csv")


def methods(folder):
    return json.loads((folder / "provenance.json").read_text())["methods"]


def test_it_agrees_with_the_table_of_results_and_leaves_that_alone(out):
    before = snapshot(out)
    found = monai_triton.measure(out, hu=(111, None))
    for name in ("label", "voxels", "volume_ml", "mean_intensity", "touches_edge", "source"):
        assert measures(out, name) == column(out, name)
    assert [row["median_intensity"] for row in found] == [110, 111, 112]
    assert [row["volume_ml_hu_from_111"] for row in found] == [0, *TRUE[1:]]
    changed = {name for name, content in before.items() if snapshot(out)[name] != content}
    assert changed == {"provenance.json", ".monai-triton/written.json"}
    assert "from 111 HU included their ends" in methods(out)


def test_a_correction_counts_at_once_and_outdates_the_earlier_measures(bright, scans, out):
    bright(scans, "-o", out, "--format=nifti", "--format=nrrd")
    command("measure", out)
    edit_mask(out / "p0_mask.nii.gz")
    assert "measures.csv is older than p0" in bright(scans, "-o", out).stderr
    assert "diameter" not in methods(out) and "is older" in (out / "index.html").read_text()
    edited = edit_mask(out / "p0_mask.nii.gz", np.s_[16:20, 2:6, 8:10], 2)
    before = masks(out)
    with pytest.warns(UserWarning, match="p1, p2: a level's label is absent"):
        first, added, *_ = monai_triton.measure(out, parts=True, levels="label 2")
    assert first["sd_intensity"] == pytest.approx(block().voxels[edited == 1].std())
    assert (first["parts"], first["warnings"], added["voxels"]) == (2, "edited", 32)
    assert masks(out) == before
    assert "diameter" in methods(out) and "is older" not in (out / "index.html").read_text()


def test_both_tables_follow_a_correction_that_is_made_and_undone(out):
    models = (file := out / "p0_mask.nii.gz").read_bytes()
    count = edit_mask(file).sum()
    for expected in (count, block().spleen.sum()):
        command("measure", out)
        assert measures(out, "voxels")["p0"] == column(out, "voxels")["p0"] == str(expected)
        file.write_bytes(models)


def test_a_bad_case_gives_no_wrong_number_and_stops_no_other(bright, scans, out):
    (scans / "p3.nii.gz").write_bytes(b"no scan")
    bright(scans, "-o", out, status=1)
    (scans / "p0.nii.gz").unlink()
    save_nifti(block(5), scans / "p1.nii.gz")
    said = command("measure", out, status=1).stderr
    assert measures(out, "volume_ml") == {
        "p0": str(TRUE[0]),
        "p1": "",
        "p2": str(TRUE[2]),
        "p3": "",
    }
    assert measures(out, "median_intensity") == {"p0": "", "p1": "", "p2": "112.0", "p3": ""}
    errors = column(out, "error", "measures_wide.csv")
    assert "run segment on it again" in errors["p0"]
    assert "only its shapes" in errors["p0"] and "has changed" in errors["p1"]
    assert all(f"error: {case}: {errors[case]}" in said for case in ("p0", "p1", "p3"))


def test_the_users_columns_come_along_and_a_withdrawn_case_does_not(bright, tmp_path):
    manifest, out = write_study(tmp_path), tmp_path / "out"
    bright("--manifest", manifest, "-o", out)
    write_manifest(manifest, *(line.split(",") for line in manifest.read_text().split()[:3]))
    save_rows(out, [row | {"weight": f"7{n}"} for n, row in enumerate(rows(out))][::-1])
    command("measure", out)
    wide = [(r["case"], r["site"], r["weight"]) for r in read_table(out / "measures_wide.csv")]
    assert wide == [("001", "00", "70"), ("002", "01", "71")]
    assert column(out, "warnings")["003"] == "withdrawn" and "diameter" in methods(out)


def test_the_patients_columns_are_those_of_the_results(bright, scans, out):
    assert "run segment --identify first" in command("measure", out, "--identify", status=2).stderr
    command("measure", out)
    assert "SECRET" not in (out / "measures_wide.csv").read_text()
    bright(scans, "-o", out, "--identify")
    command("measure", out)
    for name in ("patient_id", "patient_name", "study_date", "accession_number", "study_uid"):
        assert column(out, name, "measures_wide.csv") == column(out, name)
        assert column(out, name)["p2"]
    (out / "measures.csv").write_text("mine")
    assert "run measure again" in bright(scans, "-o", out).stderr
    assert b"SECRET" not in b"".join(file.read_bytes() for file in out.rglob("*.csv"))
    assert [file.read_text() for file in out.glob("set_aside/*/measures*")] == ["mine"]


@pytest.mark.parametrize("format", ["dicom-seg", "rtstruct"])
def test_a_mask_that_only_dicom_holds_is_measured_on_slices_that_were_resampled(
    bright, tmp_path, format
):
    write_series(block().voxels, AFFINE, tmp_path / "ct", keep=[*range(10), 10, 12, 14, 16, 18])
    bright(tmp_path / "ct", "-o", out := tmp_path / "out", "--format", format)
    (row,) = monai_triton.measure(out)
    assert "resampled_grid" in row["warnings"] and row["median_intensity"] == 110
    assert "1 scan(s) with tilted or unevenly spaced slices" in methods(out)
    assert row["volume_ml"] == pytest.approx(float(rows(out)[0]["volume_ml"]), rel=0.1)


def test_a_moved_folder_is_only_read_if_another_takes_the_tables(scans, out, tmp_path):
    for folder in (scans, out):
        shutil.move(folder, tmp_path / "moved" / folder.name)
    before = snapshot(moved := tmp_path / "moved/out")
    command("measure", moved, "-o", tmp_path / "m", "--format", "stl")
    assert snapshot(moved) == before and measures(tmp_path / "m", "max_intensity")["p2"] == "112.0"
    assert trimesh.load(*(tmp_path / "m/p2_meshes").iterdir()).volume == pytest.approx(
        1000 * TRUE[2], rel=0.01
    )
    shutil.copytree(moved, tmp_path / "other")
    said = command("measure", moved, "-o", tmp_path / "other", status=1).stderr
    assert "holds other results" in said
    assert "not a results folder" in command("measure", tmp_path / "moved", status=1).stderr


def test_meshes_in_a_results_folder_follow_a_later_correction(bright, scans, out):
    before = masks(out)
    command("measure", out, "--format", "stl")
    (file,) = (out / "p0_meshes").iterdir()
    assert masks(out) == before and "p0_meshes/" in column(out, "outputs")["p0"]
    edited = edit_mask(out / "p0_mask.nii.gz")
    bright(scans, "-o", out, "--format=nifti", "--format=nrrd", "--format=stl")
    assert trimesh.load(file).volume == pytest.approx(1000 * VOXEL_ML * edited.sum(), rel=0.01)
    edited = edit_mask(out / "p0_mask.nii.gz", value=0)
    mine = (out / "p0_mask.nii.gz").read_bytes()
    command("measure", out, "--format", "stl")
    assert trimesh.load(file).volume == pytest.approx(1000 * VOXEL_ML * edited.sum(), rel=0.01)
    assert measures(out, "voxels") == column(out, "voxels")
    assert (out / "p0_mask.nii.gz").read_bytes() == mine
