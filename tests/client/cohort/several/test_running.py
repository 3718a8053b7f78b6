"""Several models fill one results folder, and a model can be added to a study."""

import contextlib
import json
import subprocess

import numpy as np
import pytest

from benchmarks.serve import BIN
from monai_triton import Client, segment_cohort
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.finding.found import FoundScan
from monai_triton.rpc.exchange import Exchange
from tests.client.cohort.record.test_privacy import shown
from tests.client.cohort.several.bodies import cells, rough, scan, spots, voxels_of
from tests.client.cohort.test_history import killed_at
from tests.support import save_nifti, snapshot
from tests.support.cohort import VOXEL_ML, contents, edit_mask, masks, rows, save_rows
from tests.support.study import write_manifest


def calls(monkeypatch, owner, name):
    made, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: made.append(a) or real(*a, **k))
    return made


def judge(out, stem, verdict):
    with contextlib.closing(CohortReview(out, print)) as review:
        (entry,) = (case for case in review.listing()["cases"] if case["id"] == stem)
        review.judge(stem, entry["state"], verdict, None, "")


def test_each_scan_is_read_and_sent_once_and_one_table_holds_all(segment, tmp_path, monkeypatch):
    read, sent = calls(monkeypatch, FoundScan, "read"), calls(monkeypatch, Exchange, "run")
    said, out = segment("rough", "spots"), tmp_path / "out"
    assert len(read) == len(sent) == 2 and "2 scan(s), 2 models: 4 done, 0 failed" in said.stderr
    expected = {}
    for seed in range(2):
        assert np.array_equal(voxels_of(out / f"p{seed}.rough_mask.nii.gz"), rough(seed))
        assert np.array_equal(voxels_of(out / f"p{seed}.spots_mask.nii.gz"), spots(seed))
        expected[f"p{seed}", "rough", "organ"] = str((rough(seed) == 1).sum())
        expected |= {(f"p{seed}", "rough", "spot"): "45", (f"p{seed}", "spots", "lesion"): "18"}
    assert list(cells(out, "voxels").items()) == list(expected.items())
    stated = json.loads((out / "provenance.json").read_text())
    assert [(way["model"], way["cases"]) for way in stated["ways"]] == [
        (model, ["p0", "p1"]) for model in ("rough", "spots")
    ]
    assert not stated["mixed"] and "note" not in said.stderr
    assert "4 results of 2 scans" in (out / "index.html").read_text()

    before = snapshot(out)
    assert segment().stdout.count("done earlier") == 4 and snapshot(out) == before
    assert len(read) == len(sent) == 2


