"""What the tables, the page and a training set say of several readers."""

import csv
import json
import shutil

import numpy as np

from monai_triton.cohort.record.folder import Folder
from tests.client.cohort.exporting.reading import cases_of, read_json
from tests.client.cohort.record.judging import correct, refresh, say
from tests.support.cohort import command, edit_mask, rows, save_rows

YES, NO = "accepted", "rejected"
SLY = '=<b>a</b>;=1+1,"x"'


def after_case(out):
    """The table's last columns, without the time."""
    table, names = rows(out), list(rows(out)[0])
    later = names[names.index("case") + 1 :]
    return {name: [row[name] for row in table] for name in later if name != "verdict_time"}


def read_by_two(out):
    """p0 is agreed on, p1 is disputed, and p2 is settled."""
    for stem, verdict in {"p0": YES, "p1": NO, "p2": NO}.items():
        say(out, stem, "Anna", YES)
        say(out, stem, "Bob", verdict)
    say(out, "p2", "Anna", YES, settles=True)


def test_the_table_and_the_page_have_each_readers_verdict(out):
    say(out, "p0", "", YES, "fine")
    refresh(out)
    assert after_case(out) == {"verdict": [YES, "", ""], "verdict_note": ["fine", "", ""]}
    read_by_two(out)
    file = out / "verdicts/p2.json"  # as if it had been typed so, on a later day
    file.write_text(file.read_text().replace("Anna", "anna").replace('"time": "2', '"time": "3'))
    say(out, "p0", "Bob", note="good")
    refresh(out)
    assert after_case(out) == {
        "verdict": [YES, "disputed", YES],
        "verdict_note": ["(unnamed): fine\nBob: good", "", ""],
        "verdict_unnamed": [YES, "", ""],
        "verdict_by_Anna": [YES, YES, YES],
        "verdict_by_Bob": [YES, NO, NO],
        "settled_by": ["", "", "Anna"],
    }
    page = (out / "index.html").read_text()
    assert "1 with a disputed mask" in page and "Settled by Anna." in page
    assert page.split("<article")[1].startswith(' class="disputed"><div><header><h2>p1<')


def test_a_table_that_was_open_in_a_spreadsheet_gives_no_column_of_ours_to_the_user(out):
    say(out, "p0", SLY, YES, "-one")
    say(out, "p0", "007", NO, "two")
    say(out, "p0", SLY, YES, settles=True)
    correct(out, "p1", SLY, 16)
    correct(out, "p1", "007", 17)
    refresh(out)
    assert "<b>" not in (out / "index.html").read_text()
    text = (out / "results.csv").read_text()
    assert ";=" not in text and ",=" not in text and ',"=' not in text
    names, opened = list(after_case(out)), [row | {"site": "A"} for row in rows(out)]
    for reader in (SLY, "007"):
        say(out, "p0", reader, "", "")
    say(out, "p0", "007", "", settles=True)
    shutil.copy(out / "model_masks/p1_mask.nii.gz", out)
    refresh(out)
    save_rows(out, opened)
    refresh(out)
    assert after_case(out) == dict.fromkeys(names, [""] * 3) | {"site": ["A"] * 3}


def test_a_users_column_is_never_swallowed(out):
    mine = {"verdict_by_Anna": NO, "edited_by": "Anna"}
    save_rows(out, [row | mine for row in rows(out)])
    correct(out, "p0", "Anna", 16)
    read_by_two(out)
    refresh(out)
    save_rows(out, [row | {"verdict_by_Bob": "unsure", "settled_by": "Cy"} for row in rows(out)])
    for _ in range(2):
        refresh(out)
        assert {name: cells[0] for name, cells in after_case(out).items()} == {
            "verdict": YES,
            "verdict_note": "",
            "verdict_by_Anna (review)": YES,
            "verdict_by_Bob": YES,
            "settled_by": "",
            "edited_by (review)": "Anna",
            **mine,
            "verdict_by_Bob (yours)": "unsure",
            "settled_by (yours)": "Cy",
        }


def test_a_manifests_column_keeps_its_name(bright, scans, tmp_path):
    (manifest := tmp_path / "cases.csv").write_text(f"case,image,edited_by\na,{scans}/p0.nii.gz,Cy")
    bright("--manifest", manifest, "-o", out := tmp_path / "results")
    correct(out, "a", "Anna", 16)
    for site in "AB":
        refresh(out)
        save_rows(out, [row | {"site": site} for row in rows(out)])
    assert after_case(out) == {"edited_by": ["Cy"], "edited_by (review)": ["Anna"], "site": ["B"]}


def test_editors_stay_named_until_the_mask_is_the_models_again(bright, scans, out):
    def editors():
        bright(scans, "-o", out)
        return {row["case"]: row["edited_by"] for row in rows(out) if row["edited_by"]}

    correct(out, "p0", "Anna", 16)
    edit_mask(out / "p0_mask.nii.gz", np.s_[2, 2, 2])
    assert editors() == {"p0": "Anna"}
    correct(out, "p0", "Bob", 17)
    correct(out, "p0", "Anna", 18)
    assert len(json.loads((out / "reports/p0.json").read_text())["edits"]) == 4
    for old, new in (("p0", "x"), ("p1", "p0"), ("x", "p1")):
        (scans / f"{old}.nii.gz").rename(scans / f"{new}.nii.gz")
    assert editors() == {"p1": "Anna;Bob"}
    shutil.copy(out / "model_masks/p1_mask.nii.gz", out)
    assert editors() == {}
    edit_mask(out / "p1_mask.nii.gz", np.s_[3, 3, 3])
    assert editors() == {} and Folder.read(out).records["p1"].is_edited


def test_a_disputed_case_is_measured_as_such_and_never_exported(out, tmp_path):
    read_by_two(out)
    for name, options in {"all": (), "accepted": ("--accepted",)}.items():
        said = command("export", out, "-o", tmp_path / name, *options)
        assert cases_of(tmp_path / name) == ["p0", "p2"] and "disputed" in said.stdout + said.stderr
        assert read_json(tmp_path / name, "origin")["cases"]["p2"][0]["accepted"]
    command("measure", out)
    for name in ("measures.csv", "measures_wide.csv"):
        table = csv.DictReader((out / name).read_text().splitlines())
        cells = [(row["verdict"], row["verdict_by_Bob"], row["settled_by"]) for row in table]
        assert cells == [(YES, YES, ""), ("disputed", NO, ""), (YES, NO, "Anna")]
