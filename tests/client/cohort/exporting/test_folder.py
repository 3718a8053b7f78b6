"""Which cases are exported, and what a later export does to the folder."""

import stat
from pathlib import Path

import filelock
import numpy as np
import pytest

from monai_triton import ScanError
from monai_triton import export as export_set
from monai_triton.cohort.exporting.classes import Classes
from tests.client.cohort.exporting.reading import cases_of, judge, on_grid, read_json
from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, block, command, contents, edit_mask


def test_only_a_fresh_acceptance_counts_and_no_stale_case_stays(out, export, dataset):
    with pytest.raises(ScanError, match=r"3 case\(s\) are left out as not accepted"):
        export_set(out, out=dataset, accepted=True)
    assert not dataset.exists()
    edit_mask(out / "p2_mask.nii.gz")
    judge(out, p0="accepted", p1="accepted", p2="accepted")
    edit_mask(out / "p1_mask.nii.gz")
    assert "accepted only on an earlier mask: p1" in export("--accepted").stderr
    assert cases_of(dataset) == ["p0", "p2"]
    judge(out, p0="rejected")
    edit_mask(out / "p0_mask.nii.gz", value=0)  # it is only saved again
    assert "rejected: p0" in export().stderr and cases_of(dataset) == ["p1", "p2"]
    origins = read_json(dataset, "origin")["cases"].values()
    assert [origin["accepted"] for (origin,) in origins] == [False, True]
    edit_mask(out / "p0_mask.nii.gz")  # so the rejection is of another mask
    export()
    assert cases_of(dataset) == ["p0", "p1", "p2"]
    judge(out, p2="rejected")
    assert "no case was exported" in export("--accepted", status=1).stderr
    assert not [*dataset.glob("*.json"), *dataset.rglob("*.nii.gz")]


def test_a_mask_that_is_saved_meanwhile_does_not_pass_for_accepted(out, export, monkeypatch):
    judge(out, p0="accepted")
    monkeypatch.setattr(
        Classes,
        "of",
        lambda *a, of=Classes.of, **k: [edit_mask(out / "p0_mask.nii.gz"), of(*a, **k)][1],
    )
    assert "saved during the export" in export("--accepted", status=1).stderr


def test_a_case_that_is_taken_off_the_manifest_leaves_at_once(study, dataset):
    command("export", study, "-o", dataset)
    manifest = study.parent / "cases.csv"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:-1]))
    assert "manifest: 003" in command("export", study, "-o", dataset).stderr
    assert cases_of(dataset) == ["001", "002"] and not (dataset / "set_aside").exists()


def test_a_drawn_label_gets_one_value_in_all_cases(out, export, dataset):
    edited = edit_mask(out / "p1_mask.nii.gz", value=7)
    assert "only corrections have label 7" in export().stderr
    assert read_json(dataset)["labels"] == {"background": 0, "spleen": 1, "label 7": 2}
    file = dataset / "labelsTr/p1.nii.gz"
    assert np.array_equal(on_grid(file, edited.shape, AFFINE), edited.clip(max=2))
    export("--labels=7")
    assert np.array_equal(on_grid(file, edited.shape, AFFINE), edited == 7)
    assert "did you mean 'spleen'" in export("--labels=splen", status=2).stderr


def test_a_bad_case_is_named_and_its_earlier_files_are_kept_aside(scans, out, export, dataset):
    export()
    earlier = {file.read_bytes() for file in dataset.glob("*Tr/p[01]*")}
    scans.rename(away := scans.with_name("away"))
    before = snapshot(dataset)
    assert "still holds the earlier" in export(status=1).stderr and snapshot(dataset) == before
    away.rename(scans)
    save_nifti(block(9), scans / "p0.nii.gz")
    (out / "p1_mask.nii.gz").write_bytes(b"cut")
    said = export(status=1).stderr
    assert "error: p0: " in said and "has changed" in said and "error: p1: " in said
    assert cases_of(dataset) == ["p2"] and earlier <= contents(dataset)


def test_a_namesake_with_another_scan_sets_the_earlier_files_aside(bright, out, export, dataset):
    export()
    earlier = contents(dataset / "imagesTr") | contents(dataset / "labelsTr")
    bright(save_nifti(block(9), out.with_name("p0.nii")), "-o", other := out.with_name("other"))
    command("export", other, "-o", dataset)
    assert cases_of(dataset) == ["p0"] and earlier == contents(dataset / "set_aside")


def test_nothing_of_the_users_is_lost_and_an_equal_export_touches_nothing(out, export, dataset):
    export()
    times = {file: file.stat().st_mtime_ns for file in dataset.glob("[!.]*/*")}
    assert "has changed" not in export().stderr
    assert times == {file: file.stat().st_mtime_ns for file in times}
    fresh = contents(dataset / "labelsTr")
    edit_mask(dataset / "labelsTr/p0.nii.gz")
    save_nifti(block(5), dataset / "imagesTr/mine_0000.nii.gz")
    stay = [dataset / name for name in ("imagesTr/notes.txt", "splits_final.json")]
    for file in (*stay, dataset / "dataset.json"):
        file.write_text(f"my {file.name}")
    theirs = contents(dataset)
    assert "set aside" in export().stderr and cases_of(dataset) == ["p0", "p1", "p2"]
    assert theirs <= contents(dataset) and all(file.exists() for file in stay)
    assert contents(dataset / "labelsTr") == fresh


def test_an_export_that_dies_does_not_look_whole_and_the_next_mends_it(
    out, export, dataset, monkeypatch
):
    export()
    for case in ("p0", "p1"):
        edit_mask(out / f"{case}_mask.nii.gz")

    def replace(self, target, replace=Path.replace):
        if Path(target).name == "p1.nii.gz":
            raise SystemExit(9)
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        export(status=9)
    assert not list(dataset.glob("*.json"))
    edited = edit_mask(out / "p0_mask.nii.gz", np.s_[0])
    export()
    assert cases_of(dataset) == ["p0", "p1", "p2"] and not (dataset / "set_aside").exists()
    assert np.array_equal(on_grid(dataset / "labelsTr/p0.nii.gz", edited.shape, AFFINE), edited)


def test_a_folder_that_is_not_its_own_is_refused(scans, out, study, export, dataset, tmp_path):
    command("export", study, "-o", dataset)
    (tmp_path / "link").symlink_to(out)
    before = snapshot(tmp_path)
    causes = {
        "holds results": [out, tmp_path / "link", out / "reports/set", tmp_path],
        "holds the scan": [scans, scans / "p2"],
        "neither an empty folder": [tmp_path / "labels", tmp_path / "cases.csv"],
        "other results": [dataset],
    }
    for cause, places in causes.items():
        assert all(cause in export(to=place, status=1).stderr for place in places)
    with filelock.FileLock(dataset / ".monai-triton-export/lock"):
        assert "another export" in command("export", study, "-o", dataset, status=1).stderr
    assert "not a results folder" in command("export", scans, "-o", dataset, status=1).stderr
    assert snapshot(tmp_path) == before
    assert "Dataset001_" in export(to=out / "training").stderr


def test_the_copies_are_no_more_open_than_their_scans(scans, out, export, dataset):
    export()
    (scans / "p0.nii.gz").chmod(0o600)
    export()
    for name in ("imagesTr/p0_0000.nii.gz", "labelsTr/p0.nii.gz", "datalist.json"):
        assert stat.S_IMODE((dataset / name).stat().st_mode) == 0o600
