"""A release's repository is served, listed, added to and removed from."""

import gzip
import json

import nibabel
import numpy as np
import pytest
import requests

from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from tests.client.web.viewers import gateway, plugin
from tests.support import dice, run, save_nifti, serving, snapshot
from tests.support.cohort import block
from tests.support.thresholds import AFFINE, added, body

MODELS = {"0.1.0": ["bundle"], "0.2.0": ["bundle", "folds", "nnunet", "total_mr"]}


def assert_same(mask, file):
    """But for ties, which another CPU may round otherwise."""
    then = np.asarray(nibabel.load(file).dataobj)
    assert len(np.unique(then)) > 2 and dice(mask, then) > 0.999 and np.mean(mask != then) < 1e-3


@pytest.mark.ci
def test_each_model_gives_the_mask_that_it_gave(stored, served, release):
    with Client(served.grpc_url) as client:
        for model in MODELS[release]:
            mask = client.segment(stored / "scan.nii.gz", model=model).mask
            assert_same(mask, stored / f"masks/{model}.nii.gz")
        together = client.segment_several(stored / "scan.nii.gz", ["bright", *MODELS[release]])
        for model in MODELS[release]:
            assert_same(together[model].mask, stored / f"masks/{model}.nii.gz")
    reply = requests.post(
        f"{served.http_url}/v2/models/bundle_file/infer",
        (stored / "scan.nii.gz").read_bytes(),
        headers={"Inference-Header-Content-Length": "0"},
    )
    file = gzip.decompress(reply.content[int(reply.headers["Inference-Header-Content-Length"]) :])
    mask = np.asarray(nibabel.Nifti1Image.from_bytes(file).dataobj)
    assert_same(mask, stored / "masks/bundle.nii.gz")


@pytest.mark.slow
def test_a_model_of_the_release_can_be_a_stage(stored):
    before = snapshot(stored / "models")
    added(
        stored / "models", "spots", {"spot": 200}, "crop: {model: bright, labels: 1, margin_mm: 0}"
    )
    assert before.items() < snapshot(stored / "models").items()
    with serving(stored / "models") as server, Client(server.grpc_url, model="spots") as client:
        assert np.array_equal(
            client.segment(body().voxels, affine=AFFINE).mask, body().voxels > 200
        )


def test_list_finds_every_model_whole_with_its_proof(stored, release):
    said = run("monai-triton-server", "list", "--json", "--repository", stored / "models").stdout
    rows = {row["model"]: row for row in map(json.loads, said.splitlines())}
    assert rows.keys() >= {"bright", *MODELS[release]}
    assert not [row for row in rows.values() if row["damage"]]
    assert rows["bundle"]["weights"]["source"] == "bundle"
    assert release == "0.1.0" or rows["bundle"]["proof"]["proved"] == "mask"


def test_the_same_source_is_up_to_date_and_a_removed_number_stays_unused(stored, release):
    models, sources, said = stored / "models", stored / "sources", []
    again = {"bundle": sources / "bundle"}
    if release != "0.1.0":
        again |= {"folds": sources / "folds.yaml", "nnunet": next(sources.glob("Dataset001*/*"))}
    before = {name: snapshot(models / name / "1") for name in again}
    for name, source in again.items():
        add(str(source), models, AddOptions(name, check=False), said.append)
        assert "version 1 is up to date" in said[-1]
    other = AddOptions(weights=sources / "fold1.pt", check=False)
    add(str(sources / "bundle"), models, other, said.append)
    assert f"version {2 if release == '0.1.0' else 3} was added" in said[-1]
    after = {name: snapshot(models / name / "1") for name in again}
    assert all(before[name].items() <= after[name].items() for name in again)
    assert {file for name in again for file in after[name].keys() - before[name]} <= {"about.json"}
    run("monai-triton-server", "remove", "bundle", "--repository", models)
    assert not list(models.glob("bundle*"))


@pytest.mark.ci
@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_model_without_a_card_gets_one_and_the_gateway_offers_it(served, tmp_path):
    scan = save_nifti(block(), tmp_path / "scan.nii.gz")
    with Client(served.grpc_url) as client:
        (card,) = (model["card"] for model in client.models() if model["name"] == "bright")
        fast = client.segment(scan, model="bright", mode="fast")  # which that card does not promise
    assert fast.report["mode"] == "fast" and np.array_equal(fast.mask, block().spleen)
    assert card["versions"]["1"]["labels"] == [{"value": 1, "name": "spleen", "channel": 0}]
    with gateway(served.grpc_url, tmp_path / "gateway", "--model=bright") as url:
        slicer = plugin().MONAILabelClient(url, str(tmp_path))
        assert slicer.info()["models"]["bright"]["labels"] == {"spleen": 1}
        mask, _ = slicer.infer("bright", "", {"result_extension": ".nii"}, file=str(scan))
    assert np.array_equal(nibabel.load(mask).dataobj, block().spleen)
