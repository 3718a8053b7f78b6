"""The results folders of 0.1.0, which have no digests."""

import json
import os
import shutil

import pytest

from monai_triton.cohort.record.folder import Folder
from tests.support import save_nifti, snapshot
from tests.support.cohort import block, contents, edit_mask, rows, save_rows, volume_ml, volumes

pytestmark = pytest.mark.parametrize("release", ["0.1.0"])

FORMATS = [f"--format={name}" for name in ("nifti", "nrrd", "dicom-seg", "rtstruct")]


def test_the_releases_folder_opens_whole_and_nothing_is_redone(bright, stored, no_inference):
    before, table = snapshot(stored / "out"), rows(stored / "out")
    no_inference()
    for _ in range(2):
        said = bright(stored / "scans/nifti", "-o", stored / "out").stdout
        said += bright(stored / "scans/dicom", "-o", stored / "out", *FORMATS, "--preview").stdout
        assert said.count("done earlier") == 4
    after = snapshot(stored / "out")
    assert {name for name in before if after[name] != before[name]} == {"results.csv", "index.html"}
    assert [list(row.items()) for row in rows(stored / "out")] == [
        [*row.items(), ("case", f"p{n}")] for n, row in enumerate(table)
    ]
    new = [name for name in after.keys() - before.keys() if not name.startswith(".monai-triton")]
    assert sorted(new) == ["provenance.json", "set_aside", "set_aside/1", "set_aside/1/index.html"]
    assert after["set_aside/1/index.html"] == before["index.html"]


@pytest.mark.parametrize("changed", [[], ["index.html"], ["results.csv"]])
def test_the_releases_page_is_set_aside_and_its_table_only_if_changed(bright, stored, changed):
    out = stored / "reviewed"
    assert "1 failed, 1 flagged, 1 clear" in (out / "index.html").read_text()
    for name in changed:
        (out / name).write_bytes((out / name).read_bytes() + b"\n")
    bright(stored / "scans/nifti/p0.nii.gz", "-o", out)
    assert len(rows(out)) == (out / "index.html").read_text().count("<article") == 4
    assert {file.name for file in out.glob("set_aside/*/*")} == {"index.html", *changed}


def test_the_releases_records_load_as_typed_values_and_lose_nothing(stored):
    with Folder(stored / "reviewed") as folder:
        assert len(folder.records) == 3
        for stem, record in folder.records.items():
            assert record.model.name == "bright"
            stored = (folder.path / f"reports/{stem}.json").read_text()
            assert json.loads(json.dumps(record.as_json())) == json.loads(stored) | {"name": stem}


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_the_releases_scans_are_known_after_a_move(bright, stored, no_inference, copy):
    table = rows(stored / "out")
    shutil.copytree(stored / "scans", stored / "moved", copy_function=copy)
    shutil.rmtree(stored / "scans")
    no_inference()
    bright(stored / "moved/nifti", stored / "moved/dicom", "-o", stored / "out")
    assert rows(stored / "out") == [
        r | {"source": r["source"].replace("/scans/", "/moved/"), "case": f"p{n}"}
        for n, r in enumerate(table)
    ]


@pytest.mark.parametrize("how", ["renamed", "copied below another root"])
def test_the_releases_scans_are_known_under_another_name(bright, stored, no_inference, how):
    before, scans = volumes(stored / "out"), stored / "scans"
    if how == "renamed":
        (scans / "nifti/p0.nii.gz").rename(scans / "nifti/q.nii.gz")
    else:
        scans = shutil.copytree(scans, stored / "copy", copy_function=shutil.copyfile)
        shutil.rmtree(stored / "scans")
    no_inference()
    bright(scans, "-o", stored / "out")
    assert volumes(stored / "out") == before


@pytest.mark.parametrize("given", ["scans", "copy"])
def test_the_releases_edited_mask_stays_when_its_scans_times_change(bright, stored, given):
    counts = [edit_mask(stored / f"out/p{n}_mask.nii.gz").sum() for n in (0, 2)]
    shutil.copytree(stored / "scans", stored / "copy", copy_function=shutil.copyfile)
    for file in (stored / "scans").rglob("*"):
        os.utime(file)
    bright(stored / given / "nifti", stored / given / "dicom", "-o", stored / "out")
    found = [(row["warnings"], int(row["voxels"])) for row in rows(stored / "out")]
    assert len(found) == 4 and found[::2] == [("edited", count) for count in counts]


def test_another_patient_never_takes_over_the_releases_row_or_mask(bright, stored):
    shutil.rmtree(stored / "scans/nifti")
    (stored / "out/reports/p1.json").unlink()
    for seed in (0, 1):
        save_nifti(block(5 + seed), stored / f"next/p{seed}.nii.gz")
    bright(stored / "next", "-o", stored / "out")
    found = [
        (float(r["volume_ml"]), r["warnings"]) for r in rows(stored / "out") if not r["series_uid"]
    ]
    assert found == [(volume_ml(block(seed)), "") for seed in (0, 5, 6)]


def test_in_the_releases_folder_what_may_be_edited_is_kept(bright, stored):
    out, count = stored / "out", edit_mask(stored / "out/p0_mask.nii.gz").sum()
    save_rows(out, [row | {"note": row["outputs"][:2]} for row in rows(out)])
    before = {file.read_bytes() for file in out.iterdir() if file.suffix not in ("", ".html")}
    bright(
        stored / "scans/nifti", stored / "scans/dicom", "-o", out, "--keep-largest", "--format=nrrd"
    )
    assert before <= contents(out)
    assert [row["note"] for row in rows(out)] == ["p0", "p1", "p2", "p3"]
    assert (rows(out)[0]["warnings"], int(rows(out)[0]["voxels"])) == ("edited", count)


def test_a_damaged_record_of_the_release_keeps_its_row_and_its_edit(bright, stored):
    out, count = stored / "out", edit_mask(stored / "out/p0_mask.nii.gz").sum()
    for name in ("p0", "p1"):
        (out / f"reports/{name}.json").write_text('{"format_version": 1, "iden')
    shutil.copy(out / "reports/p2.json", out / "reports/p2 (1).json")
    bright(stored / "scans/dicom", "-o", out)
    assert ["is damaged" in row["error"] for row in rows(out)] == [True, True, False, False]
    bright(stored / "scans/nifti", "-o", out)
    found = [(row["warnings"], int(row["voxels"])) for row in rows(out)[:2]]
    assert found == [("edited", count), ("", block(1).spleen.sum())] and len(rows(out)) == 4


def test_phases_that_the_release_merged_give_way_to_their_volumes(bright, stored):
    assert "set aside" in bright(stored / "phases", "-o", stored / "merged", "--series=all").stderr
    assert volumes(stored / "merged") == [volume_ml(block(0)), volume_ml(block(1))]
