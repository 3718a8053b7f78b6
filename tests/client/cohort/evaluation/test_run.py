"""`monai-triton evaluate`: references as users have them, and nothing dropped in silence."""

import itertools
import re
import shutil
import sys

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.stats
import SimpleITK as sitk
from pydicom.sr.codedict import codes

from monai_triton import Client, evaluate
from monai_triton.cohort.evaluation.summary import Statistic
from monai_triton.core.errors import UnreachableError
from monai_triton_server.demo.phantom import Phantom
from tests.support import run, save_nifti, snapshot
from tests.support.cohort import AFFINE, VOXEL_ML, block, command, contents, edit_mask, rows
from tests.support.dicom import write_series
from tests.support.study import (
    column,
    read_table,
    save_labels,
    shifted,
    write_manifest,
    write_study,
)

DICE = [4 / 5, 5 / 6, 6 / 7]
TABLE = "evaluation.csv"


def first(study, reference, *more, status=0):
    """The row of 001, once its reference has been replaced."""
    shutil.copy(reference, study.parent / "labels/r0.nii.gz")
    said = command("evaluate", study, *more, status=status)
    return read_table(study / TABLE)[0], said.stdout + said.stderr


def slicer_file(file, voxels, names, crop=np.s_[:, :, :]):
    image = sitk.ReadImage(save_labels(voxels, file.with_name("plain.nii")))[crop]
    for number, name in enumerate(names):
        for key, value in {"Name": name, "LabelValue": number + 1, "Layer": 0}.items():
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    sitk.WriteImage(image, file)
    return file


def seg_file(file, voxels, name="Spleen", affine=AFFINE):
    """By highdicom, on a series of its own, without its empty frames."""
    write_series(voxels.astype(np.int16), affine, folder := file.with_suffix(""))
    slices = [pydicom.dcmread(path) for path in folder.iterdir()]
    segment = highdicom.seg.SegmentDescription(1, name, codes.SCT.Organ, codes.SCT.Spleen, "MANUAL")
    frames = np.stack([s.pixel_array * s.RescaleSlope + s.RescaleIntercept > 0 for s in slices])
    uids = highdicom.UID(), 2, highdicom.UID(), 1
    highdicom.seg.Segmentation(slices, frames, "BINARY", [segment], *uids, *"test").save_as(file)
    return file


def test_the_table_the_summary_and_the_page(study):
    said = command("evaluate", study, "--tolerance-mm", "3").stdout
    table = read_table(study / TABLE)
    assert list(table[0])[:6] == [
        "case",
        "label",
        "dice",
        "hd95_mm",
        "surface_dice",
        "volume_error_ml",
    ]
    assert [float(row["dice"]) for row in table] == pytest.approx(DICE, abs=1e-6)
    assert {(r["hd95_mm"], r["volume_error_ml"], r["tolerance_mm"]) for r in table} == {
        ("4.0", "0.0", "3.0")
    }
    assert re.search(rf"Dice +{np.mean(DICE):.3f} +0.800 to 0.857 +0.833 +3\n", said)
    assert "Surface Dice at 3 mm" in said and "Worst by Dice: 001 (0.800), 002" in said
    page = (study / "index.html").read_text()
    assert (page.count("<svg"), page.count("<circle")) == (4, 3)


def test_bland_altman_has_the_bias_and_the_limits(study):
    for seed in range(3):
        save_labels(
            block(seed).spleen * (np.arange(20) > 3 + seed), study.parent / f"labels/r{seed}.nii.gz"
        )
    errors = [(5 + seed) * 7 * (1 + seed) * VOXEL_ML for seed in range(3)]
    assert [row["volume_error_ml"] for row in evaluate(study)] == pytest.approx(errors)
    bias, reach = np.mean(errors), 1.96 * np.std(errors, ddof=1)
    text = (
        f"bias {bias:.2f} ml, 95% limits of agreement {bias - reach:.2f} to {bias + reach:.2f} ml"
    )
    assert text in (study / "index.html").read_text()


