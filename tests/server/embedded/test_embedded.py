"""The embedded server's life: starting, following the repository, recovering and stopping."""

import collections
import json
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from benchmarks.serve import Serve, wait_until
from monai_triton import Client, DeadlineError, MonaiTritonError, ScanError, ServerUnavailableError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.embedded import shadow
from monai_triton_server.embedded.server import EmbeddedServer
from monai_triton_server.repository.survey import survey
from tests.server.backend.test_contract import infer
from tests.support import dice, is_alive, run, serving, shm_files
from tests.support.bundles import bright_bundle
from tests.support.cohort import command


def leftovers(*prefixes):
    """Temporary folders, and the shared memory of these names: other tests' servers have theirs."""
    regions = {name for name in shm_files() if name.startswith(prefixes)}
    return regions | {str(f) for f in Path(tempfile.gettempdir()).glob("monai-triton-*")}


def region_prefix(server):
    option = "--backend-config=python,shm-region-prefix-name="
    (found,) = [part for part in server.child("tritonserver").cmdline() if option in part]
    return found.removeprefix(option)


def long_request(client, layers=4):
    """Of 25 windows for each layer, 1 or 4, at most four to a batch."""
    affine = np.diag([3.3, 4.3, 15.0 if layers == 4 else 6.0, 1])
    phantom = make_phantom(shape=(128, 100, 32), affine=affine)
    return client.segment(np.maximum(phantom.voxels, np.arange(32) % 2 * 99 - 57), affine=affine)


def served_card(server):
    """As any client may read it from the config, with no help from the flat parameters."""
    with tritonclient.grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw:
        config = raw.get_model_config("spleen_seg").config
    return json.loads(config.parameters["model_card"].string_value)


def test_the_launcher_and_the_help_need_no_torch_and_the_pool_no_pydantic():
    def imported(module):
        code = f"import sys, monai_triton_server.{module}; print(*sys.modules)"
        return set(run(sys.executable, "-c", code).stdout.split())

    assert "torch" not in imported("embedded.server, monai_triton_server.cli.doctor")
    assert not {"torch", "pydantic"} & imported(
        "cli, monai_triton_server.repository.cuda_pool, monai_triton_server.embedded.form_bodies"
    )


def test_a_taken_port_is_explained(demo_repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = run(
            "monai-triton-server",
            "serve",
            "--repository",
            demo_repository,
            "--http-port=0",
            f"--grpc-port={port}",
            status=1,
        )
        doctor = run(
            "monai-triton-server",
            "doctor",
            "--repository",
            demo_repository,
            f"--http-port={port}",
            status=1,
        )
    assert (
        said.stderr.count("\n") == 1
        and f"port {port}" in said.stderr
        and "--grpc-port" in said.stderr
    )
    assert [
        line.split()[1] for line in doctor.stdout.splitlines() if line.startswith("PROBLEM")
    ] == ["ports:"]


def test_other_failed_starts_are_explained(repository, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    faults = {
        "--shm-size": [("shutil.disk_usage", lambda _: usage(64 * 2**20))],
        "needs Linux on x86-64": [("platform.machine", lambda: "arm64")],
        "--enable-shared": [
            ("sys.base_prefix", "/absent"),
            ("sysconfig.get_config_var", lambda _: None),
            ("ctypes.util.find_library", lambda _: None),
        ],
        "has no weights.*download_model_repo": [],
    }
    before = leftovers()
    for message, patches in faults.items():
        if not patches:
            (repository / "segmentation_3d/1/model.pt").unlink()
        with monkeypatch.context() as patch, pytest.raises(MonaiTritonError, match=message):
            for target, value in patches:
                patch.setattr(target, value)
            EmbeddedServer(repository).__enter__()
    assert leftovers() == before


def test_the_shadow_uses_one_gpu_or_none(repository, tmp_path):
    def shadowed(on_gpu):
        shadow.link(survey(repository)["segmentation_3d"], tmp_path, 0 if on_gpu else None)
        return (tmp_path / "segmentation_3d/config.pbtxt").read_text()

    assert all(part in shadowed(True) for part in ("gpus: [0]", "model_warmup", "FORCE_CPU_ONLY"))
    config = repository / "segmentation_3d/config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "kind: KIND_GPU gpus: [1]"))
    assert "gpus: [1]" in shadowed(True)
    assert "KIND_CPU" in shadowed(False) and "gpus" not in shadowed(False)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGTERM, marks=pytest.mark.ci),
        *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGINT, signal.SIGKILL)),
    ],
    ids=lambda n: n.name,
)
def test_stopping_leaves_nothing_and_unless_killed_lets_requests_finish(
    repository, tmp_path, number
):
    (repository / "spleen_seg/monai.tar.gz").symlink_to("absent")
    files, before = sorted(repository.rglob("*")), leftovers()
    with Serve(repository, tmp_path / "log") as server, ThreadPoolExecutor() as pool:
        family, regions = server.family(), region_prefix(server)
        assert len(leftovers(regions) - before) == 4  # a folder, and a region for each model
        assert {
            c.laddr.ip
            for c in server.child("tritonserver").net_connections()
            if c.status == "LISTEN"
        } <= {"127.0.0.1", "::ffff:127.0.0.1"}
        with Client(server.grpc_url, timeout=3 if number == signal.SIGKILL else 120) as client:
            answer = pool.submit(long_request, client, 4 if number == signal.SIGKILL else 1)
            wait_until(server.network_calls)
            server.process.send_signal(number)
            if number == signal.SIGKILL:
                assert isinstance(answer.exception(), ServerUnavailableError)
            else:
                assert answer.result().report["windows"]["run"] == 25
        assert server.process.wait(60) == (-9 if number == signal.SIGKILL else 0)
    wait_until(lambda: not any(map(is_alive, family)))
    assert leftovers(regions) == before and sorted(repository.rglob("*")) == files


