"""`run` as a job on a node that it shares with others."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest

from benchmarks.serve import BIN, wait_until
from monai_triton import MonaiTritonError
from monai_triton_server.embedded.device import DeviceChoice
from monai_triton_server.embedded.preflight import Ports, claimed_ports
from monai_triton_server.embedded.process import _environment
from tests.server.cli.jobs import (
    assert_whole,
    confined,
    gated,
    let_through,
    signal_all,
    without_thread_settings,
    write_cases,
)
from tests.support import is_alive, save_nifti, shm_files, snapshot
from tests.support.bundles import bright_bundle
from tests.support.study import column

CASES = 12


def left_on_the_node():
    return shm_files() | set(Path(tempfile.gettempdir()).glob("monai-triton-server-*"))


@pytest.fixture
def start(tmp_path):
    """Starts `run` into a folder, with its output in a log beside that."""
    started = []

    def start(out, *arguments, within=(), **environment):
        command = (*within, BIN / "monai-triton-server", "run", "-o", tmp_path / out, *arguments)
        with (log := tmp_path / f"{len(started)}.log").open("w") as file:
            variables = without_thread_settings() | {k: str(v) for k, v in environment.items()}
            job = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=variables)
        job.said = log.read_text
        started.append(job)
        return job

    yield start
    for job in started:
        job.kill()
        job.wait()


def ended(job, status=0):
    assert job.wait(600) == status and "Traceback" not in job.said(), job.said()
    return job.said()


def after(scans, job):
    wait_until(lambda: job.said().count("_mask.nii.gz") == scans or job.poll() is not None, 300)
    assert job.poll() is None, job.said()
    return job


def test_no_other_job_is_given_a_port_before_triton_listens_there():
    with contextlib.ExitStack() as stack:  # of so many ports that were let go, some would repeat
        claims = [
            stack.enter_context(claimed_ports("127.0.0.1", Ports(0, 0, 0))) for _ in range(200)
        ]
        assert len({port for ports in claims for port in ports}) == 600
        socket.create_server(("127.0.0.1", claims[0].grpc)).close()
    twice = claimed_ports("127.0.0.1", Ports(claims[0].http, claims[0].http, 0))
    with pytest.raises(MonaiTritonError, match="--grpc-port"), twice:
        pass


@pytest.mark.parametrize(("given", "seen"), [("3", "3"), ("5,2", "5"), ("GPU-b,GPU-a", "GPU-b")])
def test_triton_sees_only_the_jobs_own_gpu(monkeypatch, tmp_path, given, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    assert _environment(DeviceChoice(0), {0}, tmp_path)["CUDA_VISIBLE_DEVICES"] == seen


@pytest.mark.ci
def test_sigterm_to_every_process_ends_a_job_with_its_table_written(
    start, bright_repository, tmp_path
):
    models, before = gated(bright_repository, tmp_path), left_on_the_node()
    let_through(tmp_path, 2)
    job = after(2, start("out", "--manifest", write_cases(tmp_path, CASES), "--repository", models))
    for server in psutil.Process(job.pid).children(recursive=True):  # which is not theirs to act on
        server.terminate()
    let_through(tmp_path, 8)
    after(8, job)
    family = signal_all(job, signal.SIGTERM)
    for _ in range(20):  # SLURM repeats it
        time.sleep(0.005)
        job.terminate()
    assert job.wait(60) in (143, -signal.SIGTERM)  # the last may come when Python has ended
    assert not any(word in job.said() for word in ("error", "Warning", "Traceback")), job.said()
    assert not any(map(is_alive, family)) and left_on_the_node() <= before
    errors = column(tmp_path / "out", "error")
    done = {file.name.removesuffix("_mask.nii.gz") for file in tmp_path.glob("out/*_mask.nii.gz")}
    assert (len(errors), len(done)) == (CASES, 8)
    assert done == {case for case, error in errors.items() if not error}
    assert all("not been run yet" in errors[case] for case in errors.keys() - done)


@pytest.mark.slow
def test_a_killed_job_harms_no_other_and_the_next_cleans_up(start, bright_repository, tmp_path):
    models, before = gated(bright_repository, tmp_path), left_on_the_node()
    call = ("--manifest", write_cases(tmp_path, CASES), "--repository", models)
    let_through(tmp_path, 4)
    other = after(4, start("other", *call, "--transport=wire"))  # so that it makes no more files
    of_other = left_on_the_node()
    killed = after(4, start("killed", *call))
    signal_all(killed, signal.SIGSTOP)  # or one would clean up after another
    family = signal_all(killed, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, family)))
    assert len(left_on_the_node() - of_other) >= 5
    assert ended(start("killed", *call, SLURM_ARRAY_TASK_ID=2)).count("(done earlier)") == 4
    assert left_on_the_node() == of_other
    let_through(tmp_path, CASES)
    assert "error" not in ended(other) and left_on_the_node() <= before
    for name in ("killed", "other"):
        assert_whole(tmp_path / name, CASES)


@pytest.mark.slow
def test_jobs_that_start_at_once_on_a_cold_cache(start, tmp_path):
    call = ("--manifest", write_cases(tmp_path, 9), "--weights", bright_bundle(tmp_path / "b"))
    (scratch := tmp_path / ("long" * 50) / ("x" * 200)).mkdir(parents=True)
    variables = {"TMPDIR": scratch, "XDG_CACHE_HOME": tmp_path / "home/cache"}
    jobs = [start("out", *call, "--keep-all", f"--shard={n}/3", **variables) for n in (1, 2, 3)]
    assert not any("Warning" in ended(job) for job in jobs)
    assert_whole(tmp_path / "out", 9)
    assert not list(scratch.glob("monai-triton*"))
    assert len(list(tmp_path.glob("home/cache/monai-triton/exported/*"))) == 1


@pytest.mark.slow
def test_a_read_only_repository_and_a_temporary_folder_as_pbs_names_it(
    start, bright_repository, tmp_path
):
    (scratch := tmp_path / "my scratch/pbs.12[3].head").mkdir(parents=True)
    mount = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    within = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, bright_repository)
    before, manifest = snapshot(bright_repository), write_cases(tmp_path, 2)
    call = ("--manifest", manifest, "--repository", bright_repository)
    ended(start("out", *call, within=within, TMPDIR=scratch))
    assert_whole(tmp_path / "out", 2)
    assert snapshot(bright_repository) == before


@pytest.mark.slow
@pytest.mark.parametrize(("own", "threads"), [({}, 1), ({"OMP_NUM_THREADS": 2}, 2)])
def test_the_models_follow_a_real_cgroup(start, repository, flank, tmp_path, own, threads):
    """The pipeline's process notes its threads. A scan over the limit is refused, and nothing is killed."""
    noted = tmp_path / "threads"
    with (repository / "spleen_seg/1/model.py").open("a") as file:
        file.write(f"import torch\nopen({str(noted)!r}, 'w').write(str(torch.get_num_threads()))\n")
    wide = nibabel.Nifti1Image(np.tile(flank.voxels, (2, 2, 2)), np.diag([7.5, 9, 18, 1]))
    nibabel.save(wide, tmp_path / "wide.nii.gz")
    scans = (tmp_path / "wide.nii.gz", save_nifti(flank, tmp_path / "ct.nii.gz"))
    with confined(1, 3 * 2**29) as within:
        said = ended(start("out", *scans, "--repository", repository, within=within, **own), 1)
    assert noted.read_text() == str(min(threads, len(os.sched_getaffinity(0))))
    assert "over the limit of 1.6 GB" in said and "1 done, 1 failed" in said
    assert json.loads((tmp_path / "out/reports/wide.json").read_text())["error_code"] == "too_large"
