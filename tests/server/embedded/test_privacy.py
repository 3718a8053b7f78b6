"""What another account of the machine can read of a server."""

import contextlib
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
import tritonclient.http
from tritonclient.utils import InferenceServerException

from monai_triton import Client
from monai_triton_server.embedded import shadow
from monai_triton_server.repository.survey import survey
from tests.support import plain_triton, serving, shm_files


def readable_by_others(file):
    """By trying, where the tests may switch accounts."""
    if os.getuid() or not Path("/proc/self/uid_map").read_text().split()[2:] > ["1"]:
        return bool(Path(file).stat().st_mode & 0o044)
    nobody = {"user": 65534, "group": 65534, "extra_groups": []}
    return not subprocess.run(["head", "-c1", file], capture_output=True, **nobody).returncode


def holding(content):
    return [f for name in shm_files() if content in (f := Path("/dev/shm", name)).read_bytes()]


def leaked_by_a_request(url, flank):
    """The files that still hold the scan and that others can read."""
    voxels = flank.voxels + 0.123
    with Client(url, transport="wire") as client:
        client.segment(voxels.copy("C"), affine=flank.affine)
    files = holding(voxels[30, 30].astype("f4").tobytes())
    assert files, "the scan passes through shared memory"
    return list(filter(readable_by_others, files))


def test_the_embedded_servers_memory_and_its_key_are_its_own(server, flank):
    assert leaked_by_a_request(server.grpc_url, flank) == []
    lines = " ".join(part for process in server.family() for part in process.cmdline())
    keys = set(re.findall(r"(monai-triton-launcher)=(\w+)", lines))
    assert keys
    with tritonclient.http.InferenceServerClient(server.http_url.split("://")[1]) as raw:
        for key in keys:
            with pytest.raises(InferenceServerException, match="restricted"):
                raw.get_model_repository_index(headers=dict([key]))


@pytest.mark.slow
def test_the_embedded_servers_memory_is_never_open_even_while_it_loads(repository):
    before, modes, done = shm_files(), {}, threading.Event()

    def watch():
        while not done.wait(0.002):
            for name in shm_files() - before:
                with contextlib.suppress(FileNotFoundError):
                    modes.setdefault(name, Path("/dev/shm", name).stat().st_mode & 0o777)

    (watcher := threading.Thread(target=watch)).start()
    try:
        with serving(repository):
            pass
    finally:
        done.set(), watcher.join()
    assert len(modes) >= 3 and set(modes.values()) == {0o600}


@pytest.mark.ci
def test_a_users_own_triton_closes_its_memory_at_each_load(repository, flank, tmp_path):
    (models := tmp_path / "shadow").mkdir()
    shadow.link_progress_model(models)
    for entry in survey(repository).values():
        shadow.link(entry, models, None)
    before = shm_files()
    with plain_triton(models, tmp_path) as (url, _):
        made = [Path("/dev/shm", name) for name in shm_files() - before]
        assert len(made) == 3 and not any(map(readable_by_others, made))
        assert leaked_by_a_request(url, flank) == []
