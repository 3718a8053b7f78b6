"""`segment --manifest`, the same from Python, and the folder's provenance."""

import json
import shutil

import monai
import nibabel
import numpy as np
import pandas
import pydicom
import pytest
import torch

import monai_triton
from monai_triton import Client, MonaiTritonError, ScanError
from monai_triton.cohort.record.folder import Folder
from monai_triton.core.errors import UnreachableError
from tests.support import snapshot
from tests.support.cohort import AFFINE, TRUE, block, command, contents, edit_mask, rows, save_rows
from tests.support.cohort import study as write_three_series
from tests.support.dicom import write_series
from tests.support.study import column, write_manifest, write_study

CASES = ("001", "002", "003")


def again(bright, study, *more, **options):
    return bright("--manifest", study.parent / "cases.csv", "-o", study, *more, **options)


def relist(study, **seeds):
    lines = [(name, f"scans/s{seed}.nii.gz") for name, seed in seeds.items()]
    write_manifest(study.parent / "cases.csv", ("case", "image"), *lines)


def test_outputs_are_named_by_case_and_the_users_columns_follow_as_text(
    bright, study, no_inference
):
    for seed, case in enumerate(CASES):
        mask = nibabel.load(study / f"{case}_mask.nii.gz")
        assert np.array_equal(mask.dataobj, block(seed).spleen)
    assert list(rows(study)[0])[-3:] == ["format_version", "case", "site"]
    assert column(study, "site") == {"001": "00", "002": "01", "003": "02"}
    before = snapshot(study)
    no_inference()
    again(bright, study)
    assert snapshot(study) == before


def test_without_a_manifest_the_case_is_the_scans_name(out):
    assert [row["case"] for row in rows(out)] == ["p0", "p1", "p2"]


def test_names_and_cells_stay_text_and_inside_the_folder(bright, tmp_path):
    write_study(tmp_path)
    names = ["../up", "<b>x</b>", "=1+1"]
    lines = [(name, "scans/s0.nii.gz", "-1.5", "=A1", "mine") for name in names]
    file = write_manifest(tmp_path / "cases.csv", ("case", "image", "z", "@f", "label"), *lines)
    before = snapshot(tmp_path)
    bright("--manifest", file, "-o", out := tmp_path / "deep/out")
    new = snapshot(tmp_path).keys() - before.keys()
    assert {name for name in new if not name.startswith("deep/out")} == {"deep"}
    assert (
        set(column(out, "z")) == {"../up", "<b>x</b>", "'=1+1"} and len(list(out.glob("*.gz"))) == 3
    )
    assert {(r["z"], r["'@f"], r["label"], r["label (yours)"]) for r in rows(out)} == {
        ("-1.5", "'=A1", "spleen", "mine")
    }
    assert "<b>" not in (out / "index.html").read_text()
    save_rows(out, [row | {"read": row["case"]} for row in rows(out)])
    bright("--manifest", file, "-o", out)
    assert all(row["read"] == row["case"] for row in rows(out)) and len(rows(out)[0]) == 28


@pytest.mark.parametrize("url", [[], ["--url", "grpc://127.0.0.1:1"]])
def test_nothing_is_written_while_the_manifest_has_problems(server, tmp_path, url):
    file = write_study(tmp_path, ["a", "b", "a"])
    (tmp_path / "scans/s1.nii.gz").unlink()
    call = ("segment", "--manifest", file, "-o", tmp_path / "out", "--model=bright")
    said = command(*call, *(url or ["--url", server.grpc_url]), status=1).stderr
    assert "'a' is repeated" in said and "s1.nii.gz" in said and not (tmp_path / "out").exists()


def test_each_case_may_choose_its_series(bright, tmp_path):
    write_three_series(tmp_path / "export/a", block(0))
    write_series(block(1).voxels, AFFINE, tmp_path / "export/b")
    uid = pydicom.dcmread(next((tmp_path / "export/b").iterdir())).SeriesInstanceUID
    lines = [
        ("thin", "export/a", "modality=CT; thinnest"),
        ("by uid", "export", uid),
        ("open", "export/a", ""),
        ("many", "export", "all"),
        ("none", "export", "1.2.3"),
    ]
    file = write_manifest(tmp_path / "cases.csv", ("case", "image", "series"), *lines)
    bright("--manifest", file, "-o", out := tmp_path / "out", status=1)
    volume, error = column(out, "volume_ml"), column(out, "error")
    assert [float(volume["thin"]), float(volume["by uid"])] == TRUE[:2]
    assert "to choose from" in error["open"] and "holds 3 scans" in error["many"]
    assert "no series with the UID 1.2.3" in error["none"]


