"""Chains, and several models in one request, on the real server."""

import contextlib
import json

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks.serve import wait_until
from monai_triton import Client, ScanError, ServerError
from monai_triton.core.scan import Scan
from monai_triton.rpc.exchange import ModelCall
from tests.support import codes, save_nifti, serving
from tests.support.cohort import command, rows
from tests.support.thresholds import AFFINE, ORGAN, added, body

SCAN = Scan(body().voxels, AFFINE)
# The organ's box with 10 mm, which hold 2, 3 and 2 whole voxels.
BOX = np.s_[8:20, 9:23, 6:16]
CROP = "crop: {model: rough, labels: [organ], margin_mm: 10}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("chains") / "models"
    added(models, "rough", {"organ": 50, "spot": 200})
    added(models, "spots", {"spot": 200}, CROP)
    added(models, "near", {"tissue": -500}, "crop: {model: spots, labels: spot, margin_mm: 0}")
    with serving(models) as server:
        yield server


@pytest.fixture
def client(served):
    with Client(served.grpc_url, model="spots") as connected:
        yield connected


def inputs_run(server, model):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw:
        return sum(
            entry.inference_count for entry in raw.get_inference_statistics(model).model_stats
        )


def only(box, values):
    mask = np.zeros_like(values)
    mask[box] = values[box]
    return mask


def test_a_model_sees_only_the_box_around_the_earlier_stages_labels(client):
    result = client.segment(SCAN, probabilities=True)
    assert np.array_equal(result.mask, only(BOX, SCAN.voxels > 200)) and not codes(result.report)
    assert np.array_equal(result.probabilities[0] > 0.5, result.mask)
    assert result.report["labels"][0]["volume_ml"] == pytest.approx(18 * 0.06)
    (stage,) = result.report["method"]["stages"]
    assert (stage["name"], stage["crop"]) == ("rough", {"labels": ["organ"], "margin_mm": 10})


def test_the_methods_paragraph_tells_of_every_stage(served, tmp_path):
    scan = save_nifti(body(), tmp_path / "scan.nii")
    command("segment", scan, "-o", tmp_path / "out", "--url", served.grpc_url, "--model", "near")
    methods = json.loads((tmp_path / "out/provenance.json").read_text())["methods"]
    assert "cropped to the box around what spots had labelled as spot. For spots (" in methods
    assert "what rough had labelled as organ, with a margin of 10 mm. For rough (" in methods


def test_a_run_of_several_models_calls_no_pipeline_but_the_first(served, tmp_path):
    scan, before = save_nifti(body(), tmp_path / "scan.nii"), inputs_run(served, "spots")
    models = ("--model", "near", "--model", "spots")
    command("segment", scan, "-o", tmp_path / "out", "--url", served.grpc_url, *models)
    assert {row["model"]: row["volume_ml"] for row in rows(tmp_path / "out")} == {
        "near": "1.08",
        "spots": "1.08",
    }
    assert inputs_run(served, "spots") == before


def test_the_margin_is_in_millimetres_along_each_axis_however_the_scan_is_stored(client):
    voxels = only(ORGAN, SCAN.voxels) + np.int16(300) * (only(ORGAN, SCAN.voxels) == 0)
    voxels[0] = -1000
    turned = Scan(voxels.transpose(2, 0, 1).copy(), AFFINE[:, [2, 0, 1, 3]])
    mask = client.segment(turned, accept="not_hounsfield").mask.transpose(1, 2, 0)
    assert np.array_equal(mask, only(BOX, voxels > 200))


def test_a_label_that_reaches_the_crops_side_is_flagged_as_cut(client):
    result = client.segment(SCAN, model="near")
    assert np.array_equal(result.mask, only(BOX, SCAN.voxels > 200))
    assert codes(result.report) == {"touches_crop"} and result.report["labels"][0]["touches_edge"]


@pytest.mark.parametrize("model", ["spots", "near"])
def test_an_organ_that_is_not_found_gives_no_volume_and_not_one_of_0(client, served, model):
    calls = inputs_run(served, "spots_network")
    result = client.segment(
        body(organ=False).voxels, affine=AFFINE, model=model, probabilities=True
    )
    (warning,), (label,) = result.report["warnings"], result.report["labels"]
    assert warning["code"] == "organ_not_found" and "rough found no organ" in warning["message"]
    assert label["volume_ml"] is None and "organ not found" in repr(result)
    assert not result.mask.any() and not result.probabilities.any()
    assert inputs_run(served, "spots_network") == calls


