"""The model card, as a client reads it from a config of any age."""

import json

import pytest

from monai_triton.core.card import PARAMETER, Card
from monai_triton.core.model_info import ModelInfo

VERSION = {"labels": [], "modes": ["exact"], "weights": {"source": "a.pt", "sha256": None}}
CARD = Card("segmentation", "MR", ("t1", "t2"), (1.0, 1.5, 2.0), True, versions={"1": VERSION})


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
