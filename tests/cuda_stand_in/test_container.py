"""The container's start script, with the wheel's `tritonserver` in place of the image's."""

import gzip
import json
import os
import shutil
import subprocess

import nibabel
import numpy as np
import pytest
import tritonclient.http

from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.embedded import shadow, wheel
from monai_triton_server.repository.survey import survey
from tests.support import ROOT, background, free_port, run, tool
from tests.support.bundles import WINDOWS, bright_bundle, edit_config

pytestmark = pytest.mark.ci

POOL_BYTES = 64 * 2**20
OWN_ENSEMBLE = """platform: "ensemble" max_batch_size: 1
input { name: "x" data_type: TYPE_FP32 dims: [1, -1, -1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [2, -1, -1, -1] }
ensemble_scheduling { step { model_name: "bright_network" model_version: -1
  input_map { key: "INPUT__0" value: "x" } output_map { key: "OUTPUT__0" value: "y" } } }
"""


@pytest.fixture(scope="module")
def top(demo_repository, tmp_path_factory):
    """Its `models` need no archive, and name GPU 0."""
    top = tmp_path_factory.mktemp("container")
    added = shutil.copytree(demo_repository, top / "added")
    bright = edit_config(bright_bundle(top / "bright"), inferer=WINDOWS | {"roi_size": [64] * 3})
    add(str(bright), added, AddOptions(check=False, file_endpoint=True), print)
    for entry in survey(added).values():
        shadow.link(entry, top / "models", 0)
    (top / "models/mine/1").mkdir(parents=True)
    (top / "models/mine/config.pbtxt").write_text(OWN_ENSEMBLE)
    with (top / "models/spleen_seg/config.pbtxt").open("a") as config:
        config.write('parameters { key: "tensorrt_half" value { string_value: "true" } }')
    wheel.write_backends(top / "backends")
    (top / "bin").mkdir()
    (top / "bin/nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n'")
    (top / "bin/nvidia-smi").chmod(0o755)
    return top


@pytest.fixture(scope="module")
def script(top, programs, with_gpus):
    """Its command, its variables and its HTTP port, for GPUs with so many MiB free."""
    (top / "libcuda.so").symlink_to(programs.parents[1] / "libcuda.so.1")

    def prepared(*free_mib):
        port = free_port()
        command = [ROOT / "deploy/serve.sh", f"--backend-directory={top}/backends"]
        command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
        command += ["--allow-metrics=false", "--disable-auto-complete-config"]
        variables = wheel.environment(top) | with_gpus(*free_mib)
        variables |= {
            "PATH": f"{programs}:{top}/bin:{wheel.root()}/bin:{os.defpath}",
            "TMPDIR": str(top),
            "TRITON_RELEASE": "24.10",
            "MODEL_REPOSITORY": str(top / "models"),
            "CUDA_POOL_BYTES": str(POOL_BYTES),
        }
        return command, variables, port

    return prepared


@pytest.fixture(scope="module")
def url(script, top):
    """The second GPU is full."""
    command, variables, port = script(4096, 0)
    with (
        (top / "log").open("w") as log,
        background(*command, port=port, env=variables, stderr=log),
    ):
        assert f"pool is created on device 0 with size {POOL_BYTES}" in (top / "log").read_text()
        yield f"http://127.0.0.1:{port}"


def test_a_mask_larger_than_the_pool_is_right_though_curl_calls_its_scan_a_form(url, tmp_path):
    voxels = np.full((512, 512, 300), -1000, np.int16)
    voxels[100:190, 300:370, 20:290] = 100
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 1.5, 1])), tmp_path / "ct.nii")
    assert voxels.size > POOL_BYTES and (tmp_path / "ct.nii").stat().st_size > 100e6
    post = ("--data-binary", "@ct.nii", "-H", "Inference-Header-Content-Length: 0", "-o", "reply")
    run(tool("curl"), "-sSf", *post, f"{url}/v2/models/bright_file/infer", cwd=tmp_path)
    reply = (tmp_path / "reply").read_bytes()
    mask = nibabel.Nifti1Image.from_bytes(gzip.decompress(reply[reply.index(b"\x1f\x8b") :]))
    assert json.loads(mask.header.extensions[-1].content)["device"] == "cuda:0"
    assert np.array_equal(mask.dataobj, voxels > 50)


def test_a_networks_scores_larger_than_the_pool_are_right_in_ones_own_ensemble(url):
    windows = np.random.default_rng(0).random((1, 1, 256, 256, 136), np.float32)
    given = tritonclient.http.InferInput("x", windows.shape, "FP32").set_data_from_numpy(windows)
    with tritonclient.http.InferenceServerClient(url[7:]) as raw:
        scores = raw.infer("mine", [given]).as_numpy("y")
    assert scores.nbytes > POOL_BYTES and np.allclose(scores[:, 1:], windows - 50)


def test_half_precision_is_not_reported_just_because_tensorrt_was_asked_for_it(url, flank):
    with Client(url) as client:
        report = client.segment(flank.voxels, affine=flank.affine).report
    assert (report["device"], report["precision"]) == ("cuda:0", "float16 or float32")


def test_a_full_gpu_that_the_models_use_stops_it_with_the_cause(script):
    command, variables, _ = script(10, 4096)
    said = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert "error: a GPU that the models use has no room" in said.stderr
