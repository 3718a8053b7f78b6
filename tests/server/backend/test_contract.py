"""The wire contract, through plain tritonclient calls."""

import json
import urllib.request

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from monai.transforms import LabelToContour
from scipy import ndimage
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.serve import wait_until
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from tests.support import codes, dice


def infer(url, voxels, affine=None, outputs=("MASK", "REPORT"), model="spleen_seg", **parameters):
    scheme, address = url.split("://")
    codec = getattr(tritonclient, scheme)
    arrays = {"INPUT0": voxels[None].astype(np.float32)} | (
        {} if affine is None else {"AFFINE": affine[None]}
    )
    inputs = [
        codec.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]
    with codec.InferenceServerClient(address) as client:
        wanted = [codec.InferRequestedOutput(name) for name in outputs]
        result = client.infer(model, inputs, outputs=wanted, parameters=parameters)
    return [
        json.loads(result.as_numpy(n).tobytes()) if n == "REPORT" else result.as_numpy(n)
        for n in outputs
    ]


@pytest.mark.ci
def test_the_tutorials_client_works_unchanged(server):
    shape = (512, 512, 114)
    phantom = make_phantom(0, shape, centred_affine(shape, (0.78, 0.78, 5), (0, 0, -260)))
    mask, contour = infer(server.http_url, phantom.voxels, outputs=("MASK", "CONTOUR"))
    assert mask.shape == contour.shape == (1, 1, *shape)
    assert mask.dtype == contour.dtype == np.uint8
    assert mask[0, 0, :, :, 112].sum() > contour[0, 0, :, :, 112].sum() > 0
    assert dice(mask[0, 0], phantom.spleen) > 0.9


def test_contour_is_monais(server, flank):
    cut = flank.voxels[:, :, :22]  # the mask reaches the edge, where the filter pads
    mask, contour = infer(server.grpc_url, cut, flank.affine, outputs=("MASK", "CONTOUR"))
    assert mask[..., -1].any()
    assert np.array_equal(contour[0], LabelToContour()(torch.tensor(mask[0]).float()))


def test_report_measures_the_mask(server, flank):
    mask, report = infer(server.grpc_url, flank.voxels, flank.affine)
    inside, (spleen,) = mask[0, 0] > 0, report["labels"]
    assert (spleen["value"], spleen["name"], spleen["voxels"]) == (1, "spleen", inside.sum())
    assert spleen["volume_ml"] == pytest.approx(inside.sum() * 2.25 * 2.5 * 4 / 1000, abs=1e-3)
    assert spleen["mean_intensity"] == pytest.approx(flank.voxels[inside].mean(), abs=1e-2)
    assert spleen["centroid_mm"] == pytest.approx(
        (flank.affine @ (*ndimage.center_of_mass(inside), 1))[:3], abs=1e-2
    )
    assert spleen["extent_mm"] == pytest.approx(
        (np.ptp(np.argwhere(inside), axis=0) + 1) * (2.25, 2.5, 4)
    )
    assert not spleen["touches_edge"]
    assert (report["format_version"], report["model"], report["model_version"]) == (
        1,
        "spleen_seg",
        1,
    )
    assert report["weights"]["source"] == "demo" and len(report["weights"]["sha256"]) == 64
    assert set(report["seconds"]) == {"pre", "network", "post", "total"}
    assert codes(report) == {"demo_weights"}


@pytest.mark.parametrize("affine", [None, np.zeros((4, 4))])
def test_without_an_affine_there_are_no_millilitres(server, flank, affine):
    _, report = infer(server.grpc_url, flank.voxels, affine)
    assert "assumed_geometry" in codes(report) and report["accepted"] == ["assumed_geometry"]
    assert [report["labels"][0][k] for k in ("volume_ml", "centroid_mm", "removed_ml")] == [
        None
    ] * 3


@pytest.mark.parametrize("mode", ["exact", "fast", "focused"])
@pytest.mark.parametrize("value", [0, -1000])
def test_a_blank_volume_gives_an_empty_mask_and_a_warning(server, value, mode):
    mask, report = infer(server.grpc_url, np.full((200, 190, 30), value), mode=mode)
    assert mask.shape == (1, 1, 200, 190, 30) and not mask.any()
    assert "empty_mask" in codes(report)
    assert ("fast_fallback" in codes(report)) == (mode == "fast")
    assert report["windows"] == {"run": 1, "skipped": 3} | (
        {"scout": 0} if mode == "focused" else {}
    )


def test_keep_largest_removes_a_second_spleen_and_says_so(server, flank):
    voxels = np.concatenate([flank.voxels, flank.voxels[:, :, :18]], axis=2)
    whole, _ = infer(server.grpc_url, voxels, flank.affine, keep_largest=False)
    largest, report = infer(server.grpc_url, voxels, flank.affine)
    parts, count = ndimage.label(whole[0, 0], np.ones((3, 3, 3)))
    assert count > 1
    assert np.array_equal(largest[0, 0], parts == np.bincount(parts[parts > 0]).argmax())
    assert report["labels"][0]["removed_ml"] == pytest.approx(
        int((whole - largest).sum()) * 0.0225, abs=1e-3
    )
    assert "removed_components" in codes(report)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda v, a: (v + 1024, a), "not_hounsfield"),
        (lambda v, a: (v + 1024, None), "not_hounsfield"),
        (lambda v, a: (v * 0, a), "not_hounsfield"),
        (lambda v, a: (v, a @ np.diag([1e-3, 1e-3, 1e-3, 1])), "implausible_spacing"),
    ],
)
def test_any_client_is_refused_a_wrong_result_unless_it_accepts_that(server, flank, change, code):
    scan, calls = change(flank.voxels, flank.affine), server.network_calls()
    with pytest.raises(InferenceServerException, match=rf"--accept {code} \[code: {code}\]"):
        infer(server.grpc_url, *scan)
    assert server.network_calls() == calls
    _, report = infer(server.http_url, *scan, accept=f"assumed_geometry,{code},of_a_newer_client")
    assert code in codes(report) and code in report["accepted"]


