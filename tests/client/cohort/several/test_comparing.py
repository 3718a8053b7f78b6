"""`compare`, with several models in a folder."""

import shutil

import numpy as np
import pytest

from monai_triton import compare
from tests.client.cohort.several.bodies import rough, scan, spots
from tests.client.cohort.several.test_scoring import references
from tests.support import save_nifti
from tests.support.cohort import command, edit_mask
from tests.support.study import read_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_two_models_of_one_folder_are_compared_by_the_labels_that_the_user_matches(out, tmp_path):
    said = command("compare", out, out, "-o", tmp_path / "c", status=1).stderr
    assert "no label in common" in said and "organ, spot" in said
    for name in ("spot", "lesion"):
        references(out, f"{{case}}/{name}.nii.gz", spots)
    named = references(out, "{case}/organ.nii.gz", lambda seed: rough(seed) == 1).parent
    command("evaluate", out, "--reference", named, "--match=spot=spot", "--match=lesion=spot")
    tables = compare(out, out, tmp_path / "c", match={"spot": "lesion"})
    dice = 2 * spots(0).sum() / (spots(0).sum() + (rough(0) == 2).sum())
    assert [(r["case"], r["model_a"], r["model_b"], r["dice"]) for r in tables["agreement"]] == [
        (case, "rough", "spots", pytest.approx(dice, abs=1e-6)) for case in ("p0", "p1")
    ]
    (found,) = (row for row in tables["differences"] if row["score"] == "dice")
    assert found["mean_difference"] == pytest.approx(1 - dice, abs=1e-6)
    assert [(row["kind"], row["name"]) for row in tables["unpaired"]] == [("label", "organ")]
    joined = compare(out, out, tmp_path / "c", model_a="spots", match={"lesion": "organ+spot"})
    assert joined["agreement"][0]["volume_b_ml"] == pytest.approx(np.count_nonzero(rough(0)) * 0.06)


def test_each_model_meets_its_namesake_and_the_overall_row_counts_cases(out, tmp_path):
    other = shutil.copytree(out, tmp_path / "other")
    edit_mask(other / "p0.rough_mask.nii.gz", np.s_[10:12], 0)
    pattern = references(out, "{case}.nii.gz", rough)
    for folder in (out, other):
        command("evaluate", folder, "--reference", pattern, "--corrected")
    tables = compare(out, other, tmp_path / "c", corrected=True)
    models = {(row["model_a"], row["model_b"]) for row in tables["agreement"]}
    assert models == {("rough", "rough"), ("spots", "spots")} and not tables["unpaired"]
    dice = {row["label"]: row for row in tables["differences"] if row["score"] == "dice"}
    assert list(dice) == ["overall", "organ", "spot"] and dice["overall"]["cases"] == 2
    scores = [float(row["dice"]) for row in read_table(other / "evaluation.csv") if row["dice"]]
    assert dice["overall"]["mean_b"] == pytest.approx(np.mean(scores), abs=1e-6) != 1


def test_an_organ_that_was_not_found_is_a_miss_without_a_volume(segment, tmp_path):
    air = save_nifti(scan(0, organ=False), tmp_path / "air.nii")
    said = segment("rough", "spots", source=(air,))
    assert "not found" in said.stdout + said.stderr
    out = tmp_path / "out"
    (row,) = compare(out, out, tmp_path / "c", match={"spot": "lesion"})["agreement"]
    assert (row["status"], row["dice"], row["volume_b_ml"]) == ("organ_not_found_b", 0, None)
