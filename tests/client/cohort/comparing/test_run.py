"""`monai-triton compare`: its figures beside other programs', and what it must not compare."""

import shutil
import stat
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy import stats

from monai_triton import compare
from tests.client.cohort.comparing.conftest import NAMES
from tests.support import snapshot
from tests.support.cohort import block, command, contents, edit_mask
from tests.support.study import column, read_table, save_labels


def compared(top, *more, status=0):
    return command("compare", top / "a", top / "b", "-o", top / "out", *more, status=status)


def frame(file):
    return pd.read_csv(file, dtype={"case": str})


def differences(top):
    return {row["score"]: row for row in read_table(top / "out/differences.csv")}


def test_the_figures_are_simpleitks_and_scipys_and_neither_folder_changes(top):
    edit_mask(top / "a/002_mask.nii.gz")  # which no run has seen, and compare must not take up
    before = snapshot(top / "a"), snapshot(top / "b")
    compared(top, "--corrected", status=1)
    assert (snapshot(top / "a"), snapshot(top / "b")) == before
    command("evaluate", top / "a", "--corrected")
    said = compared(top, "--corrected").stdout
    agreement = frame(top / "out/agreement.csv").set_index("case")
    for name in NAMES:
        a, b = (sitk.ReadImage(top / f"{s}/{name}_mask.nii.gz", sitk.sitkUInt8) for s in "ab")
        (overlap := sitk.LabelOverlapMeasuresImageFilter()).Execute(a, b)
        assert agreement.dice[name] == pytest.approx(overlap.GetDiceCoefficient(), abs=1e-6)
        (shapes := sitk.LabelShapeStatisticsImageFilter()).Execute(b)
        assert agreement.volume_b_ml[name] == pytest.approx(shapes.GetPhysicalSize(1) / 1000)
    assert list(column(top / "out", "mean_dice", "most_different.csv")) == [
        *agreement.dice.sort_values().index
    ]
    found = frame(top / "out/differences.csv").set_index("score")
    a, b = (frame(top / side / "evaluation.csv") for side in "ab")
    a["volume_ml"], b["volume_ml"] = agreement.volume_a_ml.values, agreement.volume_b_ml.values
    assert len(found) == 5
    for score, row in found.iterrows():
        test, moved = stats.ttest_rel(b[score], a[score]), (b[score] - a[score]).round(6)
        assert (row.cases, row.mean_difference) == (5, pytest.approx(moved.mean()))
        assert (row.ci_low, row.ci_high) == pytest.approx(tuple(test.confidence_interval()))
        assert (row.t_p, row.wilcoxon_p) == pytest.approx(
            (test.pvalue, stats.wilcoxon(moved).pvalue)
        )
        assert row.upper_limit == pytest.approx(moved.mean() + 1.96 * moved.std())
    assert f"{found.mean_difference['dice']:+.3f}" in said and "B minus A" in said
    paired = frame(top / "out/paired_scores.csv")
    assert paired.dice_difference.values == pytest.approx((b.dice - a.dice).values)
    plot = ElementTree.parse(top / "out/plots/spleen_volume_bland_altman.svg").getroot()
    assert f"Bias {found.mean_difference['volume_ml']:.2f}" in list(plot.itertext())
    assert len(plot.findall(".//{*}circle")) == 5 and "001" not in list(plot.itertext())


def test_the_models_own_masks_are_compared_and_never_with_scores_of_corrections(top):
    with pytest.warns(UserWarning) as caught:
        tables = compare(str(top / "a"), top / "b", top / "out")
    said = " ".join(str(warning.message) for warning in caught)
    assert "is of the corrected masks" in said and "compared as the model gave them" in said
    assert {(row["dice"], row["edited_b"]) for row in tables["agreement"]} == {(1, True)}
    assert [row["score"] for row in tables["differences"]] == ["volume_ml"]
    command("evaluate", top / "b")
    compared(top)
    assert {row["mean_difference"] for row in differences(top).values()} == {"0.0"}


