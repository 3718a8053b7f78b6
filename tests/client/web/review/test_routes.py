"""What the review stores, serves and refuses, asked as its page asks."""

import contextlib
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import numpy as np
import psutil
import pytest
import requests

from benchmarks.parts.review import reviewing
from benchmarks.serve import wait_until
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.cohort.review.listing import size_of
from monai_triton.core.errors import MonaiTritonError
from tests.client.web.review.browsing import stored
from tests.support import run, save_nifti, snapshot
from tests.support.cohort import (
    AFFINE,
    VOXEL_ML,
    block,
    command,
    contents,
    edit_mask,
    rows,
    save_rows,
)
from tests.support.dicom import write_series
from tests.support.study import column, save_labels, shifted, write_manifest, write_study


@contextlib.contextmanager
def opened(results):
    with contextlib.closing(CohortReview(results, print)) as cohort:
        yield cohort


@contextlib.contextmanager
def refused(code, text):
    with pytest.raises(MonaiTritonError, match=text) as caught:
        yield
    assert caught.value.code == code


def entries(cohort):
    return {entry["id"]: entry for entry in cohort.listing()["cases"]}


def look(cohort, case):
    return cohort.view(case, entries(cohort)[case]["state"])


def say(results, case, verdict=None, note=None):
    with opened(results) as cohort:
        look(cohort, case)
        cohort.judge(
            case, entries(cohort)[case]["state"], verdict, note, entries(cohort)[case]["note"]
        )


@pytest.fixture
def rerun(bright, study):
    return lambda *more: bright("--manifest", study.parent / "cases.csv", "-o", study, *more)


def test_a_withdrawn_case_is_on_neither_page_and_keeps_its_verdict(study, rerun):
    say(study, "003", "rejected")
    whole = (file := study.parent / "cases.csv").read_text()
    file.write_text(whole[: whole.index("003")])
    rerun()
    with opened(study) as cohort:
        assert list(entries(cohort)) == ["001", "002"]
    page = (study / "index.html").read_text()
    assert page.count("<article") == 2 and "withdrawn, and not shown: 003" in page
    file.write_text(whole)
    rerun()
    with opened(study) as cohort:
        assert entries(cohort)["003"]["verdict"] == "rejected"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_corrected_cases_dice_says_which_mask_it_is_of(study):
    save_labels(shifted(0), study / "001_mask.nii.gz")
    for options, text in (((), "Dice 0.800 before the edit"), (["--corrected"], "Dice 1.000")):
        command("evaluate", study, *options)
        with opened(study) as cohort:
            assert entries(cohort)["001"]["score"] == text


def test_a_verdict_has_its_time_and_digest_and_outlives_reruns(study, rerun):
    save_rows(study, [row | {"verdict": f"mine {row['case']}"} for row in rows(study)])
    say(study, "002", "rejected", "=too big")
    (entry,) = json.loads((study / "verdicts/002.json").read_text())["history"]
    digest = hashlib.sha256((study / "002_mask.nii.gz").read_bytes()).hexdigest()
    assert entry["mask_sha256"] == {"nifti": digest}
    assert (
        datetime.now(timezone.utc) - datetime.fromisoformat(entry["time"])
    ).total_seconds() < 600
    for more in (
        None,
        [],
        ["--format=nrrd"],
        ["--keep-largest", "--overwrite"],
    ):  # all the same mask
        more is None or rerun(*more)
        assert list(rows(study)[1].values())[-4:] == [
            "rejected",
            "'=too big",
            entry["time"],
            "mine 002",
        ]
        assert column(study, "verdict") == {"001": "", "002": "rejected", "003": ""}


def test_it_is_stale_while_the_mask_differs(study, rerun):
    say(study, "001", "accepted")
    original = (mask := study / "001_mask.nii.gz").read_bytes()
    with opened(study) as cohort:
        shown = entries(cohort)["001"]["state"]
        edit_mask(mask)
        assert entries(cohort)["001"]["stale"] and entries(cohort)["001"]["edited"]
        with refused("changed", "has changed"):
            cohort.judge("001", shown, "rejected", None, "")
    say(study, "001", note="a note does not renew it")
    assert column(study, "verdict")["001"] == "accepted (stale)"
    say(study, "001", "accepted")
    rerun("--format=nrrd")  # it makes another file of the edit
    assert column(study, "verdict")["001"] == "accepted"
    rerun("--overwrite")
    assert mask.read_bytes() == original and column(study, "verdict")["001"] == "accepted (stale)"


def test_the_same_mask_on_another_scan_is_stale(study, rerun):
    say(study, "001", "accepted")
    (other := block(0)).voxels[other.spleen] += 5
    save_nifti(other, study.parent / "scans/s0.nii.gz")
    with opened(study) as cohort:
        view = look(cohort, "001")
    assert (
        not view.volumes and view.facts["thumbnail"] and "has changed" in view.facts["problems"][0]
    )
    rerun()
    assert column(study, "verdict")["001"] == "accepted (stale)"


