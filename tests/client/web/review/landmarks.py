"""A scan with single voxels of known greys, which a test finds on the screen as a user would.

So what a test aims at owes nothing to the viewer's own geometry.
"""

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

from monai_triton_server.demo.phantom import Phantom
from tests.client.web.review.browsing import PLANES, pixels

SHAPE, CENTRE = (26, 24, 22), (7, 8, 9)
# Two ends of a line in each of the three slices through CENTRE, where the page opens.
LINES = [((7, 13, 15), (7, 19, 15)), ((15, 8, 13), (15, 8, 18)), ((13, 16, 9), (21, 16, 9))]
VALUES = dict(zip((end for line in LINES for end in line), range(-40, 50, 16), strict=True))


def affine_of(steps, spacing_mm=(2, 2.5, 3)):
    return nibabel.affines.from_matvec(np.asarray(steps) * spacing_mm, (30, -20, 10))


AXIAL = affine_of(np.diag([-1, -1, 1]))
OBLIQUE = affine_of(Rotation.from_euler("xyz", (20, -15, 25), degrees=True).as_matrix())
TURNED = affine_of([[0, 0, -1], [1, 0, 0], [0, -1, 0]])


def marked_scan(affine):
    """Air, a body, the landmarks, and a bright box around CENTRE for the model `bright`."""
    voxels = np.full(SHAPE, -1000, np.int16)
    voxels[1:-1, 1:-1, 1:-1] = -100
    voxels[tuple(slice(at - 2, at + 3) for at in CENTRE)] = 120
    for voxel, value in VALUES.items():
        voxels[voxel] = value
    return Phantom(voxels, voxels > 50, affine)


def with_lines(mask):
    drawn = mask.copy()
    for start, end in LINES:
        drawn[tuple(slice(a, b + 1) for a, b in zip(start, end, strict=True))] = True
    return drawn


def find(pictures):
    """By landmark, its plane and its place on the page. `pictures` has each plane's pixels and corner."""
    found = {}
    for voxel, value in VALUES.items():
        grey = (value + 160) * 255 / 400  # in the soft tissue window
        spots = {p: np.argwhere((abs(rgb - grey) < 1).all(-1)) for p, (rgb, _) in pictures.items()}
        (plane,) = [plane for plane, at in spots.items() if len(at) > 20]
        found[voxel] = plane, np.median(spots[plane], 0)[::-1] + pictures[plane][1]
    return found


def landmarks(page):
    boxes = {plane: page.locator(f"#{plane} canvas").bounding_box() for plane in PLANES}
    return find({p: (pixels(page, p), (box["x"], box["y"])) for p, box in boxes.items()})


def axial_places(page):
    """For the AXIAL scan, a function that gives the place of any voxel of a slice, by two landmarks."""
    found = landmarks(page)
    start, end = (found[voxel][1] for voxel in LINES[2])
    per_mm = (end - start)[0] / 16
    return lambda i, j: start + per_mm * np.array([(i - 13) * 2, (j - 16) * 2.5])


def drag(page, *places):
    page.mouse.move(*places[0])
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*place)
    page.mouse.up()


def save(page):
    page.wait_for_selector("[data-strokes=kept]")
    page.keyboard.press("Control+s")
    page.wait_for_selector("#hint:text('Saved.')")


def voxels_of(file):
    return np.asarray(nibabel.load(file).dataobj)
