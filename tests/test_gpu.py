"""What needs a GPU: `make gpu-check`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.serve import Serve
from monai_triton import Client
from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.pipeline.components import largest_component
from monai_triton_server.repository.add import Options, add
from monai_triton_server.repository.configs import Serving
from tests.support import dice, left_flank

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_cupy_finds_the_component_that_scipy_finds():
    inside = np.random.default_rng(0).random((40, 50, 60)) > 0.91
    parts, _ = ndimage.label(inside, np.ones((3, 3, 3)))
    largest = largest_component(torch.from_numpy(inside).cuda())
    assert largest.is_cuda
    assert np.array_equal(largest.cpu(), parts == np.bincount(parts[inside]).argmax())


@pytest.mark.parametrize("transport", ["wire", "shm", "cuda-shm"])
def test_half_precision_agrees_with_stock_monai_in_float32(server, stock, transport):
    phantom = make_phantom()
    with Client(server.grpc_url, transport=transport) as client:
        result = client.segment(phantom.voxels, affine=phantom.affine, keep_largest=False)
    assert (result.report["device"], result.report["precision"]) == ("cuda:0", "float16")
    assert dice(result.mask, stock.mask(phantom.voxels[None], phantom.affine)[0]) >= 0.999


def test_tensors_on_the_gpu_go_through_cuda_shared_memory(client, flank):
    import cupy

    strided = torch.from_numpy(flank.voxels.T.copy()).cuda().permute(2, 1, 0)
    for voxels in (strided, cupy.asarray(flank.voxels)):
        result = client.segment(voxels, affine=flank.affine, mode="fast", contour=True)
        assert result.report["transport"] == "cuda-shm"
        assert dice(result.mask, flank.spleen) > 0.95 and result.contour.any()


def test_concurrent_scans_that_share_batches_get_their_own_masks(tmp_path):
    add(
        "demo",
        tmp_path / "models",
        Options(serving=Serving(instances=4, dynamic_batching=True)),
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
