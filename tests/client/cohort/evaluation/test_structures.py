"""Regions, the ignore label and absent organs, against nnU-Net's own evaluation; and its methods."""

import json
import re
import shutil
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from benchmarks.nnunet import programs, seeded
from monai_triton import evaluate
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.review.view import view_of
from monai_triton.cohort.stored import StoredCase
from monai_triton_server.adding.add import AddOptions, add
from tests.client.formats.drawn.files import caret, nifti
from tests.server.sources.oracles import labels_in, require_oracles
from tests.support import run, save_nifti, serving
from tests.support.cohort import AFFINE, block, command
from tests.support.study import read_table, save_labels

pytestmark = pytest.mark.ci

REGIONS = {"whole": [1, 2, 3], "core": [2, 3], "cyst": 3}
IGNORE, CASES = 4, "abcd"
DATASET = seeded.dataset(0) | {
    "labels": {"background": 0, **REGIONS, "ignore": IGNORE},
    "regions_class_order": [1, 2, 3],
    "licence": "CC BY-SA 4.0",
    "reference": ["Doe J. A training set. 2020."],
}


def write_model(top):
    """It never finds a cyst, and keeps the largest part of only the core's own label."""
    plans = seeded.plans((16, 24, 16), (5, 3, 4), features=(4, 8))
    model = seeded.write_results(top, plans, DATASET, folds=(0, 1), mirror_axes=(0, 2))
    for file in model.glob("fold_*/*.pth"):
        checkpoint = torch.load(file, weights_only=False)
        checkpoint["network_weights"]["decoder.seg_layers.0.bias"][2] = -1e3
        torch.save(checkpoint, file)
    (chosen := model / "crossval_results_folds_0_1").mkdir()
    filters = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
        "postprocessing_kwargs": [{"labels_or_regions": 2}],
    }
    (chosen / "postprocessing.json").write_text(json.dumps(filters))
    return model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """`old` was made while the model had no about.json, as after an earlier release's `add`."""
    top = tmp_path_factory.mktemp("regions")
    model, models = write_model(top), top / "models"
    for seed, case in enumerate(CASES):
        save_nifti(block(seed), top / f"scans/{case}.nii.gz")
    add(str(model), models, AddOptions("tumour", check=False), print)
    (models / "tumour/1/about.json").unlink()
    segment = ("segment", top / "scans", "--model=tumour", "-o", top / "out", "--url")
    with serving(models) as server:
        command(*segment, server.grpc_url)
    shutil.copytree(top / "out", top / "old")
    add(str(model), models, AddOptions("tumour", check=False), print)
    with serving(models) as server:
        said = command(*segment, server.grpc_url)
    assert not (models / "tumour/2").exists() and said.stdout.count("done earlier") == 4

    masks = {case: labels_in(top / f"out/{case}_mask.nii.gz") for case in CASES}
    assert all({*np.unique(mask)} == {0, 1, 2} for mask in masks.values())
    drawn = {case: np.roll(mask, 1, 0) for case, mask in masks.items()}
    drawn["a"][3:6, 3:6, 3:6] = 3  # the only cyst
    drawn["b"][..., np.arange(20) % 5 > 0] = IGNORE  # every fifth slice is annotated
    drawn["c"] = drawn["c"].clip(max=1)  # it has no core
    drawn["d"][masks["d"] == 2], drawn["d"][drawn["d"] == 2] = IGNORE, 1  # the core is hidden
    for case, voxels in drawn.items():
        save_labels(voxels, top / f"labels/{case}.nii.gz")
    return top, model


@pytest.fixture
def top(made, tmp_path):
    for name in ("out", "old", "labels"):
        shutil.copytree(made[0] / name, tmp_path / name)
    return tmp_path


def dice(top, folder="out", **options):
    scored = evaluate(top / folder, reference=top / "labels/{case}.nii.gz", **options)
    return {(row["case"], row["label"]): row["dice"] for row in scored}


def test_dice_is_nnunets_case_by_case_and_in_the_mean(made, top):
    require_oracles()
    (masks := top / "masks").mkdir()
    for case in CASES:
        shutil.copy(top / f"out/{case}_mask.nii.gz", masks / f"{case}.nii.gz")
    code = (
        "from nnunetv2.evaluation.evaluate_predictions import evaluate_folder_entry_point as e; e()"
    )
    files = ("-djfile", made[1] / "dataset.json", "-pfile", made[1] / "plans.json", "-np", "1")
    run(sys.executable, "-c", code, top / "labels", masks, *files, env=programs.environment(top))
    theirs = json.loads((masks / "summary.json").read_text())
    keys = dict(zip(REGIONS, ("(1, 2, 3)", "(2, 3)", "3"), strict=True))

    said = command("evaluate", top / "out", "--reference", top / "labels/{case}.nii.gz").stdout
    table = {(row["case"], row["label"]): row for row in read_table(top / "out/evaluation.csv")}
    for name, key in keys.items():
        expected = [case["metrics"][key]["Dice"] for case in theirs["metric_per_case"]]
        found = [float(table[case, name]["dice"] or "nan") for case in CASES]
        assert found == pytest.approx(expected, abs=1e-6, nan_ok=True), name
        assert re.search(
            rf"^{name}: .*\n.*\n +Dice +{theirs['mean'][key]['Dice']:.3f} ", said, re.M
        )
    assert f"3 regions' mean Dice is {theirs['foreground_mean']['Dice']:.3f}" in said
    statuses = [table[case, "core"]["status"] for case in CASES]
    assert statuses == ["ok", "ok", "reference_empty", "both_empty"]
    assert "cyst: 1 of 4 cases scored, and absent from 3" in said
    # Where the annotation has gaps, a surface would be the gaps'.
    assert [bool(table[case, "whole"]["hd95_mm"]) for case in CASES] == [True, False, True, False]


