"""A draft runs as it is, follows its marks, and names no patient."""

import csv
import re
import shutil
from itertools import chain
from unittest.mock import Mock

import openpyxl
import pytest
from pydicom.uid import generate_uid

from monai_triton import draft_manifest
from monai_triton.core.contract import Limits
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.finding.selection import Rules
from monai_triton.formats.dicom.reading import header
from tests.client.cohort.record.test_privacy import shown
from tests.client.formats.test_volumes import two_phases
from tests.support import save_nifti
from tests.support.cohort import AFFINE, block, command, rows, volume_ml
from tests.support.dicom import write_series

USE = "use (monai-triton)"
JOHN = {"PatientName": "Doe^John", "PatientID": "0048213"}
pytestmark = pytest.mark.filterwarnings("ignore:not listed", "ignore:see the column")


def write_visit(folder, seed, date, **more):
    """Of its five series, the likely one is number 3, whose mask is that of `block(seed)`."""
    more = JOHN | {"StudyInstanceUID": generate_uid(), "StudyDate": date} | more
    more = {"AccessionNumber": f"00{seed}7788", "StudyDescription": f"Doe {date}"} | more
    voxels, files = block(seed, 10).voxels, []
    for number, (name, pixels, step, kind) in enumerate(
        [
            ("Scout", voxels[:, :, :1], 1, "ORIGINAL\\PRIMARY\\LOCALIZER"),
            ("Native", voxels[:, :, ::2], 2, "ORIGINAL\\PRIMARY\\AXIAL"),
            ("=Venous", voxels, 1, "ORIGINAL\\PRIMARY\\AXIAL"),
            ("Detail", block(seed, 12).voxels, 0.2, "ORIGINAL\\PRIMARY\\AXIAL"),
            ("MIP", block(seed, 11).voxels, 1, "DERIVED\\SECONDARY\\MIP"),
        ],
        1,
    ):
        of_series = {"SeriesNumber": number, "SeriesDescription": name, "ImageType": kind}
        files += write_series(pixels, AFFINE * (1, 1, step, 1), folder / name, **of_series, **more)
    return files


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    top = tmp_path_factory.mktemp("drafting") / "2024"
    write_visit(top / "DOE_JOHN/a", 1, "20230607")
    write_visit(top / "DOE_JOHN/b", 0, "20190331")
    save_nifti(block(2, 10), top / "007.nii.gz")
    return top


def read(file):
    with file.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def save_as_excel(file, table):
    """As a German Excel does: numbers lose their zeros, dates are local, and semicolons part."""

    def cell(text):
        text = re.sub(r"^(\d{4})-(\d\d)-(\d\d)$", r"\3.\2.\1", text)
        return f"{float(text):G}".replace(".", ",") if re.fullmatch(r"\d+\.?\d*", text) else text

    with file.open("w", newline="", encoding="utf-8-sig") as stream:
        lines = [table[0], *(map(cell, row.values()) for row in table)]
        csv.writer(stream, delimiter=";").writerows(lines)


def found(file):
    scans = Inputs([], [], Rules(), manifest=Manifest(file)).find(Limits()).scans
    assert [scan.error for scan in scans if scan.error] == []
    return scans


def test_a_draft_runs_and_follows_its_marks_and_names_nobody(bright, export, tmp_path):
    command("manifest", export, "-o", file := tmp_path / "cases.csv")
    table = read(file)
    said = bright("--manifest", file, "-o", out := tmp_path / "out")
    assert "not read" not in said.stderr
    first = {row["visit"]: row for row in rows(out)}
    assert {visit: float(row["volume_ml"]) for visit, row in first.items()} == {
        visit: volume_ml(block(seed, 10)) for seed, visit in enumerate(["1", "2", ""])
    }
    assert first["1"]["patient"] == first["2"]["patient"] != ""
    assert list(first["1"])[-3:] == ["case", "patient", "visit"] and len(table) == 9
    everything = re.sub(
        r"[\d.]{20,}|[\da-f]{20,}|base64,[^\"]*", "", shown(out) + file.read_text().lower()
    )
    assert not re.findall(r"doe|john|48213|7788(?<=00\d7788)|2019-?03|2023-?06", everything)

    for row in (row for row in table if row["visit"] == "2"):
        row[USE] = "X" * (row["dicom_description"] == "Native")
    save_as_excel(file, table)
    assert bright("--manifest", file, "-o", out, "--identify").stdout.count("done earlier") == 2
    assert {(r["case"], r["series_description"], r["study_date"]) for r in rows(out)} == {
        (first["1"]["case"], "'=Venous", "2019-03-31"),
        (first["2"]["case"], "Native", "2023-06-07"),
        ("case_007", "", ""),
    }