def test_changed_columns_reach_the_table_beside_those_added_to_it(bright, study, no_inference):
    save_rows(
        study, [row | {"reader": row["case"], "case": int(row["case"])} for row in rows(study)]
    )
    lines = [(case, f"scans/s{n}.nii.gz", f"arm {n}") for n, case in enumerate(CASES)]
    write_manifest(study.parent / "cases.csv", ("case", "image", "arm"), *lines)
    no_inference()
    again(bright, study)
    assert list(rows(study)[1].items())[-3:] == [
        ("case", "002"),
        ("arm", "arm 1"),
        ("reader", "002"),
    ]


def test_a_column_named_case_that_the_user_had_added_is_kept(bright, scans, out):
    written = out / ".monai-triton/written.json"  # as before the table had a `case` of ours
    written.write_text(
        json.dumps({k: v for k, v in json.loads(written.read_text()).items() if k != "columns"})
    )
    save_rows(out, [row | {"case": f"mine {n}"} for n, row in enumerate(rows(out))])
    bright(scans, "-o", out)
    assert column(out, "case (yours)") == {f"p{n}": f"mine {n}" for n in range(3)}


def test_results_and_edits_follow_their_scans_when_cases_are_renamed_or_swapped(
    bright, study, no_inference
):
    count = edit_mask(study / "001_mask.nii.gz").sum()
    save_rows(study, [row | {"was": row["case"]} for row in rows(study)])
    relist(study, **{"002": 0, "001": 1, "three": 2})
    no_inference()
    assert "renamed" in again(bright, study).stderr
    assert column(study, "was") == {"002": "001", "001": "002", "three": "003"}
    assert column(study, "voxels")["002"] == str(count)
    assert np.array_equal(nibabel.load(study / "001_mask.nii.gz").dataobj, block(1).spleen)
    assert len(list(study.glob("*.gz"))) == 3


def test_a_case_that_gets_another_scan_has_its_old_mask_set_aside(bright, study):
    edit_mask(study / "001_mask.nii.gz")
    edited = (study / "001_mask.nii.gz").read_bytes()
    relist(study, **{"001": 2})
    said = again(bright, study).stderr
    assert column(study, "volume_ml") == {"001": str(TRUE[2]), "002": ""}
    assert edited in contents(study / "set_aside") and "no longer lists 002" in said


def test_runs_with_and_without_the_manifest_share_their_results(bright, tmp_path, no_inference):
    file, out = write_study(tmp_path), tmp_path / "out"
    bright(tmp_path / "scans", "-o", out)
    no_inference()
    for arguments in (["--manifest", file], [tmp_path / "scans"], ["--manifest", file]):
        bright(*arguments, "-o", out)
        assert column(out, "site") == {"001": "00", "002": "01", "003": "02"}


def test_a_copy_without_the_hidden_folder_keeps_its_columns_once(bright, study):
    table = rows(study)
    shutil.rmtree(study / ".monai-triton")
    again(bright, study)
    assert rows(study) == table


def test_neither_the_manifest_nor_a_reference_is_overwritten(bright, tmp_path):
    write_study(tmp_path)
    lines = ("case", "image", "reference"), ("a", "scans/s0.nii.gz", "a_mask.nii.gz")
    reference = shutil.copy(tmp_path / "labels/r0.nii.gz", tmp_path / "a_mask.nii.gz")
    for name in ("results.csv", "list.csv"):
        kept = {
            (file := write_manifest(tmp_path / name, *lines)).read_bytes(),
            reference.read_bytes(),
        }
        said = bright("--manifest", file, "-o", tmp_path, "--overwrite", status=1).stderr
        assert "is an input" in said and kept == {file.read_bytes(), reference.read_bytes()}


