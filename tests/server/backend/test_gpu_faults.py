"""What is done when a part of the GPU path fails. The faults are made on the CPU."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from monai_triton import Client, ScanError
from monai_triton_server.backend.route import TensorRoute, find_route
from monai_triton_server.embedded import shadow
from monai_triton_server.engine.classify import Classifier
from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.engine.mask import components
from monai_triton_server.engine.mask import operations as labels
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.engine.scores import came_from_half
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.repository.cuda_pool import pool_bytes
from monai_triton_server.repository.survey import survey
from tests.support import codes, dice, plain_triton, serving
from tests.support.engine import segment

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
IPC = "Failed to open the cudaIpcHandle. error: invalid resource handle"
CUDA_ERROR = """The following operation failed in the TorchScript interpreter.
Traceback of TorchScript, serialized code (most recent call last):
    return torch.conv3d(input, weight)
RuntimeError: CUDA error: out of memory
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""


@pytest.mark.parametrize(
    ("pipeline", "network", "ipc", "expected"),
    [
        (GPU, GPU, True, TensorRoute()),
        (CPU, CPU, False, TensorRoute()),
        (GPU, GPU, False, TensorRoute(True, "cuda:1", IPC)),
        (GPU, CPU, False, TensorRoute(True, "cpu", IPC)),
        (CPU, GPU, False, TensorRoute(True, "cuda:0", IPC)),
    ],
)
def test_host_tensors_are_used_where_gpu_tensors_cannot_cross(pipeline, network, ipc, expected):
    def call(device, by_host):
        answer = CPU if by_host else network
        if not ipc and GPU in (device, answer):
            raise RuntimeError(IPC)
        return answer

    assert find_route(pipeline, call) == expected


@pytest.mark.parametrize("error", [RuntimeError("a broken network"), MemoryError()])
def test_another_failure_decides_nothing(error):
    def call(device, by_host):
        if isinstance(error, RuntimeError) or not by_host:
            raise error

    with pytest.raises(type(error)):
        find_route(GPU, call)


def test_the_rehearsal_has_a_part_to_remove_and_learns_the_networks_range(spec, monkeypatch):
    removed = []

    def largest(inside):
        kept = components.largest_component(inside)
        removed.append(int(inside.sum() - kept.sum()))
        return kept

    monkeypatch.setattr(labels, "largest_component", largest)
    assert rehearse(compile_plan(spec), CPU) == (0, 1) and removed[0] > 0
    unscaled = spec.model_copy(update={"preprocessing": spec.preprocessing[:-1]})
    low, high = rehearse(compile_plan(unscaled), CPU)
    assert low < -900 and high > 2800


def test_a_missing_or_wrong_cupy_is_a_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "needs cupy" in components.cupy_fault.__wrapped__(CPU)
    for answer, fault in (
        (lambda inside: (inside.int(), 1), "it gives a wrong result"),
        (components._parts_with_cc3d, None),
    ):
        monkeypatch.setattr(components, "_parts_with_cupy", answer)
        assert components.cupy_fault.__wrapped__(CPU) == fault