def test_adding_a_model_computes_only_that_and_keeps_all_work(
    segment, scans, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    (scans / "bad.nii").write_bytes(b"cut")
    segment("rough", "--format=nifti", "--format=nrrd", status=1)
    edit_mask(out / "p0_mask.nii.gz")
    judge(out, "p1", "accepted")
    save_rows(out, [row | {"mine": f"{row['case']} {row['label']}"} for row in rows(out)])
    (scans / "p0.nii.gz").rename(scans / "renamed.nii.gz")
    before, volumes = masks(out), cells(out, "volume_ml")
    said = segment("spots", status=1).stderr
    assert "pass --model rough --model spots" in said and masks(out) == before

    sent = calls(monkeypatch, Exchange, "run")
    segment("rough", "spots", status=1)
    assert [exchange.call.model.name for (exchange, _) in sent] == ["spots"] * 2
    new = {f"p{n}.spots{end}" for n in range(2) for end in ("_mask.nii.gz", ".seg.nrrd")}
    assert before.items() <= masks(out).items() and masks(out).keys() - before.keys() == new
    for _ in range(2):
        assert {k: v for k, v in volumes.items() if v}.items() <= cells(out, "volume_ml").items()
        for (case, model, label), mine in cells(out, "mine").items():
            assert mine == f"{case} {label}" * (model == "rough")
        assert {k[:2] for k, cell in cells(out, "verdict").items() if cell} == {("p1", "rough")}
        segment(status=1)


def test_a_model_that_refuses_a_scan_stops_no_other(segment, scans, tmp_path):
    said, out = segment("mr", "rough", "--json", source=[scans / "p1"], status=1), tmp_path / "out"
    lines = [json.loads(line) for line in said.stdout.splitlines()]
    assert [(n["case"], n["model"], bool(n["error"])) for n in lines] == [
        ("p1", "mr", True),
        ("p1", "rough", False),
    ]
    assert "the model is for MR" in cells(out, "error")["p1", "mr", ""]
    assert np.array_equal(voxels_of(out / "p1.rough_mask.nii.gz"), rough(1))
    save_rows(out, [row | {"mine": row["model"]} for row in rows(out)])
    segment("mr", "--accept=wrong_modality", source=[scans / "p1"])
    assert [(row["label"], row["mine"]) for row in rows(out)] == [
        ("cyst", "mr"),
        ("organ", "rough"),
        ("spot", "rough"),
    ]


def test_a_model_that_is_not_named_follows_its_scan_and_is_flagged_if_that_changes(
    segment, scans, out
):
    (scans / "p1").rename(scans / "moved")
    save_nifti(scan(3), scans / "p0.nii.gz")
    kept = {name: content for name, content in masks(out).items() if "spots" in name}
    segment("rough")
    assert kept.items() <= masks(out).items()
    assert cells(out, "source")["p1", "spots", "lesion"] == str(scans / "moved")
    stale = "p0", "spots", "lesion"
    assert (cells(out, "volume_ml")[stale], cells(out, "warnings")[stale]) == ("", "outdated")
    assert segment().stdout.count("done earlier") == 3
    assert float(cells(out, "volume_ml")[stale]) == pytest.approx(18 * VOXEL_ML)


def test_scans_that_swap_names_take_all_their_results_along(segment, scans, out, no_inference):
    save_nifti(scan(2), scans / "p2.nii.gz")
    segment()
    judge(out, "p2.spots", "rejected")
    for old, new in (("p0", "x"), ("p2", "p0"), ("x", "p2")):
        (scans / f"{old}.nii.gz").rename(scans / f"{new}.nii.gz")
    no_inference()
    segment("spots")
    assert np.array_equal(voxels_of(out / "p0.rough_mask.nii.gz"), rough(2))
    assert [key for key, cell in cells(out, "verdict").items() if cell] == [
        ("p0", "spots", "lesion")
    ]


def test_a_manifests_case_is_renamed_and_withdrawn_with_all_its_models(
    segment, scans, out, no_inference
):
    no_inference()
    lines = [("case", "image"), ("a", "scans/p0.nii.gz"), ("b", "scans/p1")]
    manifest = "--manifest", write_manifest(scans.with_name("cases.csv"), *lines)
    segment("rough", source=manifest)
    assert set(masks(out)) == {f"{c}.{m}_mask.nii.gz" for c in "ab" for m in ("rough", "spots")}
    write_manifest(manifest[1], *lines[:2])
    assert "b: 1 case(s) are withdrawn" in segment(source=manifest).stderr
    assert {key[0] for key, cell in cells(out, "volume_ml").items() if cell} == {"a"}


def test_a_label_belongs_to_the_models_that_have_it_and_each_keeps_its_settings(
    segment, scans, out
):
    assert segment("--labels=spot").stdout.count("done earlier") == 2
    save_nifti(scan(2), scans / "p2.nii.gz")
    segment()
    assert [row["label"] for row in rows(out)] == ["spot", "lesion"] * 3
    assert segment("--labels=rough:1").stdout.count("done earlier") == 3
    assert [row["label"] for row in rows(out)] == ["organ", "lesion"] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--labels=organ,lesoin"], "none of the models has a label 'lesoin'; did you mean"),
        (["--labels=1"], "give --labels its name, or MODEL:1"),
        (["--model-version=1"], "--model-version is for one model"),
        (["tissue", "--switch-model"], "as in --model rough --model tissue"),
        (["rough", "absent"], "absent"),
        (["--merge"], "name each with --model"),
    ],
)
def test_what_is_ambiguous_is_refused_and_changes_nothing(segment, out, arguments, cause):
    before = snapshot(out)
    assert cause in segment(*arguments, status=1).stderr and snapshot(out) == before


def test_a_case_that_is_named_like_another_with_its_model_is_refused(segment, scans, tmp_path):
    save_nifti(scan(2), scans / "p0.spots.nii.gz")
    segment("rough")
    before = masks(tmp_path / "out")
    assert "both have files called p0.spots" in segment("rough", "spots", status=1).stderr
    assert masks(tmp_path / "out") == before


def test_a_case_is_not_renamed_onto_the_files_of_anothers_model(segment, scans, tmp_path):
    segment("rough")
    segment("rough", "spots")
    edit_mask((out := tmp_path / "out") / "p0.spots_mask.nii.gz")
    before = masks(out)
    lines = [("case", "image"), ("p0", "scans/p0.nii.gz"), ("p0.spots", "scans/p1")]
    manifest = "--manifest", write_manifest(scans.with_name("cases.csv"), *lines)
    assert "both have files called p0.spots" in segment(source=manifest, status=1).stderr
    assert masks(out) == before


