"""Real servers that hang: they accept requests, and answer late or never."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monai_triton import Client, DeadlineError, ServerError
from monai_triton.rpc import monitor
from monai_triton.rpc.connection import (
    Deadline,
    Endpoint,
    InferenceRequest,
    InputTensor,
    RegionSpan,
)
from monai_triton.rpc.protocols import connect
from tests.support import registered, save_nifti
from tests.support.cohort import AFFINE, block, command, rows, volume_ml, volumes
from tests.support.replicas import Second, gives_the_right_mask, regions_of

SLOW = pytest.mark.slow
RIGHT_VOLUMES = sorted(volume_ml(block(seed)) for seed in range(12))


@pytest.fixture(scope="module")
def other(server, tmp_path_factory):
    with Second(server, tmp_path_factory.mktemp("other")) as serving:
        yield serving


@pytest.fixture
def cohort(tmp_path):
    for seed in range(12):
        save_nifti(block(seed), tmp_path / f"in/{seed}.nii")
    return ["segment", tmp_path / "in", "-o", tmp_path / "out", "--model=bright"]


@contextlib.contextmanager
def frozen(server, what="tritonserver", *, under_a_scan=False):
    process = server.child(what)
    try:
        with server.holding(then=process.suspend) if under_a_scan else contextlib.nullcontext():
            if not under_a_scan:
                process.suspend()
            yield
    finally:
        process.resume()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_late_answer_cannot_become_the_next_scans_mask(other, protocol):
    with Client(getattr(other, f"{protocol}_url"), model="bright") as client:
        assert gives_the_right_mask(client)
        given_up, client._timeout = regions_of(), 1
        with other.holding(), pytest.raises(DeadlineError, match="within 1 s"):
            client.segment(block(1).voxels, affine=AFFINE)
        client._timeout = 60
        assert gives_the_right_mask(client, 2) and not given_up & regions_of()
    assert not registered(other)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_an_interrupted_call_gives_up_its_region(other, protocol):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with Client(getattr(other, f"{protocol}_url"), model="bright") as client:
        assert gives_the_right_mask(client)
        given_up, previous = regions_of(), signal.signal(signal.SIGINT, signal.default_int_handler)
        with other.holding(then=interrupt), pytest.raises(KeyboardInterrupt):
            client.segment(block(1).voxels, affine=AFFINE)
        signal.signal(signal.SIGINT, previous)
        assert gives_the_right_mask(client, 2)
        assert given_up and not given_up & regions_of()
    assert not registered(other)


def test_close_waits_until_the_server_has_let_go_of_a_region(other):
    client, voxels = Client(other.grpc_url, model="bright"), block().voxels
    assert gives_the_right_mask(client)
    (name,) = registered(other)
    # Triton holds a region for a moment after its reply; a second request makes that moment long.
    image = InputTensor("FP32", (1, *voxels.shape), RegionSpan(name, 4 * voxels.size, 0))
    request = InferenceRequest("bright", "", {"INPUT0": image}, {"REPORT": None})
    connection = connect(Endpoint.parse(other.grpc_url, None, None))
    with ThreadPoolExecutor(1) as pool, other.holding():
        holder = pool.submit(connection.infer, request, Deadline(60))
        other.wait_until_held()
        with pytest.raises(ServerError) as refusal:
            connection.unregister("system", name, Deadline(10))
        assert refusal.value.code == "region_in_use"
        threading.Timer(0.2, other.release).start()
        client.close()
        assert not registered(other)
        holder.result()


@pytest.mark.parametrize(
    ("protocol", "under_a_scan"),
    [
        ("grpc", False),
        ("http", True),
        pytest.param("http", False, marks=SLOW),
        pytest.param("grpc", True, marks=SLOW),
    ],
)
def test_a_cohort_goes_on_without_a_replica_that_freezes(
    server, other, cohort, tmp_path, monkeypatch, protocol, under_a_scan
):
    monkeypatch.setattr(monitor, "_SILENCE_S", 1.5)
    with frozen(other, under_a_scan=under_a_scan):
        command(*cohort, *(f"--url={getattr(s, f'{protocol}_url')}" for s in (other, server)))
    assert volumes(tmp_path / "out") == RIGHT_VOLUMES


@SLOW
@pytest.mark.parametrize(("what", "timeout"), [("tritonserver", 600), ("the model's code", 8)])
def test_a_cohort_stops_when_its_only_server_freezes(other, cohort, tmp_path, what, timeout):
    with frozen(other, under_a_scan=True) if what == "tritonserver" else other.holding():
        said = command(*cohort, f"--url={other.grpc_url}", f"--timeout={timeout}", status=1)
    errors = [row["error"] for row in rows(tmp_path / "out") if row["error"]]
    assert "to go; run it again" in said.stderr
    assert 0 < len(errors) <= 3 and all("it hangs" in error for error in errors)


def test_a_call_leaves_a_replica_whose_model_hangs(server, other, monkeypatch):
    monkeypatch.setattr(monitor, "_STALL_S", 1)
    with (
        Client([other.grpc_url, server.grpc_url], model="bright", timeout=5) as client,
        other.holding(),
    ):
        assert all(gives_the_right_mask(client, seed) for seed in range(4))
        assert len(client._replicas.hung()) == 1


def test_a_frozen_server_is_a_deadline_error_and_is_used_again_once_it_thaws(other):
    with Client(other.http_url, model="bright", timeout=2) as client:
        with frozen(other), pytest.raises(DeadlineError, match="it hangs"):
            client.segment(block().voxels, affine=AFFINE)
        client._timeout = 60
        assert gives_the_right_mask(client)


@SLOW
def test_a_cohort_stops_when_the_models_process_is_frozen(other, cohort):
    """Triton notices this itself, and refuses each request. It comes last: the model stays down."""
    with frozen(other, "bright", under_a_scan=True):
        said = command(*cohort, f"--url={other.grpc_url}", "--jobs=2", status=1).stderr
    other.process.kill()  # asked to stop, it would wait two minutes for the lost model
    assert "to go; run it again" in said and "is unavailable" in said