def test_a_name_stays_whatever_else_is_drafted_and_identify_only_adds_facts(export, tmp_path):
    whole = draft_manifest(export, out=tmp_path / "a.csv")
    part = draft_manifest(export / "DOE_JOHN/a", out=tmp_path / "b.xlsx", identify=True)
    assert {row["case"] for row in part} == {row["case"] for row in whole if row["visit"] == 2}
    sheet = openpyxl.load_workbook(tmp_path / "b.xlsx", data_only=True).active
    assert {"0048213", "Doe^John", "2023-06-07", "0017788", "=Venous"} <= {
        c.value for c in sheet[3]
    }
    sheet.row_dimensions[2].hidden = True  # as by a filter for the marks
    sheet.parent.save(tmp_path / "b.xlsx")
    (scan,) = found(tmp_path / "b.xlsx")
    assert scan.series.number == "3" and list(scan.case.columns) == ["patient", "visit"]


@pytest.mark.parametrize(
    ("rules", "taken"),
    [
        (["not description=venous"], ["Native", "Native"]),
        (["date=latest", "number=4,5", "all"], ["Detail", "MIP"]),
        (["description=arterial"], []),
    ],
)
def test_series_steers_the_mark(export, tmp_path, rules, taken):
    draft_manifest(export, out=tmp_path / "cases.csv", series=rules)
    assert [s.series.description for s in found(tmp_path / "cases.csv") if s.series] == taken


def test_each_row_of_an_awkward_export_leads_to_its_own_scan(tmp_path):
    top, voxels = tmp_path / "in", block(slices=8).voxels
    reused = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3"}
    for at, name in enumerate(("one", "two")):
        write_series(voxels, AFFINE, top / "flat", prefix=name, PatientID=name, **reused)
        write_series(
            voxels, AFFINE, top / "bare", prefix=name, SeriesInstanceUID="", SeriesNumber=at
        )
    two_phases(top / "phases", 2.5, "one after the other", "AcquisitionNumber")
    write_series(voxels, AFFINE, top / "kept", PatientID="K")
    shutil.make_archive(top / "twice", "zip", top / "kept")
    write_series(voxels, AFFINE, top / "gap", keep=[0, 1, 2, 4, 5, 6], PatientID="G")
    (top / "cut.nii.gz").write_bytes(b"no")
    said = command("manifest", top, "-o", file := top / "cases.csv", "--series=all", status=1)
    assert "cut.nii.gz: not an image" in said.stderr
    notes = sorted(row["draft_note"] for row in read(file) if not row[USE])
    assert len(notes) == 2 and "a copy" in notes[0] and "is sound; " in notes[1]
    assert len({frozenset(scan.files) for scan in found(file)}) == 7


def test_a_second_mark_or_an_unknown_one_is_refused(export, tmp_path):
    draft_manifest(export, out=(file := tmp_path / "cases.csv"))
    call, table = ("segment", "--manifest", file, "--dry-run"), read(file)[:4]
    for mark, cause in [("", "no row has an x"), ("maybe", "has 'maybe'"), ("x", "take away an x")]:
        save_as_excel(file, [row | {USE: mark} for row in table])
        assert cause in (said := command(*call, status=1)).stderr
    assert command(*call, *said.stderr.split()[-2:]).stdout.count("take ") == 4


