"""A training set from the masks of several models, or of some of their labels."""

import numpy as np
import pytest

from tests.client.cohort.exporting.reading import cases_of, judge, read_json
from tests.client.cohort.several.bodies import rough, scan, spots, voxels_of
from tests.support import save_nifti
from tests.support.cohort import command


@pytest.fixture
def export(tmp_path):
    """Gives what the command said, the set's labels, and its masks."""

    def run(*arguments, status=0):
        to = tmp_path / "set"
        said = command("export", tmp_path / "out", "-o", to, *arguments, status=status).stderr
        if status == 2:
            return said
        masks = {case: voxels_of(to / f"labelsTr/{case}.nii.gz") for case in cases_of(to)}
        return said, list(read_json(to)["labels"])[1:], masks

    return run


def test_one_model_is_chosen_or_several_are_merged(segment, out, export):
    assert "choose one with --model" in export(status=2)
    _, labels, masks = export("--model=spots")
    assert labels == ["lesion"] and np.array_equal(masks["p1"], spots(1))
    segment("rough", "spots", "--merge")
    _, labels, masks = export()
    assert labels == ["organ", "spot", "lesion"]
    assert np.array_equal(masks["p1"], voxels_of(out / "merged/p1_mask.nii.gz"))
    assert np.array_equal(export("--labels=spot")[2]["p0"], rough(0) == 2)  # with no hole in it
    judge(out, **dict.fromkeys(["p0.rough", "p0.spots", "p1.rough"], "accepted"))
    assert list(export("--accepted")[2]) == ["p0"]


def test_a_label_that_a_model_never_looked_for_is_not_taught_as_background(segment, scans, export):
    segment("rough", source=[scans / "p0.nii.gz"])
    segment("rough", "--labels=spot", source=[scans / "p1"])
    said, _, masks = export(status=1)
    assert "p1: it was not segmented for organ" in said and list(masks) == ["p0"]
    _, labels, masks = export("--labels=spot")
    assert labels == ["spot"] and np.array_equal(masks["p1"], rough(1) == 2)


def test_a_mask_without_its_organ_needs_an_acceptance(segment, scans, out, export):
    bare = scan(0, organ=False)
    save_nifti(bare, scans / "p2.nii.gz")
    segment()
    said, _, masks = export("--model=spots")
    assert "did not find its organ: p2" in said and list(masks) == ["p0", "p1"]
    judge(out, **{"p2.spots": "accepted"})
    assert not export("--model=spots")[2]["p2"].any()
