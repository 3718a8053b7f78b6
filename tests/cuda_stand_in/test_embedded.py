"""`monai-triton-server serve` on machines with two GPUs, of which one is full."""

import json
import os
import shutil

import numpy as np
import pytest

from benchmarks.serve import FREE_PORTS, wait_until
from monai_triton import Client
from monai_triton_server.repository.configs import ServingOptions
from tests.support import dice, run
from tests.support.bundles import add_quick

pytestmark = pytest.mark.ci

FREE, FULL = 4096, 0


@pytest.fixture(scope="module")
def models(demo_repository, tmp_path_factory):
    return shutil.copytree(demo_repository, tmp_path_factory.mktemp("second_full") / "models")


@pytest.fixture(scope="module")
def second_full(serving_on, with_gpus, models):
    with serving_on(models, with_gpus(FREE, FULL, log=models.with_name("gpu.log"))) as server:
        yield server


@pytest.mark.parametrize("transport", ["wire", "shm"])
@pytest.mark.parametrize("mode", ["exact", "focused", "fast"])
def test_a_full_gpu_that_no_model_uses_does_no_harm(second_full, client, flank, mode, transport):
    asked = {"mode": mode, "contour": True, "probabilities": mode == "exact"}
    with Client(second_full.grpc_url, transport=transport) as on_gpu:
        found, expected = (
            each.segment(flank.voxels, affine=flank.affine, **asked) for each in (on_gpu, client)
        )
    assert found.report["device"] == "cuda:0" and "go through the host" not in second_full.said
    assert (
        dice(found.mask, expected.mask) >= 0.9995 and dice(found.contour, expected.contour) > 0.99
    )
    assert mode != "exact" or np.allclose(found.probabilities, expected.probabilities, atol=1e-2)
    assert "died" not in second_full.said


def test_a_resting_model_gives_its_gpu_memory_back(second_full, models, flank):
    with Client(second_full.grpc_url) as client:
        client.segment(flank.voxels, affine=flank.affine)

    def since_the_last_batch():
        return models.with_name("gpu.log").read_text().rpartition("batch of")[2]

    wait_until(lambda: since_the_last_batch().count("cache of GPU 0 emptied") == 2, 30)


CLIENT = """
import json, sys, types, torch, tritonclient.utils
import numpy as np
from monai_triton import Client
from monai_triton.rpc.region import CudaRegion

voxels, handed = torch.zeros(20, 20, 20, device="cuda:1"), []
sys.modules["cuda"] = sys.modules["cuda.bindings"] = types.ModuleType("cuda")
tritonclient.utils.cuda_shared_memory = types.SimpleNamespace(
    create_shared_memory_region=lambda *_: None,
    set_shared_memory_region_from_dlpack=lambda _, given: handed.append(given[0].__dlpack__()),
)
CudaRegion(voxels.nbytes, 1).write(voxels, np.dtype("float32"))
assert len(handed) == 1 and torch.cuda.current_device() == 0
with Client(sys.argv[1]) as client:
    print(json.dumps(client.segment(voxels, affine=np.diag([2.0, 2, 2, 1]), accept="not_hounsfield").report))
"""


def test_a_clients_tensor_may_lie_on_the_second_gpu(second_full, programs, with_gpus):
    """NVIDIA's bindings cannot use the stand-in, so the region only asks for the tensor as theirs does."""
    variables = os.environ | with_gpus(FREE, FREE)
    said = run(programs / "python", "-c", CLIENT, second_full.grpc_url, env=variables)
    report = json.loads(said.stdout)
    assert report["transport"] == "shm" and "does not run on GPU 1" in report["transport_reason"]


def test_a_model_for_a_gpu_without_a_pool_waits_for_a_restart(second_full, models, quick):
    add_quick(quick, models, serving=ServingOptions(gpus=(1,)))
    wait_until(lambda: "a is to run on GPU 1; restart" in second_full.said)
    with Client(second_full.grpc_url) as client:
        assert "a" not in [model["name"] for model in client.models()]


def test_a_small_second_gpu_serves_a_repository_that_warms_up_with_16_windows(
    serving_on, with_gpus, repository, flank
):
    config = repository / "segmentation_3d/config.pbtxt"
    config.write_text(config.read_text().replace("  batch_size: 1\n", "  batch_size: 16\n"))
    assert "  batch_size: 16" in config.read_text()
    variables = with_gpus(FULL, FREE, STAND_IN_LARGEST_BATCH="1")
    with serving_on(repository, variables) as server, Client(server.grpc_url) as client:
        result = client.segment(flank.voxels, affine=flank.affine)
    assert result.report["device"] == "cuda:1" and dice(result.mask, flank.spleen) > 0.95


def test_a_gpu_with_no_room_for_the_pool_stops_the_start(programs, with_gpus, demo_repository):
    serve = (programs / "monai-triton-server", "serve", "--repository", demo_repository)
    said = run(*serve, *FREE_PORTS, env=os.environ | with_gpus(100), status=1)
    assert "error: GPU 0 has no room for Triton's memory pool" in said.stderr