def test_the_interval_is_scipys():
    values = np.random.default_rng(1).beta(8, 2, 60)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", n_resamples=50_000)
    ours = Statistic("Dice", 3, values.tolist()).interval()
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.003)


def test_it_needs_no_server_no_torch_and_no_scan_and_the_study_may_move(study, tmp_path_factory):
    shutil.rmtree(study.parent / "scans")
    moved = shutil.move(study.parent, tmp_path_factory.mktemp("moved") / "study")
    code = "import sys; sys.modules['torch'] = sys.modules['monai'] = None; import monai_triton.cli as c; c.main()"
    assert (
        "3 of 3 cases scored"
        in run(sys.executable, "-c", code, "evaluate", moved / "results").stdout
    )


def test_a_reference_may_be_in_any_voxel_order(study, tmp_path):
    image = nibabel.Nifti1Image(shifted(0).astype(np.float32), AFFINE)
    expected = evaluate(study)[0]
    for axes, signs in zip(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3), strict=False
    ):
        nibabel.save(
            image.as_reoriented(np.column_stack([axes, signs])), tmp_path / "labels/r0.nii.gz"
        )
        assert evaluate(study)[0] == expected


def test_nrrd_slicer_and_seg_references_give_the_same_row(study, tmp_path):
    expected, _ = first(study, save_labels(shifted(0), tmp_path / "same.nii.gz"))
    sitk.WriteImage(
        sitk.DICOMOrient(sitk.ReadImage(tmp_path / "same.nii.gz"), "SAL"), tmp_path / "a.nrrd"
    )
    two = np.where(shifted(0), 2, np.roll(shifted(0), 9, 1))
    sagittal = nibabel.Nifti1Image(shifted(0).astype(np.uint8), AFFINE).as_reoriented(
        [[2, 1], [0, -1], [1, 1]]
    )
    for file in (
        tmp_path / "a.nrrd",
        slicer_file(tmp_path / "b.seg.nrrd", two, ["liver", "SPLEEN"], np.s_[3:12, 4:, 2:18]),
        seg_file(tmp_path / "c.dcm", shifted(0)),
        seg_file(tmp_path / "d.dcm", np.asarray(sagittal.dataobj), affine=sagittal.affine),
    ):
        assert first(study, file)[0] == expected, file


@pytest.mark.parametrize("format", ["nrrd", "dicom-seg", "rtstruct"])
def test_masks_and_references_in_each_format_of_a_series(bright, tmp_path, format):
    write_series(block().voxels, AFFINE, tmp_path / "a")
    bright(tmp_path / "a", "-o", out := tmp_path / "out", "--format", format)
    (row,) = evaluate(out, reference=save_labels(shifted(0), tmp_path / "a.nii"))
    assert row["dice"] == DICE[0]
    bright(tmp_path / "a", "-o", tmp_path / "plain")
    (row,) = evaluate(tmp_path / "plain", reference=out / rows(out)[0]["outputs"])
    assert (row["dice"], row["status"]) == (1, "ok")


def moved_by(*mm):
    return nibabel.affines.from_matvec(np.eye(3), mm) @ AFFINE


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda f: save_labels(shifted(0), f / "a.nii", moved_by(2, 0, 0)), "other_grid"),
        (lambda f: save_labels(shifted(0), f / "a.nii", moved_by(0, 0, 5)), "other_grid"),
        (lambda f: save_labels(shifted(0), f / "a.nii", np.eye(4)), "other_grid"),
        (lambda f: save_labels(shifted(0)[:-2], f / "a.nii", moved_by(2, 0, 0)), "other_grid"),
        (lambda f: seg_file(f / "a.dcm", shifted(0), affine=moved_by(0, 0, 2.5)), "other_grid"),
        (
            lambda f: seg_file(f / "a.dcm", shifted(0)[..., ::2], affine=AFFINE * (1, 1, 2, 1)),
            "other_grid",
        ),
        (lambda f: save_labels(shifted(0) * 255, f / "a.nii"), "labels_unmatched"),
        (
            lambda f: save_labels(shifted(0) * 2 + np.roll(shifted(0), 9, 1), f / "a.nii"),
            "labels_unmatched",
        ),
        (lambda f: slicer_file(f / "a.seg.nrrd", shifted(0), ["Segment_1"]), "labels_unmatched"),
        (lambda f: seg_file(f / "a.dcm", shifted(0), "Liver"), "labels_unmatched"),
        (lambda f: f / "scans/s0.nii.gz", "unreadable"),
        (lambda f: f / "cases.csv", "unreadable"),
    ],
)
def test_a_doubtful_reference_is_named_and_not_scored(study, tmp_path, make, status):
    row, said = first(study, make(tmp_path), status=1)
    assert (row["status"], row["dice"]) == (status, "") and "r0.nii.gz" in row["problem"]
    assert "2 of 3 cases scored" in said and re.search("Left out: 1 .*: 001", said)