def test_verdicts_follow_their_scans_through_a_swap_of_names(study, rerun):
    say(study, "001", "accepted")
    write_manifest(
        study.parent / "cases.csv",
        ("case", "image"),
        ("002", "scans/s0.nii.gz"),
        ("001", "scans/s1.nii.gz"),
    )
    rerun()
    assert column(study, "verdict") == {"001": "", "002": "accepted", "003": ""}


def test_a_verdict_is_stored_during_a_run_and_reaches_the_table_after_it(study):
    with opened(study) as cohort:
        with Folder(study):
            cohort.judge("001", entries(cohort)["001"]["state"], "accepted", None, "")
            wait_until(lambda: "not yet in results.csv" in "".join(cohort.listing()["notices"]))
            assert (study / "verdicts/001.json").exists() and "verdict" not in rows(study)[0]
        wait_until(lambda: rows(study)[0].get("verdict") == "accepted")


def test_a_damaged_file_of_verdicts_is_named_and_kept(study, rerun):
    say(study, "001", "accepted")
    (study / "verdicts/001.json").write_bytes(
        cut := (study / "verdicts/001.json").read_bytes()[:60]
    )
    assert "001.json is damaged" in rerun().stderr
    say(study, "001", "rejected")
    assert cut in contents(study / "verdicts") and column(study, "verdict")["001"] == "rejected"


def test_looking_changes_nothing(study):
    before = snapshot(study)
    with opened(study) as cohort:
        look(cohort, "001")
    assert snapshot(study) == before


def test_the_view_holds_the_edit_and_the_evaluations_reference(study, tmp_path):
    reference = np.roll(block(0).spleen, 3, 2)
    save_labels(reference * 255, tmp_path / "new/001.nii")
    command(
        "evaluate",
        study,
        "--reference",
        tmp_path / "new/{case}.nii",
        "--match=spleen=255",
        status=1,
    )
    edited = edit_mask(study / "001_mask.nii.gz")
    with opened(study) as cohort:
        view = look(cohort, "001")
    assert np.array_equal(view.volumes["scan"][0], block(0).voxels)
    assert np.array_equal(view.volumes["mask"][0], edited)
    inside = np.array([bool(labels) for labels in view.facts["codes"]])
    assert np.array_equal(inside[view.volumes["reference"][0]], reference)


def test_a_series_is_found_again_in_its_zip_and_after_a_move(bright, tmp_path):
    for seed in (0, 1):
        write_series(block(seed).voxels, AFFINE, tmp_path / f"export/{seed}", PatientID=f"P{seed}")
    archive = shutil.make_archive(tmp_path / "a/export", "zip", tmp_path / "export")
    bright(archive, "-o", tmp_path / "a/out", "--format=dicom-seg")
    with opened((tmp_path / "a").rename(tmp_path / "b") / "out") as cohort:
        for seed, case in enumerate(sorted(entries(cohort))):
            assert np.array_equal(look(cohort, case).volumes["mask"][0], block(seed).spleen)
    assert seed == 1


def test_failed_flagged_and_outlying_cases_are_told_apart(bright, tmp_path):
    write_study(tmp_path, [f"c{n}" for n in range(8)])
    (tmp_path / "scans/s0.nii.gz").write_bytes(b"cut")
    (tiny := block(1)).voxels[5:, :, :] = -60
    (cut := block(2)).voxels[5, 6, :] = 100
    for seed, phantom in {1: tiny, 2: cut}.items():
        save_nifti(phantom, tmp_path / f"scans/s{seed}.nii.gz")
    bright("--manifest", tmp_path / "cases.csv", "-o", tmp_path / "out", status=1)
    with opened(tmp_path / "out") as cohort:
        groups = [entry["kinds"][0] for _, entry in sorted(entries(cohort).items())]
    assert groups == ["failed", "outlying", "flagged", *["clear"] * 5]


def test_only_its_own_page_may_write_and_only_its_cohort_is_served(study):
    with reviewing(study) as (url, process):
        listening = [
            c.laddr.ip
            for c in psutil.Process(process.pid).net_connections()
            if c.status == "LISTEN"
        ]
        assert listening == ["127.0.0.1"]
        state = requests.get(f"{url}api/cases").json()["cases"][0]["state"]
        said = {"case": "001", "state": state, "verdict": "accepted"}
        for headers in (
            {"Origin": "http://example.test"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-site"},
            {"Host": "example.test", "Origin": "http://example.test"},
            {"Content-Type": "text/plain"},
        ):
            assert (
                requests.post(f"{url}api/verdicts", json=said, headers=headers).status_code == 403
            )
        assert requests.get(f"{url}api/cases", headers={"Host": "example.test"}).status_code == 403
        for path in (
            "results.csv",
            "..%2Fapp.py",
            "api/thumbnail?case=../../cases",
            f"api/volume?case=001&state={state}&name=../cases.csv",
        ):
            assert requests.get(url + path).status_code == 404
        assert requests.post(f"{url}api/verdicts", json=said | {"case": "../x"}).status_code == 404
        assert not (study / "verdicts").exists()
        port = url.split(":")[2].partition("/")[0]
        assert (
            "cannot listen on port"
            in run("monai-triton", "review", study, "--port", port, status=1).stderr
        )
        assert requests.post(f"{url}api/verdicts", json=said).json()["verdict"] == "accepted"
    assert column(study, "verdict")["001"] == "accepted"


def test_two_reviews_of_one_folder_lose_no_note(study):
    with opened(study) as first, opened(study) as second, ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: (first, second)[n % 2].judge("001", "", None, f"<{n}>", ""), range(20)
            )
        )
        notes = entries(first)["001"]["note"].split()
    assert sorted(notes) == sorted(f"<{n}>" for n in range(20))


