"""`evaluate` and the review, with several models and with crops that go wrong."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

from monai_triton import evaluate
from monai_triton.cohort.review.cohort import CohortReview
from tests.client.cohort.several.bodies import cells, rough, scan, spots
from tests.support import save_nifti
from tests.support.cohort import command, edit_mask, rows
from tests.support.study import read_table, save_labels
from tests.support.thresholds import AFFINE


def references(out, name, mask):
    """Each case's `mask(seed)`, under a name that has `{case}` in it. Gives the pattern."""
    pattern = out.with_name("labels") / name
    for seed in range(2):
        save_labels(mask(seed), Path(str(pattern).format(case=f"p{seed}")), AFFINE)
    return pattern


def scores(out):
    """By model and label, the Dice of all cases, or else their status."""
    found = {}
    for row in read_table(out / "evaluation.csv"):
        found.setdefault((row["model"], row["label"]), set()).add(row["dice"] or row["status"])
    return {key: "/".join(sorted(values)) for key, values in found.items()}


def listing(out):
    with contextlib.closing(CohortReview(out, print)) as review:
        entries = {case["id"]: case for case in review.listing()["cases"]}
        return {s: e | {"view": review.view(s, e["state"]).facts} for s, e in entries.items()}


ROUGH = {("rough", "organ"): "1.0", ("rough", "spot"): "1.0"}


def test_a_model_that_shares_no_label_with_the_references_gets_no_zeros(out):
    references(out, "{case}/organ.nii.gz", lambda seed: rough(seed) == 1)
    named = references(out, "{case}/spot.nii.gz", lambda seed: rough(seed) == 2).parent
    for pattern in (named, references(out, "{case}.nii.gz", rough)):
        said = command("evaluate", out, "--reference", pattern)
        assert scores(out) == ROUGH | {("spots", "lesion"): "not_in_references"}
        assert "organ (rough): 2 of 2" in said.stdout and "spots" not in said.stdout
        assert "no reference holds a label of spots" in said.stderr
    assert all("to be those of rough" in t for t in (said.stderr, (out / "index.html").read_text()))
    shown = listing(out)
    assert (shown["p0.rough"]["dice"], shown["p0.spots"]["dice"]) == (1, None)
    assert shown["p0.rough"]["view"]["reference"] and not shown["p0.spots"]["view"]["reference"]


def test_the_user_can_say_whose_labels_the_references_have(out):
    references(out, "rough/{case}.nii.gz", rough)
    pattern = references(out, "spots/{case}.nii.gz", spots)
    each = out.with_name("labels") / "{model}/{case}.nii.gz"
    command("evaluate", out, "--reference", each)
    assert scores(out) == ROUGH | {("spots", "lesion"): "1.0"}
    assert (
        "of other models" in command("evaluate", out, "--reference", each, "--model=rough").stderr
    )
    for option in ("--model=spots", "--match=lesion=1"):
        assert "older" not in command("evaluate", out, "--reference", pattern, option).stderr
        assert scores(out) == {("spots", "lesion"): "1.0"}
    assert not listing(out)["p0.rough"]["view"]["reference"]
    elsewhere = references(out, "{case}.nii.gz", lambda seed: scan(seed).voxels == -1000)
    with pytest.raises(ValueError, match="fit no model's masks"):
        evaluate(out, reference=elsewhere)


def test_a_chance_overlap_does_not_decide_whose_nameless_references_are(out):
    def missed_lesion(seed):
        mask = np.zeros_like(rough(seed))
        mask[15:18, 17:20, 12:14] = 1  # in the organ, whose value is 1 too
        return mask

    pattern = references(out, "{case}.nii.gz", missed_lesion)
    with pytest.raises(ValueError, match="fit no model's masks"):
        evaluate(out, reference=pattern)
    assert not (out / "evaluation.csv").exists()


def test_an_organ_that_is_not_found_has_no_volume_anywhere(segment, scans, tmp_path):
    save_nifti(scan(0, organ=False), scans / "p0.nii.gz")
    said, out, lost = segment("spots"), tmp_path / "out", ("p0", "spots", "lesion")
    assert (
        "organ not found" in said.stdout and "organ not found" in (out / "index.html").read_text()
    )
    assert (cells(out, "volume_ml")[lost], cells(out, "warnings")[lost]) == ("", "organ_not_found")
    missed, found = evaluate(out, reference=references(out, "{case}.nii.gz", spots))
    assert (missed["status"], missed["dice"], found["dice"]) == ("organ_not_found", 0, 1)
    assert missed["volume_ml"] is missed["volume_error_ml"] is None and "model" not in missed
    assert missed["reference_ml"] == found["volume_ml"] == 1.08
    assert (listing(out)["p0"]["volume"], listing(out)["p0"]["size"]) == (None, "organ not found")
    edit_mask(out / "p0_mask.nii.gz", np.s_[3:5, 3:5, 3:5])
    assert listing(out)["p0"]["size"] == "0.5 ml" and cells(out, "warnings")[lost] == "edited"


def test_a_label_that_the_crop_cuts_is_flagged_for_its_own_model(segment, out):
    segment("rough", "tissue")
    cut = {key for key, cell in cells(out, "touches_edge").items() if cell == "True"}
    assert cut == {(case, "tissue", "tissue") for case in ("p0", "p1")}
    shown = listing(out)
    assert "cut by the model's crop" in shown["p1.tissue"]["problems"][0]
    assert shown["p1.rough"]["kinds"] == ["clear"] and shown["p1.rough"]["name"] == "p1 · rough"


def test_a_correction_of_one_label_leaves_what_the_crop_means_for_the_others(
    segment, scans, tmp_path
):
    save_nifti(scan(0, organ=False), scans / "p0.nii.gz")
    segment("tissue")
    for case in ("p0", "p1"):
        edit_mask(tmp_path / f"out/{case}_mask.nii.gz", np.s_[3:5, 3:5, 3:5], 2)
    segment()
    found = [(r["volume_ml"], r["touches_edge"], r["warnings"]) for r in rows(tmp_path / "out")]
    assert found[:2] == [("", "False", "edited;organ_not_found"), ("0.48", "False", found[0][2])]
    assert found[2][1:] == ("True", "edited;touches_crop") and found[3][1] == "False"