def test_a_cut_organ_is_delivered_with_a_warning(server, flank):
    _, report = infer(server.grpc_url, flank.voxels[:, :, :22], flank.affine)
    assert "touches_edge" in codes(report) and "accepted" not in report


ONES = np.ones((8, 9, 10))
BAD_REQUESTS = {
    "NaN or infinite voxels": ("not_finite", {"voxels": np.where(np.eye(9, 10), np.nan, ONES)}),
    "infinite voxels": ("not_finite", {"voxels": ONES * np.inf}),
    "singular": ("invalid_affine", {"voxels": ONES, "affine": np.diag([1.0, 0, 1, 1])}),
    "affine holds NaN": (
        "invalid_affine",
        {"voxels": ONES, "affine": np.diag([1.0, np.nan, 1, 1])},
    ),
    "transposed": (
        "invalid_affine",
        {"voxels": ONES, "affine": centred_affine(ONES.shape, (1, 1, 1)).T.copy()},
    ),
    "2-D": ("not_a_volume", {"voxels": np.ones((64, 64, 1))}),
    "max_resampled_voxels": (
        "too_large",
        {"voxels": ONES, "affine": np.diag([3000.0, 3000, 3000, 1])},
    ),
    "mode must be": ("parameter", {"voxels": ONES, "mode": "quick"}),
    "keep_largest must be": ("parameter", {"voxels": ONES, "keep_largest": "perhaps"}),
    "labels must be": ("parameter", {"voxels": ONES, "labels": "spleen"}),
    "no parameter 'keep-largest'": ("parameter", {"voxels": ONES, "keep-largest": True}),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_gets_invalid_arg_and_the_next_one_works(server, flank, cause):
    code, request = BAD_REQUESTS[cause]
    for url, status in ((server.grpc_url, "INVALID_ARGUMENT"), (server.http_url, "400")):
        with pytest.raises(InferenceServerException, match=cause) as caught:
            infer(url, **request)
        assert status in caught.value.status()
        assert ".py" not in caught.value.message()
        assert caught.value.message().endswith(f" [code: {code}]")
    assert dice(infer(server.grpc_url, flank.voxels, flank.affine)[0][0, 0], flank.spleen) > 0.95


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_parameters_that_are_not_meant_for_the_model_pass(server, protocol):
    codec, voxels = getattr(tritonclient, protocol), ONES[None].astype(np.float32)
    image = codec.InferInput("INPUT0", voxels.shape, "FP32").set_data_from_numpy(voxels)
    tritons = {"priority": 1, "timeout": 10**9, "sequence_id": 7, "sequence_start": True}
    given = {"X-Request-ID": "a", "keep_largest": "FALSE", "probabilities": 0, "labels": "[1]"}
    with codec.InferenceServerClient(getattr(server, f"{protocol}_url").split("://")[1]) as client:
        # With no outputs named, HTTP's client adds binary_data_output.
        reply = client.infer("spleen_seg", [image], parameters=given, **tritons)
    assert json.loads(reply.as_numpy("REPORT").tobytes())["keep_largest"] is False


def test_requests_show_in_the_metrics_and_in_one_log_line(server, flank):
    def metric(name, label):
        with urllib.request.urlopen(f"http://127.0.0.1:{server.metrics_port}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        own = (
            x
            for x in lines
            if x.startswith(f"monai_triton_{name}") and label in x and "spleen_seg" in x
        )
        return sum(float(line.split()[-1]) for line in own)

    steps = {
        ("stage_seconds_count", 'stage="network"'): 1,
        ("windows_total", 'outcome="run"'): 2,
        ("warnings_total", 'code="demo_weights"'): 1,
        ("refusals_total", 'code="not_finite"'): 1,
    }
    before = {key: metric(*key) for key in steps}
    infer(server.grpc_url, flank.voxels[:, :, :37], flank.affine)
    with pytest.raises(InferenceServerException):
        infer(server.grpc_url, ONES * np.nan)
    assert {key: metric(*key) - before[key] for key in steps} == steps
    assert wait_until(lambda: server.said.count("status=ok shape=70x58x37 mode=exact")) == 1


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_clients_cannot_load_or_unload_models(server, protocol):
    address = getattr(server, f"{protocol}_url").split("://")[1]
    with getattr(tritonclient, protocol).InferenceServerClient(address) as client:
        for action in (client.unload_model, client.load_model):
            with pytest.raises(InferenceServerException, match="restricted"):
                action("spleen_seg")
        assert client.is_model_ready("spleen_seg")
