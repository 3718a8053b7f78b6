"""Which columns of a manifest are raters' references."""

import pytest

from monai_triton import ScanError
from monai_triton.finding.manifest.cases import Manifest
from tests.support.study import write_manifest


def cases(top, header, *cells):
    for name in ("s.nii.gz", "a/1.nii.gz", "a/2.nii.gz", "b/liver.nrrd", "CT/1.nii.gz", "1.pdf"):
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_text("only its name counts")
    lines = [(f"p{number}", "s.nii.gz", cell) for number, cell in enumerate(cells)]
    manifest = Manifest(write_manifest(top / "cases.csv", ("case", "image", header), *lines))
    return [row.case for row in manifest.cases(())]


@pytest.mark.parametrize(
    ("header", "rater", "cell"),
    [
        ("reference_anna", "anna", "a/1.nii.gz"),
        ("Reference (Dr. Wu)", "Dr. Wu", "a/1.nii.gz"),
        ("reference2", "2", "b"),
    ],
)
def test_a_column_of_masks_is_a_raters_and_may_lack_cases(tmp_path, header, rater, cell):
    first, second = cases(tmp_path, header, cell, "")
    assert first.references == {rater: str(tmp_path / cell)}
    assert not second.references and not first.columns


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("reference_date", ("2024-01-02", "03/04/2024")),
        ("reference_standard", ("CT", "CT")),
        ("reference_report", ("1.pdf", "")),
        ("reference_image", ("a/1.nii.gz", "a/2.nii.gz")),
        ("reference_note", ("", "")),
    ],
)
def test_any_other_column_stays_the_users_own(tmp_path, header, cells):
    found = cases(tmp_path, header, *cells)
    assert [case.columns for case in found] == [{header: cell} for cell in cells]
    assert not any(case.references for case in found)


def test_a_raters_missing_file_is_named(tmp_path):
    with pytest.raises(ScanError, match=r"line 3, case 'p1': its reference_anna is missing"):
        cases(tmp_path, "reference_anna", "a/1.nii.gz", "a/3.nii.gz")
