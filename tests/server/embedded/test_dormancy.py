"""Models that start at their first request, and give their memory back when others are in use."""

import shutil

import numpy as np
import psutil
import pytest

from benchmarks.serve import wait_until
from monai_triton import Client, ServerError
from monai_triton.core.scan import Scan
from monai_triton_server.embedded import dormancy
from monai_triton_server.embedded.server import EmbeddedServer
from monai_triton_server.repository import layout
from tests.support.thresholds import AFFINE, added, body

SCAN = Scan(body().voxels, AFFINE)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = tmp_path_factory.mktemp("dormancy") / "models"
    added(models, "rough", {"organ": 50})
    added(models, "spots", {"spot": 200}, "crop: {model: rough, labels: organ}")
    for name in ("rough", "spots"):
        config = layout.read_config(models / name)
        layout.set_parameters(config, {"start_on_request": "true"})
        (models / name / layout.CONFIG).write_text(layout.config_text(config))
    return models


def with_torch(server):
    """The models whose process has loaded it."""
    found = set()
    for process in psutil.Process(server._process._watchdog.pid).children(recursive=True):
        try:
            if any("libtorch" in mapped.path for mapped in process.memory_maps()):
                found |= {part[:-4] for part in process.cmdline() if part.endswith("_0_0")}
        except psutil.Error:  # it has just been replaced
            pass
    return found


@pytest.mark.ci
def test_only_the_models_that_were_used_last_hold_memory(models, monkeypatch):
    monkeypatch.setattr(dormancy, "IDLE_S", 1)
    said = []
    with (
        EmbeddedServer(models, say=said.append, device="cpu") as server,
        Client(server.grpc_url) as client,
    ):
        assert server.models == ["rough", "rough_network", "spots", "spots_network"]
        assert not with_torch(server)
        first = client.segment(SCAN, model="spots")
        assert with_torch(server) == {"spots", "spots_network", "rough_network"}
        client.segment(SCAN, model="rough")
        wait_until(lambda: with_torch(server) == {"rough", "rough_network"})
        assert not server._dormancy.due(server._loaded, server._process.statistics())
        again = client.segment_several(SCAN, ["rough", "spots"])["spots"]
        assert first.mask.any() and np.array_equal(again.mask, first.mask)
        assert "spots" not in with_torch(server)  # it ran in the other's process
    assert not said


@pytest.mark.slow
def test_a_model_that_cannot_start_names_the_cause(models, tmp_path):
    models = shutil.copytree(models, tmp_path / "models")
    file = models / "spots/1/pipeline.json"
    file.write_text(file.read_text().replace("SlidingWindowInferer", "Other", 1))
    with EmbeddedServer(models, device="cpu") as server, Client(server.grpc_url) as client:
        for _ in range(2):
            with pytest.raises(ServerError, match="spots cannot start: the inferer Other"):
                client.segment(SCAN, model="spots")
        assert client.segment_several(SCAN, ["spots", "rough"]).errors.keys() == {"spots"}
