"""`measure` on a folder of several models."""

import pytest

import monai_triton
from tests.client.cohort.several.bodies import rough, scan
from tests.support import save_nifti
from tests.support.cohort import command, edit_mask, masks, rows, save_rows
from tests.support.study import read_table


def test_one_models_label_gives_the_level_for_anothers(out):
    found = monai_triton.measure(out, levels="lesion", models="rough", labels="organ")
    assert [(row["case"], row["model"]) for row in found] == [("p0", "rough"), ("p1", "rough")]
    for seed, row in enumerate(found):
        assert row["area_cm2_at_lesion"] == pytest.approx((rough(seed)[:, :, 11] == 1).sum() * 0.12)
    assert [row["model"] for row in monai_triton.measure(out, labels="lesion")] == ["spots"] * 2
    assert "no model 'total'" in command("measure", out, "--model=total", status=2).stderr


def test_a_correction_costs_no_merged_mask(segment, out):
    segment("rough", "spots", "--merge")
    before, (file,) = masks(out / "merged"), out.glob("p0*rough*_mask.nii.gz")
    edit_mask(file, (3, 3, 3))
    command("measure", out)
    assert masks(out / "merged") == before
    command("measure", out, "--format=stl")
    after = masks(out / "merged")
    assert [name for name in before if after[name] != before[name]] == ["p0_mask.nii.gz"]


def test_the_wide_table_joins_the_models_and_an_organ_not_found_is_no_zero(segment, scans, out):
    save_nifti(scan(0, organ=False), scans / "p2.nii.gz")
    segment()
    mine = [{"age": "61" * (row["label"] == "spot"), "each": row["label"]} for row in rows(out)]
    save_rows(out, [row | cells for row, cells in zip(rows(out), mine, strict=True)])
    assert "'each' differs between a case's labels" in command("measure", out, "--parts").stderr
    first, _, last = read_table(out / "measures_wide.csv")
    assert (first["rough_spot_parts"], first["spots_lesion_parts"], first["age"]) == (
        "2",
        "1",
        "61",
    )
    assert (last["rough_organ_volume_ml"], last["spots_lesion_volume_ml"]) == ("0.0", "")
    assert last["spots_lesion_parts"] == "" and "organ_not_found" in last["warnings"]
