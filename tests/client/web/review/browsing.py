"""A study of 12 cases whose faults are known, and the page as a user works it."""

import io
import json

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.support import save_nifti
from tests.support.cohort import block
from tests.support.study import save_labels, write_manifest

expect.set_options(timeout=30_000)

# c05 fails. c12 has Dice 0 and c07 about 0.5, and the scan's edge cuts both, as it does c03.
# c09 has no reference and a sixth of the usual volume. The others have Dice 0.9, 0.909 or 0.917.
WORST_FIRST = ["c05", "c12", "c09", "c07", "c03", "c06", "c01", "c04", "c10", "c02", "c08", "c11"]
SITES = ["Basel", "Bern", "Basel Land"]
AGES = [4, 40, 45, 49, 54, 14, 4.0, 60, 61, 62, 63, 64]
PLANES = ("axial", "coronal", "sagittal")


def write_twelve(top):
    """Gives the manifest."""
    lines = [("case", "image", "reference", "site", "age")]
    for number in range(1, 13):
        name, phantom = f"c{number:02}", block(5 + number % 3)
        phantom.voxels[phantom.spleen] += number
        reference = np.roll(phantom.spleen, {7: 5}.get(number, 1), 0)
        if number in (3, 7, 12):
            phantom.voxels[5, 6, :] = 100
        if number == 12:
            reference = np.roll(phantom.spleen, 8, 1)
        if number == 9:
            phantom.voxels[6:-2, 2:-2] = -60
        save_nifti(phantom, top / f"scans/{name}.nii.gz")
        save_labels(reference, top / f"labels/{name}.nii.gz")
        label = "" if number == 9 else f"labels/{name}.nii.gz"
        lines.append((name, f"scans/{name}.nii.gz", label, SITES[number % 3], AGES[number - 1]))
    (top / "scans/c05.nii.gz").write_bytes(b"cut")
    return write_manifest(top / "cases.csv", *lines)


def shows(page, case):
    """Waits until the case is drawn, and takes a verdict."""
    expect(page.locator("body")).to_have_attribute("data-shown", case)


def press(page, key, then):
    page.keyboard.press(key)
    shows(page, then)


def pause(page):
    """Longer than the page takes two keys for one movement."""
    page.wait_for_timeout(700)


def says(page, where, text):
    expect(page.locator(where)).to_contain_text(text)


def as_pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)), int)[..., :3]


def pixels(page, plane):
    """A plane as it is on the screen."""
    return as_pixels(page.locator(f"#{plane} canvas").screenshot())


def listed(page):
    return page.locator("#cases li").evaluate_all("rows => rows.map(row => row.dataset.case)")


def row(page, case):
    return page.locator(f"#cases li[data-case='{case}']")


def stored(results, key="verdict"):
    """By case, every verdict or note that its file has."""
    files = (results / "verdicts").glob("*.json")
    histories = {file.stem: json.loads(file.read_text())["history"] for file in files}
    said = {case: [e[key] for e in history if key in e] for case, history in histories.items()}
    return {case: own for case, own in said.items() if own}
