"""The tools, used with the mouse in a real Chromium, and the files that they lead to."""

import nibabel
import numpy as np
import pytest
from playwright.sync_api import expect
from scipy import ndimage

from benchmarks.parts.review import reviewing
from tests.client.web.review.browsing import PLANES, pixels, says, shows
from tests.client.web.review.landmarks import (
    AXIAL,
    LINES,
    OBLIQUE,
    TURNED,
    axial_places,
    drag,
    landmarks,
    marked_scan,
    save,
    voxels_of,
    with_lines,
)
from tests.support import run, save_nifti, tool
from tests.support.cohort import edit_mask, rows
from tests.support.dicom import itk_volume, on_grid, seg_volume, write_series

pytestmark = pytest.mark.ci
VOXEL_ML = 0.015


def in_each_format(out, phantom):
    """The case's mask on the phantom's voxels, as other programs read each of its files."""
    for name in ("a_mask.nii.gz", "a.seg.nrrd", "a_labels/spleen.nii.gz"):
        yield on_grid(*itk_volume(out / name), phantom)
    if (out / "a_seg.dcm").exists():
        yield seg_volume(out / "a_seg.dcm", phantom)
        like = "--fixed", out / "a_mask.nii.gz", "--output-labelmap", out.parent / "contours.nrrd"
        run(tool("plastimatch"), "convert", "--input", out / "a_rtstruct.dcm", *like)
        yield on_grid(*itk_volume(out.parent / "contours.nrrd"), phantom)


@pytest.mark.parametrize(
    ("affine", "dicom"),
    [(OBLIQUE, False), (TURNED, False), (AXIAL, True)],
    ids=["oblique", "turned", "dicom"],
)
def test_a_stroke_in_each_plane_lands_on_its_voxels_in_every_format(
    bright, tab, tmp_path, affine, dicom
):
    phantom, out = marked_scan(affine), tmp_path / "out"
    formats = ["nifti", "nrrd", "per-label", *["dicom-seg", "rtstruct"] * dicom]
    if dicom:
        write_series(phantom.voxels, affine, scan := tmp_path / "a")
    else:
        scan = save_nifti(phantom, tmp_path / "a.nii.gz")
    bright(scan, "-o", out, *(f"--format={name}" for name in formats))
    models = (out / "a_mask.nii.gz").read_bytes()
    with reviewing(out, 0, "--reader=Anna") as (url, _):
        shows(page := tab(url), "a")
        found = landmarks(page)
        assert {found[start][0] for start, _ in LINES} == set(PLANES)
        page.fill("#size", "1")
        page.click("[data-tool=brush]")
        for line in LINES:
            drag(page, *(found[end][1] for end in line))
        expected = with_lines(phantom.spleen)
        says(page, "#labels", f"{expected.sum() * VOXEL_ML:.1f} ml")
        save(page)
        says(page, "#facts", "edited by Anna")
    masks = list(in_each_format(out, phantom))
    assert [np.array_equal(mask, expected) for mask in masks] == [True] * len(formats)
    assert np.allclose(nibabel.load(out / "a_mask.nii.gz").affine, affine, atol=1e-4)
    assert (rows(out)[0]["voxels"], rows(out)[0]["edited_by"]) == (str(expected.sum()), "Anna")
    assert (out / "model_masks/a_mask.nii.gz").read_bytes() == models


class Desk:
    """The AXIAL scan in a page, and its mask's file."""

    def __init__(self, page, out):
        self.page, self.file = page, out / "a_mask.nii.gz"
        self.at, self.first = axial_places(page), voxels_of(self.file)

    def use(self, name, *voxels, on=None):
        self.page.click(f"[data-tool={name}]")
        if on is not None:  # with no Enter after it
            self.page.locator("#axial input").select_text()
            self.page.keyboard.type(str(on + 1))
        drag(self.page, *(self.at(*voxel) for voxel in voxels))

    def saved(self):
        save(self.page)
        return voxels_of(self.file)


