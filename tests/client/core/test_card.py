"""The model card, as a client reads it from a config of any age."""

import json

import numpy as np
import pytest

from monai_triton.core.card import PARAMETER, ModelCard
from monai_triton.core.contract import Limits
from monai_triton.core.model_info import ModelInfo
from monai_triton.finding.reading import read_scan
from tests.support.cohort import AFFINE
from tests.support.dicom import write_series

VERSION = {"labels": [], "modes": ["exact"], "weights": {"source": "a.pt", "sha256": None}}
CARD = ModelCard("segmentation", "MR", ("t1", "t2"), (1.0, 1.5, 2.0), True, versions={"1": VERSION})


def card_of(parameters):
    return ModelInfo("model", parameters, {}, {}).card


def test_a_card_is_read_as_it_was_written_but_for_the_limits_that_its_owner_edited():
    assert card_of(CARD.parameters()) == CARD
    assert card_of(CARD.parameters() | {"max_input_voxels": "9"}).limits.max_input_voxels == 9


@pytest.mark.parametrize(
    "text",
    [
        None,
        CARD.dumps()[:-9],
        "[]",
        "null",
        "[" * 100_000,
        '{"format_version": 1, "versions": [1]}',
        '{"format_version": 1, "versions": {"1": {"modes": []}}}',
        json.dumps({"format_version": 2, "versions": {"1": VERSION}}),
    ],
    ids=lambda text: str(text)[:50],
)
def test_an_absent_damaged_or_newer_card_costs_only_its_versions(text):
    parameters = CARD.parameters() | {PARAMETER: text}
    card = card_of({key: value for key, value in parameters.items() if value is not None})
    assert vars(card) == vars(CARD) | {"versions": {}}


def test_a_mistyped_limit_is_an_error_only_in_a_model_of_ours():
    assert card_of({"max_file_bytes": "1 GB"}).task == "other"
    with pytest.raises(ValueError, match="1 GB"):
        card_of(CARD.parameters() | {"max_file_bytes": "1 GB"})


@pytest.mark.parametrize(
    ("reorients", "version", "slices", "refused"),
    [
        (False, VERSION | {"axis_order": None}, 1, True),
        (False, VERSION | {"axis_order": "as-stored"}, 4, False),
        (False, VERSION | {"axis_order": "LAS"}, 4, False),
        # As 0.2.0 and 0.1.0 wrote them.
        (False, VERSION, 4, True),
        (False, VERSION, 1, False),
        (False, None, 4, True),
        (True, None, 4, False),
    ],
)
def test_dicom_needs_a_version_whose_order_is_known(tmp_path, reorients, version, slices, refused):
    model = ModelInfo(
        "model", ModelCard("segmentation", any_axis_order=reorients).parameters(), {}, {}
    )
    write_series(voxels := np.zeros((6, 5, slices), np.int16), AFFINE, tmp_path)
    scan = read_scan(tmp_path, limits=Limits(min_depth=1))
    assert [found["code"] for found in model.warnings(scan, version)] == ["voxel_order"] * refused
    assert not model.warnings(read_scan(voxels, affine=AFFINE), version)
