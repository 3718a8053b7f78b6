"""The review, used by keyboard in a real Chromium. Its screenshots are left in `tmp_path`."""

import re

import nibabel
import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.parts.review import multiply, reviewing
from benchmarks.serve import wait_until
from tests.client.web.review.browsing import PLANES, pixels, press, shows
from tests.support import free_port
from tests.support.cohort import edit_mask
from tests.support.study import column, write_manifest, write_study

pytestmark = pytest.mark.ci


def marked(page):
    """For the axial, coronal and sagittal plane: where the orange pixels are, from 0 to 1."""
    pictures = (pixels(page, plane) for plane in PLANES)
    planes = [(p[..., 0] > p[..., 1] + 30) & (p[..., 1] > p[..., 2] + 15) for p in pictures]
    return [np.argwhere(p).mean(0)[::-1] / p.shape[::-1] if p.any() else None for p in planes]


@pytest.mark.parametrize("order", [[[1, -1], [2, 1], [0, -1]]])
def test_a_mask_is_on_its_side_and_its_slices_whatever_the_voxel_order(
    bright, tab, tmp_path, order
):
    voxels = np.full((40, 36, 24), -60, np.int16)
    voxels[4:12, 5:12, 16:19] = 100  # in RAS order: to the patient's left, at the back, and high
    image = nibabel.Nifti1Image(voxels, np.diag([3.0, 3, 5, 1])).as_reoriented(order)
    nibabel.save(image, tmp_path / "a.nii")
    bright(tmp_path / "a.nii", "-o", tmp_path / "out")
    with reviewing(tmp_path / "out") as (url, _):
        shows(page := tab(url), "a")
        axial, coronal, sagittal = marked(page)
        assert axial[0] > 0.7 and axial[1] > 0.7  # as radiologists view it
        assert coronal[0] > 0.6 and sagittal[0] > 0.6 and coronal[1] < 0.35 and sagittal[1] < 0.35
        for key, number, there in [
            ("Up", 19, True),
            ("Up", 20, False),
            *[("Down", n, n > 16) for n in (19, 18, 17, 16)],
        ]:
            page.keyboard.press(f"Arrow{key}")
            expect(page.locator("#axial input")).to_have_value(str(number))
            assert (marked(page)[0] is not None) == there
        page.locator("#axial canvas").hover(position={"x": 200, "y": 200})
        page.mouse.wheel(0, 100)
        expect(page.locator("#axial input")).to_have_value("15")
        for hide in (lambda: page.keyboard.press("m"), page.locator("#labels input").click):
            hide()
            assert marked(page)[1] is None
            hide()
            assert marked(page)[1] is not None
        greys = []
        for key in "23":  # -60 HU is 64 in the soft tissue window, and 219 in the lung's
            page.keyboard.press(key)
            greys.append(pixels(page, "axial")[150, 150, 0])
        assert greys == pytest.approx([64, 219], abs=3)


def test_verdicts_by_keyboard_outlive_a_kill_and_markup_stays_text(bright, tab, tmp_path):
    name, note = "<img src=x onerror=document.title=1>", "</textarea><b>a, 'r' & \"u\"</b>"
    out, port = tmp_path / "out", free_port()
    bright("--manifest", write_study(tmp_path, [name, "b", "c"]), "-o", out)
    with reviewing(out, port) as (url, process):
        page = tab(url)
        expect(page.locator("#name")).to_have_text(name)
        expect(page.locator("#accept")).to_be_enabled()
        page.keyboard.press("Control+a")
        page.keyboard.press("n")
        page.keyboard.type(note)
        page.keyboard.press("Escape")
        page.keyboard.press("r")
        expect(page.locator("#verdict")).to_have_text("rejected")
        press(page, "j", "b")
        press(page, "a", "c")
        process.kill()
        process.wait()
        page.keyboard.press("a")
        expect(page.locator("#alert")).to_contain_text("Not saved, for c")
    with reviewing(out, port) as (url, _):
        shows(page := tab(url), "c")  # the first that is still open
        page.locator("#cases li").first.click()
        expect(page.locator("#note")).to_have_value(note)
        expect(page.locator("#cases li")).to_contain_text(
            [f"{name}rejected{note}", "baccepted", "c"]
        )
        expect(page.locator("#accept")).to_be_enabled()
        assert page.locator("b, img[src=x]").count() == 0 and page.title() == "Review out"
        page.screenshot(path=tmp_path / "review.png")
    assert column(out, "verdict") == {name: "rejected", "b": "accepted", "c": ""}
    assert column(out, "verdict_note")[name] == note