@pytest.fixture
def desk(bright, tab, tmp_path):
    """Beside the box it has a part that touches it at a corner, a far part, and a second label."""
    phantom = marked_scan(AXIAL)
    phantom.voxels[10, 11, 12] = phantom.voxels[20:23, 3:6, 6:9] = 120
    bright(save_nifti(phantom, tmp_path / "a.nii.gz"), "-o", out := tmp_path / "out")
    edit_mask(out / "a_mask.nii.gz", np.s_[3:6, 18:21, 9], 2)
    with reviewing(out) as (url, _):
        shows(page := tab(url), "a")
        says(page, "#problems", "it is kept, and the measures")
        yield Desk(page, out)


def disc(i, j, diameter_mm):
    across, down = np.ogrid[:26, :24]
    return np.hypot((across - i) * 2, (down - j) * 2.5) <= diameter_mm / 2


def test_the_brush_the_eraser_the_outline_and_filling_between(desk):
    page, expected = desk.page, desk.first.copy()
    page.fill("#size", "13.7")  # no voxel's centre lies close to its rim
    desk.use("brush", (16, 10))
    expected[..., 9][disc(16, 10, 13.7)] = 1
    desk.use("eraser", (5, 6))
    expected[..., 9][disc(5, 6, 13.7)] = 0
    assert np.array_equal(desk.saved(), expected)

    page.fill("#lowest", "0")  # of the two landmarks and the body between them, these two fit
    page.fill("#highest", "100")
    desk.use("brush", (13, 16), (21, 16))
    expected[13, 16, 9] = expected[21, 16, 9] = 1
    page.uncheck("#held")
    for k in (1, 4, 6):  # the stroke before these lies elsewhere, and is not joined
        desk.use("outline", (11.5, 1.5), (17.5, 1.5), (17.5, 4.5), (11.5, 4.5), on=k)
    page.click("#between")
    says(page, "#hint", "Filled between slices 2 and 7")
    expected[12:18, 2:5, 1:7] = 1
    assert np.array_equal(desk.saved(), expected)

    page.fill("#size", "60")
    page.locator("#labels input").nth(1).uncheck()
    desk.use("eraser", (8, 14), on=9)  # the hidden label lies under it, and is spared
    expected[..., 9][disc(8, 14, 60) & (expected[..., 9] == 1)] = 0
    assert np.array_equal(desk.saved(), expected) and (expected == 2).sum() == 9


def test_one_click_on_a_part_and_the_ways_back(desk):
    page, first = desk.page, desk.first
    parts = ndimage.label(first == 1, np.ones((3, 3, 3)))[0]
    far, box = parts == parts[21, 4, 8], parts == parts[7, 8, 9]
    assert box[10, 11, 12] and parts.max() == 2
    desk.use("remove", (21, 4), on=8)
    says(page, "#hint", f"Removed {27 * VOXEL_ML:.1f} ml of spleen")
    assert np.array_equal(desk.saved(), first * ~far)
    page.keyboard.press("Control+z")
    desk.use("keep", (21, 4))
    assert np.array_equal(desk.saved(), first * ~box)
    page.keyboard.press("Control+z")
    page.locator("#labels .name").nth(1).click()
    desk.use("relabel", (7, 8), on=9)
    page.keyboard.press("Control+z")
    expect(page.locator("#unsaved")).to_have_text(f"Unsaved: +{126 * VOXEL_ML:.1f} ml")
    page.keyboard.press("Control+y")
    assert np.array_equal(desk.saved(), np.where(box, 2, first))
    page.click("#restore")
    assert np.array_equal(desk.saved(), first == 1)
    out = desk.file.parent
    assert [row["warnings"] for row in rows(out)] == [""]
    earlier = [voxels_of(out / f"set_aside/{n}/a_mask.nii.gz") for n in range(1, 5)]
    assert np.array_equal(earlier, [first, first * ~far, first * ~box, np.where(box, 2, first)])


