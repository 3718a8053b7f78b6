"""Scans with masks that no results folder holds, and the files that `measure` leaves."""

import json
import stat

import nibabel
import numpy as np
import pytest
import trimesh
from PIL import Image

import monai_triton
from tests.client.cohort.measuring.bodies import NAMES, OBLIQUE, body, by_label, save
from tests.support import snapshot
from tests.support.cohort import block, command, contents
from tests.support.dicom import write_series
from tests.support.study import read_table, write_manifest


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        ct, labels = body(seed)
        save(ct, tmp_path / f"scans/{name}.nii.gz", OBLIQUE)
        save(labels, tmp_path / f"labels/{name}.nii.gz", OBLIQUE, NAMES)
    return tmp_path


def measure(*arguments, masks="labels/{case}.nii.gz", **options):
    return command("measure", "scans", "--masks", masks, "-o", "m", *arguments, **options)


def median(seed, value=1):
    ct, labels = body(seed)
    return str(np.median(ct[labels == value]))


def test_the_wide_table_has_a_row_for_each_case_with_the_manifests_columns(study):
    manifest = write_manifest(
        study / "cases.csv",
        ("case", "image", "Mask", "age", "error", "note"),
        ("007", "scans/a.nii.gz", "labels/a.nii.gz", "61", "mine", "=1+1"),
        ("008", "scans/b.nii.gz", "labels/gone.nii.gz", "-3", "", ""),
    )
    said = command("measure", "--manifest", manifest, "-o", "m", "--hu", "-29:150", status=1)
    assert "error: 008: its mask is missing" in said.stderr
    first, second = read_table(study / "m/measures_wide.csv")
    assert (first["case"], first["muscle_median_intensity"]) == ("007", median(0))
    assert (first["error"], first["error (yours)"], first["note"]) == ("", "mine", "'=1+1")
    assert float(first["vertebrae_L3_volume_ml_hu_-29_to_150"]) > 0 and "Mask" not in first
    assert (second["age"], second["muscle_volume_ml"]) == ("-3", "") and second["error"]


def test_a_value_that_a_map_without_names_lacks_is_zero_but_a_named_label_is_unknown(study):
    ct, labels = body()
    for name, voxels in {"b": labels, "c": 0 * labels}.items():
        save(ct, study / f"scans/{name}.nii.gz", OBLIQUE)
        save(voxels, study / f"labels/{name}.nii.gz", OBLIQUE)
    measure("--parts")
    wide = read_table(study / "m/measures_wide.csv")
    assert [row["label_3_parts"] for row in wide] == ["", "3", "0"]
    assert [row["lesion_parts"] for row in wide] == ["3", "", ""]
    assert (wide[2]["label_3_volume_ml"], wide[2]["label_3_median_intensity"]) == ("0.0", "")


def test_a_manifest_may_have_the_users_own_names_for_its_columns(study):
    header = ("PatientID", "Path", "Drawn", "mask")
    write_manifest(study / "cases.csv", header, ("7", "scans/b.nii.gz", "labels/b.nii.gz", "worn"))
    (row,) = monai_triton.measure(
        manifest="cases.csv", out="m", columns={"mask": "Drawn"}, labels=1
    )
    assert (row["case"], str(row["median_intensity"]), row["mask"]) == ("7", median(1), "worn")


def test_a_file_for_each_label_may_overlap_and_a_bad_one_costs_only_its_label(study):
    labels = body()[1]
    for name, inside in {"muscle": labels == 1, "all": labels > 0, "none": labels > 9}.items():
        save(inside.astype(np.uint8), study / f"each/a/{name}.nii.gz", OBLIQUE)
    (study / "each/a/damaged.nii.gz").write_bytes(b"no")
    save((labels == 1).astype(np.uint8), study / "each/b/muscle.nii.gz", OBLIQUE)
    measure(masks="each/{case}", status=1)
    rows = {(row["case"], row["label"]): row for row in read_table(study / "m/measures.csv")}
    assert [rows[case, "muscle"]["median_intensity"] for case in "ab"] == [median(0), median(1)]
    voxels = [rows["a", name]["voxels"] for name in ("all", "none", "damaged")]
    assert voxels == [str((labels > 0).sum()), "0", ""]
    assert [key for key, row in rows.items() if row["error"]] == [("a", "damaged")]