def test_match_says_what_a_label_is_in_the_references(study, tmp_path):
    split = shifted(0) * np.where(np.arange(20) < 8, 6, 7) + np.roll(shifted(0), 9, 1) * 2
    for file in (
        save_labels(split, tmp_path / "a.nii"),
        slicer_file(tmp_path / "a.seg.nrrd", shifted(0), ["Milz"]),
    ):
        assert float(first(study, file, "--match", "Spleen=1+6+7+milz")[0]["dice"]) == DICE[0]
    assert first(study, file, "--match", "spleen=1", status=1)[0]["status"] == "labels_unmatched"
    assert "no label 'liver'" in command("evaluate", study, "--match", "liver=1", status=2).stderr


def test_empty_and_missing_cases_have_their_stated_values(bright, tmp_path):
    write_study(tmp_path)
    save_nifti(Phantom(block().voxels.clip(max=0), None, AFFINE), tmp_path / "air.nii")
    save_labels(np.zeros((24, 22, 20)), tmp_path / "none.nii")
    (tmp_path / "cut.nii").write_bytes(b"cut")
    scan, label = "scans/s0.nii.gz", "labels/r0.nii.gz"
    cases = {
        "both_empty": ("air.nii", "none.nii", "", ""),
        "mask_empty": ("air.nii", label, "0.0", "inf"),
        "reference_empty": (scan, "none.nii", "0.0", "inf"),
        "no_mask": ("cut.nii", label, "0.0", "inf"),
        "no_reference": (scan, "", "", ""),
        "reference_missing": (scan, "labels/r1.nii.gz", "", ""),
    }
    lines = [(name, *own[:2]) for name, own in cases.items()]
    file = write_manifest(tmp_path / "cases.csv", ("case", "image", "reference"), *lines)
    bright("--manifest", file, "-o", out := tmp_path / "out", status=1)
    (tmp_path / "labels/r1.nii.gz").unlink()
    said = command("evaluate", out, status=1).stdout
    found = {r["case"]: (r["status"], r["dice"], r["hd95_mm"]) for r in read_table(out / TABLE)}
    assert found == {name: (name, *own[2:]) for name, own in cases.items()}
    assert re.search(r"Dice +0.000 ", said) and "3 infinite" in said
    assert all(re.search(rf"(In the means|Left out): 1 .*: {name}\n", said) for name in cases)
    with pytest.warns(UserWarning, match="2 case.* without scores"):
        evaluate(out)


def test_a_pattern_finds_references_and_names_those_without_a_case(study, tmp_path):
    for name, seed in {"001": 0, "002": 1, "0031": 2}.items():
        save_labels(block(seed).spleen, tmp_path / f"[new]/{name}.nii")
    said = command("evaluate", study, "--reference", tmp_path / "[new]/{case}.nii", status=1)
    assert column(study, "dice", TABLE) == {"001": "1.0", "002": "1.0", "003": ""}
    assert re.search("fit the pattern but no case.*0031.nii", said.stderr)