@pytest.mark.slow
def test_shapes_apart_are_joined_and_a_gap_is_filled_without_strokes(desk):
    page = desk.page
    page.fill("#size", "9")
    desk.use("brush", (13, 19), on=14)
    desk.use("brush", (21, 19), on=18)
    page.click("#between")
    joined = desk.saved()
    assert all(np.array_equal(joined[..., 14 + n], disc(13 + 2 * n, 19, 9)) for n in range(5))
    page.click("#restore")
    page.fill("#size", "200")
    desk.use("eraser", (7, 8), on=9)
    assert not desk.saved()[..., 9].any()
    page.click("#between")
    assert np.array_equal(desk.saved(), desk.first == 1)


def test_zoom_pan_the_window_and_the_overlay(desk):
    page, start = desk.page, LINES[2][0]

    def shown(plane, colour):
        return int((abs(pixels(page, plane) - colour) < 2).all(-1).sum())

    swatch = page.locator("#labels .swatch").first.evaluate("e => e.style.background")
    colour = [int(part) for part in swatch[4:-1].split(",")]
    outlined = shown("axial", colour)
    page.select_option("#style", "fill")
    assert outlined > 100 and not shown("axial", colour)
    page.locator("#opacity").fill("1")
    assert shown("axial", colour) > 5 * outlined
    for plane in PLANES:  # each line runs from side to side
        lines = (pixels(page, plane) == (216, 216, 74)).all(-1)
        assert lines.mean(0).max() > 0.7 and lines.mean(1).max() > 0.7

    page.mouse.move(*desk.at(4, 19))
    expect(page.locator("#pointed")).to_have_text("label 2")
    before = desk.at(*start[:2])
    page.mouse.move(*desk.at(17, 16))
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    says(page, "#axial .caption", "1.3×")  # noqa: RUF001
    drag(page, desk.at(17, 16), desk.at(17, 12))
    page.keyboard.up("Control")
    moved = landmarks(page)[start][1]
    assert moved == pytest.approx(desk.at(12, 12), abs=3) and moved != pytest.approx(before, abs=3)
    page.fill("#size", "1")
    page.click("[data-tool=brush]")
    drag(page, moved)
    assert np.argwhere(desk.saved() != desk.first).tolist() == [list(start)]

    page.mouse.down(button="right")
    page.mouse.move(moved[0] + 200, moved[1] + 50)
    page.mouse.up(button="right")
    assert [page.input_value(f"#{name}") for name in ("width", "level")] == ["800", "140"]
    page.keyboard.press("?")
    expect(page.locator("#help")).to_be_visible()


@pytest.mark.slow
def test_a_stroke_that_leaves_a_zoomed_plane_changes_only_what_is_in_sight(desk):
    page, box = desk.page, desk.page.locator("#axial canvas").bounding_box()
    page.fill("#size", "1")
    page.click("[data-tool=brush]")
    page.mouse.move(*(start := desk.at(13, 16)))
    page.keyboard.down("Control")
    for _ in range(6):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    says(page, "#axial .caption", "3.8")
    page.mouse.down()
    page.keyboard.press("0")  # which would make the stroke leap
    page.mouse.move(box["x"] + box["width"] + 300, start[1])
    page.mouse.up()
    voxel_px = (desk.at(14, 16) - start)[0] * 1.25**6
    last = 13 + round((box["x"] + box["width"] - start[0]) / voxel_px)
    drawn = np.argwhere(desk.saved() != desk.first).tolist()
    assert last < 20 and drawn == [[i, 16, 9] for i in range(13, last + 1)]


@pytest.mark.slow
def test_with_a_tool_in_hand_choosing_a_label_keeps_the_place(desk):
    page, number = desk.page, desk.page.locator("#axial input")
    page.fill("#axial input", "8")
    page.click("[data-tool=relabel]")
    for slice_number in ("8", "10"):
        page.locator("#labels .name").nth(1).click()
        says(page, "#chosen", "label 2")
        expect(number).to_have_value(slice_number)