def test_no_file_is_overwritten_and_a_wrong_call_writes_none(export, tmp_path):
    (mine := tmp_path / "mine.csv").write_text("mine")
    assert "may hold your edits" in command("manifest", export, "-o", mine, status=1).stderr
    new = ("-o", tmp_path / "new.csv")
    assert "no file or folder" in command("manifest", export, "gone", *new, status=1).stderr
    assert "no scan to list" in command("manifest", mine, *new, status=1).stderr
    assert "--pacs goes" in command("manifest", export, "--date=2024", *new, status=2).stderr
    assert [*tmp_path.iterdir()] == [mine] and mine.read_text() == "mine"
    assert "monai-triton manifest" in command("segment", export, "--dry-run", status=1).stderr


def test_a_case_whose_series_is_gone_fails_and_takes_no_other_scan(export, tmp_path):
    top = shutil.copytree(export, tmp_path / "export")
    draft_manifest(top, out=(file := tmp_path / "cases.csv"))
    shutil.rmtree(top / "DOE_JOHN/a/=Venous")  # the export's one NIfTI file is no stand-in
    said = command("segment", "--manifest", file, "--dry-run", status=1)
    assert said.stdout.count("007.nii.gz") == 1 and "holds no series with the UID" in said.stderr


def test_a_row_has_its_own_folder_unless_that_names_its_patient_or_study(tmp_path):
    for at, name in enumerate(["p1", "Doe", "2019-03-31", "acc 7788001"]):
        stated = JOHN | {"StudyDate": "20190331", "AccessionNumber": "7788001"}
        write_series(block(at, 3).voxels, AFFINE, tmp_path / "in" / name, **stated)
    drafted = draft_manifest(tmp_path / "in", out=tmp_path / "cases.csv")
    assert sorted(row["image"] for row in drafted) == ["./in"] * 3 + ["./in/p1"]


@pytest.mark.parametrize("channels", [1, 2])
def test_nnunets_files_are_drafted_as_cases(tmp_path, channels):
    (folder := tmp_path / "imagesTr").mkdir()
    names = [[f"{case}_{at:04}.nii.gz" for at in range(channels)] for case in ("a_1", "a_2")]
    for name in chain(*names):
        save_nifti(block(), folder / name)
    draft_manifest(folder, out=(file := tmp_path / "cases.xlsx"))
    assert [(scan.stem, [path.name for path in scan.paths]) for scan in found(file)] == [
        *zip(("a_1", "a_2"), names, strict=True)
    ]


def test_a_draft_is_known_with_a_garbled_first_column_or_without_it(export, tmp_path):
    draft_manifest(export, out=(file := tmp_path / "cases.csv"), identify=True)
    table = read(file)
    file.write_text(file.read_text("latin-1"), "utf-8")  # as LibreOffice's import may
    assert [list(scan.case.columns) for scan in found(file)] == [["patient", "visit"]] * 3
    save_as_excel(file, [row for row in table if row.pop(USE)])
    assert [list(scan.case.columns) for scan in found(file)] == [["patient", "visit"]] * 3


@pytest.mark.parametrize("packed", [False, True])
def test_the_cases_of_a_flat_export_share_one_search(bright, tmp_path, monkeypatch, packed):
    top, out, file = tmp_path / "in", tmp_path / "out", tmp_path / "cases.csv"
    files = [write_series(block(at, 8).voxels, AFFINE, top, prefix=str(at)) for at in range(4)]
    draft_manifest(shutil.make_archive(top, "zip", top) if packed else top, out=file)
    bright("--manifest", file, "-o", out)
    monkeypatch.setattr(header, "summarise", reads := Mock(wraps=header.summarise))
    command("measure", out)
    assert reads.call_count == 4 * 8
    if not packed:  # a file that changes in its place is noticed all the same
        files[0][3].write_bytes(files[1][3].read_bytes())
        assert "error" in command("measure", out, status=1).stderr
