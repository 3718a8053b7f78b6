"""The viewers' menu."""

from monai_triton.core import card
from monai_triton.web.gateway.offers import Offers


def test_a_model_without_a_card_is_not_offered_and_the_log_says_what_to_do(client, monkeypatch):
    lines = []
    offers = Offers(client, ["bright"], lines.append)
    assert [offer.names for offer in offers.all()] == [["spleen"]] and not lines
    monkeypatch.setattr(card, "PARAMETER", "a_parameter_that_no_config_has")
    assert offers.all() == offers.all() == []
    (line,) = lines
    assert line.startswith("bright is not offered") and "`monai-triton-server pack`" in line