@pytest.mark.parametrize("transport", ["shm", "wire"])
@pytest.mark.parametrize("order", [("near", "rough", "spots"), ("rough", "spots", "near")])
def test_several_models_get_the_scan_once_and_share_their_stages(
    served, transport, order, monkeypatch
):
    options = {"probabilities": True, "contour": True}
    with Client(served.grpc_url, transport=transport) as client:
        alone = {name: client.segment(SCAN, model=name, **options) for name in order}
        sent, infer = [], ModelCall.infer
        monkeypatch.setattr(ModelCall, "infer", lambda *a: sent.append(a) or infer(*a))
        together = client.segment_several(SCAN, dict.fromkeys(order, options))
        for name, result in together.items():
            for volume in ("mask", "contour", "probabilities"):
                assert np.array_equal(getattr(result, volume), getattr(alone[name], volume))
            varying = dict.fromkeys(("windows", "seconds"))
            assert result.report | varying == alone[name].report | varying
        before = inputs_run(served, "rough_network")
        client.segment_several(SCAN, order)
    assert len(sent) == 2 and list(together) == list(order)
    assert inputs_run(served, "rough_network") - before == alone["rough"].report["windows"]["run"]


def test_one_models_labels_or_failure_change_no_others_result(client):
    asked = {"rough": {"labels": "spot"}, "spots": {}, "near": {"labels": "liver"}}
    results = client.segment_several(SCAN, asked)
    assert np.array_equal(results["rough"].mask, 2 * (SCAN.voxels > 200))
    assert np.array_equal(results["spots"].mask, only(BOX, SCAN.voxels > 200))
    with pytest.raises(ScanError, match="no label 'liver'"):
        results["near"]
    shifted = Scan(SCAN.voxels + 1024, AFFINE)
    results = client.segment_several(shifted, {"spots": {}, "rough": {"accept": "not_hounsfield"}})
    assert results.errors.keys() == {"spots"} and results.errors["spots"].accept == (
        "not_hounsfield",
    )
    assert results["rough"].report["accepted"] == ["not_hounsfield"]
    assert client.segment_several(shifted, ["spots", "rough"]).errors.keys() == {"spots", "rough"}


def test_a_model_with_code_of_its_owners_gets_a_request_of_its_own(client, served):
    file = served.log.with_name("models") / "near/1/model.py"
    text, requests = file.read_text(), inputs_run(served, "near")
    try:
        file.write_text(f"{text}# changed\n")
        assert client.segment_several(SCAN, ["spots", "near"])["near"].mask.any()
    finally:
        file.write_text(text)
    assert inputs_run(served, "near") == requests + 1


@pytest.mark.parametrize(
    "models", [[], [{"model": "../models/rough"}], [{"model": "a", "modes": 1}]]
)
def test_a_bad_list_of_models_is_refused(served, models):
    image = tritonclient.grpc.InferInput("INPUT0", [1, *SCAN.shape], "FP32")
    image.set_data_from_numpy(np.float32(SCAN.voxels[None]))
    with (
        tritonclient.grpc.InferenceServerClient(served.grpc_url.split("://")[1]) as raw,
        pytest.raises(Exception, match="models must be a JSON list"),
    ):
        raw.infer("spots", [image], parameters={"models": json.dumps(models)})


@pytest.mark.slow
def test_a_model_that_is_mended_answers_again_in_anothers_request(tmp_path):
    def is_served():
        return any(model["name"] == "spots" for model in client.models())

    added(models := tmp_path / "models", "rough", {"organ": 50})
    added(models, "spots", {"spot": 200}, CROP)
    whole = (file := models / "spots_network/1/model.pt").read_bytes()
    with serving(models) as server, Client(server.grpc_url) as client:
        first = client.segment_several(SCAN, ["rough", "spots"])["spots"]
        file.write_bytes(whole + b" ")
        with contextlib.suppress(ServerError):  # if the server has unloaded it already
            assert "damaged" in str(client.segment_several(SCAN, ["rough", "spots"]).errors)
        wait_until(lambda: not is_served())
        file.write_bytes(whole)
        wait_until(is_served)
        again = client.segment_several(SCAN, ["rough", "spots"])["spots"]
    assert np.array_equal(again.mask, first.mask)
