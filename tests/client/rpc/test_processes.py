"""One client in several processes."""

import json
import os
import pickle
import sys

import numpy as np
import pytest

from monai_triton import Client, ScanError
from monai_triton.core.errors import DifferentWeightsError
from tests.support import ROOT, registered, run
from tests.support.cohort import block
from tests.support.replicas import regions_of

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    phantoms = [block(seed) for seed in range(7)]
    file = tmp_path_factory.mktemp("scans") / "scans.npz"
    np.savez(file, scans=[p.voxels for p in phantoms], affine=phantoms[0].affine)
    return file


@pytest.mark.parametrize(
    ("protocol", "transport", "method", "calls"),
    [
        ("grpc", "shm", "fork", 20),
        pytest.param("grpc", "shm", "fork", 100, marks=SLOW),
        pytest.param("http", "shm", "spawn", 100, marks=SLOW),
        pytest.param("http", "wire", "fork", 100, marks=SLOW),
        pytest.param("http", "shm", "fork", 100, marks=SLOW),
        pytest.param("grpc", "wire", "fork", 100, marks=SLOW),
        pytest.param("grpc", "shm", "spawn", 100, marks=SLOW),
        pytest.param("grpc", "wire", "spawn", 100, marks=SLOW),
        pytest.param("http", "wire", "spawn", 100, marks=SLOW),
    ],
)
def test_each_call_from_four_workers_gets_its_own_mask(
    server, scans, protocol, transport, method, calls
):
    url = getattr(server, f"{protocol}_url")
    program = ROOT / "tests/support/workers.py"
    said = run(sys.executable, program, url, transport, method, scans, calls)
    outcome = json.loads(said.stdout)
    assert not regions_of(*outcome.pop("pids")) and not registered(server)
    assert outcome == {
        "distinct": 7,
        "right": calls,
        "transports": [transport],
        "child": 0,
        "parent": True,
        "kept": True,
    }


def test_where_grpc_cannot_survive_a_fork_the_error_says_what_to_do(server):
    script = f"""
import multiprocessing, monai_triton
client = monai_triton.Client("{server.grpc_url}")
client.models()
def models(): return client.models()
with multiprocessing.get_context("fork").Pool(1) as pool:
    try: pool.apply(models)
    except monai_triton.ServerError as error: print(error)
print(len(client.models()) > 0)
"""
    said = run(sys.executable, "-c", script, env=os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"})
    error, parent_works = said.stdout.splitlines()
    assert "forked" in error and "http://" in error and "spawn" in error
    assert parent_works == "True"


def test_a_closed_client_stays_closed_and_errors_cross_processes(client):
    client.close()
    with pytest.raises(ValueError, match="closed"):
        pickle.loads(pickle.dumps(client)).models()
    for error in (ScanError("blank", "blank"), DifferentWeightsError.of("spleen", "a", "b")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert isinstance(pickle.loads(pickle.dumps(Client())), Client)
