"""Editing masks of other kinds than one label on one grey volume, in a real Chromium."""

import nibabel
import numpy as np
import pytest
from PIL import Image

from benchmarks.parts.review import reviewing
from tests.client.test_other_models import url  # noqa: F401
from tests.client.web.review.browsing import pixels, says, shows
from tests.client.web.review.landmarks import (
    AXIAL,
    axial_places,
    drag,
    marked_scan,
    save,
    voxels_of,
)
from tests.support import save_nifti
from tests.support.cohort import command, edit_mask

pytestmark = pytest.mark.slow


@pytest.fixture
def segment(url, tmp_path):  # noqa: F811
    def results_of(scan, model):
        command("segment", scan, "-o", tmp_path / "out", "--url", url, "--model", model)
        return tmp_path / "out"

    return results_of


def test_labels_that_overlap_are_edited_each_by_itself(segment, tab, tmp_path):
    phantom = marked_scan(AXIAL)
    phantom.voxels[6:9, 7:10, 8:11] = 200
    out = segment(save_nifti(phantom, tmp_path / "a.nii.gz"), "nested")
    expected = np.stack([phantom.voxels > limit for limit in (50, 150, 250)], -1)
    with reviewing(out) as (address, _):
        shows(page := tab(address), "a")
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
    out = segment(tmp_path / "a.nii", "difference")
    expected = edit_mask(out / "a_mask.nii.gz", np.s_[3, 20, 9], 300)
    with reviewing(out) as (address, _):
        shows(page := tab(address), "a")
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
    out = segment(tmp_path / "a.png", "red")
    with reviewing(out) as (address, _):
        shows(page := tab(address), "a")
        screen, box = pixels(page, "axial"), page.locator("#axial canvas").bounding_box()
        blue, green = (np.argwhere((screen == 255 * np.eye(3)[n]).all(-1)) for n in (2, 1))
        assert len(blue) == pytest.approx(120 * len(green), rel=0.2) and len(green)
        page.fill("#size", "1")
        page.click("[data-tool=brush]")
        drag(page, np.add(np.median(green, 0)[::-1], (box["x"], box["y"])))
        save(page)
    expected = picture[..., :2].any(-1)
    assert np.array_equal(np.squeeze(voxels_of(out / "a_mask.nii.gz")).T, expected)
