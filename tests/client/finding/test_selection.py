"""The rules of --series."""

import pytest

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton.finding.discovery import search
from monai_triton.finding.selection import Series, parse_rules
from monai_triton.formats.dicom.patients import Visit
from monai_triton.node.settings import parse_models
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import write_series

VISIT = Visit(date="2024-02-29")
STUDY = [
    Series(f"1.2.{at}", "1.1", *facts, visit=VISIT)
    for at, facts in enumerate(
        [
            ("2", "With or without, 3|4", "CT", 5.0),
            ("03", "Portal venous", "CT", 1.5),
            ("10", "not gated", "MR", 3.0),
            ("", "", "PT", None),
        ]
    )
]


@pytest.mark.parametrize(
    ("rule", "taken"),
    [
        ("description=with or without", "0"),
        ("description=without, 3|4", "0"),
        ("description=not gated", "2"),
        ("description=venous or description=GATED", "12"),
        ("description=with or without OR number=10", "02"),
        ("not description=venous", "023"),
        ("description!=venous", "023"),
        ("modality=mr or PT", "23"),
        ("not modality=MR,PT", "01"),
        ("modality=MR or not thickness>=1", "23"),
        ("number=3", "1"),
        ("number>3", "2"),
        ("number=2-3", "01"),
        ("number=3..", "12"),
        ("number!=2|10", "13"),
        ("thickness <= 3 mm", "12"),
        ("thickness=1..3", "12"),
        ("1.2.0 or 1.2.3", "03"),
        ("not 1.2.0", "123"),
        *((f"date{d}", "0123") for d in ("=2024", "=20240229", "<=2024-02", "=2023..2024-02")),
        *((f"date{d}", "") for d in (">2024-02", "<2024-02-29", "!=2024", "=20200101-20240228")),
    ],
)
def test_a_rule_takes(rule, taken):
    assert "".join(s.uid[-1] for s in parse_rules([rule, "all"]).choose(STUDY)) == taken


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("venous", "a series rule is"),
        ("not thinnest", "a series rule is"),
        ("date=01/02/2024", "a date is written as"),
        ("date=2023-02-29", "there is no date"),
        ("date=2024..2023", "ends before it starts"),
        ("number=three", "not a whole number"),
        ("number=", "is missing"),
        ("thickness=2,5", "decimal point"),
        ("modality>CT", "with = or !="),
        ("modality=CT and thinnest", "a rule of its own"),
        ("not number=2 or number=3", "two ways"),
    ],
)
def test_a_bad_rule_names_its_cause(rule, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rules([rule])


def test_an_or_within_a_description_is_explained():
    with pytest.raises(ScanError, match="'description=A or description=B'"):
        parse_rules(["description=venous or portal"]).choose(STUDY)


def test_the_node_needs_a_kind_and_knows_no_other_visits():
    kinds = ["modality=MR or description=T2", "not modality=CT", "modality=MR or number=2"]
    assert [parse_rules([rule]).names_kind for rule in kinds] == [True, False, False]
    with pytest.raises(ValueError, match="no other visits"):
        parse_models(["a"], ["a:date=first"], [], merge=False)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    top = tmp_path_factory.mktemp("export")
    for name, date, more in [
        ("a1", "20200105", {"Modality": "MR"}),
        ("a2", "20210105", {"PatientName": "Married^Jane"}),
        ("a3", "20210105", {"StudyTime": "1830"}),
        ("b1", "20220105", {"PatientBirthDate": "19800101"}),  # another site's, with the same ID
        ("c1", "", {"PatientID": "C"}),
    ]:
        write_series(block(slices=9).voxels, AFFINE, top / name, StudyDate=date, **more)
    return top


@pytest.mark.parametrize(
    ("rules", "found"),
    [
        (["modality=CT", "date>=2021"], "a2 a3 b1 c1!"),
        (["date=first"], "a1 b1 c1!"),
        (["date=latest"], "a3 b1 c1!"),
        (["modality=CT", "date=first"], "a2 b1 c1!"),
        (["date=first", "modality=CT"], "a1! b1 c1!"),
        (["modality=MR", "date=latest"], "a1 b1! c1!"),
    ],
)
def test_another_visit_is_passed_over_and_a_doubt_is_an_error(export, rules, found):
    scans = search([export], parse_rules(rules), Limits()).scans
    assert " ".join(scan.stem + "!" * bool(scan.error) for scan in scans) == found


def test_a_case_outside_its_dates_fails(export, tmp_path):
    rows = f"case,image,series\nx,{export}/a1,date=2020; number=2\ny,{export}/a2,date=2020\n"
    (tmp_path / "cases.csv").write_text(rows)
    said = command("segment", "--manifest", tmp_path / "cases.csv", "--dry-run", status=1)
    assert "take x" in said.stdout and "a2: it holds no study in the dates" in said.stderr
