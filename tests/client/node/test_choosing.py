"""A series that was never a volume is passed over, and a volume that is broken is not."""

import math

import pytest
from pydicom import uid
from pynetdicom.association import Association

from monai_triton.core.card import ModelCard
from monai_triton.finding.selection import parse_rules
from monai_triton.node.choosing import PassedOver, choose
from tests.client.node.conftest import reaches, send
from tests.support.cohort import block

HERE = {"ImagePositionPatient": [-40, -30, 5]}


def turning(degrees):
    def change(image, k):
        angle = math.radians(degrees * k)
        row = round(math.cos(angle), 6), round(math.sin(angle), 6)
        image.ImageOrientationPatient = [*row, 0, 0, 0, -1]

    return change


def setting(keyword, value_of):
    return lambda image, k: setattr(image, keyword, value_of(k))


def chosen(files, *rules):
    folder = files[0].parent
    for file in files:
        file.rename(file.with_suffix(".dcm"))
    return choose(folder, [], parse_rules(rules), ModelCard())


NO_VOLUMES = {
    "bolus tracking": HERE,
    "in two rows": {"change": setting("ImagePositionPatient", lambda k: [1, 2, 5 * (k % 2)])},
    "rotating": {**HERE, "change": turning(15)},
    "radial": {"change": turning(2)},
    "a slab MIP": {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "CSA MIP THIN"]},
    "screen saves": {"SOPClassUID": uid.SecondaryCaptureImageStorage, "PixelSpacing": None},
    "one graph": {"keep": [0], "PixelSpacing": None},
}
BROKEN = {
    "a gap": {"keep": [0, 1, 2, 4, 5, 6]},
    "no spacing": {"PixelSpacing": None},
    "erased positions": {"ImagePositionPatient": [0, 0, 0]},
    "copied positions": {**HERE, "change": setting("SliceLocation", lambda k: 5 * k)},
    "straying orientations": {"change": turning(0.6)},
    "the wrong plane": {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
}


@pytest.mark.parametrize("name", NO_VOLUMES)
def test_what_is_no_volume_is_passed_over(series, name):
    with pytest.raises(PassedOver, match="it is no volume, but"):
        chosen(series(block(slices=9), **NO_VOLUMES[name]))


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_volume_is_not(series, name):
    assert all(found.error for found in chosen(series(block(slices=9), **BROKEN[name])))


def test_the_node_passes_it_over_unless_it_may_be_the_start_of_a_volume(node, series):
    whole, cut, short = (
        series(block(slices=8), **HERE, **more) for more in ({}, {}, {"ImagesInAcquisition": 80})
    )
    send(node, [*whole, *short])
    send(node, cut, end=Association.abort)
    assert reaches(node, whole, "passed_over")["cause"].endswith("8 images at one position")
    for files in (cut, short):
        reaches(node, files, "held", code="interrupted")


def test_the_node_takes_or_not_and_dates(series):
    files = series(block(slices=9))
    assert chosen(files, "number=7 or not description=lung", "date>=2024")
    with pytest.raises(PassedOver, match="not chosen"):
        choose(files[0].parent, [], parse_rules(["date<2024"]), ModelCard())
