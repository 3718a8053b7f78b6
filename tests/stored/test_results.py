"""A release's study, with its edit, its added column, its scores and its verdicts."""

import contextlib
import json
import shutil

import nibabel
import numpy as np
import pytest

from monai_triton import evaluate, measure
from monai_triton.cohort.review.cohort import CohortReview
from tests.client.cohort.exporting.reading import cases_of, on_grid, read_json
from tests.stored.archives import LATER_RELEASES
from tests.support import serving, snapshot
from tests.support.cohort import block, command, masks, rows
from tests.support.study import column, read_table
from tests.support.thresholds import added

FORMATS = ("--format=nifti", "--format=nrrd")
NOTES = ["note 1", "note 2", "note 3"]
VERDICTS = {"001": "accepted", "002": "rejected", "003": ""}


@pytest.fixture(params=["in place", "moved"])
def study(request, stored, tmp_path):
    study = stored / "study"
    return study if request.param == "in place" else shutil.move(study, tmp_path / "moved")


def rerun(bright, study):
    manifest = ["--manifest", study / "cases.csv", "--probabilities", "--format=per-label"]
    given = manifest if (study / "cases.csv").exists() else [study / "scans"]
    return bright(*given, "-o", study / "results", *FORMATS)


@pytest.mark.ci
def test_a_rerun_redoes_nothing_and_keeps_the_edit_and_every_cell(bright, study, no_inference):
    results = study / "results"
    before, table = snapshot(results), rows(results)
    edited = np.count_nonzero(nibabel.load(results / "001_mask.nii.gz").dataobj)
    no_inference()
    rerun(bright, study)
    after = snapshot(results)
    assert before.keys() <= after.keys()
    work = [
        name for name in before if name.endswith(".gz") or name.startswith(("verdicts", "eval"))
    ]
    assert len(work) >= 3 and [name for name in work if after[name] != before[name]] == []
    first, *_ = now = rows(results)
    assert edited != block(0).spleen.sum()
    assert (int(first["voxels"]), first["warnings"]) == (edited, "edited")
    assert [row["note"] for row in now] == NOTES
    unseen_edit = table[0]["warnings"] != "edited"  # 0.1.0 did not measure edits
    for then, row in list(zip(table, now, strict=True))[unseen_edit:]:
        assert {key: row[key] for key in then} == then | {"source": row["source"]}


@pytest.mark.parametrize("release", ["0.1.0"])
@pytest.mark.filterwarnings("ignore:set aside", "ignore:.*without scores")
def test_the_first_releases_edit_is_measured_and_left_out_of_the_scores(stored):
    scores = evaluate(stored / "study/results", reference=f"{stored}/study/labels/{{case}}.nii.gz")
    assert [row["edited"] for row in scores] == [True, False, False] and scores[0]["dice"] is None
    edited = np.count_nonzero(nibabel.load(stored / "study/results/001_mask.nii.gz").dataobj)
    assert rows(stored / "study/results")[0]["voxels"] == str(edited)
    assert [row["dice"] for row in scores[1:]] == pytest.approx([1 - 1 / 6, 1 - 1 / 7], abs=1e-5)
    assert [row["note"] for row in rows(stored / "study/results")] == NOTES


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_scoring_it_again_gives_the_stored_scores(study):
    then = read_table(table := study / "results/evaluation.csv")
    with pytest.warns(UserWarning, match="without scores: 001"):  # its own mask was not kept
        assert [row["status"] for row in evaluate(table.parent)] == ["no_model_mask", "ok", "ok"]
    evaluate(table.parent, corrected=True)
    assert [row["edited"] for row in then] == ["True", "False", "False"]
    for old, new in zip(then, read_table(table), strict=True):
        assert {key: new[key] for key in old} == old | {"reference": new["reference"]}


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_its_verdicts_and_scores_still_hold_and_gain_more(study):
    results = study / "results"
    history = json.loads((results / "verdicts/002.json").read_text())["history"]
    with contextlib.closing(CohortReview(results, pytest.fail)) as cohort:
        cases = {entry["id"]: entry for entry in cohort.listing()["cases"]}
        assert {case: entry["verdict"] for case, entry in cases.items()} == VERDICTS
        assert not [case for case, entry in cases.items() if entry["stale"]]
        assert cases["002"]["note"] == "rejected é"
        assert cases["002"]["dice"] == pytest.approx(1 - 1 / 6, abs=1e-3)
        assert cohort.view("002", cases["002"]["state"]).volumes
        cohort.judge("002", cases["002"]["state"], "accepted", None, "rejected é")
    assert column(results, "verdict") == VERDICTS | {"002": "accepted"}
    now = json.loads((results / "verdicts/002.json").read_text())["history"]
    assert len(history) == 2 and now[:-1] == history


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_its_verdicts_are_the_unnamed_readers_beside_a_named_ones(stored):
    results = stored / "study/results"
    with contextlib.closing(CohortReview(results, pytest.fail)) as cohort:
        for entry in cohort.listing("Anna")["cases"]:
            assert not entry["verdict"]
            cohort.judge(entry["id"], entry["state"], "accepted", None, "", reader="Anna")
        (pair,) = cohort.listing("Anna")["agreement"]
    assert (pair["readers"], pair["cases"], pair["agreed"]) == (("", "Anna"), 2, 1)
    assert column(results, "verdict_unnamed") == VERDICTS
    assert column(results, "verdict") == {"001": "accepted", "002": "disputed", "003": "accepted"}
    assert [row["note"] for row in rows(results)] == NOTES