@pytest.mark.parametrize("mode", ["exact", "fast", "focused"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_score_that_is_not_finite_is_an_error(spec, export, network, flank, mode, value):
    def overflowing(batch):
        scores = network(batch)
        scores[-1, -1, 5, 5, 5] = value
        return scores

    with pytest.raises(ScanError, match="scores are NaN or infinite"):
        segment(spec, flank.voxels, flank.affine, overflowing, export, mode=mode)
    with pytest.raises(ScanError, match="scores are NaN or infinite"):
        Classifier(compile_plan(spec), CPU).read(torch.tensor([0, value]))


def test_scores_show_their_precision():
    scores = torch.randn(2, 2, 40, 40, 40)
    assert came_from_half(scores.half().float()) and not came_from_half(scores)


@pytest.mark.parametrize(
    "text",
    [
        CUDA_ERROR,
        "CUDA out of memory. Tried to allocate 1.69 GiB",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9",
        "Available memory of 0 is smaller than requested bytes of 256",
        "Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).",
        "DefaultCPUAllocator: can't allocate memory",
    ],
)
def test_each_librarys_lack_of_memory_frees_the_cache_and_halves_the_batch(
    spec, export, flank, monkeypatch, text
):
    events = []

    def network(batch):
        events.append(len(batch))
        if len(batch) > 1:
            raise RuntimeError(text)
        return batch.expand(-1, 2, -1, -1, -1)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    segment(spec, flank.voxels, flank.affine, network, export)
    assert events == [2, "freed", 1, 1]


def test_a_cuda_errors_cause_is_not_its_last_line():
    assert cause_of(RuntimeError(CUDA_ERROR)) == "RuntimeError: CUDA error: out of memory"
    illegal = RuntimeError("CUDA error: an illegal memory access\nFor debugging consider this")
    assert cause_of(illegal) == "CUDA error: an illegal memory access"
    assert not is_out_of_memory(illegal)


def test_the_pool_holds_a_call_of_every_instance_and_of_the_largest_version(repository):
    own, batch = 64 * 2**20, 16 * 96**3 * (1 + 2) * 4
    assert pool_bytes(repository) == own + batch
    config = repository / "spleen_seg/config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    file = (
        shutil.copytree(repository / "spleen_seg/1", repository / "spleen_seg/2") / "pipeline.json"
    )
    spec = json.loads(file.read_text())
    spec["network"] |= {"out_channels": 105, "gpu_batch": 1}
    file.write_text(json.dumps(spec))
    assert pool_bytes(repository) == own + 2 * 96**3 * (1 + 105) * 4


def append(file, text):
    file.write_text(file.read_text() + text)


# A network whose answers cannot cross unless they are asked for as host tensors.
NO_IPC = f"""
import json
from monai_triton_server.backend.model import ServedNetwork
from monai_triton_server.backend.runtimes import StandInBackend

class TritonPythonModel(ServedNetwork):
    def _start(self, args):
        return WithoutIpc(args, "torchscript")

class WithoutIpc(StandInBackend):
    def _answer(self, request, outputs):
        if json.loads(request.parameters()).get("gpu_answer"):
            raise RuntimeError({IPC!r})
        return super()._answer(request, outputs)
"""


@pytest.mark.ci
def test_a_served_pair_goes_on_without_ipc_and_with_a_small_batch_limit(repository, flank):
    (repository / "segmentation_3d/1/model.py").write_text(NO_IPC)
    config = repository / "segmentation_3d/config.pbtxt"
    python = config.read_text().replace('platform: "pytorch_libtorch"', 'backend: "python"')
    config.write_text(python.replace("max_batch_size: 32", "max_batch_size: 1"))
    append(
        repository / "spleen_seg/1/model.py",
        "from monai_triton_server import gpu\ngpu.count = lambda: 1\n",
    )
    with serving(repository) as server, Client(server.grpc_url) as client:
        results = [client.segment(flank.voxels, affine=flank.affine) for _ in range(2)]
    for result in results:
        assert dice(result.mask, flank.spleen) > 0.95 and "gpu_fallback" in codes(result.report)
        assert "go through the host" in str(result.report["warnings"])
        # To the pipeline, its network seems to be on a GPU, and its scores are not half precision's.
        assert (result.report["device"], result.report["precision"]) == ("cuda:0", "float32")
    assert server.said.count("GPU fallback: spleen_seg: GPU tensors cannot cross") == 1
    assert server.said.count("GPU fallback: spleen_seg: half precision overflowed") == 1


@pytest.mark.ci
def test_where_triton_sees_no_gpu_a_model_that_must_have_one_fails_to_load(
    demo_repository, tmp_path, monkeypatch
):
    shadow.link(survey(demo_repository)["spleen_seg"], tmp_path / "models", None)
    config = tmp_path / "models/spleen_seg/config.pbtxt"
    for_the_cpu = config.read_text()
    config.write_text(for_the_cpu.replace("kind: KIND_CPU", "# kind: KIND_CPU"))
    monkeypatch.setenv("MONAI_TRITON_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        plain_triton(tmp_path / "models", tmp_path, "--model-control-mode=explicit") as (url, _),
        tritonclient.grpc.InferenceServerClient(url[7:]) as raw,
    ):
        with pytest.raises(InferenceServerException, match=r"sees no GPU .* device is to be cuda"):
            raw.load_model("spleen_seg")
        config.write_text(for_the_cpu)
        raw.load_model("spleen_seg")
