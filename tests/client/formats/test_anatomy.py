"""The codes in a SEG and an RTSTRUCT, and both with very many labels."""

import re
from collections import defaultdict
from dataclasses import astuple

import numpy as np
import pydicom
import pytest
from pydicom.sr._concepts_dict import concepts

from monai_triton.core.contract import Limits
from monai_triton.formats.dicom.writing.anatomy import anatomy_of
from monai_triton.formats.outputs.masks import read_mask
from tests.support.cohort import AFFINE
from tests.support.dicom import save_valid, write_series
from tests.support.labels import (
    relabelled,
    totalsegmentator_codes,
    totalsegmentator_names,
    totalsegmentator_tasks,
)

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
# Names that leave a doubt, and those for which no code could be verified.
UNCODED = {
    *("annulus", "annulus_proper", "bridge", "coronary_cusp", "crown", "lung_airways_wall"),
    *("lung_pleural", "non_coronary_cusp", "ventricle", "ventricle_trigone"),
    *("pul_bifurcation", "pul_sinotubular_junction", "pul_start"),
    *("inferior_alveolar_canal", "lingual_canal", "mandibular_incisive_canal"),
    *("external_oblique", "internal_oblique", "psoas_major", "quadratus_lumborum"),
    *("rectus_abdominis", "transversospinalis"),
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
    # The two lumens of a dissection have only DICOM's own codes.
    assert all(c.CodingSchemeDesignator == "SCT" or "Lumen" in c.CodeMeaning for c in found if c)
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


def every_label():
    return list(
        dict.fromkeys(n for task in totalsegmentator_tasks().values() for n in task.values())
    )


@pytest.mark.slow
def test_every_task_is_coded_as_far_as_a_right_code_is_known(named, tmp_path):
    theirs, found = totalsegmentator_codes(), {}
    names = [name for name in every_label() if name not in totalsegmentator_names("total")]
    for start in range(0, len(names), 200):
        found |= seg_codes(save_valid(named(names[start : start + 200]), tmp_path)[0])
    uncoded = {name for name, codes in found.items() if codes[1] == TISSUE}
    assert {re.sub("(left|right)_|_(left|right)$|_fdi.*", "", name) for name in uncoded} == UNCODED
    compared = found.keys() & theirs.keys() - uncoded
    differing = {name for name in compared if found[name][1:] != theirs[name][1:]}
    assert len(compared) > 30 and differing == {
        "lung_covid_infiltrate",
        "phalanges_feet",
        "phalanges_hand",
    }
    assert all(found[name][1] == theirs[name][1] for name in differing)


def test_no_two_labels_of_a_task_share_their_codes_and_each_has_its_own_side():
    for task in totalsegmentator_tasks().values():
        coded = {name: anatomy for name in task.values() if (anatomy := anatomy_of(name))}
        assert len(set(coded.values())) == len(coded)
        for name, anatomy in coded.items():
            meant = " ".join(c.meaning for c in (anatomy.type, anatomy.side, anatomy.region) if c)
            assert re.findall("left|right", meant.lower()) == re.findall("left|right", name), name


def has_check_digit(value):
    """By Verhoeff's scheme, which SNOMED CT uses: products in the symmetries of a pentagon."""
    total = 0
    for place, digit in enumerate(map(int, reversed(value))):
        for _ in range(place % 8):
            digit = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)[digit]
        turn = (total + digit if total < 5 else total - digit) % 5
        total = turn + 5 * ((total < 5) != (digit < 5))
    return total == 0


def test_each_code_has_its_check_digit_and_means_what_pydicom_says():
    theirs = defaultdict(str)
    for value, (meaning, _) in (pair for each in concepts["SCT"].values() for pair in each.items()):
        theirs[value] += f" {meaning.lower()}"
    used = [astuple(anatomy) for name in every_label() if (anatomy := anatomy_of(name))]
    ours = {code[0]: code[2] for codes in used for code in codes if code and code[1] == "SCT"}
    assert [value for value in ours if not has_check_digit(value)] == []
    assert not has_check_digit("26671002") and len(ours.keys() & theirs.keys()) > 150
    new = {
        w
        for v in ours.keys() & theirs.keys()
        for w in ours[v].lower().split()
        if w not in theirs[v]
    }
    assert new <= {"heart", "of"}


def test_only_a_name_that_is_understood_whole_gets_a_code(named, tmp_path):
    expected = {
        "Left kidney": (ANATOMY, "64033007", LEFT, "", ""),
        "gall bladder": (ANATOMY, "28231008", "", "", ""),
        "left atrium": (ANATOMY, "82471001", "", "", ""),
        "left and right lung": (TISSUE, TISSUE, "", "", ""),
        "lung left/right": (ANATOMY, "39607008", "", "", ""),
        "liver cyst": (LESION, "367643001", "", "10200004", ""),
        "Left kidney tumour": (LESION, "108369006", "", "64033007", LEFT),
        "lower_left_lateral_incisor_fdi32": (ANATOMY, "423331005", "", "", ""),
        "upper_right_canine_pulp_fdi113": (ANATOMY, "26671000", "", "860767006", ""),
    }
    unknown = ["liver+tumor", "liver 腫瘍", "rib_left_13", "vertebrae_L6", "T1", "left", "of", "?"]
    unknown += ["Ventricle", "ventricle_left", "kidney_tumor_cyst", "tumor", "crown"]
    unknown += ["upper_right_canine_fdi53", "upper_right_canine_fdi23", "liver_segment_9"]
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