def test_the_shadow_follows_versions_and_their_files(repository, tmp_path):
    def shadowed():
        entry = survey(repository)["spleen_seg"]
        shadow.link(entry, tmp_path / "shadow", None)
        return entry, {"/".join(f.parts[-2:]) for f in tmp_path.glob("shadow/*/*/*.json")}

    first = repository / "spleen_seg/1"
    (first / "export.json").rename(tmp_path / "later")
    before, _ = shadowed()
    (tmp_path / "later").rename(first / "export.json")
    after, files = shadowed()
    assert after != before and files == {"1/pipeline.json", "1/export.json", "1/about.json"}
    first.rename(first.with_name("2"))
    assert shadowed()[1] == {"2/pipeline.json", "2/export.json", "2/about.json"}


class TestOneServerThroughTrouble:
    """With a queue of one, a low size limit, and broken models beside the good one."""

    @pytest.fixture(scope="class")
    @classmethod
    def models(cls, demo_repository, tmp_path_factory):
        folder = shutil.copytree(demo_repository, tmp_path_factory.mktemp("trouble") / "models")
        config = folder / "spleen_seg/config.pbtxt"
        config.write_text(
            config.read_text()
            .replace("max_queue_size: 16", "max_queue_size: 1")
            .replace("600000000", "4000000")
        )
        broken = shutil.copytree(folder / "segmentation_3d", folder / "broken")
        (broken / "config.pbtxt").write_text(
            (broken / "config.pbtxt").read_text().replace("segmentation_3d", "broken")
        )
        (broken / "1/model.pt").write_text("no network")
        shutil.copytree(folder / "segmentation_3d", folder / "misnamed")
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, models):
        with serving(models) as server:
            yield server

    def test_a_broken_model_leaves_the_others_serving(self, server):
        assert "Warning: broken cannot be served" in server.said
        listed = command("models", "--url", server.http_url).stdout
        assert [line.split()[:3] for line in listed.splitlines()] == [
            ["segmentation_3d", "v1", "other"],
            ["spleen_seg", "v1", "segmentation"],
        ]

    def test_a_config_that_triton_rejects_is_explained_at_the_start_and_later(self, server, models):
        assert "misnamed cannot be served: unexpected directory name 'misnamed'" in server.said
        config = models / "misnamed/config.pbtxt"
        config.write_text(config.read_text().replace("max_batch_size: ", "max_batch_size: -"))
        wait_until(lambda: "misnamed cannot be loaded: 'max_batch_size' must be" in server.said)

    def test_both_sides_heed_a_configured_limit(self, server, client):
        with pytest.raises(InferenceServerException, match="limit of 4,000,000"):
            infer(server.grpc_url, np.zeros((200, 200, 101)))
        with pytest.raises(ScanError, match="limit of 4,000,000"):
            client.segment(np.zeros((200, 200, 101)))
        assert server.said.count("status=too_large") == 1
        assert served_card(server)["limits"]["max_input_voxels"] == 4_000_000

    def test_an_expired_request_stops_between_batches(self, server):
        before = server.network_calls()
        with Client(server.grpc_url, timeout=0.5) as client, pytest.raises(DeadlineError):
            long_request(client)
        wait_until(lambda: "status=cancelled" in server.said)
        assert server.network_calls() - before < 25

    def test_a_full_queue_is_waited_out_and_counts_as_alive(self, server, client, flank):
        stop = threading.Event()

        def load():
            while not stop.is_set():
                assert (
                    dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen)
                    > 0.95
                )

        def refused():
            try:
                infer(server.grpc_url, flank.voxels)
            except InferenceServerException as error:
                return error.status()

        with ThreadPoolExecutor(4) as pool:
            loads = [pool.submit(long_request, client, 1), *(pool.submit(load) for _ in range(3))]
            try:
                assert wait_until(refused) == "StatusCode.UNAVAILABLE"
                command("probe", "--url", server.grpc_url, "--timeout", "2")
            finally:
                stop.set()
            for future in loads:
                future.result()

    def test_the_probe_fails_on_a_hung_network(self, server):
        assert "alive" in command("probe", "--url", server.http_url).stdout
        process = server.child("segmentation_3d")
        process.suspend()
        try:
            command("probe", "--url", server.grpc_url, "--timeout", "0.7", status=1)
        finally:
            process.resume()

    def test_without_its_network_the_answer_is_unavailable_until_it_is_back(
        self, server, models, client, flank
    ):
        (models / "segmentation_3d").rename(models.parent / "away")
        wait_until(lambda: "Unloaded segmentation_3d" in server.said)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*segmentation_3d"):
            infer(server.grpc_url, flank.voxels)
        (models.parent / "away").rename(models / "segmentation_3d")
        wait_until(lambda: "Loaded segmentation_3d" in server.said)
        assert "has died" not in server.said
        assert dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen) > 0.95

    @pytest.mark.slow
    @pytest.mark.parametrize("victim", ["spleen_seg", "segmentation_3d", "tritonserver"])
    def test_a_process_killed_in_mid_request_is_replaced(self, server, client, victim):
        prefix, calls = region_prefix(server), server.network_calls()
        regions = {name for name in shm_files() if name.startswith(prefix)}
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(long_request, client)
            wait_until(lambda: server.network_calls() > calls)
            server.child(victim).kill()
            assert answer.result().report["windows"]["run"] == 100
        assert len(regions) == 3  # the pipeline's, the network's and the progress model's
        assert not regions & shm_files()

    @pytest.mark.ci
    def test_a_new_version_is_taken_up_without_failing_a_request(
        self, server, models, client, flank, tmp_path
    ):
        first = client.segment(flank.voxels, affine=flank.affine)
        bright = str(bright_bundle(tmp_path / "bright"))
        add(bright, models, AddOptions("spleen_seg", "segmentation_3d", check=False), print)

        def answers_as_version_2():
            """Plain calls, which no retry can rescue. The new card makes Triton reload version 1."""
            time.sleep(0.3)
            return infer(server.grpc_url, flank.voxels[::2, ::2, ::2])[1]["model_version"] == 2

        deaths = server.said.count("has died")
        wait_until(answers_as_version_2, 120)
        newest, pinned = (
            client.segment(flank.voxels, affine=flank.affine, version=v) for v in (None, 1)
        )
        assert dice(newest.mask, flank.voxels > 50) == 1 and np.array_equal(pinned.mask, first.mask)
        assert newest.report["weights"] != pinned.report["weights"] == first.report["weights"]
        with Client(server.grpc_url) as fresh:
            (card,) = [model["card"] for model in fresh.models() if model["name"] == "spleen_seg"]
        spleen = {
            "labels": [{"value": 1, "name": "spleen", "channel": 0}],
            "modes": ["exact", "fast", "focused"],
            "probabilities": True,
            "proof": None,
            "axis_order": "RAS",
        }
        assert card["versions"] == {
            "1": spleen | {"weights": first.report["weights"]},
            "2": spleen | {"weights": newest.report["weights"]},
        }
        assert server.said.count("has died") == deaths

    def test_a_changed_signature_is_not_taken_up(self, server, models, flank):
        config = models / "spleen_seg/config.pbtxt"
        config.write_text(config.read_text().replace("TYPE_FP32", "TYPE_INT16"))
        wait_until(lambda: "changed its signature" in server.said)
        assert infer(server.grpc_url, flank.voxels, flank.affine)[0].any()