def test_scores_that_are_stale_or_of_another_reference_or_tolerance_are_left_out(top):
    save_labels(np.roll(block(0).spleen, -1, 0), top / "labels/r0.nii.gz")  # of the same volume
    command("evaluate", top / "b", "--corrected", "--tolerance-mm=5")
    edit_mask(top / "b/002_mask.nii.gz")
    said = compared(top, "--corrected", status=1).stderr
    assert "the scores of 001, 002 are not compared" in said and "at 2 mm, and B at 5 mm" in said
    found = differences(top)
    assert (found["dice"]["cases"], found["dice"]["left_out"]) == ("3", "2")
    assert "surface_dice" not in found and found["volume_ml"]["cases"] == "5"
    for seed, name in enumerate(NAMES):
        shutil.copy(top / f"labels/r{seed}.nii.gz", top / f"labels/{name}.nii.gz")
    save_labels(block(2).spleen, top / "labels/003.nii.gz")
    command("evaluate", top / "a", "--corrected", "--reference", top / "labels/{case}.nii.gz")
    command("evaluate", top / "b", "--corrected")
    compared(top, "--corrected", status=1)
    left_out = column(top / "out", "left_out", "paired_scores.csv")
    assert left_out == dict.fromkeys(NAMES, "") | {"003": "other_reference"}
    (table := top / "b/evaluation.csv").write_text(table.read_text().replace("0.8", "0.9"))
    assert "has changed since it was written" in compared(top, "--corrected", status=1).stderr


def test_scores_of_two_parts_of_one_reference_are_not_alike(top):
    for seed in range(5):
        halves = block(seed).spleen * np.digitize(np.arange(20), [4, 10])  # of equal volumes
        save_labels(halves, top / f"labels/r{seed}.nii.gz")
    for side, value in zip("ab", "12", strict=True):
        command("evaluate", top / side, "--corrected", f"--match=spleen={value}")
    assert "other parts of the reference" in compared(top, "--corrected", status=1).stderr
    assert list(differences(top)) == ["volume_ml"]


def test_a_lost_mask_and_a_missed_organ_count_against_their_side(top):
    (top / "b/001_mask.nii.gz").unlink()
    edit_mask(top / "b/002_mask.nii.gz", np.s_[:], 0)
    command("evaluate", top / "b", "--corrected", status=1)
    said = compared(top, "--corrected", status=1)
    assert "error: 001: in B, its mask is gone" in said.stderr and "2 infinite in B" in said.stdout
    first, second, *_ = read_table(top / "out/agreement.csv")
    assert (first["status"], first["dice"], first["volume_b_ml"]) == ("no_mask_b", "0.0", "")
    assert (second["status"], second["dice"], second["volume_b_ml"]) == ("empty_b", "0.0", "0.0")
    found = differences(top)
    assert (found["dice"]["cases"], found["volume_ml"]["only_a"]) == ("5", "1")


def test_a_second_comparison_drops_stale_plots_and_keeps_what_the_user_changed(top):
    (top / "a").chmod(0o700)
    compared(top, "--corrected")
    assert stat.S_IMODE((top / "out").stat().st_mode) == 0o700
    (top / "out/plots/spleen_dice.svg").write_text("retouched")
    (top / "out/plots/mine.svg").write_text("mine")
    (top / "a/evaluation.csv").unlink()
    assert "first run evaluate on" in compared(top, "--corrected").stderr
    names = sorted(file.name for file in (top / "out/plots").iterdir())
    assert names == ["mine.svg", "spleen_dice.svg", "spleen_volume_bland_altman.svg"]
    assert contents(top / "out/set_aside") == {b"retouched"}


def test_a_wrong_call_names_its_cause_and_writes_nothing(top):
    (top / "labels/index.html").write_text("mine")
    before, (a, b, out) = snapshot(top), (top / name for name in ("a", "b", "out"))
    for arguments, cause in {
        (a, top / "scans", "-o", out): "scans is not a results folder",
        (a, b, "-o", b): "is a results folder; give",
        (a, b, "-o", top / "cases.csv"): "is a file",
        (a, b, "-o", top / "labels"): "holds index.html, which compare did not write",
        (a, b, "-o", out, "--model-b=total"): "not of total, but of bright",
        (a, b, "-o", out, "--match=spleen=liver"): "no label 'liver', only spleen",
        (a, b, "-o", out, "--match=spleen"): "LABEL_A=LABEL_B",
        (a, b, "-o", out, "--tolerance-mm=-1"): "0 mm or more",
    }.items():
        assert cause in " ".join(command("compare", *arguments, status=None).stderr.split())
    assert snapshot(top) == before
