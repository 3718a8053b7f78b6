"""`evaluate` with several raters, and the plots that it saves."""

import contextlib
from xml.etree import ElementTree

import numpy as np
import pytest
import SimpleITK as sitk

from monai_triton import compare, evaluate
from monai_triton.cohort.review.cohort import CohortReview
from tests.support import save_nifti
from tests.support.cohort import AFFINE, block, command, contents
from tests.support.dicom import write_series
from tests.support.study import read_table, save_labels, shifted, write_manifest

TABLE, BETWEEN = "evaluation.csv", "rater_agreement.csv"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn(top):
    """Anna's masks are shifted by one voxel, and Ben's by two. Ben lacks 003."""
    for seed in range(3):
        save_labels(shifted(seed), top / f"by/00{seed + 1}_anna.nii.gz")
    for seed in range(2):
        save_labels(np.roll(shifted(seed), 1, 0), top / f"by/00{seed + 1}_ben.nii.gz")
    return top / "by/{case}_{rater}.nii.gz"


def by_rater(rows):
    return {(row["case"], row["rater"]): row["dice"] or row["status"] for row in rows}


EXPECTED = {
    **{(f"00{n + 1}", "anna"): pytest.approx(1 - 1 / (5 + n), abs=1e-6) for n in range(3)},
    **{(f"00{n + 1}", "ben"): pytest.approx(1 - 2 / (5 + n), abs=1e-6) for n in range(2)},
    ("003", "ben"): "no_reference",
}


def test_the_model_is_scored_against_each_rater_and_the_raters_against_each_other(study, tmp_path):
    pattern = drawn(tmp_path)
    said = command("evaluate", study, "--reference", pattern).stdout
    assert "spleen against ben: 2 of 3 cases" in said and "spleen, anna and ben: 2 of 3" in said
    *rows, last = read_table(study / BETWEEN)
    for row in rows:
        files = (tmp_path / f"by/{row['case']}_{row[r]}.nii.gz" for r in ("rater_a", "rater_b"))
        (overlap := sitk.LabelOverlapMeasuresImageFilter()).Execute(*map(sitk.ReadImage, files))
        assert float(row["dice"]) == pytest.approx(overlap.GetDiceCoefficient(), abs=1e-6)
    assert len(rows) == 2 and last["status"] == "no_reference"
    each = {rater: str(pattern).replace("{rater}", rater) for rater in ("anna", "ben")}
    for reference in (pattern, each, [f"{rater}={text}" for rater, text in each.items()]):
        assert by_rater(found := evaluate(study, reference=reference)) == EXPECTED
    assert [r["dice"] for r in found.rater_agreement] == [*(float(r["dice"]) for r in rows), None]
    assert not (study / "set_aside").exists()
    with contextlib.closing(CohortReview(study, print)) as review:
        first, _, third = review.listing()["cases"]
        assert (first["score"], third["score"]) == (
            "Dice 0.600 against ben",
            "Dice 0.857 against anna",
        )
        assert review.view("001", first["state"]).facts["reference"].endswith("001_ben.nii.gz")
    save_labels(block(0).spleen, tmp_path / "by/001_anna.nii.gz")
    with contextlib.closing(CohortReview(study, print)) as review:
        assert review.listing()["cases"][0]["score"] == "score outdated"


def test_a_manifests_raters_are_scored_where_the_model_failed_and_name_no_patient(bright, tmp_path):
    drawn(tmp_path)
    write_series(block(0).voxels, AFFINE, tmp_path / "series")
    named = save_labels(block(0).spleen, tmp_path / "by/SECRET123.nii.gz")
    lines = [
        ("case", "image", "reference", "Reference Ben", "reference_date"),
        ("001", "series", "by/001_anna.nii.gz", named, "May"),
    ]
    bright(
        "--manifest", write_manifest(tmp_path / "cases.csv", *lines), "-o", out := tmp_path / "out"
    )
    assert by_rater(evaluate(out)) == {("001", "Ben"): 1, ("001", "reference"): 0.8}
    assert read_table(out / "results.csv")[0]["reference_date"] == "May"
    shown = (f for f in out.rglob("*.*") if f.is_file() and ".monai-triton" not in f.parts)
    assert [file.name for file in shown if b"SECRET123" in file.read_bytes()] == []
    (out / "001_mask.nii.gz").unlink()
    assert {row["status"] for row in evaluate(out)} == {"no_mask"}
    assert read_table(out / BETWEEN)[0]["dice"] == "0.8"


