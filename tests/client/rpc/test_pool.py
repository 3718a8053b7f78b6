"""Regions of shared memory: private, reused, and always released."""

import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.serve import wait_until
from monai_triton import Client, ScanError, ServerError
from monai_triton.rpc import region
from monai_triton.rpc.connection import Deadline
from tests.support import registered
from tests.support.cohort import AFFINE, block
from tests.support.replicas import gives_the_right_mask, regions_of


def test_regions_are_private_reused_and_released_even_after_an_error(server, bright_client):
    before, voxels = regions_of(), block().voxels
    with Client(server.http_url, model="bright") as client:
        first = client.segment(voxels, affine=AFFINE)
        (name,) = regions_of() - before
        assert stat.S_IMODE((region.SHM_FOLDER / name).stat().st_mode) == 0o600
        with pytest.raises(ScanError, match="NaN"):
            client.segment(voxels * np.nan, affine=AFFINE)
        client.segment(-voxels[:15], affine=AFFINE)
        assert regions_of() - before == {name}
        assert np.array_equal(first.mask, block().spleen), "a result is no view of the region"
        assert gives_the_right_mask(bright_client)
        bright_client.close()
        assert registered(server) == {name}
    assert regions_of() == before and not registered(server)


def test_a_region_that_the_server_forgot_is_replaced(server, bright_client):
    assert gives_the_right_mask(bright_client)
    (name,) = registered(server)
    (replica,) = bright_client._replicas.all
    wait_until(
        lambda: replica.regions._unregister("system", name, Deadline(10))
    )  # as a restart does
    result = bright_client.segment(block(1).voxels, affine=AFFINE)
    assert result.report["transport"] == "shm" and np.array_equal(result.mask, block(1).spleen)


def test_auto_sends_bytes_when_the_server_cannot_see_the_memory(
    server, bright_client, tmp_path, monkeypatch
):
    monkeypatch.setattr(region, "SHM_FOLDER", tmp_path)  # as in a container of its own
    report = bright_client.segment(block().voxels, affine=AFFINE).report
    bright_client.close()
    assert report["transport"] == "wire"
    assert "cannot open this client's shared memory" in report["transport_reason"]
    with (
        Client(server.http_url, model="bright", transport="shm") as client,
        pytest.raises(ServerError, match="cannot open"),
    ):
        client.segment(block().voxels, affine=AFFINE)
    assert not list(tmp_path.iterdir())


def test_a_killed_clients_regions_are_reclaimed_and_no_others(server, bright_client):
    assert gives_the_right_mask(bright_client)
    living = registered(server)
    script = (
        f"import monai_triton, numpy, os; c = monai_triton.Client('{server.grpc_url}');"
        "c.segment(numpy.zeros((9, 9, 9)), model='bright'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (abandoned,) = registered(server) - living
    with Client(server.grpc_url, model="bright") as later:
        assert gives_the_right_mask(later)
    assert registered(server) == living <= regions_of()
    assert not (region.SHM_FOLDER / abandoned).exists()


def test_closing_during_a_call_gives_an_error_and_no_blank_mask(server, bright_client, monkeypatch):
    read = region.SystemRegion.read
    monkeypatch.setattr(region.SystemRegion, "read", lambda *a: bright_client.close() or read(*a))
    with pytest.raises(ServerError, match="closed during the call"):
        bright_client.segment(block().voxels, affine=AFFINE)
    assert not registered(server)
