"""Only what we wrote, and nobody has changed since, is replaced or deleted."""

import json
import shutil

import pytest

from monai_triton import Client
from tests.support import save_nifti
from tests.support.cohort import TRUE, block, contents, edit_mask, masks, rows, volumes


def test_a_mask_that_is_saved_again_during_the_run_is_not_lost(bright, scans, out, monkeypatch):
    real, saved = Client.segment, []

    def meanwhile(*arguments, **options):
        edit_mask(out / "p0_mask.nii.gz")
        saved.append(masks(out)["p0_mask.nii.gz"])
        return real(*arguments, **options)

    monkeypatch.setattr(Client, "segment", meanwhile)
    assert "set aside" in bright(scans / "p0.nii.gz", "-o", out, "--keep-largest").stderr
    assert saved[0] in contents(out)


@pytest.mark.parametrize("name", ["p1_mask.nii.gz", "p1_preview.png", "results.csv", "index.html"])
def test_a_first_run_replaces_nothing_of_the_users(bright, scans, tmp_path, name):
    out, scan = tmp_path / "out", scans / "p1.nii.gz"
    theirs = save_nifti(block(7), out / "x.nii.gz").rename(out / name).read_bytes()
    for _ in range(2):
        assert "--overwrite" in bright(scan, "-o", out, "--preview", status=1).stderr
        assert (out / name).read_bytes() == theirs
    bright(scan, "-o", out, "--preview", "--overwrite")
    assert volumes(out) == [TRUE[1]] and (out / name).read_bytes() != theirs


def test_damaged_copied_and_stray_records_change_no_row(bright, scans, out, no_inference):
    reports, table = out / "reports", rows(out)
    shutil.copy(reports / "p1.json", reports / "p1 copy.json")
    (reports / "p0.json").write_bytes((reports / "p0.json").read_bytes()[:100])
    (reports / "p2.json").unlink()
    strays = {
        "a": "[1]",
        "b": '{"format_version": 1}',
        "c": '{"format_version": 7}',
        "d": "[" * 10**5,
    }
    for name, content in strays.items():
        (reports / f"{name}.json").write_text(content)
    no_inference()
    assert "p1 copy.json is not" in bright(scans / "p1.nii.gz", "-o", out).stderr
    assert rows(out) == table and all(
        (reports / f"{n}.json").read_text() == c for n, c in strays.items()
    )
    record = json.loads((reports / "p0.json").read_text())
    (reports / "p0.json").write_text(json.dumps(record | {"format_version": 2}))
    assert "upgrade monai-triton" in bright(scans, "-o", out, status=1).stderr


@pytest.mark.parametrize("name", ["set_aside", "reports"])
def test_a_file_in_a_folders_place_is_named(bright, scans, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"{name} is not a folder" in bright(scans, "-o", tmp_path, status=1).stderr


@pytest.mark.parametrize("value", ["999", '"12,5"'])
def test_a_changed_report_is_set_aside_and_changes_no_row(bright, scans, out, value):
    changed = (out / "reports/p1.json").read_text().replace(str(TRUE[1]), value)
    (out / "reports/p1.json").write_text(changed)
    bright(scans, "-o", out)
    assert volumes(out) == TRUE and (out / "set_aside/1/reports/p1.json").read_text() == changed


def test_keys_that_a_later_release_adds_to_a_record_are_kept(bright, scans, out):
    record = json.loads((file := out / "reports/p0.json").read_text())
    record["stages"], record["report"]["stage"] = [1, None], None
    file.write_text(json.dumps(record))
    (out / ".monai-triton/records/p0.json").unlink()
    bright(scans / "p0.nii.gz", "-o", out, "--preview")
    now = json.loads(file.read_text())
    assert now["outputs"] == ["p0_mask.nii.gz", "p0_preview.png"] and now.keys() == record.keys()
    assert (now["stages"], now["report"]) == ([1, None], record["report"])
