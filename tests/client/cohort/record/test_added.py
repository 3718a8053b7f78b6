"""A cell that the user added to results.csv stays with its scan and label, or is set aside."""

import contextlib
import csv
import re
import shutil

import pytest

from benchmarks.serve import wait_until
from monai_triton import segment_cohort
from monai_triton.cohort.record.table import COLUMNS
from tests.support import save_nifti
from tests.support.cohort import AFFINE, TRUE, block, contents, edit_mask, rows, save_rows, volumes
from tests.support.dicom import write_series

NOT_CARRIED = "1 row(s) of {}/results.csv were not carried over"


def add_notes(out):
    """Each row's note is its volume, which shows whose it is."""
    save_rows(out, table := [row | {"note": row["volume_ml"] or "failed"} for row in rows(out)])
    return table


def notes(out):
    return [row["note"] for row in rows(out)]


@pytest.mark.parametrize(
    ("dialect", "model"),
    [
        ({}, "spleen_seg"),
        ({"encoding": "utf-8-sig", "quoting": 1, "lineterminator": "\n"}, "bright"),
    ],
)
def test_added_columns_stay_with_their_rows(bright, scans, tmp_path, dialect, model):
    out, good = tmp_path / "out", (scans / "p1.nii.gz").read_bytes()
    (scans / "p1.nii.gz").write_bytes(good[:200])
    bright(scans, "-o", out, status=1)
    notes = ['=1+1, "é"\nmore', "-007", " third"]
    table = [{"patient_id": f"00{n}"} | row | {"note": notes[n]} for n, row in enumerate(rows(out))]
    save_rows(out, table[::-1], **dialect)
    (scans / "p1.nii.gz").write_bytes(good)
    save_nifti(block(5), scans / "a.nii")
    moved = scans.rename(tmp_path / "moved")
    for extra in ((), ("--model", model), ()):
        bright(moved, "-o", out, "--switch-model", *extra)
        assert [(row["patient_id"], row["note"]) for row in rows(out)] == [
            ("", ""),
            *((f"00{n}", notes[n]) for n in range(3)),
        ]


def as_a_spreadsheet_saves(out, table, above="", name=str, encoding="utf-8-sig", delimiter=";"):
    def saved(cell):
        if re.fullmatch(r"[-\d]\d*(\.\d+)?", cell):
            return f"{float(cell):.10g}".replace(".", ",")
        return {"True": "WAHR", "False": "FALSCH"}.get(cell, cell)

    with (out / "results.csv").open("w", newline="", encoding=encoding) as file:
        file.write(above)
        lines = [map(name, table[0]), *(map(saved, row.values()) for row in table)]
        csv.writer(file, delimiter=delimiter).writerows([*line, ""] for line in lines)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"above": "sep=;\r\n"},
        {"above": "Source;PACS;Model;bright\r\n;;;\r\n"},
        {"name": str.upper},
        {"name": lambda name: name.replace("_", " ").title()},
    ],
)
def test_added_columns_stay_however_a_spreadsheet_saves_the_table(bright, scans, out, form):
    before, name = rows(out), form.get("name", str)
    table = [row | {"note": f"é; {row['case']}", "Mode": "mine"} for row in before]
    as_a_spreadsheet_saves(out, table[::-1], **form)
    assert "carried" not in bright(scans, "-o", out).stderr
    added = [{name("note"): f"é; p{n}", name("Mode"): "mine"} for n in range(3)]
    assert rows(out) == [ours | theirs for ours, theirs in zip(before, added, strict=True)]


def test_measures_with_decimal_commas_still_tell_swapped_scans_apart(bright, scans, out):
    table = [
        row | {"note": row["case"], "mean_intensity": row["mean_intensity"] + "0"}
        for row in rows(out)
    ]
    for old, new in (("p0", "x"), ("p1", "p0"), ("x", "p1")):
        (scans / f"{old}.nii.gz").rename(scans / f"{new}.nii.gz")
    bright(scans, "-o", out)
    save_rows(out, [r | {"mean_intensity": r["mean_intensity"].replace(".", ",")} for r in table])
    bright(scans, "-o", out)
    assert notes(out) == ["p1", "p0", "p2"]


