"""The codes in a SEG and an RTSTRUCT, and both with very many labels."""

import numpy as np
import pydicom
import pytest

from monai_triton.core.contract import Limits
from monai_triton.formats.outputs.masks import read_mask
from tests.support.cohort import AFFINE
from tests.support.dicom import save_valid, write_series
from tests.support.labels import relabelled, totalsegmentator_codes, totalsegmentator_names

ANATOMY, LESION, TISSUE, LEFT, RIGHT = "91723000", "49755003", "85756007", "7771000", "24028007"
SHAPE = (13, 11, 6)  # a frame does not end on a byte
# The types that are not those of TotalSegmentator's table.
DEPARTURES = {
    "subclavian_artery": "36765005",  # it gives both sides 29700009, the right subclavian artery
    "iliac_artery": "10293006",  # it has the common ones, which is more than the names say
    "iliac_vena": "244411005",
    "lung": "39607008",  # it has none for these
    "vertebrae": "51282000",
    "intervertebral_discs": "360499006",
}


@pytest.fixture
def named(bright_client, tmp_path):
    """Gives a result with these labels, each in a few voxels of one slice."""
    write_series(np.zeros(SHAPE, np.int16) + np.arange(6), AFFINE, tmp_path / "ct")
    result = bright_client.segment(tmp_path / "ct")

    def with_names(names):
        values = np.repeat(np.arange(1, len(names) + 1), 4).astype(np.uint8)
        mask = np.pad(values, (np.prod(SHAPE) - len(values), 0)).reshape(SHAPE, order="F")
        return relabelled(result, mask, names)

    return with_names


def codes_in(holder, type_keyword):
    def first(dataset, keyword):
        return dataset.get(keyword, [pydicom.Dataset()])[0]

    type, region = first(holder, type_keyword), first(holder, "AnatomicRegionSequence")
    found = [
        first(holder, "SegmentedPropertyCategoryCodeSequence"),
        *(type, first(type, "SegmentedPropertyTypeModifierCodeSequence")),
        *(region, first(region, "AnatomicRegionModifierSequence")),
    ]
    assert all(code.CodingSchemeDesignator == "SCT" for code in found if code)
    return tuple(code.get("CodeValue", "") for code in found)


def seg_codes(file):
    segments = pydicom.dcmread(file).SegmentSequence
    return {s.SegmentLabel: codes_in(s, "SegmentedPropertyTypeCodeSequence") for s in segments}


@pytest.mark.parametrize(("task", "count"), [("total", 117), ("total_mr", 50)])
def test_totalsegmentators_labels_get_their_codes(named, tmp_path, task, count):
    names, theirs, expected = totalsegmentator_names(task), totalsegmentator_codes(), {}
    for name in names:
        side = {"left": LEFT, "right": RIGHT}.get(name.rpartition("_")[2], "")
        other = DEPARTURES.get(name.rpartition("_")[0] if side else name)
        category, *rest = (ANATOMY, other, side, "", "") if other else theirs[name]
        # It has "Body structure" where DICOM's CID 7150 has "Anatomical structure".
        expected[name] = (ANATOMY if category == "123037004" else category, *rest)
    seg, structures = save_valid(named(names), tmp_path)
    assert len(expected) == count and seg_codes(seg) == expected
    observations = pydicom.dcmread(structures).RTROIObservationsSequence
    found = [codes_in(each, "RTROIIdentificationCodeSequence") for each in observations]
    assert found == list(expected.values())


def test_only_a_name_that_is_understood_whole_gets_a_code(named, tmp_path):
    expected = {
        "Left kidney": (ANATOMY, "64033007", LEFT, "", ""),
        "gall bladder": (ANATOMY, "28231008", "", "", ""),
        "left atrium": (ANATOMY, "82471001", "", "", ""),
        "left and right lung": (TISSUE, TISSUE, "", "", ""),
        "lung left/right": (ANATOMY, "39607008", "", "", ""),
        "liver cyst": (LESION, "367643001", "", "10200004", ""),
    }
    unknown = ["liver tumor", "liver 腫瘍", "rib_left_13", "vertebrae_L6", "T1", "left", "of", "?"]
    unknown += ["Ventricle", "ventricle_left"]
    expected |= dict.fromkeys(unknown, (TISSUE, TISSUE, "", "", ""))
    assert seg_codes(named(expected).save(tmp_path / "seg.dcm")[0]) == expected


@pytest.mark.parametrize(("labels", "frames"), [(16, 16 * 6), (17, 6 + 16)])
def test_of_many_segments_only_the_first_keeps_its_empty_frames(named, tmp_path, labels, frames):
    result = named([f"part {number}" for number in range(labels)])
    files = save_valid(result, tmp_path)
    assert pydicom.dcmread(files[0]).NumberOfFrames == frames
    for file in files:
        back = read_mask(file, result._scan, result.report["labels"], Limits())
        assert np.array_equal(back.voxels[0], result.mask)
