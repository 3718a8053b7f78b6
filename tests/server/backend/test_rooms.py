"""Scores cross from a stand-in backend to its pipeline in shared memory, and to nobody else."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc

from benchmarks.memory import room_bytes
from benchmarks.serve import wait_until
from monai_triton import Client
from monai_triton_server.backend.rooms import NAME_PREFIX, ROOM, MappedRooms, Note, PipelineRooms
from tests.support import serving


def test_scores_stay_as_they_are_while_any_view_of_them_is_held():
    own, mapped = PipelineRooms(), MappedRooms()

    def call(value):
        room = own.vacant(6)
        assert room.note() is None
        theirs = mapped.find(room.address)
        assert theirs.take(torch.full((2, 3), value))
        theirs.write(Note("native", [2, 3]))
        return room.address, room.lend(room.note().shape)[1]

    first, held = call(1.0)
    second, _ = call(2.0)
    own.release()
    assert first != second and held.tolist() == [1, 1, 1]
    del held
    assert call(3.0)[0] == first


def test_scores_in_another_layout_are_put_in_order_and_those_that_do_not_suit_are_left():
    room = PipelineRooms().vacant(6)
    theirs = MappedRooms().find(room.address)
    assert theirs.take(theirs.values[:6].copy_(torch.arange(6)).view(3, 2).T)
    assert room.lend([2, 3]).tolist() == [[0, 2, 4], [1, 3, 5]]
    assert not theirs.take(torch.zeros(3).half())
    assert not theirs.take(torch.zeros(1).expand(room.values + 1))


def test_a_room_is_counted_once_and_is_freed_though_it_is_still_mapped():
    own, mapped, me = PipelineRooms(), MappedRooms(), [psutil.Process()]
    before = room_bytes(me)
    mapped.find(own.vacant(2**20).address).take(torch.ones(2**20))
    assert room_bytes(me) - before == pytest.approx(2**22, abs=2**21)
    own.release()
    assert room_bytes(me) <= before


def test_a_client_cannot_have_its_scores_written_anywhere(server, client, flank, network, tmp_path):
    report = client.segment(flank.voxels, affine=flank.affine).report
    assert report["form"] == "native"
    pipeline = server.child("spleen_seg")
    assert room_bytes([pipeline]) >= 2 * 96**3 * 4
    links = Path(f"/proc/{pipeline.pid}/fd").iterdir()
    room = next(link for link in links if NAME_PREFIX in str(link.readlink()))
    window = np.random.default_rng(0).random((1, 1, 32, 32, 32), np.float32)
    given = tritonclient.grpc.InferInput("INPUT__0", window.shape, "FP32")
    given.set_data_from_numpy(window)
    secret, expected = "0" * 32, network(torch.from_numpy(window)).detach()
    with (
        open(os.memfd_create(NAME_PREFIX + secret), "r+b") as lookalike,
        (tmp_path / "file").open("w+b") as file,
        tritonclient.grpc.InferenceServerClient(server.grpc_url[7:]) as raw,
    ):
        for own in (lookalike, file):
            own.truncate(2**20)
        addresses = [f"{os.getpid()}:{own.fileno()}:{secret}" for own in (lookalike, file)]
        with room.open("rb") as theirs:
            before = theirs.read(2**20)
        for address in (*addresses, f"{pipeline.pid}:{room.name}:{secret}", file.name, "", 3, True):
            answer = raw.infer("segmentation_3d", [given], parameters={ROOM: address})
            assert np.allclose(answer.as_numpy("OUTPUT__0"), expected, atol=1e-2)
        with room.open("rb") as theirs:
            assert theirs.read(2**20) == before
        assert not any(lookalike.read()) and not any(file.read())


@pytest.mark.slow
def test_a_model_at_rest_gives_up_its_room_and_works_again(repository, flank):
    with (repository / "spleen_seg/1/model.py").open("a") as model:
        model.write("from monai_triton_server.backend import heap\nheap.REST_S = 3\n")
    with serving(repository) as server, Client(server.grpc_url) as client:
        first = client.segment(flank.voxels, affine=flank.affine).mask
        assert room_bytes(server.family())
        wait_until(lambda: not room_bytes(server.family()), 30)
        assert (
            first.any() and (client.segment(flank.voxels, affine=flank.affine).mask == first).all()
        )


# Like NVIDIA's backend, this runs the file as it is, and knows nothing of rooms.
PLAIN_BACKEND = """
import torch
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.network = torch.jit.load(pb_utils.get_model_dir() + "/model.pt")

    @torch.inference_mode()
    def execute(self, requests):
        windows = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "INPUT__0"))
        scores = pb_utils.Tensor.from_dlpack("OUTPUT__0", self.network(windows).contiguous())
        return [pb_utils.InferenceResponse([scores])]
"""


@pytest.mark.slow
def test_a_backend_that_ignores_the_room_runs_its_files_form(repository, client, flank):
    (repository / "segmentation_3d/1/model.py").write_text(PLAIN_BACKEND)
    config = repository / "segmentation_3d/config.pbtxt"
    config.write_text(
        config.read_text().replace('platform: "pytorch_libtorch"', 'backend: "python"')
    )
    with serving(repository) as server, Client(server.grpc_url) as own:
        plain = own.segment(flank.voxels, affine=flank.affine)
    usual = client.segment(flank.voxels, affine=flank.affine)
    assert (plain.report["form"], usual.report["form"]) == ("torchscript", "native")
    assert plain.mask.any() and (plain.mask != usual.mask).sum() < 10


@pytest.mark.slow
def test_instances_whose_calls_are_batched_each_get_their_own_scores(repository, client, flank):
    config = repository / "spleen_seg/config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    with (repository / "segmentation_3d/config.pbtxt").open("a") as config:
        config.write("dynamic_batching { max_queue_delay_microseconds: 2000000 }")
    scans = [flank.voxels, np.roll(flank.voxels, 9, 0)]
    alone = [client.segment(voxels, affine=flank.affine).mask for voxels in scans]

    def mask_of(voxels):
        with Client(server.grpc_url) as own:
            return own.segment(voxels, affine=flank.affine).mask

    with serving(repository) as server, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(mask_of, scans))
        assert server.network_calls() == 1
    assert np.abs(np.subtract(together, alone, dtype=int)).sum() < 10 < (alone[0] != alone[1]).sum()