def test_a_case_is_known_by_a_name_that_lost_its_zeros(bright, scans, tmp_path):
    (file := scans / "cases.csv").write_text("case,image\n007,p0.nii.gz\n1.50,p1.nii.gz\n")
    bright("--manifest", file, "-o", out := tmp_path / "out")
    as_a_spreadsheet_saves(out, [{"case": "1.50", "note": "b"}, {"case": "007", "note": "a"}])
    bright("--manifest", file, "-o", out)
    assert {row["case"]: row["note"] for row in rows(out)} == {"007": "a", "1.50": "b"}


def test_no_part_of_a_cell_is_a_formula_whatever_the_table_is_parted_at(bright, scans, tmp_path):
    texts = ["a;=1+1;", "a\t@SUM(1)", "a\n-A1", 'a;"=1"', "a;-5", "a; b"]
    with (file := scans / "cases.csv").open("w", newline="") as stream:
        header = ["case", "image", *(f"c{n};=2" for n in range(len(texts)))]
        csv.writer(stream, quoting=1).writerows([header, ["x;+y", "p0.nii.gz", *texts]])
    bright("--manifest", file, "-o", out := tmp_path / "out")
    save_rows(
        out, [{name: row[name] for name in list(row)[-7:]} | {"note": "b;=3"} for row in rows(out)]
    )
    assert "carried" not in bright("--manifest", file, "-o", out).stderr
    for delimiter in ",;\t":
        with (out / "results.csv").open(newline="") as stream:
            cells = [cell for line in csv.reader(stream, delimiter=delimiter) for cell in line]
        assert not [cell for cell in cells if re.match(r"[=+@]|-\D", cell)]
    kept = [cell.replace("'", "") for cell in rows(out)[0].values()]
    assert kept[len(COLUMNS) :] == ["x;+y", *texts, "b;=3"] and rows(out)[0]["c4;'=2"] == "a;-5"


@pytest.mark.filterwarnings("ignore:set aside")
def test_a_row_that_has_become_wrong_is_rewritten_while_the_run_goes_on(bright_client, scans, out):
    notes, count = add_notes(out), edit_mask(out / "p0_mask.nii.gz").sum()
    with contextlib.closing(segment_cohort(bright_client, scans, out=out, jobs=1)) as run:
        next(run)
        # The user's table is moved to set_aside/ a moment before the new one takes its place.
        wait_until(lambda: list(out.glob("set_aside/*/*.csv")) and (out / "results.csv").exists())
        assert rows(out)[0]["voxels"] == str(count)
        assert [row["note"] for row in rows(out)] == [row["note"] for row in notes]


def test_a_table_with_an_earlier_releases_quotes_is_known_as_ours(bright, scans, out):
    bright(scans, "-o", out, "--preview")
    assert b',"p0_mask.nii.gz;p0_preview.png",' in (out / "results.csv").read_bytes()
    save_rows(out, rows(out))
    (out / ".monai-triton/written.json").unlink()
    bright(scans, "-o", out)
    assert not list(out.glob("set_aside/*/results.csv"))


@pytest.mark.parametrize("extra", [[], ["--overwrite"]])
def test_a_table_that_cannot_be_read_is_set_aside_with_the_cure(bright, scans, out, extra):
    save_rows(out, [row | {"note": "é"} for row in rows(out)], encoding="cp1252")
    saved = (out / "results.csv").read_bytes()
    assert "CSV UTF-8" in bright(scans, "-o", out, *extra).stderr
    assert (out / "set_aside/1/results.csv").read_bytes() == saved and volumes(out) == TRUE


