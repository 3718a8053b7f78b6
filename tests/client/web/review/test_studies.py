"""The review of other kinds of study, in a real Chromium. Its screenshots are left in `tmp_path`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.parts.review import reviewing
from benchmarks.serve import wait_until
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from tests.client.test_other_models import linear_bundle
from tests.client.web.review.browsing import listed, pause, pixels, press, row, says, shows, stored
from tests.client.web.review.landmarks import (
    AXIAL,
    axial_places,
    drag,
    marked_scan,
    save,
    voxels_of,
)
from tests.support import save_nifti, serving
from tests.support.bundles import pred
from tests.support.cohort import AFFINE, block, command, edit_mask, volume_ml
from tests.support.dicom import write_series
from tests.support.labels import totalsegmentator_names
from tests.support.study import column, save_labels, write_manifest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    """With `total`, whose class k wins where the voxel is 10 k. `grey` and `red` take pictures."""
    top, values, post = (
        tmp_path_factory.mktemp("models"),
        np.arange(118),
        [pred("AsDiscreted", argmax=True)],
    )
    overlapping = [pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)]
    names = ["background", *totalsegmentator_names("total")]
    for name, arguments in {
        "total": (values / 10, -(values**2) / 2, names, post),
        "grey": ([0, 0.1], [0, -5], ["background", "cell"], post, 2),
        "red": ([0, 0, 0, 0.1, 0, 0], [0, -5], ["background", "cell"], post, 2),
        "difference": ([0, 0, 0.1, -0.1], [0, -5], ["background", "lesion"], post),
        "nested": ([0.1] * 3, [-5, -15, -25], ["whole", "core", "centre"], overlapping),
    }.items():
        add(
            str(linear_bundle(top / name, *arguments)),
            top / "models",
            AddOptions(name, check=False),
            print,
        )
    with serving(top / "models") as server:
        yield lambda *arguments: command("segment", "--url", server.grpc_url, *arguments)


def test_a_dicom_study(bright, tab, tmp_path):
    for seed in range(3):
        write_series(block(seed).voxels, AFFINE, tmp_path / f"export/p{seed}", PatientID=f"P{seed}")
    bright(tmp_path / "export", "-o", out := tmp_path / "out", "--format=dicom-seg")
    with reviewing(out) as (url, _):
        shows(page := tab(url), "p0")
        for where in ("#facts", "#labels"):
            says(page, where, f"{volume_ml(block(0)):.1f} ml")
        press(page, "a", "p1")
        (tmp_path / "export/p1").rename(tmp_path / "elsewhere")
        (tmp_path / "export/p1").mkdir()
        (tmp_path / "export/p1/.DS_Store").touch()
        expect(row(page, "p1")).to_contain_text("scan missing")
        expect(page.locator("#thumbnail")).to_be_visible()
        expect(page.locator("#accept")).to_be_disabled()
        page.screenshot(path=tmp_path / "dicom.png")
        press(page, "j", "p2")
        page.keyboard.press("r")
        says(page, "#last", "p2 was rejected")
    assert column(out, "verdict") == {"p0": "accepted", "p1": "", "p2": "rejected"}


def test_117_labels_that_the_edge_cuts_in_every_case_hide_no_bad_one(segment, tab, tmp_path):
    truth = np.kron(np.r_[1:118, [0] * 3].reshape(5, 4, 6), np.ones((6, 6, 3))).astype(np.int16)
    for number in range(8):
        found = np.where(truth == 5, 0, truth) if number == 6 else truth  # it misses the liver
        save_labels(found, tmp_path / f"labels/t{number}.nii.gz")
        write_series(found * 10 + number % 3, AFFINE, tmp_path / f"scans/t{number}")
    save_labels(np.roll(truth, 3, 0), tmp_path / "labels/t7.nii.gz")
    segment(tmp_path / "scans", "-o", out := tmp_path / "out", "--model=total")
    command("evaluate", out, "--reference", tmp_path / "labels/{case}.nii.gz", status=None)
    with reviewing(out) as (url, _):
        shows(page := tab(url), "t7")
        assert listed(page)[:3] == ["t7", "t6", "t0"]
        expect(page.locator("#labels input")).to_have_count(117)
        says(page, "#problems", "cut by the scan's edge")
        page.screenshot(path=tmp_path / "total.png")
        assert page.locator("#axial").bounding_box()["height"] > 430
        page.keyboard.press("l")
        page.keyboard.type("vertebrae t1")  # key by key, as a user does
        expect(page.locator("#labels .name:visible")).to_have_count(4)
        page.keyboard.press("Enter")
        expect(page.locator("#chosen")).to_have_text("vertebrae_T1")
        expect(page.locator("#place")).to_contain_text("vertebrae_T1 ·")
        page.locator("#labels .chosen .alone").click()
        expect(page.locator("#labels input:checked")).to_have_count(1)
        page.click("#all-labels")
        pause(page)
        press(page, "a", "t6")
        says(page, "#problems", "liver is unusually small")
        page.select_option("#show", "flagged")
        assert listed(page) == []
    sheet = tab((out / "index.html").as_uri())
    says(sheet, "body", "8 scans: 1 with a poor Dice, 1 outlying, 6 with only the usual flags.")


def test_a_study_of_pictures(segment, tab, tmp_path):
    (tmp_path / "scans").mkdir()
    for number in range(7):
        picture = np.zeros((40, 60), np.uint8)
        picture[5:25, 10 : 12 if number == 4 else 40 + number] = 200
        Image.fromarray(picture).save(tmp_path / f"scans/i{number}.png")
    segment(tmp_path / "scans", "-o", out := tmp_path / "out", "--model=grey")
    with reviewing(out) as (url, _):
        shows(page := tab(url), "i4")
        says(page, "#problems", "cell is unusually small")
        for where in ("#facts", "#labels"):
            says(page, where, "40 voxels")
        page.screenshot(path=tmp_path / "picture.png")
        page.select_option("#order", "largest")
        assert listed(page) == ["i6", "i5", "i3", "i2", "i1", "i0", "i4"]
        page.keyboard.press("a")
        says(page, "#hint", "That was the last case")
    assert column(out, "verdict")["i4"] == "accepted"


def test_a_run_during_the_review_moves_no_row_and_loses_no_verdict(bright, study, tab, monkeypatch):
    top, segment = study.parent, Client.segment
    save_nifti(block(7), top / "scans/s2.nii.gz")  # 003 gets another scan
    lines = [(f"00{n + 1}", f"scans/s{n}.nii.gz") for n in range(3)]
    lines += [("000", save_nifti(block(5), top / "scans/new.nii.gz"))]
    write_manifest(top / "cases.csv", ("case", "image"), *lines)
    go, waiting = threading.Event(), threading.Event()

    def held(*arguments, **options):
        waiting.set()
        go.wait(120)
        return segment(*arguments, **options)

    monkeypatch.setattr(Client, "segment", held)
    with reviewing(study) as (url, _), ThreadPoolExecutor(1) as pool:
        shows(page := tab(f"{url}#case=003"), "003")
        try:
            run = pool.submit(bright, "--manifest", top / "cases.csv", "-o", study)
            assert waiting.wait(60)
            expect(row(page, "000")).to_contain_text("not run")
            row(page, "001").click()
            shows(page, "001")
            press(page, "a", "002")
            says(page, "#notices", "not yet in results.csv")
            press(page, "j", "003")
            expect(page.locator("#accept")).to_be_disabled()  # its mask is of the earlier scan
        finally:
            go.set()
        run.result()
        says(page, "#labels", f"{volume_ml(block(7)):.1f} ml")
        shows(page, "003")
        assert listed(page) == ["001", "002", "003", "000"]
        press(page, "a", "000")
        wait_until(lambda: column(study, "verdict")["003"] == "accepted")
    assert stored(study) == {"001": ["accepted"], "003": ["accepted"]}
    assert (study / "index.html").read_text().count('"verdict accepted"') == 2


def test_each_model_of_a_case_has_its_own_mask_and_verdict(bright, tab, tmp_path):
    for seed in range(2):
        save_nifti(block(seed), tmp_path / f"scans/p{seed}.nii.gz")
        save_labels(block(seed).spleen, tmp_path / f"labels/p{seed}.nii.gz")
    (tmp_path / "scans/p2.nii").write_bytes(b"cut")
    models = "--model=bright", "--model=spleen_seg"
    bright(tmp_path / "scans", "-o", out := tmp_path / "out", *models, status=1)
    command("evaluate", out, "--reference", tmp_path / "labels/{case}.nii.gz", status=1)
    with reviewing(out) as (url, _):
        page = tab(f"{url}#case=p0.spleen_seg")
        shows(page, "p0.spleen_seg")
        page.keyboard.press("r")
        says(page, "#models", "spleen_seg: rejected")
        page.locator("#models button", has_text="bright").click()
        shows(page, "p0.bright")
        says(page, "#name", "p0 · bright")
        says(page, "#facts", f"{volume_ml(block(0)):.1f} ml")
        page.screenshot(path=tmp_path / "review.png")
        page.locator("#search").fill("model=bright")
        assert sorted(listed(page)) == ["p0.bright", "p1.bright", "p2.bright"]
    assert stored(out) == {"p0.spleen_seg": ["rejected"]}
    tab((out / "index.html").as_uri()).screenshot(path=tmp_path / "index.png", full_page=True)


def test_labels_that_overlap_are_edited_each_by_itself(segment, tab, tmp_path):
    phantom = marked_scan(AXIAL)
    phantom.voxels[6:9, 7:10, 8:11] = 200
    segment(
        save_nifti(phantom, tmp_path / "a.nii.gz"), "-o", out := tmp_path / "out", "--model=nested"
    )
    expected = np.stack([phantom.voxels > limit for limit in (50, 150, 250)], -1)
    with reviewing(out) as (url, _):
        shows(page := tab(url), "a")
        at = axial_places(page)
        page.fill("#size", "1")
        page.click("[data-tool=brush]")
        page.get_by_role("button", name="centre", exact=True).click()
        drag(page, at(7, 8), at(12, 8))
        expected[7:13, 8, 9, 2] = True
        page.uncheck("[aria-label='Show whole']")
        page.click("[data-tool=eraser]")
        drag(page, at(8, 8))
        expected[8, 8, 9, 1:] = False
        page.get_by_role("button", name="core", exact=True).click()
        page.click("[data-tool=relabel]")
        drag(page, at(11, 8))
        expected[9:13, 8, 9, 1:] = True, False
        save(page)
    assert np.array_equal(voxels_of(out / "a_mask.nii.gz"), expected)


def test_a_label_above_255_and_the_second_channel_of_a_float_scan(segment, tab, tmp_path):
    first = marked_scan(AXIAL).voxels
    second = np.zeros(first.shape)
    second[15:18] = 0.25
    nibabel.save(nibabel.Nifti1Image(np.stack([first, second], -1), AXIAL), tmp_path / "a.nii")
    segment(tmp_path / "a.nii", "-o", out := tmp_path / "out", "--model=difference")
    expected = edit_mask(out / "a_mask.nii.gz", np.s_[3, 20, 9], 300)
    with reviewing(out) as (url, _):
        shows(page := tab(url), "a")
        says(page, "#problems", "it is kept, and the measures")
        at = axial_places(page)
        page.select_option("#channel", label="Channel 2")
        page.fill("#size", "1")
        page.fill("#lowest", "0.1")
        page.click("[data-tool=brush]")
        page.get_by_role("button", name="label 300", exact=True).click()
        drag(page, at(12, 4), at(22, 4))
        says(page, "#unsaved", "+3 voxels")
        save(page)
    expected[15:18, 4, 9] = 300
    assert np.array_equal(voxels_of(out / "a_mask.nii.gz"), expected)


def test_a_colour_picture_is_shown_in_colour_and_takes_a_stroke(segment, tab, tmp_path):
    picture = np.zeros((40, 60, 3), np.uint8)
    picture[5:20, 10:30, 0] = picture[24:36, 40:50, 2] = picture[30, 5, 1] = 255
    Image.fromarray(picture).save(tmp_path / "a.png")
    segment(tmp_path / "a.png", "-o", out := tmp_path / "out", "--model=red")
    with reviewing(out) as (url, _):
        shows(page := tab(url), "a")
        screen, box = pixels(page, "axial"), page.locator("#axial canvas").bounding_box()
        blue, green = (np.argwhere((screen == 255 * np.eye(3)[n]).all(-1)) for n in (2, 1))
        assert len(blue) == pytest.approx(120 * len(green), rel=0.2) and len(green)
        page.fill("#size", "1")
        page.click("[data-tool=brush]")
        drag(page, np.add(np.median(green, 0)[::-1], (box["x"], box["y"])))
        save(page)
    expected = picture[..., :2].any(-1)
    assert np.array_equal(np.squeeze(voxels_of(out / "a_mask.nii.gz")).T, expected)