def test_a_mask_that_cannot_be_shown_cannot_be_accepted(study, tmp_path):
    edit_mask(study / "001_mask.nii.gz")
    (tmp_path / "scans/s0.nii.gz").unlink()  # and its thumbnail is of the mask before the edit
    save_labels(np.ones((5, 5, 5)), study / "002_mask.nii.gz", np.eye(4))
    (study / "003_mask.nii.gz").unlink()
    for case in ("001", "002", "003"):
        with refused("changed", "no mask"):
            say(study, case, "accepted")
        say(study, case, "rejected")
    assert set(column(study, "verdict").values()) == {"rejected"}


def test_a_table_that_a_spreadsheet_saves_meanwhile_loses_nothing(study):
    table = [row | {"verdict": "unsure"} for row in rows(study)]
    with opened(study) as cohort:
        cohort.judge("001", entries(cohort)["001"]["state"], "accepted", None, "")
        wait_until(lambda: "verdict" in rows(study)[0])
        save_rows(study, table)
    assert (rows(study)[0]["verdict"], rows(study)[0]["verdict (yours)"]) == ("accepted", "unsure")


def test_of_verdicts_given_at_once_in_two_reviews_one_is_stored(study):
    with opened(study) as first, opened(study) as second, ThreadPoolExecutor(2) as pool:
        for case, entry in entries(first).items():
            tries = [
                pool.submit(cohort.judge, case, entry["state"], verdict, None, "")
                for cohort, verdict in ((first, "accepted"), (second, "rejected"))
            ]
            (won,) = [
                own.result() for own in tries if getattr(own.exception(), "code", "") != "conflict"
            ]
            assert stored(study)[case] == [won["verdict"]] == [entries(second)[case]["verdict"]]
            with refused("conflict", f"it was {won['verdict']} elsewhere"):
                second.judge(case, entry["state"], "", None, "")


def test_a_request_that_arrives_twice_counts_once_and_never_undoes_a_later_one(study):
    with opened(study) as cohort:
        said = ("001", entries(cohort)["001"]["state"], "accepted", "ok", "")
        now = cohort.judge(*said)
        assert cohort.judge(*said) == now
        cohort.judge("001", now["state"], "", "looks broken", "ok")
        with refused("conflict", "it was cleared"):
            cohort.judge(*said)
        assert cohort.judge("001", "", None, "ok", "")["note"] == "looks broken\nok"
    assert stored(study) == {"001": ["accepted", ""]}


def test_a_case_whose_scan_is_missing_cannot_be_accepted_until_it_is_back(study, tmp_path):
    with opened(study) as cohort:
        (tmp_path / "scans").rename(tmp_path / "renamed")
        entry = entries(cohort)["001"]
        assert entry["missing"]
        with refused("changed", "on its scan"):
            cohort.judge("001", entry["state"], "accepted", None, "")
        (tmp_path / "renamed").rename(tmp_path / "scans")
        assert cohort.judge("001", entry["state"], "accepted", None, "")["verdict"] == "accepted"


def test_an_edit_is_measured_and_its_score_withdrawn_even_while_a_run_holds_the_folder(study):
    command("evaluate", study)
    with opened(study) as cohort:
        with Folder(study):
            voxels = edit_mask(study / "001_mask.nii.gz")
            entry, (label,) = entries(cohort)["001"], look(cohort, "001").facts["labels"]
        assert entry["size"] == label["size"] == f"{voxels.sum() * VOXEL_ML:.1f} ml"
        assert (entry["dice"], entry["score"]) == (None, "score outdated")
    page = (study / "index.html").read_text()
    assert "Dice 0.800" not in page and "score outdated" in page and "Dice 0.833" in page


def test_labels_that_overlap_are_not_added_up():
    whole = {"name": "whole", "channel": 0, "voxels": 30, "volume_ml": 3.0}
    core = {"name": "core", "channel": 1, "voxels": 10, "volume_ml": 1.0}
    assert size_of([whole, core]) == (3, "whole 3.0 ml")
    assert size_of([whole, core | {"channel": 0}]) == (4, "4.0 ml")
