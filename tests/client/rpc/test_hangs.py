"""Real servers that are frozen: they accept connections, and answer nothing."""

import contextlib
import json
import shutil
import subprocess

import pytest

from benchmarks.serve import BIN, Serve, wait_until
from monai_triton import Client, DeadlineError
from monai_triton.rpc import watch
from tests.support import dice, left_flank, run, save_nifti

HANGING = """
import os, time
from monai_triton_server.backend import model

class TritonPythonModel(model.TritonPythonModel):
    def execute(self, requests):
        while os.path.exists({flag!r}):
            time.sleep(0.05)
        return super().execute(requests)
"""


@pytest.fixture(scope="module")
def other(demo_repository, tmp_path_factory):
    """A second server, whose model hangs while there is a file named `hang` beside its log."""
    folder = tmp_path_factory.mktemp("other")
    shutil.copytree(demo_repository, folder / "models")
    (folder / "models/spleen_seg/1/model.py").write_text(HANGING.format(flag=f"{folder}/hang"))
    with Serve(folder / "models", folder / "log") as serving:
        yield serving


@pytest.fixture
def cohort(tmp_path):
    for seed in range(12):
        save_nifti(left_flank(seed), tmp_path / f"in/{seed}.nii")
    return ["segment", tmp_path / "in", "-o", tmp_path / "out", "--json", "--mode=fast"]


@contextlib.contextmanager
def frozen(server, what="tritonserver"):
    with contextlib.ExitStack() as thaw:
        if what == "the model's code":
            (flag := server.log.with_name("hang")).touch()
            thaw.callback(flag.unlink)
        else:
            (process := server.child(what)).suspend()
            thaw.callback(process.resume)
        yield


@pytest.mark.parametrize("protocol", ["grpc", pytest.param("http", marks=pytest.mark.slow)])
def test_a_cohort_goes_on_without_a_replica_that_never_answers(server, other, cohort, protocol):
    urls = [f"--url={getattr(s, f'{protocol}_url')}" for s in (other, server)]
    with frozen(other):
        lines = run("monai-triton", *cohort, *urls).stdout.splitlines()
    assert [json.loads(line)["error"] for line in lines] == [None] * 12


@pytest.mark.parametrize("protocol", [pytest.param("grpc", marks=pytest.mark.slow), "http"])
def test_a_cohort_goes_on_when_a_replica_freezes_under_it(server, other, cohort, protocol):
    urls = [f"--url={getattr(s, f'{protocol}_url')}" for s in (other, server)]
    before = other.said.count("status=ok")
    with subprocess.Popen(
        [BIN / "monai-triton", *cohort, *urls], stdout=subprocess.PIPE
    ) as process:
        wait_until(lambda: other.said.count("status=ok") > before)
        with frozen(other):
            lines = process.communicate(timeout=300)[0].splitlines()
    assert [json.loads(line)["error"] for line in lines] == [None] * 12


@pytest.mark.slow
@pytest.mark.parametrize(("what", "timeout"), [("tritonserver", 600), ("the model's code", 8)])
def test_a_cohort_stops_when_its_only_server_freezes(other, cohort, what, timeout):
    command = [BIN / "monai-triton", *cohort, f"--url={other.grpc_url}", f"--timeout={timeout}"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        with frozen(other, what):
            lines, said = process.communicate(timeout=300)
    errors = [error for line in lines.splitlines() if (error := json.loads(line)["error"])]
    assert process.returncode == 1 and "to go; run it again" in said
    assert 0 < len(errors) <= 3 and all("it hangs" in error for error in errors)


def test_a_call_leaves_a_replica_whose_model_hangs(server, other, flank, monkeypatch):
    monkeypatch.setattr(watch, "_STALL_S", 1)
    with Client([other.grpc_url, server.grpc_url], timeout=20) as client:
        client.segment(flank.voxels, affine=flank.affine)
        with frozen(other, "the model's code"):
            for _ in range(4):
                mask = client.segment(flank.voxels, affine=flank.affine).mask
                assert dice(mask, flank.spleen) > 0.95
            assert len(client._replicas.shunned()) == 1


def test_a_frozen_server_is_a_deadline_error_and_is_used_again_once_it_thaws(other, flank):
    with Client(other.http_url, timeout=3) as client:
        with frozen(other), pytest.raises(DeadlineError, match="it hangs"):
            client.segment(flank.voxels, affine=flank.affine)
        client._timeout = 60
        assert dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen) > 0.95


@pytest.mark.slow
def test_a_cohort_stops_when_the_models_process_is_frozen(other, cohort):
    """Triton notices this itself, and refuses each request. It comes last: the model stays down."""
    command = [BIN / "monai-triton", *cohort, f"--url={other.grpc_url}", "--jobs=2"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        with frozen(other, "spleen_seg"):
            lines, said = process.communicate(timeout=300)
    assert "to go; run it again" in said and "is unavailable" in lines.splitlines()[-1]
