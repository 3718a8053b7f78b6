"""What needs a GPU: `make gpu-check`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.nnunet import seeded
from benchmarks.serve import Serve
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.cli import doctor
from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.embedded.server import EmbeddedServer
from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import is_out_of_memory
from monai_triton_server.engine.mask.components import largest_component
from monai_triton_server.engine.scores import came_from_half
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.runtimes import probes
from tests.server.backend.test_gpu_faults import append
from tests.support import DEMO_BUNDLE, codes, dice, left_flank
from tests.support.bundles import SEGRESNET, quick_bundle
from tests.support.stock import stock_mask

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_cupy_finds_the_component_that_scipy_finds():
    inside = np.random.default_rng(0).random((40, 50, 60)) > 0.91
    parts, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    largest = largest_component(torch.from_numpy(inside).cuda())
    assert largest.is_cuda
    assert np.array_equal(largest.cpu(), parts == np.bincount(parts[inside]).argmax())


@pytest.mark.parametrize("transport", ["wire", "shm", "cuda-shm"])
def test_half_precision_agrees_with_stock_monai_in_float32(server, transport):
    phantom = make_phantom()
    with Client(server.grpc_url, transport=transport) as client:
        result = client.segment(phantom.voxels, affine=phantom.affine, keep_largest=False)
    assert (result.report["device"], result.report["precision"]) == ("cuda:0", "float16")
    assert (
        dice(result.mask, stock_mask(DEMO_BUNDLE, phantom.voxels[None], phantom.affine)[0]) >= 0.999
    )


def test_tensors_on_the_gpu_go_through_cuda_shared_memory(client, flank):
    import cupy

    strided = torch.from_numpy(flank.voxels.T.copy()).cuda().permute(2, 1, 0)
    for voxels in (strided, cupy.asarray(flank.voxels)):
        result = client.segment(voxels, affine=flank.affine, mode="fast", contour=True)
        assert result.report["transport"] == "cuda-shm"
        assert dice(result.mask, flank.spleen) > 0.95 and result.contour.any()


@pytest.mark.parametrize("keep_largest", [True, False])
def test_focused_mode_gives_the_exact_mask_from_fewer_windows(client, keep_largest):
    phantom = make_phantom()
    voxels, options = torch.from_numpy(phantom.voxels).cuda(), {"keep_largest": keep_largest}
    exact, focused = (
        client.segment(voxels, affine=phantom.affine, mode=mode, **options)
        for mode in ("exact", "focused")
    )
    assert (focused.report["device"], focused.report["mode"]) == ("cuda:0", "focused")
    assert dice(focused.mask, exact.mask) >= 0.9995
    assert not keep_largest or focused.report["windows"]["run"] < exact.report["windows"]["run"]


def test_concurrent_scans_that_share_batches_get_their_own_masks(tmp_path):
    add(
        "demo",
        tmp_path / "models",
        AddOptions(serving=ServingOptions(instances=4, dynamic_batching=True)),
        print,
    )
    phantoms = [left_flank(seed) for seed in range(8)]
    with (
        Serve(tmp_path / "models", tmp_path / "log") as server,
        Client(server.grpc_url, model="demo") as client,
    ):

        def segment(phantom):
            return client.segment(
                torch.from_numpy(phantom.voxels).cuda(), affine=phantom.affine
            ).mask

        alone = [segment(phantom) for phantom in phantoms]
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(segment, phantoms * 10))
    assert min(dice(a, b) for a, b in zip(alone * 10, together, strict=True)) >= 0.999


def test_the_gpu_works_and_nothing_falls_back(server, client, flank):
    assert doctor._gpu().endswith("compute on it")
    assert "gpu_fallback" not in codes(client.segment(flank.voxels, affine=flank.affine).report)
    assert "GPU fallback" not in server.said


def test_device_cpu_leaves_the_gpu_alone(demo_repository, flank):
    with EmbeddedServer(demo_repository, device="cpu") as server, Client(server.grpc_url) as client:
        report = client.segment(flank.voxels, affine=flank.affine).report
    assert (report["device"], report["precision"]) == ("cpu", "float32")


def test_the_file_gives_way_to_float32_where_half_precision_overflows(demo_repository):
    network = torch.jit.load(demo_repository / "segmentation_3d/1/model.pt", map_location="cuda")
    windows = torch.rand(1, 1, 32, 32, 32, device="cuda")
    assert came_from_half(network(windows))
    assert (scores := network(windows * 1e6)).isfinite().all() and not came_from_half(scores)


def test_running_out_of_memory_is_recognised_and_the_cache_goes_back():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**46, device="cuda")
    torch.empty(2**28, device="cuda")
    held = torch.cuda.memory_reserved()
    memory.release_cached()
    assert is_out_of_memory(raised.value) and torch.cuda.memory_reserved() <= held - 2**30


WITHOUT = {
    "components are found on the CPU": "import sys\nsys.modules['cupy'] = None\n",
    "go through the host": (
        "from monai_triton_server.backend import network\n"
        "def to_triton(name, tensor, real=network.to_triton):\n"
        "    if tensor.is_cuda:\n"
        "        raise RuntimeError('Failed to open the cudaIpcHandle')\n"
        "    return real(name, tensor)\n"
        "network.to_triton = to_triton\n"
    ),
}


@pytest.mark.parametrize("note", WITHOUT)
def test_without_cupy_or_ipc_the_mask_is_the_same(client, repository, flank, tmp_path, note):
    append(repository / "spleen_seg/1/model.py", WITHOUT[note])
    with Serve(repository, tmp_path / "log") as server, Client(server.grpc_url) as hampered:
        found, expected = (c.segment(flank.voxels, affine=flank.affine) for c in (hampered, client))
    assert dice(found.mask, expected.mask) >= 0.9999 and found.report["device"] == "cuda:0"
    assert note in str(found.report["warnings"]) and server.said.count(note) == 1


def test_an_onnx_networks_report_names_where_it_ran(quick, flank, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    add(str(quick), tmp_path, AddOptions(runtime="onnx", check=False), print)
    with EmbeddedServer(tmp_path) as server, Client(server.grpc_url, model="quick") as client:
        device = client.segment(flank.voxels, affine=flank.affine).report["device"]
    assert device == ("cuda:0" if onnxruntime.get_device() == "GPU" else "cpu")


@pytest.mark.parametrize(("source", "precision"), [("demo", "float16"), ("quick", "float32")])
def test_a_network_compiled_for_the_gpu_runs_there_and_gives_way_on_the_cpu(
    quick, flank, tmp_path, source, precision
):
    add(
        "demo" if source == "demo" else str(quick), tmp_path, AddOptions("m", runtime="aoti"), print
    )
    results = []
    for device in ("cuda", "cpu"):
        with (
            EmbeddedServer(tmp_path, device=device) as server,
            Client(server.grpc_url, model="m") as client,
        ):
            results.append(client.segment(flank.voxels, affine=flank.affine))
    found, expected = results
    told = [found.report[key] for key in ("device", "form", "precision")]
    assert told == ["cuda:0", "aoti", precision] and "gpu_fallback" not in codes(found.report)
    assert expected.report["form"] != "aoti" and dice(found.mask, expected.mask) >= 0.99


@pytest.mark.parametrize("norm", ["batch", "instance", ("group", {"num_groups": 2})])
def test_a_frozen_network_moves_to_the_gpu(tmp_path, norm):
    bundle = quick_bundle(tmp_path / "b", SEGRESNET | {"norm": norm, "init_filters": 32})
    add(str(bundle), tmp_path / "models", AddOptions(check=False), print)
    file, windows = tmp_path / "models/b_network/1/model.pt", torch.rand(2, 1, 32, 32, 32)
    found = torch.jit.load(file, map_location="cuda")(windows.cuda()).cpu()
    assert probes.agree(found, torch.jit.load(file)(windows), 2e-2)


REGIONS = {"labels": {"background": 0, "a": [1, 2], "b": 2}, "regions_class_order": [1, 2]}


@pytest.mark.parametrize("kind", ["folds", "2d regions", "parts"])
def test_nnunets_models_give_the_cpus_mask(tmp_path, flank, kind):
    source, weights = "total_mr", None
    if kind == "parts":
        weights = seeded.write_task(tmp_path / "weights", source, (48, 64, 56))
    elif kind == "folds":
        plans = seeded.plans((32, 48, 32), (3, 2, 2))
        source = seeded.write_results(tmp_path, plans, seeded.dataset(5), None, (0, 1), (0, 1, 2))
    else:
        plans = seeded.plans((48, 32), (1.2, 1.2), schemes=["ZScoreNormalization"])
        plans["configurations"]["2d"]["use_mask_for_norm"] = [True]
        source = seeded.write_results(tmp_path, plans, seeded.dataset(2) | REGIONS)
    add(str(source), tmp_path / "models", AddOptions("m", weights=weights, check=False), print)
    results = []
    for device in ("cuda", "cpu"):
        with (
            EmbeddedServer(tmp_path / "models", device=device) as server,
            Client(server.grpc_url, model="m") as client,
        ):
            results.append(client.segment(flank.voxels, affine=flank.affine))
    found, expected = results
    assert (found.report["device"], found.report["precision"]) == ("cuda:0", "float16")
    assert (found.mask != expected.mask).mean() < 0.01 * expected.mask.astype(bool).mean()
    for entry in found.report["labels"]:
        assert entry["voxels"] == (found.mask == entry["value"]).sum()