def test_a_wrong_call_changes_nothing(bright, study, tmp_path):
    bright(tmp_path / "scans/s0.nii.gz", "-o", out := tmp_path / "plain")
    before = snapshot(tmp_path)
    for arguments, cause in {
        (out,): "has a reference; give the manifest",
        (tmp_path,): "is not a results folder",
        (tmp_path / "nowhere",): "is not a results folder",
        (study, "--reference", "labels"): "needs {case}",
        (study, "--reference", "typo/{case}.nii"): "tried typo/001.nii",
        (study, "--tolerance-mm", "nan"): "0 mm or more",
        (study, "--match", "spleen"): "LABEL=VALUE",
    }.items():
        assert cause in command("evaluate", *arguments, status=None).stderr
    assert snapshot(tmp_path) == before


def test_an_edit_is_scored_and_said_and_outdates_the_scores(bright, study, tmp_path):
    command("evaluate", study)
    save_labels(shifted(1), study / "002_mask.nii.gz")
    said = bright("--manifest", tmp_path / "cases.csv", "-o", study, "--format=nrrd").stderr
    assert "evaluation.csv is older than 002;" in said
    assert "is older than 002" in (page := (study / "index.html").read_text()) and "<svg" in page
    edit_mask(study / "003_mask.nii.gz")
    assert "own: 2 mask(s): 003, 002" in command("evaluate", study, "--corrected").stdout
    assert column(study, "dice", TABLE)["002"] == "1.0"
    assert "is older" not in (study / "index.html").read_text()


def test_only_an_unchanged_table_of_ours_is_replaced(study):
    (study / TABLE).write_text("mine")
    assert "set aside" in command("evaluate", study).stderr
    assert "set aside" not in command("evaluate", study, "--tolerance-mm=1").stderr
    (study / TABLE).write_bytes(changed := (study / TABLE).read_bytes() + b"my sum\n")
    command("evaluate", study)
    assert contents(study / "set_aside") == {b"mine", changed}


def test_a_mask_of_the_cases_earlier_scan_is_not_scored(bright, study, tmp_path, monkeypatch):
    def gone(*_, **__):
        raise UnreachableError("the server is gone")

    lines = [("case", "image", "reference")]
    for seed, case in enumerate(("001", "002"), 5):
        lines.append((case, save_nifti(block(seed), tmp_path / f"{seed}.nii"), "labels/r0.nii.gz"))
    monkeypatch.setattr(Client, "segment", gone)
    file = write_manifest(tmp_path / "cases.csv", *lines)
    bright(
        "--manifest", file, "-o", study, "--jobs=1", status=1
    )  # 001 fails, and 002 is not reached
    command("evaluate", study, status=1)
    assert column(study, "status", TABLE) == {"001": "outdated", "002": "outdated"}


def test_a_copy_of_the_study_uses_its_own_references(study, tmp_path, tmp_path_factory):
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "study")
    save_labels(block(0).spleen, copy / "labels/r0.nii.gz")
    assert [evaluate(results)[0]["dice"] for results in (copy / "results", study)] == [1, DICE[0]]


def test_other_references_in_the_manifest_are_never_passed_over_in_silence(bright, study, tmp_path):
    command("evaluate", study)
    (file := tmp_path / "cases.csv").write_text(file.read_text().replace("r0.nii", "r1.nii"))
    assert "other references for 001;" in command("evaluate", study, status=1).stderr
    assert "is older than 001;" in bright("--manifest", file, "-o", study).stderr
    assert "3 of 3 cases" in command("evaluate", study).stdout


def test_the_seg_of_an_uneven_series_needs_its_scan(bright, tmp_path):
    write_series(block().voxels, AFFINE, tmp_path / "a", keep=[*range(10), *range(10, 20, 2)])
    bright(tmp_path / "a", "-o", out := tmp_path / "out", "--format=nifti", "--format=dicom-seg")
    assert evaluate(out, reference=out / "a_seg.dcm")[0]["dice"] > 0.95
    shutil.rmtree(tmp_path / "a")
    assert (
        "scan is missing"
        in command("evaluate", out, "--reference", out / "a_seg.dcm", status=1).stderr
    )
