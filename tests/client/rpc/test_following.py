"""Long runs on a real server: their progress, their cancellation, and what must not end them."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks.perf_analyzer import perf_analyzer
from benchmarks.serve import BIN, wait_until
from monai_triton import Client, DeadlineError, Progress, ServerUnavailableError
from monai_triton.cli import bar
from monai_triton.rpc import progress
from monai_triton.rpc.connection import Deadline, InferenceRequest, InputTensor, ProgressTimeout
from monai_triton_server.embedded import server as embedded
from monai_triton_server.packing.check import models_to_pack
from monai_triton_server.repository import layout
from tests.client.rpc.slow import Slowed, long_scan
from tests.support import ROOT, plain_triton, save_nifti, serving
from tests.support.cohort import block, command, rows
from tests.support.replicas import gives_the_right_mask, haproxy

CI, SLOW = pytest.mark.ci, pytest.mark.slow
BOTH = pytest.mark.parametrize("protocol", ["grpc", "http"])
OWN_MODELS = ROOT / "server/monai_triton_server/backend/models"
HANG_S = 100


@pytest.fixture(scope="module")
def slowed(server, tmp_path_factory):
    model = Slowed(server, tmp_path_factory.mktemp("slowed"))
    config = layout.read_config(model.repository / "bright")
    config.dynamic_batching.default_queue_policy.max_queue_size = 2
    (model.repository / "bright" / layout.CONFIG).write_text(layout.config_text(config))
    with serving(model.repository) as model.server:
        yield model


@pytest.fixture
def slow(slowed):
    """Each call takes a quarter of a second, and the server is left idle."""
    slowed.set_call_s(0.25)
    yield slowed
    slowed.set_call_s(0)
    with connect(slowed) as client:
        assert gives_the_right_mask(client)


def connect(slowed, protocol="grpc", **options):
    url = getattr(slowed.server, f"{protocol}_url")
    return Client(url, **{"model": "bright", "transport": "wire"} | options)


def segment(client, scan=None, **options):
    """What `progress` was told, on the way to the right mask."""
    scan, told = scan or long_scan(), []
    result = client.segment(scan.voxels, affine=scan.affine, **{"progress": told.append} | options)
    assert np.array_equal(result.mask, scan.spleen)
    return told


def between(told):
    return sorted({progress.done for progress in told} - {0, 1})


def cancelled(model):
    return model.server.said.count("status=cancelled")


@BOTH
def test_progress_rises_to_the_end_while_the_time_left_falls(slow, protocol):
    with connect(slow, protocol) as client:
        told = segment(client)
        assert [model["name"] for model in client.models()] == ["bright", "bright_network"]
    shares = [progress.done for progress in told]
    assert shares == sorted(shares) and len(between(told)) >= 2 and told[-1] == Progress(1, 0)
    left = [progress.seconds_left for progress in told if progress.done]
    assert left[0] > left[-2] >= 0


def test_a_quick_scan_asks_nothing_more(slow, monkeypatch):
    slow.set_call_s(0)
    monkeypatch.setattr("monai_triton.rpc.monitor._SHOWN_EVERY_S", 30)
    monkeypatch.setattr(progress, "ask", lambda *_, **__: pytest.fail("it asked"))
    with connect(slow) as client:
        assert segment(client, block()) == [Progress(1, 0)]


@BOTH
def test_an_error_of_the_callback_comes_out_as_it_is_and_stops_the_server(slow, protocol):
    mine, calls, before = (
        ServerUnavailableError("which the client would retry"),
        [],
        cancelled(slow),
    )

    def stop(progress):
        assert threading.current_thread() is threading.main_thread()
        if progress.done:
            calls.append(slow.calls)
            raise mine

    with connect(slow, protocol) as client, pytest.raises(ServerUnavailableError) as raised:
        segment(client, long_scan(slices=2000), progress=stop)
    wait_until(lambda: cancelled(slow) > before)
    assert raised.value is mine and len(calls) == 1 and slow.calls <= calls[0] + 2


@CI
@BOTH
def test_an_explicit_timeout_ends_a_run_that_advances_and_the_server_stops(slow, protocol):
    before = cancelled(slow)
    with connect(slow, protocol, timeout=1) as client, pytest.raises(DeadlineError, match="in 1 s"):
        segment(client, long_scan(slices=2000))
    wait_until(lambda: cancelled(slow) > before)


def test_the_default_timeout_spares_a_run_and_those_in_or_before_its_queue(slow, monkeypatch):
    monkeypatch.setattr("monai_triton.rpc.replicas._LONGEST_PAUSE_S", 0.2)
    with (
        connect(slow, "http", timeout=ProgressTimeout(1.5)) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        calls, started = slow.calls, time.monotonic()
        first = pool.submit(segment, client, long_scan(slices=500), progress=None)
        slow.wait_for_a_call(calls)
        behind = [pool.submit(segment, client, block(seed)) for seed in range(3)]
        first.result()
        assert time.monotonic() - started > 1.5
        for told in (future.result() for future in behind):
            assert told[0] == Progress(0, None)


def test_only_a_timeout_that_is_not_given_is_patient(slow, monkeypatch):
    timeouts = []
    monkeypatch.setattr(Client, "_describe", lambda self, **_: timeouts.append(self._timeout))
    for given in ((), ("--timeout=600",)):
        with pytest.raises(AttributeError):
            command("segment", "scan.nii", "-o", "out", f"--url={slow.server.grpc_url}", *given)
    timeouts += [Client()._timeout, Client(timeout=600.0)._timeout]
    assert [isinstance(seconds, ProgressTimeout) for seconds in timeouts] == [
        True,
        False,
        True,
        False,
    ]


@CI
def test_a_run_that_hangs_is_given_up_though_other_models_work(slow):
    slow.set_call_s(HANG_S)
    with connect(slow, timeout=ProgressTimeout(1.5)) as client:
        connection = client._replicas.all[0].connection
        before = connection.executions(Deadline(5))

        def other_work(_):
            zeros = InputTensor("FP32", (1, 1, 8, 8, 8), np.zeros(512, np.float32))
            request = InferenceRequest(
                "bright_network", "", {"INPUT__0": zeros}, {"OUTPUT__0": None}
            )
            connection.infer(request, Deadline(5))

        for _ in ("running", "queued"):
            with pytest.raises(DeadlineError, match=r"no progress for 1.5 s$"):
                segment(client, progress=other_work)
        assert connection.executions(Deadline(5)) > before + 4


def test_a_probe_spares_a_long_call_of_the_network_but_not_an_endless_one(slow, monkeypatch):
    probe = ("probe", "--model=bright", "--timeout=0.6", f"--url={slow.server.grpc_url}")
    slow.set_call_s(HANG_S)
    with connect(slow) as client, ThreadPoolExecutor(1) as pool:
        calls, run = slow.calls, pool.submit(segment, client)
        try:
            slow.wait_for_a_call(calls)
            assert "busy" in command(*probe).stdout
            monkeypatch.setattr(progress, "LONGEST_STEP_S", 0.01)
            command(*probe, status=1)  # and its questions to the board did not count as work
        finally:
            slow.set_call_s(0)
        run.result()


@SLOW
def test_a_probe_passes_on_an_idle_network_that_is_slower_than_its_timeout(slow):
    probe = ("probe", "--model=bright", f"--url={slow.server.grpc_url}")
    slow.set_call_s(2.5)
    assert "alive" in command(*probe).stdout
    assert "busy" in command(*probe, "--timeout=0.6").stdout


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """The real command, and a function that gives what it has shown so far."""
    (ours, theirs), shown = pty.openpty(), bytearray()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [BIN / arguments[0], *map(str, arguments[1:])],
        stdout=theirs,
        stderr=theirs,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` ignores it
    )
    os.close(theirs)

    def read():
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown.extend(chunk)

    (reader := threading.Thread(target=read)).start()
    try:
        yield process, lambda: re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace"))
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(ours)


@pytest.mark.parametrize(
    ("protocol", "scans", "number"),
    [
        pytest.param("http", 4, signal.SIGINT, marks=CI),
        pytest.param("grpc", 1, signal.SIGINT, marks=SLOW),
        pytest.param("grpc", 4, signal.SIGTERM, marks=SLOW),
        pytest.param("http", 1, signal.SIGTERM, marks=SLOW),
    ],
)
def test_the_command_shows_a_bar_and_ctrl_c_stops_the_server(
    slow, tmp_path, protocol, scans, number
):
    for seed in range(scans):
        save_nifti(long_scan(seed, 2000), tmp_path / f"in/ct{seed}.nii")
    out = tmp_path / ("out" if scans > 1 else "mask.nii")
    url = getattr(slow.server, f"{protocol}_url")
    call = ("monai-triton", "segment", tmp_path / "in", "-o", out, "--model=bright", "--url", url)
    row = r"ct\d.nii" if scans > 1 else "Segmenting"
    with on_a_terminal(*call) as (process, shown):
        wait_until(lambda: re.search(rf"{row} .* [1-9]\d?% 0:\d\d:\d\d left", shown()))
        slow.set_call_s(HANG_S)
        time.sleep(0.3)
        calls = slow.calls
        process.send_signal(number)
        assert process.wait(20) == 128 + number and "Traceback" not in shown()
    slow.set_call_s(0)
    with connect(slow) as client:  # it comes last in the queue
        assert gives_the_right_mask(client)
    assert slow.calls - calls <= min(scans, 3)  # a queued scan may begin a call before it hears
    assert scans == 1 or not any(row["error"] for row in rows(out))


@CI
def test_without_a_terminal_a_long_scan_gets_a_few_lines(slow, tmp_path, monkeypatch):
    monkeypatch.setattr(bar, "_FIRST_LINE_S", 0.8)
    scan, url = save_nifti(long_scan(), tmp_path / "ct.nii"), slow.server.http_url
    said = command("segment", scan, "-o", tmp_path / "mask.nii", "--model=bright", "--url", url)
    assert re.search(r"^\S*ct.nii: \d+%, 0:00:\d\d left$", said.stderr, re.M), said.stderr
    assert "left" not in said.stdout and "\x1b" not in said.stderr


@SLOW
def test_each_scan_has_its_own_progress_on_two_instances(slow):
    slow.add_twice()
    wait_until(lambda: "Loaded twice" in slow.server.said, 120)
    with connect(slow, "http", model="twice") as client, ThreadPoolExecutor(2) as pool:
        long = pool.submit(segment, client, long_scan(0, 700))
        time.sleep(0.2)
        short = segment(client, long_scan(1))
        assert not long.done()
    assert len(between(short)) >= 2 and len(between(long.result())) > len(between(short))


@SLOW
def test_each_replica_tells_of_its_own_scans(slow, server, tmp_path):
    other = Slowed(server, tmp_path)
    other.set_call_s(0.25)
    with (
        serving(other.repository) as second,
        Client([slow.server.http_url, second.grpc_url], model="bright") as client,
        ThreadPoolExecutor(2) as pool,
    ):
        client._identify()
        before = slow.calls, other.calls
        told = list(pool.map(lambda seed: segment(client, long_scan(seed)), range(2)))
    assert slow.calls > before[0] + 3 and other.calls > before[1] + 3
    assert all(len(between(one)) >= 2 for one in told)


@SLOW
def test_questions_find_the_scans_server_behind_a_balancer_of_connections(slow, server, tmp_path):
    other = Slowed(server, tmp_path)
    other.set_call_s(0.25)
    with (
        serving(other.repository) as second,
        haproxy(tmp_path, [slow.server, second], "http", mode="tcp") as port,
        Client(f"http://127.0.0.1:{port}", model="bright", timeout=ProgressTimeout(2)) as client,
    ):
        assert len(between(segment(client, long_scan(slices=900)))) >= 2


def for_plain_triton(server, tmp_path, with_board):
    model = Slowed(server, tmp_path)
    if with_board:
        shutil.copytree(OWN_MODELS, model.repository, dirs_exist_ok=True)
    for folder in models_to_pack(model.repository):
        config = layout.read_config(folder)
        del config.parameters[layout.ENVIRONMENT]
        (folder / layout.CONFIG).write_text(layout.config_text(config))
    return model


@CI
def test_progress_goes_on_when_the_board_is_loaded_anew(server, tmp_path):
    model, told = for_plain_triton(server, tmp_path, with_board=True), []
    control = ("--model-control-mode=explicit", "--load-model=*")
    with (
        plain_triton(model.repository, tmp_path, *control) as (url, _),
        Client(url, model="bright") as client,
        tritonclient.grpc.InferenceServerClient(url[7:]) as raw,
        ThreadPoolExecutor() as pool,
    ):
        model.set_call_s(HANG_S)
        running = pool.submit(segment, client, long_scan(slices=600), progress=told.append)
        model.wait_for_a_call(0)
        (model.repository / "monai_triton_progress/1/model.py").touch()
        raw.load_model("monai_triton_progress")
        model.set_call_s(0.4)
        running.result()
    assert len(between(told)) > 2


@SLOW
@pytest.mark.parametrize("with_board", [False, True])
def test_a_plain_triton_tells_progress_if_it_is_given_the_board(server, tmp_path, with_board):
    model = for_plain_triton(server, tmp_path, with_board)
    model.set_call_s(0.4)
    with (
        plain_triton(model.repository, tmp_path) as (url, _),
        Client(url, model="bright", timeout=ProgressTimeout(2)) as client,
    ):
        told, followed = segment(client), model.calls
        model.set_call_s(0)
        segment(client, progress=None)
    assert len(told) > 4 and bool(between(told)) == with_board and model.calls == 2 * followed


@SLOW
def test_a_scan_goes_on_when_the_board_is_frozen(slow):
    process = slow.server.child("monai_triton_progress")
    process.suspend()
    try:
        with connect(slow, "http") as client:
            assert not between(segment(client))
    finally:
        process.resume()


@SLOW
def test_a_stopping_server_waits_for_a_run_that_advances(server, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_DRAIN_S", 0.5)
    model = Slowed(server, tmp_path)
    model.set_call_s(2)
    with ThreadPoolExecutor(1) as pool:
        with embedded.EmbeddedServer(model.repository) as model.server:
            client = connect(model)
            run = pool.submit(segment, client)
            model.wait_for_a_call(0)
        assert len(between(run.result())) >= 2
    client.close()


@SLOW
def test_run_shows_the_bar(server, tmp_path):
    model, scan = Slowed(server, tmp_path), save_nifti(long_scan(), tmp_path / "ct.nii")
    model.set_call_s(0.4)
    call = ("run", scan, "-o", tmp_path / "mask.nii", "--repository", model.repository)
    with on_a_terminal("monai-triton-server", *call) as (process, shown):
        assert process.wait(120) == 0
    assert re.search(r"Segmenting .* \d+% 0:00:\d\d left", shown())


@SLOW
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_sees_a_long_run_as_one_request_and_all_its_time(slow, protocol):
    slow.set_call_s(0.7)
    address = getattr(slow.server, f"{protocol}_url")[7:]
    arguments = f"-m bright -i {protocol} -u {address} --input-data zero --request-count 3"
    said = perf_analyzer([*arguments.split(), "--shape", "INPUT0:24,22,20"])
    assert "Successful request count: 3" in said, said
    assert int(re.search(r"compute infer (\d+) usec", said)[1]) > 700_000
