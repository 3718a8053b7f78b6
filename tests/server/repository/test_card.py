"""The model card: what `add` writes into it, and how the embedded server keeps it true."""

import json
import re
import shutil
import time

import pytest

from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.embedded import shadow
from monai_triton_server.repository import layout, upgrades
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.repository.survey import survey
from tests.server.backend.test_contract import infer
from tests.support import plain_triton, snapshot
from tests.support.bundles import add_quick, as_format_1, bright_bundle, checkout_models, cut


@pytest.fixture(scope="module")
def two_versions(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("card") / "models"
    for other in (False, True):
        add_quick(quick, folder, other=other)
    return folder


@pytest.fixture
def models(two_versions, tmp_path):
    return shutil.copytree(two_versions, tmp_path / "models")


def stored(model):
    text = layout.parameters(layout.read_config(model)).get("model_card")
    return text and json.loads(text)


def served(model):
    """The card that the embedded server gives Triton."""
    folder = model.parents[1] / "shadow"
    shadow.link(survey(model.parent)[model.name], folder, None)
    return stored(folder / model.name)


def edit(model, pattern, replacement):
    file = model / "config.pbtxt"
    text, count = re.subn(pattern, replacement, file.read_text())
    assert count == 1
    file.write_text(text)


def test_each_version_has_its_labels_modes_and_weights(models):
    card = stored(models / "a")
    assert (card["task"], card["channels"], card["any_axis_order"]) == (
        "segmentation",
        ["image"],
        True,
    )
    sources = {number: entry["weights"]["source"] for number, entry in card["versions"].items()}
    assert sources == {"1": "quick", "2": "quick with other.pt"}
    assert card["versions"]["2"]["modes"] == [
        "exact",
        "focused",
    ]  # its norm looks at the whole window
    assert [label["name"] for label in card["versions"]["2"]["labels"]] == ["organ 1", "organ 2"]
    assert served(models / "a") == card and not stored(models / "a_network")


@pytest.mark.parametrize(
    "harm", [lambda m: shutil.rmtree(m / "a/1"), lambda m: cut(m / "a_network/1/model.pt")]
)
def test_a_removed_or_damaged_version_leaves_the_card(quick, models, harm):
    harm(models)
    assert list(served(models / "a")["versions"]) == ["2"]
    assert "up to date" in add_quick(quick, models, other=True)
    assert list(stored(models / "a")["versions"]) == ["2"]


def test_a_number_that_is_used_again_tells_of_its_new_weights(quick, models):
    for version in list(models.glob("*/[12]")):
        shutil.rmtree(version)
    add_quick(quick, models, other=True)
    ((number, entry),) = stored(models / "a")["versions"].items()
    assert (number, entry["weights"]["source"]) == ("1", "quick with other.pt")


def test_the_card_follows_the_owners_limits_and_is_left_out_beside_a_mistyped_one(quick, models):
    edit(models / "a", '"600000000"', '"123"')
    assert served(models / "a")["limits"]["max_input_voxels"] == 123
    add_quick(quick, models, other=True)
    assert stored(models / "a")["limits"]["max_input_voxels"] == 123
    edit(models / "a", '"123"', '"many"')
    assert not served(models / "a")


def test_a_repository_of_the_first_release_gains_a_card_unless_it_is_read_only(
    quick, models, monkeypatch, tmp_path
):
    card = stored(models / "a")
    edit(models / "a", r'parameters {\n  key: "model_card"\n.*\n.*\n.*\n}\n', "")
    for version in ("a/1", "a/2"):
        as_format_1(models / version)
    before = snapshot(models)
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *_: False)  # the tests may run as root
        assert "up to date" in add_quick(quick, models, other=True)
    assert snapshot(models) == before
    exact_only = {"modes": ["exact"], "probabilities": False}
    versions = {number: entry | exact_only for number, entry in card["versions"].items()}
    assert served(models / "a") == card | {"versions": versions}
    upgrades.add_missing_cards(packed := shutil.copytree(models, tmp_path / "packed"), print)
    assert stored(packed / "a") == card
    assert "up to date" in add_quick(quick, models, other=True)
    assert stored(models / "a") == card


def test_a_config_that_its_owner_has_linked_stays_a_link(quick, tmp_path):
    add(str(quick), tmp_path / "models", AddOptions(check=False), print)
    config = tmp_path / "models/quick/config.pbtxt"
    config.symlink_to(config.rename(tmp_path / "kept.pbtxt"))
    add(str(quick), tmp_path / "models", AddOptions(weights=quick / "other.pt", check=False), print)
    assert config.is_symlink() and (config.parent / "2").is_dir()


def test_with_fixed_windows_no_version_promises_a_fast_mode(tmp_path):
    def modes(**serving):
        options = AddOptions("a", runtime="onnx", check=False, serving=ServingOptions(**serving))
        add(str(tmp_path / "b"), tmp_path / "models", options, print)
        return stored(tmp_path / "models/a")["versions"]["1"]["modes"]

    bright_bundle(tmp_path / "b")
    assert modes() == ["exact", "fast", "focused"] and modes(tensorrt=True) == ["exact", "focused"]


def test_a_checkout_is_served_with_the_weights_that_it_was_given(demo_repository, tmp_path):
    models = checkout_models(tmp_path / "models")
    shutil.copy(demo_repository / "segmentation_3d/1/model.pt", models / "segmentation_3d/1")
    by_hand = served(models / "spleen_seg")["versions"]["1"]
    assert (by_hand["modes"], by_hand["weights"]["sha256"]) == (["exact", "focused"], None)
    shutil.copy(demo_repository / "spleen_seg/1/export.json", models / "spleen_seg/1")
    assert served(models / "spleen_seg") == stored(demo_repository / "spleen_seg")


@pytest.mark.slow
def test_a_polling_triton_takes_up_the_new_card_without_failing_a_request(quick, flank, tmp_path):
    add_quick(quick, models := tmp_path / "models", serving=ServingOptions(instances=2))
    edit(models / "a", "EXECUTION_ENV_PATH", "no archive")
    polling = ("--model-control-mode=poll", "--repository-poll-secs=1")
    with (
        plain_triton(models, tmp_path, *polling) as (url, _),
        Client(url, model="a", timeout=20) as pinned,
    ):
        add_quick(quick, models, other=True)
        answered, deadline = [], time.monotonic() + 300
        while answered.count(2) < 20 and time.monotonic() < deadline:
            answered.append(infer(url, flank.voxels[:32, :32, :32], model="a")[1]["model_version"])
            # Version 1 is loaded anew, and its old process must leave the new one's metrics alone.
            pinned.segment(flank.voxels[:32, :32, :32], affine=flank.affine, version=1)
            time.sleep(0.1)
        with Client(url) as client:
            card = client.models()[0]["card"]
    assert set(answered) == {1, 2} and card == stored(models / "a")