def test_the_folder_says_how_it_was_made_and_when_in_two_ways(bright, study):
    stated = json.loads((study / "provenance.json").read_text())
    (way,) = stated["ways"]
    assert (way["model"], way["mode"], way["cases"]) == ("bright", "exact", list(CASES))
    assert way["weights"]["sha256"] == rows(study)[0]["weights_sha256"] in stated["methods"]
    libraries = {"monai": monai.__version__, "torch": torch.__version__, "triton": "2.51.0"}
    assert libraries.items() <= way["versions"].items() and stated["mixed"] is None
    one = write_manifest(study.parent / "one.csv", ("case", "image"), ("003", "scans/s2.nii.gz"))
    said = bright("--manifest", one, "-o", study, "--keep-largest").stderr
    stated = json.loads((study / "provenance.json").read_text())
    assert [way["cases"] for way in stated["ways"]] == [["001", "002"], ["003"]]
    for text in (said, (study / "index.html").read_text(), command("evaluate", study).stderr):
        assert "made in 2 ways, which differ in keep_largest" in text


def test_another_form_of_the_network_is_stated_and_is_no_other_way(bright, study, no_inference):
    form = json.loads((study / "provenance.json").read_text())["ways"][0]["form"]
    assert form in ("native", "torchscript")
    for case, stored in (("001", '"form": "aoti"'), ("002", '"form": null')):
        for file in study.rglob(f"{case}*.json"):
            file.write_text(file.read_text().replace(f'"form": "{form}"', stored))
    no_inference()
    again(bright, study)
    stated = json.loads((study / "provenance.json").read_text())
    assert [way["form"] for way in stated["ways"]] == [f"aoti,{form}"] and not stated["mixed"]
    assert f"in float32, in its aoti or {form} form" in stated["methods"]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_pythons_rows_go_straight_into_pandas(server, tmp_path, protocol):
    file, out = write_study(tmp_path), tmp_path / "out"
    (tmp_path / "scans/s2.nii.gz").write_bytes(b"cut")
    with Client(getattr(server, f"{protocol}_url"), model="bright") as client:
        frame = pandas.DataFrame(monai_triton.segment_cohort(client, manifest=file, out=out))
    assert (
        list(frame) == list(rows(out)[0]) and "Triton 2." in (out / "provenance.json").read_text()
    )
    frame = frame.merge(pandas.DataFrame(monai_triton.evaluate(out)), on="case").sort_values("case")
    assert list(frame.case) == list(CASES) and list(frame.site) == ["00", "01", "02"]
    assert frame.volume_ml_x.sum() == sum(TRUE[:2]) and list(frame.error.isna()) == [
        True,
        True,
        False,
    ]
    assert list(frame.dice) == pytest.approx([4 / 5, 5 / 6, 0], abs=1e-6)


def test_a_row_comes_when_its_case_is_done_and_stopping_early_frees_the_folder(
    bright_client, tmp_path
):
    write_study(tmp_path)
    results = monai_triton.segment_cohort(
        bright_client, tmp_path / "scans", out=tmp_path / "o", jobs=1
    )
    assert next(results)["case"] == "s0" and (tmp_path / "o/s0_mask.nii.gz").exists()
    assert not (tmp_path / "o/index.html").exists()
    results.close()
    with Folder(tmp_path / "o"):
        assert rows(tmp_path / "o")[0]["volume_ml"] == str(TRUE[0])


def test_a_run_that_stops_raises_and_its_other_cases_keep_a_row(
    bright_client, tmp_path, monkeypatch
):
    def gone(*_, **__):
        raise UnreachableError("the server is gone")

    file, out = write_study(tmp_path), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(MonaiTritonError, match=r"2 case.*is gone"):
        patch.setattr(Client, "segment", gone)
        list(monai_triton.segment_cohort(bright_client, manifest=file, out=out, jobs=1))
    assert "not been run yet" in column(out, "error")["003"]
    assert [row["status"] for row in monai_triton.evaluate(out)] == ["no_mask"] * 3
    list(monai_triton.segment_cohort(bright_client, manifest=file, out=out))
    assert list(column(out, "volume_ml").values()) == list(map(str, TRUE))
    assert not (out / "set_aside").exists()


def test_python_refuses_at_the_call(bright_client, tmp_path):
    file = write_study(tmp_path, ["a", "a"])
    with pytest.raises(ScanError, match="repeated"):
        monai_triton.segment_cohort(bright_client, manifest=file, out=tmp_path / "out")
    with pytest.raises(ValueError, match="formats must be one of"):
        monai_triton.segment_cohort(bright_client, "scans", out=tmp_path / "out", formats="png")
