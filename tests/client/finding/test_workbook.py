"""An .xlsx manifest gives what its sheet shows, or is refused with the cause."""

import datetime

import pytest
import xlsxwriter

from monai_triton import ScanError, evaluate, segment_cohort
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.finding.manifest.columns import parse_layout
from tests.support.cohort import rows
from tests.support.study import column, write_study


@pytest.fixture
def read(tmp_path):
    """`change(book, sheet)` edits a sheet that has a title, a header in row 3, and two cases."""
    (tmp_path / "a.nii").touch()

    def cases(change, *columns, sheet=None, name="cases.xlsx"):
        with xlsxwriter.Workbook(tmp_path / name) as book:
            book.add_worksheet("Notes").write_row(0, 0, ["Patient", "see the next sheet"])
            first = book.add_worksheet("Cases")
            first.merge_range("A1:C1", "Spleen study")
            for at, row in enumerate([("PatientID", "Path", "x"), (7, "a.nii"), (8, "a.nii")]):
                first.write_row(2 + at, 0, row)
            change(book, first)
        listed = Manifest(tmp_path / name, parse_layout(columns, sheet)).cases(["image"])
        return {row.case.name: row.case.columns.get("x") for row in listed}

    return cases


@pytest.mark.parametrize(
    ("value", "format", "text"),
    [
        (7.0, "General", "7"),
        (7, "000", "007"),
        (12345, "000", "12345"),
        (7, '"P"000', "P007"),
        (1203, r"00\-000", "01-203"),
        (7, '"ID "General', "ID 7"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
        (1.1, "0.00", "1.10"),
        (72.456, "0.0", "72.456"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "-1234.50"),
        (0.07, "0%", "7%"),
        (1500, "0.00E+00", "1500"),
        ("007", "@", "007"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 2, 1, 9, 30), "dd/mm/yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "d.m.yyyy hh:mm", "2024-02-01 09:30:00"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(read, value, format, text):
    def change(book, sheet):
        sheet.write("A4", value, book.add_format({"num_format": format}))

    assert list(read(change)) == [text, "8"]


def another(book, name, hidden=False):
    sheet = book.add_worksheet(name)
    sheet.write_row(0, 0, ["case", "image"])
    sheet.write_row(1, 0, ["other", "a.nii"])
    if hidden:
        sheet.hide()


def two_header_rows(book, sheet):
    sheet.write("C2", "Lab")
    sheet.write_row("A3", ["", ""])
    sheet.merge_range("A2:A3", "PatientID")
    sheet.merge_range("B2:B3", "Path")
    sheet.write("C4", 1)


def formulas(book, sheet):
    sheet.write_formula("A4", '="P"&7', None, "P7")
    sheet.write_formula("C4", "=1/0", None, "#DIV/0!")
    sheet.write_formula("D1", "=TODAY()")


@pytest.mark.parametrize(
    ("change", "cases"),
    [
        (formulas, {"P7": "#DIV/0!", "8": ""}),
        (two_header_rows, {"7": "1", "8": ""}),
        (lambda _, s: s.merge_range("C4:C5", "Bern"), {"7": "Bern", "8": "Bern"}),
        (lambda _, s: s.set_column("C:C", options={"hidden": True}), {"7": None, "8": None}),
        (lambda b, s: s.write_blank("XFD1048576", None, b.add_format()), {"7": "", "8": ""}),
        (lambda b, _: another(b, "Old", hidden=True), {"7": "", "8": ""}),
    ],
)
def test_a_sheet_is_read_as_it_is_shown_whatever_the_files_name(read, change, cases):
    assert read(change, name="cases.csv") == cases


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, s: s.write("C4", 1234567890123456789), "C4 is a number of over 15 digits"),
        (lambda _, s: s.write_formula("A5", "=A4+1"), "A5 is a formula whose result was never"),
        (lambda _, s: s.write_formula("A5", "=A4+1", None, ""), "A5 is a formula whose"),
        (lambda _, s: s.write_formula("A5", "=NA()", None, "#N/A"), "row 5 has .* error #N/A"),
        (lambda _, s: s.set_row(4, options={"hidden": True}), r"row\(s\) 5 are hidden"),
        (lambda b, _: another(b, "Basel"), "'Cases' and 'Basel' may each be meant.*--sheet"),
    ],
)
def test_a_refusal_names_the_cell_or_the_sheet(read, change, cause):
    with pytest.raises(ScanError, match=cause):
        read(change)


def test_a_sheet_or_a_column_is_named_or_listed(read):
    assert list(read(lambda book, _: another(book, "Basel"), sheet="basel")) == ["other"]
    with pytest.raises(ScanError, match="no sheet 'Bern', only 'Notes', 'Cases'"):
        read(lambda *_: None, sheet="Bern")
    with pytest.raises(ScanError, match="column 'ID'; the header has 'PatientID', 'Path', 'x'"):
        read(lambda *_: None, "case=ID")
    with pytest.raises(ValueError, match="OURS=YOURS"):
        read(lambda *_: None, "PatientID=case")


def test_the_folder_remembers_the_columns_and_the_sheet(bright_client, tmp_path):
    write_study(tmp_path)
    file, out = tmp_path / "cases.xlsx", tmp_path / "out"

    def save(*visits):
        with xlsxwriter.Workbook(file) as book:
            for name, listed in (("Bern", visits), ("Basel", [2])):
                sheet = book.add_worksheet(name)
                sheet.write_row(0, 0, ["Nr", "Termin", "Ordner", "Maske", "Case"])
                for at, n in enumerate(listed, 1):
                    sheet.write_row(
                        at, 0, [7, n, f"scans/s{n}.nii.gz", f"labels/r{n}.nii.gz", "no"]
                    )

    save(0, 1)
    columns = {"case": ["Nr", "Termin"], "image": "Ordner", "reference": "Maske"}
    call = {"manifest": file, "out": out}
    list(segment_cohort(bright_client, **call, columns=columns, sheet="Bern"))
    assert len(list(segment_cohort(bright_client, **call))) == 2
    with pytest.warns(match="the folder also has 7_0, 7_1"):
        list(segment_cohort(bright_client, **call, columns=columns, sheet="Basel"))
    assert [(row["case"], row["Nr"], row["Case"]) for row in rows(out)] == [
        (f"7_{n}", "7", "no") for n in range(3)
    ]
    save(1)
    with pytest.warns(match="no longer lists 7_0: 1 case"):
        evaluate(out)
    dice = column(out, "dice", "evaluation.csv")
    assert {case: float(d) for case, d in dice.items()} == pytest.approx(
        {"7_1": 5 / 6, "7_2": 6 / 7}, abs=1e-4
    )
