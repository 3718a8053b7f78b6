"""No stroke and no earlier mask is lost: to another tab, a reload, a restart or a kill."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.parts.review import reviewing
from benchmarks.serve import wait_until
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.cohort.review.strokes import Strokes
from monai_triton.core.errors import MonaiTritonError
from tests.client.web.review.browsing import pause, row, says, shows, stored
from tests.client.web.review.landmarks import (
    AXIAL,
    axial_places,
    drag,
    marked_scan,
    save,
    voxels_of,
)
from tests.client.web.review.test_routes import entries, look, opened, refused
from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, block, command, contents, edit_mask, rows, save_rows
from tests.support.dicom import itk_volume, posed, seg_volume, write_series
from tests.support.study import column, write_manifest


@pytest.fixture
def out(bright, tmp_path):
    bright(save_nifti(marked_scan(AXIAL), tmp_path / "a.nii.gz"), "-o", tmp_path / "out")
    return tmp_path / "out"


def ready(page):
    """Gives a function that paints one voxel of the slice."""
    shows(page, "a")

    def dot(i, j):
        at = axial_places(page)
        page.fill("#size", "1")
        page.click("[data-tool=brush]")
        drag(page, at(i, j))

    return dot


def added(out):
    return np.argwhere(voxels_of(out / "a_mask.nii.gz") > marked_scan(AXIAL).spleen)[:, :2].tolist()


@pytest.mark.ci
def test_two_tabs_cannot_overwrite_each_others_edits(out, tab):
    with reviewing(out) as (url, _):
        pages = first, second = tab(url), tab(url)
        for dot, i in zip([ready(page) for page in pages], (15, 18), strict=True):
            dot(i, 4)
        second.keyboard.press("a")
        says(second, "#hint", "save or discard your strokes first")
        save(first)
        says(second, "#offers", "This mask was changed elsewhere")
        second.click("#save")
        says(second, "#alert", "Not saved: the mask has changed")
        assert added(out) == [[15, 4]]
        second.get_by_text("Put my strokes on the new mask").click()
        says(second, "#hint", "now lie on the new mask")
        save(second)
    assert added(out) == [[15, 4], [18, 4]] and stored(out) == {}
    assert not list(out.glob(".monai-triton/strokes/*"))


@pytest.mark.ci
def test_unsaved_strokes_outlive_a_reload_a_kill_and_another_edit(out, tab):
    with reviewing(out) as (url, process):
        ready(page := tab(url, "Anna"))(15, 4)
        says(page, "#cases", "unsaved strokes")
        page.on("dialog", lambda dialog: dialog.accept())
        page.route("**/api/strokes?reader=Anna", lambda _: None, times=1)
        ready(page)(16, 4)  # which the command never gets
        page.reload()
        ready(page)(17, 4)
        page.wait_for_selector("[data-strokes=kept]")
        process.kill()
        says(page, "#alert", "does not answer")
        ready(page)(18, 4)
        says(page, "#hint", "No more strokes are taken")
    assert added(out) == []
    edit_mask(out / "a_mask.nii.gz", np.s_[20, 20, 9])
    with reviewing(out) as (url, _):
        shows(other := tab(url, "Ben"), "a")
        expect(other.locator("#offers")).to_be_hidden()
        expect(row(other, "a")).not_to_contain_text("unsaved")
        shows(page := tab(url, "anna"), "a")
        says(page, "#offers", "were drawn on an earlier mask")
        page.get_by_text("Put them on this mask").click()
        save(page)
    assert added(out) == [[15, 4], [16, 4], [17, 4], [20, 20]]


@pytest.mark.slow
def test_a_tab_that_discards_anothers_strokes_does_not_take_them_from_it(out, tab):
    with reviewing(out) as (url, _):
        ready(first := tab(url))(15, 4)
        first.wait_for_selector("[data-strokes=kept]")
        (draft,) = out.glob(".monai-triton/strokes/*")
        ready(second := tab(url))
        second.click("#discard")
        wait_until(lambda: not draft.exists() and list(draft.parent.glob("*.json")))
    with reviewing(out) as (url, _):
        ready(page := tab(url))
        save(page)
    assert added(out) == [[15, 4]]


@pytest.mark.slow
def test_a_verdict_right_after_a_save_is_of_the_new_mask_and_words_give_none(out, tab):
    with reviewing(out) as (url, _):
        dot = ready(page := tab(url))
        page.keyboard.type("above", delay=60)  # each of its letters is a shortcut
        wait_until(lambda: stored(out) == {"a": ["accepted", ""]})
        dot(15, 4)
        save(page)
        pause(page), pause(page), pause(page)
        page.keyboard.press("a")
        says(page, "#verdict", "accepted")
    assert column(out, "verdict") == {"a": "accepted"}


def strokes_on(cohort, case, runs, reader="Anna"):
    facts = look(cohort, case).facts
    token = facts["volumes"]["mask"]["token"]
    return Strokes(case=case, reader=reader, origin=facts["origin"], mask=token, runs=runs)


CORNER = [0, 3, 1]  # the first three voxels get the label 1


def with_corner(mask):
    changed = mask.astype(np.uint8)
    changed[:3, 0, 0] = 1
    return changed


def test_a_saved_mask_is_a_correction_for_every_command(bright, study, tmp_path):
    save_rows(study, [row | {"mine": row["case"]} for row in rows(study)])
    with opened(study) as cohort:
        cohort.save(strokes_on(cohort, "001", CORNER), [])
    expected, file = with_corner(block(0).spleen), study / "001_mask.nii.gz"
    assert json.loads((study / "provenance.json").read_text())["edited"] == ["001"]
    assert column(study, "mine") == {name: name for name in ("001", "002", "003")}
    again = "--manifest", study.parent / "cases.csv", "-o", study
    assert "(edited)" in bright(*again, "--keep-largest").stdout
    command("export", study, "-o", tmp_path / "set")
    for name in (file, tmp_path / "set/labelsTr/001.nii.gz"):
        assert np.array_equal(voxels_of(name), expected)
    command("evaluate", study)
    assert float(column(study, "dice", "evaluation.csv")["001"]) == pytest.approx(0.8)
    saved = file.read_bytes()
    bright(tmp_path / "scans/s1.nii.gz", "-o", file)
    assert saved in contents(study)


def test_strokes_that_do_not_fit_change_nothing(study):
    before, size = snapshot(study), block(0).voxels.size
    with opened(study) as cohort:
        for runs in ([-1, 2, 1], [size - 1, 2, 1], [0, 1, 7], [5, -2, 1]):
            with refused("parameter", "do not fit"):
                cohort.save(strokes_on(cohort, "001", runs), [])
        with refused("changed", "has changed"):
            cohort.save(strokes_on(cohort, "002", CORNER).replace(case="001"), [])
        with Folder(study), pytest.raises(MonaiTritonError, match="another run is writing"):
            cohort.save(strokes_on(cohort, "001", CORNER), [])
    assert snapshot(study) == before


def test_of_two_saves_at_once_in_two_commands_one_is_refused(study):
    with opened(study) as first, opened(study) as second, ThreadPoolExecutor(2) as pool:
        both = [(c, strokes_on(c, "001", [at, 1, 1])) for at, c in enumerate((first, second))]
        tries = [pool.submit(cohort.save, strokes, []) for cohort, strokes in both]
        codes = [getattr(own.exception(), "code", None) for own in tries]
    assert sorted(codes, key=bool) == [None, "changed"]
    assert voxels_of(study / "001_mask.nii.gz")[:2, 0, 0].tolist() == [not c for c in codes]


def test_a_draft_follows_its_scan_through_a_swap_of_names(bright, study):
    with opened(study) as cohort:
        cohort.keep(strokes_on(cohort, "001", CORNER, reader=""), name := uuid4(), [])
    lines = ("case", "image"), ("002", "scans/s0.nii.gz"), ("001", "scans/s1.nii.gz")
    bright("--manifest", write_manifest(study.parent / "cases.csv", *lines), "-o", study)
    with opened(study) as cohort:
        assert [entries(cohort)[case]["drafts"] for case in ("001", "002")] == [[], [str(name)]]


def test_dicom_files_alone_take_an_edit_only_where_they_hold_it_exactly(bright, tmp_path):
    write_series(block(0).voxels, AFFINE, tmp_path / "export/even")
    write_series((tilted := posed("tilted")).voxels, tilted.affine, tmp_path / "export/tilted")
    bright(tmp_path / "export", "-o", out := tmp_path / "out", "--format=dicom-seg")
    with opened(out) as cohort:
        cohort.save(strokes_on(cohort, "even", CORNER), [])
        assert np.array_equal(
            seg_volume(out / "even_seg.dcm", block(0)), with_corner(block(0).spleen)
        )
        cohort.save(strokes_on(cohort, "even", [0, block(0).voxels.size, 0]), [])
        assert not look(cohort, "even").volumes["mask"].any()
        with refused("parameter", "--format nifti"):
            cohort.save(strokes_on(cohort, "tilted", CORNER), [])


# For each number that it reads, saves CORNER and is killed just before that step on disk.
KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.cohort.review.strokes import Strokes
import monai_triton.formats.outputs.dicom, highdicom, scipy.ndimage

def save(out, last):
    cohort, count = CohortReview(out, str), itertools.count()
    cohort._writer._background.stop()
    facts = cohort.view("a", cohort.listing()["cases"][0]["state"]).facts
    basis = {"case": "a", "origin": facts["origin"], "mask": facts["volumes"]["mask"]["token"]}
    def hook(event, _):
        if event in ("os.rename", "os.link", "os.remove") and next(count) == last:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    cohort.save(Strokes(**basis, reader="Anna", runs=[0, 3, 1]), [])

for line in sys.stdin:
    if not os.fork():
        save(Path(sys.argv[1]), int(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("edited", [False, True])
def test_a_kill_at_any_step_of_a_save_leaves_the_old_mask_or_the_new(bright, tmp_path, edited):
    phantom, out, start = block(0), tmp_path / "out", tmp_path / "start"
    write_series(phantom.voxels, AFFINE, tmp_path / "a")
    bright(tmp_path / "a", "-o", out, "--format=nifti", "--format=nrrd", "--format=dicom-seg")
    old = edit_mask(out / "a_mask.nii.gz") if edited else phantom.spleen
    with opened(out) as cohort:
        cohort.keep(
            strokes_on(cohort, "a", CORNER), uuid4(), []
        )  # as the page does before it saves
    earlier = (out / "a_mask.nii.gz").read_bytes()
    out.rename(start)
    names, outcomes = {old.astype("u1").tobytes(): "old", with_corner(old).tobytes(): "new"}, []

    def held():
        files = [itk_volume(out / name)[0] for name in ("a_mask.nii.gz", "a.seg.nrrd")]
        files.append(seg_volume(out / "a_seg.dcm", phantom))
        return {names[voxels.astype("u1").tobytes()] for voxels in files}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLED, out], **pipes) as saver:
        status = None
        while status != "0":
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(start, out)
            print(len(outcomes), file=saver.stdin, flush=True)
            status = saver.stdout.readline().strip()
            assert status in ("-9", "0")
            held()  # each file is there, and whole
            CohortReview(out, print).close()
            (outcome,) = held()
            count = (old if outcome == "old" else with_corner(old)).sum()
            assert rows(out)[0]["voxels"] == str(count) and earlier in contents(out)
            listed = json.loads((out / "provenance.json").read_text())["edited"]
            assert listed == ["a"] * (edited or outcome == "new")
            outcomes.append(outcome)
    assert outcomes == sorted(outcomes, reverse=True) and set(outcomes) == {"old", "new"}
    assert len(outcomes) > 10