def test_a_mask_may_be_flipped_and_lie_among_the_scans_but_not_on_another_grid(study):
    image = nibabel.load("labels/a.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(image, "scans/a_seg.nii.gz")
    save(body()[1], study / "scans/b_seg.nii.gz")
    said = measure(masks="scans/{case}_seg.nii.gz", status=1)
    *of_a, of_b = read_table(study / "m/measures.csv")
    assert {row["case"] for row in of_a} == {"a"} and of_a[0]["median_intensity"] == median(0)
    assert "does not lie on the scan's grid" in of_b["error"] and of_b["error"] in said.stderr


@pytest.mark.parametrize("format", ["dicom-seg", "rtstruct"])
def test_dicom_masks_are_read_and_no_patient_is_named_unasked(bright, tmp_path, format):
    phantom, scan = block(), tmp_path / "SECRET123/ct"
    write_series(phantom.voxels, phantom.affine, scan)
    bright(scan, "-o", mask := tmp_path / "SECRET123/mask.dcm", "--format", format)
    arguments = ("measure", scan.parent, "--masks", mask, "-o", tmp_path / "m", "--slices")
    said = command(*arguments)
    (row,) = read_table(tmp_path / "m/measures.csv")
    assert (int(row["voxels"]), row["max_intensity"]) == (phantom.spleen.sum(), "110.0")
    assert b"SECRET" not in b"".join([*contents(tmp_path / "m"), said.stderr.encode()])
    command(*arguments, "--identify")
    (row,) = read_table(tmp_path / "m/measures_wide.csv")
    assert (row["patient_id"], row["study_date"]) == ("SECRET123", "2024-01-02")


def test_a_scan_that_lost_its_spacing_is_refused_until_that_is_accepted(study):
    for folder, voxels in zip(("scans", "labels"), body(), strict=True):
        save(voxels, study / folder / "a.nii.gz", np.eye(4))
    assert "--accept assumed_spacing" in measure(status=1).stderr
    measure("--accept", "assumed_spacing")
    assert by_label(study / "m/measures.csv")["label 2"]["volume_ml"] == "0.21"


def test_earlier_tables_go_and_one_that_the_user_changed_is_set_aside(study):
    measure("--parts", "--slices")
    for name in ("measures_parts.csv", "measures.csv"):
        (study / "m" / name).write_text(f"my {name}")
    (study / "m/results.csv").write_text("mine")
    record = json.loads((file := study / "m/measures.json").read_text())
    file.write_text(json.dumps(record | {"files": record["files"] | {"results.csv": "*"}}))
    said = measure()
    assert "earlier measure were removed: measures_slices.csv" in said.stderr
    left = {file.name for file in (study / "m").glob("*.csv")}
    assert left == {"measures.csv", "measures_wide.csv", "results.csv"}
    assert {b"my measures_parts.csv", b"my measures.csv"} < contents(study / "m/set_aside")
    before = snapshot(study / "m")
    assert not measure().stderr and snapshot(study / "m") == before


def test_meshes_lie_on_their_masks_and_stay_only_while_those_do(study):
    measure("--format", "stl", "--labels", "vertebrae_L3,absent")
    (file,) = (study / "m/a_meshes").iterdir()
    mesh, middle = trimesh.load(file), nibabel.affines.apply_affine(OBLIQUE, (33, 8.5, 9))
    assert file.name == "vertebrae_L3.stl" and mesh.is_watertight
    assert mesh.volume == pytest.approx(210 * 2.2, rel=0.01)
    assert mesh.center_mass == pytest.approx(middle * (-1, -1, 1), abs=0.1)
    save(np.roll(body()[1], 1, 0), study / "labels/a.nii.gz", OBLIQUE, NAMES)
    measure()
    assert [folder.name for folder in (study / "m").glob("*_meshes")] == ["b_meshes"]


def test_the_tables_are_no_more_open_than_the_scans(study):
    (study / "m").mkdir()
    (study / "scans/a.nii.gz").chmod(0o600)
    measure()
    assert {stat.S_IMODE(file.stat().st_mode) for file in (study / "m").glob("meas*")} == {0o600}


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--hu 150:-29", 2, "its lower end first"),
        ("--hu -29-150", 2, "LOW:HIGH"),
        ("--hu :", 2, "needs an end"),
        ("-o m/measures.csv", 2, "looks like a file"),
        ("--percentiles 5,101", 2, "from 0 to 100"),
        ("--level vertebra_L3", 2, "did you mean 'vertebrae_L3'"),
        ("--labels muscle,liver", 2, "label 'liver'"),
        ("--masks labels/a.nii.gz", 2, "needs {case}"),
        ("--masks truth/{case}", 1, "no case has a mask at truth/{case}"),
    ],
)
def test_a_wrong_call_names_its_cause_and_leaves_the_tables(study, arguments, status, cause):
    (study / "m").mkdir()
    (study / "m/measures.csv").write_text("earlier")
    assert cause in measure(*arguments.split(), status=status).stderr
    assert (study / "m/measures.csv").read_text() == "earlier"


def test_pictures_are_measured_in_pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ct, labels = (volume[:, :, 9] for volume in body())
    for folder, pixels in {"scans": ct.clip(0, 255), "labels": 255 * (labels == 2)}.items():
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/a.png")
    measure(masks="labels/{case}.png")
    (row,) = read_table(tmp_path / "m/measures.csv")
    assert (row["case"], row["voxels"], row["volume_ml"]) == ("a", "42", "")
    assert float(row["median_intensity"]) == np.median(ct.clip(0, 255)[labels == 2])