def test_match_names_a_region_and_keeps_the_ignore_label(top):
    expected = {key: value for key, value in dice(top).items() if key[1] == "whole"}
    with pytest.warns(UserWarning, match="with another --match"):
        assert dice(top, match={"whole": [1, 2, 3]}) == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_match_states_both_for_results_that_do_not_know_them(top):
    expected = {key: value for key, value in dice(top).items() if key[1] == "whole"}
    assert dice(top, "old", match={"whole": [1, 2, 3], "ignore": IGNORE}) == expected
    assert dice(top, "old", match={"ignore": [1, 2]}).keys() == dice(top, "old").keys()  # no region
    with pytest.raises(ValueError, match="no label 'cist'"):
        dice(top, "old", match={"cist": [2, 3]})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reference_with_a_segment_for_each_region_scores_as_its_label_map(top):
    expected = {key: value for key, value in dice(top).items() if key[0] == "a"}
    plain = sitk.ReadImage(top / "labels/a.nii.gz")
    layers = [sum(plain == value for value in np.atleast_1d(v).tolist()) for v in REGIONS.values()]
    image = sitk.Compose(layers)
    for number, name in enumerate(REGIONS):
        for key, value in {"Name": name, "LabelValue": 1, "Layer": number}.items():
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    sitk.WriteImage(image, top / "a.seg.nrrd")
    scored = evaluate(top / "out", reference=top / "{case}.seg.nrrd")
    assert {(r["case"], r["label"]): r["dice"] for r in scored if r["case"] == "a"} == expected
    assert len(expected) == 5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_form_of_a_reference_scores_as_its_label_map(top):
    def scores(case, **options):
        return {key: value for key, value in dice(top, **options).items() if key[0] == case}

    a, b = (labels_in(top / f"labels/{case}.nii.gz") for case in "ab")
    expected = {case: scores(case) for case in "ab"}
    cut_out = {1: "whole", 2: "core", 3: "cyst"}
    for case, voxels, names in (
        ("a", a, cut_out),
        ("a", np.stack([np.isin(a, values) for values in REGIONS.values()], -1), None),
        ("b", b, cut_out | {IGNORE: "Segment_4"}),
        ("b", b, cut_out | {IGNORE: "not annotated"}),
        ("b", np.stack([b == value for value in range(IGNORE + 1)], -1), None),
    ):
        nifti(top / f"labels/{case}.nii.gz", voxels, extension=names and caret(names))
        assert scores(case) == expected[case], names
    names = caret({1: "whole", 2: "necrosis", 3: "cyst"})
    nifti(top / "labels/a.nii.gz", a, extension=names)
    assert scores("a")["a", "whole"] is None
    told = scores("a", match={"whole": "whole", "core": "necrosis", "cyst": "cyst"})
    assert told == {key: expected["a"][key] for key in told} and len(told) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_new_region_is_of_the_models_values_whatever_a_named_reference_numbers_them(top):
    a, match = labels_in(top / "labels/a.nii.gz"), {"solid": [1, 2]}
    expected = dice(top, "old", match=match)["a", "solid"]
    names = {1: "cyst", 2: "core outside cyst", 3: "whole outside core and cyst"}
    nifti(top / "labels/a.nii.gz", np.choose(a, [0, 3, 2, 1]), extension=caret(names))
    assert dice(top, "old", match=match)["a", "solid"] == expected > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_ignore_labels_value_is_an_organ_in_references_that_number_otherwise(top):
    mask = labels_in(top / "out/a_mask.nii.gz")
    nibabel.save(
        nibabel.Nifti1Image((mask > 0) * np.uint8(IGNORE), AFFINE), top / "labels/a.nii.gz"
    )
    assert dice(top, match={"whole": IGNORE})["a", "whole"] == 1


def test_the_review_shows_a_reference_that_has_the_ignore_label(top):
    case = StoredCase(top / "out", Folder.read(top / "out").masks("b"))
    facts = view_of(case, str(top / "labels/b.nii.gz"), StoredScores()).facts
    assert facts["problems"] == [] and facts["reference"]


def test_the_methods_say_what_ran_and_whom_to_cite(top):
    stated = json.loads((top / "out/provenance.json").read_text())
    for part in (
        "4 cases were segmented by an nnU-Net of Dataset001_Seeded (3d_fullres, nnUNetTrainer, folds 0, 1)",
        "licence: CC BY-SA 4.0",
        "resampled to 4 x 3 x 5 mm",
        "windows of 16 x 24 x 16 voxels, with a step of 0.5",
        "2 folds were averaged, with test-time mirroring along 2 axes (4 flips).",
        "Only the largest connected component of core outside cyst was kept.",
        "[1] Doe J. A training set. 2020. [2] Isensee F",
    ):
        assert part in stated["methods"]
    assert len(stated["citations"]) == 2
    assert "Isensee" in json.loads((top / "old/provenance.json").read_text())["methods"]