@pytest.mark.ci
def test_a_lone_mask_is_no_scan_and_may_be_replaced(stored, bright):
    bright(stored / "scan.nii.gz", "-o", mask := stored / "masks/bundle.nii.gz")
    bright_voxels = nibabel.load(stored / "scan.nii.gz").get_fdata() > 50
    assert np.array_equal(nibabel.load(mask).dataobj, bright_voxels)


@pytest.mark.slow
def test_a_model_can_be_added_to_it(stored):
    study, results = stored / "study", stored / "study/results"
    before, manifest = snapshot(results), study / "cases.csv"
    added(stored / "models", "warm", {"warm": 0})
    with serving(stored / "models") as served:
        given = ["--manifest", manifest] if manifest.exists() else [study / "scans"]
        models = ("--model=bright", "--model=warm", "--merge")
        command("segment", *given, "-o", results, "--url", served.grpc_url, *models)
    work = {n: c for n, c in before.items() if n.endswith(".gz") or n.startswith("verdicts")}
    assert work and work.items() <= snapshot(results).items()
    assert [(row["model"], row["note"]) for row in rows(results)] == [
        pair for note in NOTES for pair in (("bright", note), ("warm", ""))
    ]
    assert len(list(results.glob("merged/*_mask.nii.gz"))) == 3


@pytest.mark.parametrize("release", LATER_RELEASES)
def test_it_is_exported_as_it_is_with_its_edit_and_its_verdicts(study, tmp_path):
    before, to = snapshot(study), tmp_path / "set"
    command("export", study / "results", "-o", to)
    assert snapshot(study) == before and cases_of(to) == ["001", "003"]
    edited = nibabel.load(study / "results/001_mask.nii.gz")
    exported = on_grid(to / "labelsTr/001.nii.gz", edited.shape, edited.affine)
    assert np.array_equal(exported, edited.dataobj)
    assert read_json(to, "origin")["cases"]["001"][0]["corrected"]


def test_it_is_measured_as_it_is_with_its_edit(stored):
    study = stored / "study"
    results, scan = study / "results", nibabel.load(next((study / "scans").glob("001*")))
    before = masks(results)
    first, *others = measure(results)
    values = scan.get_fdata()[nibabel.load(results / "001_mask.nii.gz").get_fdata() > 0]
    assert (first["voxels"], first["sd_intensity"]) == (len(values), pytest.approx(values.std()))
    assert [row["error"] for row in others] == [None, None] and masks(results) == before


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_scan_with_no_digest_is_measured_only_if_it_gives_the_recorded_measures(stored):
    image = nibabel.load(file := stored / "study/scans/002.nii.gz")
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() + 5, image.affine), file)
    said = command("measure", stored / "study/results", status=1)
    assert "002: the scan's files were touched" in said.stderr


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_scan_with_no_digest_is_exported_only_if_it_gives_the_recorded_measures(stored, tmp_path):
    image = nibabel.load(file := stored / "study/scans/002.nii.gz")
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() + 5, image.affine), file)
    said = command("export", stored / "study/results", "-o", tmp_path / "set", status=1)
    assert "002: the scan's files were touched" in said.stderr
    assert cases_of(tmp_path / "set") == ["001", "003"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0"])
def test_an_identified_folder_gains_the_study_date_with_no_inference(stored, bright, no_inference):
    no_inference()
    assert "study_date" not in rows(stored / "reviewed")[0]
    bright(stored / "odd/a", "-o", stored / "reviewed", "--identify")
    visits = {(row["study_date"], row["accession_number"]) for row in rows(stored / "reviewed")}
    assert visits == {("", ""), ("2024-01-02", "A1")}
