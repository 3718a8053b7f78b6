"""Chains in a repository: what is refused, what is stored once, and what `remove` takes."""

import json
import shutil

import pytest

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.listing.inventory import inventory
from monai_triton_server.removing.removal import remove
from monai_triton_server.removing.restoring import restore
from monai_triton_server.repository.survey import survey
from tests.support import save_nifti, snapshot
from tests.support.thresholds import added, body, written

ROUGH = {"organ": 50, "spot": 200}
CROP = "crop: {model: rough, labels: [organ], margin_mm: 10}"


@pytest.fixture(scope="module")
def chained(tmp_path_factory):
    models = tmp_path_factory.mktemp("chained") / "models"
    added(models, "rough", ROUGH)
    added(models, "spots", {"spot": 200}, CROP)
    return models


@pytest.fixture
def models(chained, tmp_path):
    return shutil.copytree(chained, tmp_path / "models")


def weights_of(models, name):
    return [row.weights.sha256 for row in inventory(models) if row.model == name]


@pytest.mark.parametrize(
    ("name", "crop", "message"),
    [
        (
            "new",
            "{model: rough, labels: [orgn]}",
            "rough cannot be a stage: .* no label 'orgn'; did",
        ),
        ("new", "{model: total, labels: [liver]}", "the stage total is missing: .* rough, spots$"),
        ("new", "{model: rough_network, labels: [1]}", "the stage rough_network is missing"),
        ("new", "{model: rough, version: 2, labels: 1}", "version 2 of rough .* no such version"),
        ("new", "{model: new, labels: [spot]}", "new cannot be its own stage: that is a cycle"),
        ("rough", "{model: spots, labels: [spot]}", "a cycle, since spots runs rough$"),
        ("new", "{model: rough}", "line 8: crop needs a served model and some of its labels"),
        ("new", "{model: rough, labels: []}", "line 8: crop needs"),
        ("new", "{model: rough, labels: 1, margin: 5}", "line 8: .* did you mean margin_mm"),
        ("new", "{model: rough, labels: 1, margin_mm: -1}", "line 8: margin_mm takes one number"),
        ("new", "{model: rough, labels: 1, margin_mm: .nan}", "line 8: margin_mm takes one number"),
    ],
)
def test_a_bad_chain_is_refused_by_name(models, name, crop, message):
    before = snapshot(models)
    with pytest.raises(MonaiTritonError, match=message):
        added(models, name, {"spot": 200}, f"crop: {crop}")
    assert snapshot(models) == before


def test_a_chain_keeps_its_stages_version_until_it_is_added_again(models):
    added(models, "rough", {"organ": 60, "spot": 200})
    assert survey(models)["spots"].good[1].chain[1].network_version == 1
    assert "version 2 was added" in added(models, "spots", {"spot": 200}, CROP)
    assert len(set(weights_of(models, "spots"))) == 2  # although its own weights are the same
    assert "version 2 is up to date" in added(models, "spots", {"spot": 200}, CROP)
    rows = [row for row in inventory(models) if row.model == "spots"]
    assert [row.stage_networks for row in rows] == [["rough_network/1"], ["rough_network/2"]]


def test_a_chain_runs_the_model_and_version_that_it_names_although_others_have_those_weights(
    models,
):
    source = models.with_name("sources")
    file = written(source, "same", ROUGH)

    def add_as(name):
        add(str(file), models, AddOptions(name, check=False), print)

    def stages(name, crop):
        added(models, name, {"spot": 200}, f"crop: {{labels: organ, {crop}}}")
        return [row.stage_networks for row in inventory(models) if row.model == name]

    for name in ("one", "two"):
        add_as(name)
    assert stages("new", "model: two") == [["two_network/1"]]
    # So that the same weights get a second version.
    (models / "two_network/1/model.pt").rename(kept := source / "kept")
    add_as("two")
    kept.rename(models / "two_network/1/model.pt")
    assert stages("pinned", "model: two, version: 1") == [["two_network/1"]]
    assert stages("new", "model: two") == [["two_network/1"], ["two_network/2"]]


def test_a_stage_whose_network_is_gone_is_refused_until_it_is_added_again(models):
    shutil.rmtree(models / "rough_network")
    with pytest.raises(MonaiTritonError, match="as rough_network/1 is missing; add it again"):
        added(models, "spots", {"spot": 200}, CROP)
    shutil.rmtree(models / "rough")
    assert "version 2 was added" in added(models, "rough", {"organ": 60})  # spots/1 calls version 1
    assert "version 2 was added" in added(models, "spots", {"spot": 200}, CROP)
    assert survey(models)["spots"].versions == (2,)


def test_a_stages_network_goes_with_the_last_model_that_runs_it(models):
    said, before = [], snapshot(models)
    first = remove(models, "rough", None, said.append)
    assert f"Kept {models}/rough_network/1: spots/1 calls it." in said
    assert survey(models)["spots"].versions == (1,)
    with pytest.raises(MonaiTritonError, match="rough_network is needed: spots/1 calls it"):
        remove(models, "rough_network", None, print)
    second = remove(models, "spots", None, print)
    assert not survey(models, every_folder=True)
    for backup in (second, first):
        restore(backup, models, print)
    assert before.items() <= snapshot(models).items()
    remove(models, "spots", None, print)
    assert survey(models).keys() == {"rough", "rough_network"}


def test_a_removed_model_can_be_added_again_beside_the_chain_that_kept_its_network(models):
    remove(models, "rough", None, print)
    assert "rough version 2 was added" in added(models, "rough", ROUGH)
    assert not any(model.complaints for model in survey(models).values())


def test_damage_to_a_stage_is_damage_to_the_chain(models):
    shutil.copy(models / "spots_network/1/model.pt", models / "rough_network/1/model.pt")
    assert "rough_network/1/model.pt is not the network" in survey(models)["spots"].problem
    record = models / "spots/1/export.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"stages": []}))
    assert "export.json is not of this pipeline.json" in survey(models)["spots"].problem


@pytest.mark.slow
def test_the_proof_cuts_the_given_scan_and_counts_only_with_its_stages(models, tmp_path):
    given = {"check": True, "check_scan": (save_nifti(body(), tmp_path / "scan.nii"),)}
    assert "the stage rough is not proved" in added(models, "wide", {"soft": 0}, CROP, **given)
    proof = survey(models)["wide"].good[1].proof
    assert proof.dice == 1 and not proof.is_conclusive
    added(models, "rough", ROUGH, **given)
    assert "rough was proved by itself" in added(models, "inner", {"soft": 0}, CROP, **given)
    assert survey(models)["inner"].good[1].proof.is_conclusive
    given["check_scan"] = (save_nifti(body(organ=False), tmp_path / "none.nii"),)
    with pytest.raises(MonaiTritonError, match=r"rough finds no organ in .*none.nii"):
        added(models, "inner", {"soft": 0}, CROP, **given)