class Pair(torch.nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor):
        return left - right, torch.full_like(left, len(left))


def test_the_torchscript_runtime_honours_tensor_names_and_dynamic_batching(tmp_path):
    (tmp_path / "pair/1").mkdir(parents=True)
    torch.jit.script(Pair()).save(tmp_path / "pair/1/model.pt")
    tensors = zip(
        ("input", "input", "output", "output"), ("b__1", "a__0", "size__1", "gap__0"), strict=True
    )
    (tmp_path / "pair/config.pbtxt").write_text(
        'platform: "pytorch_libtorch" max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 20000000 }\n'
        + "".join(
            f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [1] }}\n'
            for side, name in tensors
        )
    )
    with (
        EmbeddedServer(tmp_path) as server,
        tritonclient.grpc.InferenceServerClient(server.grpc_url[7:]) as raw,
    ):

        def call(rows):
            values = {"a__0": np.full((rows, 1), 10 * rows, "f"), "b__1": np.ones((rows, 1), "f")}
            inputs = [
                tritonclient.grpc.InferInput(n, v.shape, "FP32").set_data_from_numpy(v)
                for n, v in values.items()
            ]
            return [
                raw_result.as_numpy(n).ravel().tolist()
                for raw_result in [raw.infer("pair", inputs)]
                for n in ("gap__0", "size__1")
            ]

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(call, (1, 2))) == [[[9], [3]], [[19, 19], [3, 3]]]