def test_compare_pairs_raters_by_their_files(bright, study, tmp_path):
    bright("--manifest", tmp_path / "cases.csv", "-o", other := tmp_path / "other")
    evaluate(study)
    evaluate(other, reference=drawn(tmp_path))
    tables = compare(study, other, tmp_path / "c")
    dice = [row for row in tables["differences"] if row["score"] == "dice"]
    assert [(row["rater"], row["cases"], row["mean_difference"]) for row in dice] == [
        ("anna", 3, 0)
    ]
    assert [(row["kind"], row["name"]) for row in tables["unpaired"]] == [("rater", "ben")]


def test_one_raters_evaluation_takes_the_place_of_the_files_of_several(
    study, tmp_path, monkeypatch
):
    evaluate(study, reference=drawn(tmp_path))
    earlier = {(study / name).read_bytes() for name in (TABLE, BETWEEN)}
    (study / "plots/spleen_against_ben_dice.svg").write_text("retouched")
    pattern = save_labels(shifted(0), tmp_path / "site=1/001.nii").with_stem("{case}")
    monkeypatch.chdir(tmp_path)
    first, *_ = evaluate(study, reference=pattern.relative_to(tmp_path))
    assert first["dice"] == 0.8 and "rater" not in first and not (study / BETWEEN).exists()
    assert contents(study / "set_aside") == {*earlier, b"retouched"}
    plots = {file.stem: ElementTree.parse(file) for file in (study / "plots").iterdir()}
    endings = ("dice", "hd95_mm", "surface_dice", "volume_bland_altman")
    assert sorted(plots) == [f"spleen_{ending}" for ending in endings]
    assert "HD95 (mm)" in list(plots["spleen_hd95_mm"].getroot().itertext())


def test_a_column_that_was_stored_as_the_users_own_is_no_obstacle_and_gets_a_note(
    bright, tmp_path, monkeypatch
):
    drawn(tmp_path)
    save_nifti(block(0), tmp_path / "s.nii")
    header = ("case", "image", "reference", "reference_old")
    file = write_manifest(
        tmp_path / "cases.csv", header, ("1", "s.nii", "by/001_anna.nii.gz", "by/001_ben.nii.gz")
    )
    with monkeypatch.context() as patch:  # as the releases before raters did
        patch.setattr("monai_triton.finding.manifest.cases.rater_of", lambda *_: None)
        bright("--manifest", file, "-o", out := tmp_path / "out")
    assert "--column 'reference_old='" in command("evaluate", out).stderr
    bright("--manifest", file, "-o", out, "--column", "reference_old=")
    assert "--column" not in command("evaluate", out).stderr
    assert [row["dice"] for row in read_table(out / TABLE)] == ["0.8"]
    assert read_table(out / "results.csv")[0]["reference_old"] == "by/001_ben.nii.gz"


def test_a_users_link_named_plots_stays_as_it_is(study, tmp_path):
    (figures := tmp_path / "figures").mkdir()
    (study / "plots").symlink_to(figures)
    assert "no plot is saved" in command("evaluate", study).stderr
    assert (study / "plots").is_symlink() and not list(figures.iterdir())


def test_patterns_that_name_no_rater_or_one_twice_are_refused(study, tmp_path):
    pattern = drawn(tmp_path)
    for patterns, cause in {
        (pattern, f"anna={tmp_path}/labels/r{{case}}.nii"): "two patterns are of the rater anna",
        (tmp_path / "typo/{rater}/{case}.nii",): "no case has a reference at",
    }.items():
        options = (f"--reference={text}" for text in patterns)
        assert cause in command("evaluate", study, *options, status=None).stderr