@pytest.mark.parametrize("dropped", [0, 3])
@pytest.mark.parametrize("at", [0, 1, 30])
def test_a_users_column_may_have_the_name_of_one_of_ours(bright, scans, out, at, dropped):
    cells, lines = ["label", "benign", "malignant", "benign"], []
    with (out / "results.csv").open(newline="") as file:
        for cell, line in zip(cells, csv.reader(file), strict=True):
            del line[1 : 1 + dropped]
            lines.append([*line[:at], cell, *line[at:]])
    with (out / "results.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    bright(scans, "-o", out)
    found = [(row["label"], row["label (yours)"]) for row in rows(out)]
    assert found == [("spleen", cell) for cell in cells[1:]]


def test_the_users_patient_columns_outlive_ours(bright, tmp_path):
    write_series(block().voxels, AFFINE, scan := tmp_path / "ct", PatientID="ID1")
    bright(scan, "-o", out := tmp_path / "out")
    save_rows(out, [rows(out)[0] | {"patient_id": "ID1", "patient_name": "Mine"}])
    for extra in ([], ["--identify"], ["--identify"], []):
        bright(scan, "-o", out, *extra)
        cells = list(rows(out)[0].values())
        assert cells[-2:] == ["ID1", "Mine"] and cells.count("ID1") == 1 + len(extra)


@pytest.mark.parametrize("kept", [["source"], ["outputs"], ["source", "label", "volume_ml"]])
def test_our_columns_may_be_deleted(bright, scans, out, kept):
    save_rows(out, [{name: row[name] for name in (*kept, "note")} for row in add_notes(out)])
    bright(scans, "-o", out)
    assert notes(out) == list(map(str, TRUE))


@pytest.mark.parametrize("change", ["swapped", "moved", "edited", "moved and edited"])
def test_a_table_that_was_open_during_a_run_may_be_saved_afterwards(bright, scans, out, change):
    table = add_notes(out)
    if change == "swapped":
        for old, new in (("p0", "x"), ("p1", "p0"), ("x", "p1")):
            (scans / f"{old}.nii.gz").rename(scans / f"{new}.nii.gz")
    if "moved" in change:
        scans = scans.rename(scans.with_name("moved"))
    if "edited" in change:
        edit_mask(out / "p1_mask.nii.gz")
    bright(scans, "-o", out)
    save_rows(out, table)
    bright(scans, "-o", out)
    order = (1, 0, 2) if change == "swapped" else (0, 1, 2)
    assert notes(out) == [str(TRUE[seed]) for seed in order]


def test_another_scan_of_the_same_name_does_not_get_a_dropped_rows_cells(bright, scans, out):
    add_notes(out)
    saved = (out / "results.csv").read_bytes()
    for name in ("p0_mask.nii.gz", "reports/p0.json"):
        (out / name).unlink()
    said = bright(save_nifti(block(5), out.parent / "next/p0.nii.gz").parent, "-o", out).stderr
    assert notes(out) == ["", *map(str, TRUE[1:])]
    assert NOT_CARRIED.format(out) in said and saved in contents(out)


def test_nor_does_it_get_a_failed_rows(bright, scans, tmp_path):
    (scans / "p0.nii.gz").write_bytes(b"cut")
    bright(scans / "p0.nii.gz", "-o", out := tmp_path / "out", status=1)
    add_notes(out)
    shutil.rmtree(scans)
    bright(save_nifti(block(5), tmp_path / "next/p0.nii.gz").parent, "-o", out)
    assert [(bool(row["error"]), row["note"]) for row in rows(out)] == [
        (True, "failed"),
        (False, ""),
    ]


def test_one_labels_cell_is_not_copied_to_another(bright, scans, out):
    add_notes(out)
    edit_mask(out / "p0_mask.nii.gz", value=2)
    bright(scans, "-o", out)
    assert notes(out)[:2] == [str(TRUE[0]), ""] and rows(out)[1]["label"] == "label 2"


def test_a_repeated_row_with_other_cells_is_named(bright, scans, out):
    table = add_notes(out)
    save_rows(out, [*table, table[0] | {"note": "second reader"}])
    assert NOT_CARRIED.format(out) in bright(scans, "-o", out).stderr
    assert rows(out / "set_aside/1")[-1]["note"] == "second reader"