def test_a_folder_whose_cases_are_of_different_models_is_completed(segment, scans, tmp_path):
    segment("rough")
    segment("spots", "--switch-model", source=[scans / "p1"])
    assert "made in 2 ways" in segment().stderr
    before = masks(out := tmp_path / "out")
    assert segment("rough", "spots").stdout.count("done earlier") == 2
    assert masks(out).keys() - before.keys() == {"p0.spots_mask.nii.gz", "p1.rough_mask.nii.gz"}
    assert segment().stdout.count("done earlier") == 4 and before.items() <= masks(out).items()


def test_a_correction_is_taken_up_with_no_server(segment, out):
    edit_mask(out / "p1.spots_mask.nii.gz")
    edited = masks(out)["p1.spots_mask.nii.gz"]
    with (
        Client("grpc://127.0.0.1:1", timeout=1) as away,
        pytest.warns(UserWarning, match="no server"),
    ):
        found = list(segment_cohort(away, out.with_name("scans"), out=out, models=[]))
    assert [(r["case"], r["model"]) for r in found if r["warnings"]] == [("p1", "spots")]
    assert len(found) == 6 and edited in contents(out)


@pytest.mark.slow
def test_after_a_kill_at_any_step_the_next_run_completes_the_folder(
    segment, scans, tmp_path, monkeypatch
):
    for step in range(0, 75, 4):
        call = {"source": [scans / "p0.nii.gz"], "out": tmp_path / str(step)}
        with killed_at(monkeypatch, step):
            segment("rough", "spots", "--merge", **call, status=None)
        segment("rough", "spots", "--merge", **call)
        assert set(cells(call["out"], "warnings").values()) == {""}
        assert len(rows(call["out"])) == 3 and not (call["out"] / "set_aside").exists()
        assert voxels_of(call["out"] / "merged/p0_mask.nii.gz").max() == 3


@pytest.mark.slow
def test_run_starts_a_server_with_the_named_models_and_then_with_the_folders(
    models, scans, tmp_path
):
    call = [BIN / "monai-triton-server", "run", scans, "-o", tmp_path, "--repository", models]
    subprocess.run([*call, "--model=rough", "--model=spots", "--merge"], check=True)
    save_nifti(scan(2), scans / "p2.nii.gz")
    subprocess.run(call, check=True)
    for seed in range(3):
        merged = voxels_of(tmp_path / f"merged/p{seed}_mask.nii.gz")
        assert np.array_equal(merged, np.where(spots(seed), 3, rough(seed)))


def test_a_model_that_has_only_failed_does_not_bind_a_folder(segment, scans, tmp_path):
    call = {"source": [scans / "p1"]}
    segment("mr", **call, status=1)
    segment("rough", "spots", **call)
    assert [row["model"] for row in rows(tmp_path / "out")] == ["rough", "rough", "spots"]
    for name in ("p1.spots_mask.nii.gz", "reports/p1.spots.json"):  # this drops a model
        (tmp_path / "out" / name).unlink()
    assert segment(**call).stdout.count("\n") == 1 and len(rows(tmp_path / "out")) == 2


def test_no_file_or_text_names_a_patient(segment, scans, tmp_path):
    (scans / "p1").rename(scans / "SECRET123")
    segment("rough", "spots", "mr", "--merge", status=1)
    segment("rough", "spots", "--merge")
    shown = [f for f in (tmp_path / "out").rglob("*") if ".monai-triton" not in f.parts]
    assert len(list((tmp_path / "out/merged").glob("anon-*"))) == 1
    assert not [
        f for f in shown if "SECRET" in f.name or (f.is_file() and b"SECRET" in f.read_bytes())
    ]


def test_identify_holds_for_the_models_that_a_run_leaves_alone(segment, tmp_path):
    segment("rough", "spots")
    segment("rough", "--identify")
    table = [row for row in rows(tmp_path / "out") if row["series_uid"]]
    assert {(row["model"], row["study_date"]) for row in table} == {
        ("rough", "2024-01-02"),
        ("spots", "2024-01-02"),
    }
    assert segment("spots", "--identify").stdout.count("done earlier") == 2
    segment("rough")
    assert "2024-01-02" not in shown(tmp_path / "out")