@pytest.mark.slow
def test_two_tabs_lose_no_verdict_and_no_note(study, tab):
    with reviewing(study) as (url, _):
        pages = tab(f"{url}#case=001"), tab(f"{url}#case=001")
        for page, text in zip(pages, ("first", "second"), strict=True):
            shows(page, "001")
            page.keyboard.press("n")
            page.keyboard.type(text)
        for page in pages:
            page.keyboard.press("Escape")
        press(pages[0], "a", "002")
        press(pages[1], "j", "002")
        pages[1].keyboard.press("r")
        for page in pages:
            expect(page.locator("#progress")).to_have_text("2 of 3 reviewed")
    assert column(study, "verdict") == {"001": "accepted", "002": "rejected", "003": ""}
    assert sorted(column(study, "verdict_note")["001"].split()) == ["first", "second"]


@pytest.mark.slow
def test_a_correction_shows_as_edited_and_a_missing_scan_as_its_thumbnail(study, tab, tmp_path):
    (tmp_path / "scans/s1.nii.gz").unlink()
    with reviewing(study) as (url, _):
        shows(page := tab(url), "001")
        press(page, "a", "002")
        expect(page.locator("#problems")).to_contain_text("the scan is missing")
        wait_until(
            lambda: page.locator("#thumbnail").evaluate("e => e.naturalWidth > 0 && !e.hidden")
        )
        page.screenshot(path=tmp_path / "missing.png")
        press(page, "k", "001")
        edit_mask(study / "001_mask.nii.gz", np.s_[12:22, 12:20, 2:18])
        expect(page.locator("#verdict")).to_have_text("accepted (stale)")
        expect(page.locator("#facts")).to_contain_text("edited")
        expect(page.locator("#labels")).to_contain_text("104.1 ml")
        shows(page, "001")
        page.screenshot(path=tmp_path / "edited.png")


@pytest.mark.slow
def test_2000_cases_sort_and_filter_and_the_next_is_loaded_ahead(bright, tab, tmp_path):
    write_study(tmp_path)
    (tmp_path / "cut.nii").write_bytes(b"cut")
    lines = ("case", "image", "site"), ("a", "scans/s0.nii.gz", "07"), ("z", "cut.nii", "08")
    bright(
        "--manifest",
        write_manifest(tmp_path / "cases.csv", *lines),
        "-o",
        tmp_path / "out",
        status=1,
    )
    multiply(tmp_path / "out", "a", 1998)
    with reviewing(tmp_path / "out") as (url, _):
        shows(page := tab(url), "z")
        expect(page.locator("#cases li")).to_have_count(2000)
        expect(page.locator("#accept")).to_be_disabled()
        with page.expect_event(
            "requestfinished", lambda r: re.search("volume.*copy0000.*mask", r.url)
        ):
            press(page, "j", "a")
        page.route(re.compile("api/(view|slices|volume).*copy0000"), lambda route: route.abort())
        press(page, "a", "copy0000")
        expect(page.locator("#cover")).to_be_hidden()
        page.select_option("#order", "name")
        expect(page.locator("#cases li").last).to_contain_text("zfailed")
        page.select_option("#show", "accepted")
        expect(page.locator("#cases li")).to_have_count(1)
        page.select_option("#show", "all")
        page.fill("#search", "site=08")
        expect(page.locator("#cases li")).to_contain_text(["z"])


@pytest.mark.slow
def test_a_note_begun_while_a_verdict_is_on_its_way_stays_with_its_case(study, tab):
    with reviewing(study) as (url, _):
        shows(page := tab(url), "001")
        held = []
        page.route("**/api/verdicts?*", lambda route: held.append(route), times=1)
        page.keyboard.type("anleaks")
        wait_until(lambda: page.title() and held)
        held[0].continue_()
        expect(page.locator("#verdict")).to_have_text("accepted")
        page.keyboard.type(" into the kidney")
        page.keyboard.press("Escape")
        press(page, "j", "002")
    assert column(study, "verdict_note") == {"001": "leaks into the kidney", "002": "", "003": ""}


def test_hundreds_of_labels_leave_the_background_clear_and_each_can_be_hidden(study, tab):
    edit_mask(study / "001_mask.nii.gz", np.s_[2:-2, 2:-2], np.arange(1, 361).reshape(20, 18, 1))
    with reviewing(study) as (url, _):
        shows(page := tab(url), "001")

        def picture():
            return pixels(page, "axial")

        page.keyboard.press("e")
        page.select_option("#style", "fill")
        whole = picture()
        page.keyboard.press("m")
        bare = picture()
        page.keyboard.press("m")
        page.locator("#labels input").nth(200).click()
        covered, hidden = ((whole != other).any(-1).sum() for other in (bare, picture()))
        assert covered / hidden == pytest.approx(360, rel=0.15)
