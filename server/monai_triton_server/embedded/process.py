"""One life of the `tritonserver` process, and its model control API."""

import collections
import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import urllib3

from monai_triton.allowance import usable_memory
from monai_triton.core.contract import PROGRESS_MODEL
from monai_triton.core.errors import MonaiTritonError
from monai_triton.rpc import progress
from monai_triton.rpc.connection import Deadline, Endpoint
from monai_triton.rpc.protocols import connect
from monai_triton.rpc.region import SHM_FOLDER
from monai_triton_server import gpu
from monai_triton_server.embedded import privacy, shadow, watchdog, wheel
from monai_triton_server.embedded.device import DeviceChoice
from monai_triton_server.embedded.form_bodies import blind_to_forms
from monai_triton_server.embedded.preflight import Ports, temporary_folder
from monai_triton_server.messages import Say
from monai_triton_server.repository import cuda_pool
from monai_triton_server.repository.integrity import FAIL_DAMAGED_VARIABLE
from monai_triton_server.repository.survey import Survey

_START_S = 600
_CONTROL_HEADER = "monai-triton-launcher"
# Why Triton rejects a config is in its log alone, which may reach us a moment after its answer.
_REJECTION = re.compile(r"""E\d{4} [^"]*"Poll failed for model directory '(.+?)': (.*)"$""")
_LOGGED = re.compile(r"[IWE]\d{4} ")
_LOG_DELAY_S = 0.5
_PINNED_BYTES = 2**28  # Triton's default, which it takes at once if there is a GPU
_SPINS = "30000"  # a tenth of OpenMP's default


def address(host: str, port: int) -> str:
    """Return the address at which this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class TritonProcess:
    """Starts the server on a shadow of `entries`, with a CUDA pool of `pool` bytes on their GPUs."""

    def __init__(
        self, entries: Survey, host: str, ports: Ports, device: DeviceChoice, pool: int, log: Say
    ) -> None:
        self._endpoint = Endpoint.parse(f"http://{address(host, ports.http)}", None, None)
        self._secret = secrets.token_hex(16)
        name = watchdog.MARKER_PREFIX + secrets.token_hex(6)
        self._regions, marker = f"{name}_", SHM_FOLDER / f"{name}{watchdog.MARKER_SUFFIX}"
        self._tail: collections.deque[str] = collections.deque(maxlen=200)
        self._rejected: dict[str, str] = {}  # the cause, by model
        self._lacks_pools = False
        self.gpus = device.gpus_for(entries.values())
        self._http = urllib3.PoolManager(retries=False)
        work = Path(tempfile.mkdtemp(prefix=watchdog.WORK_PREFIX, dir=temporary_folder()))
        self.shadow = work / "models"
        try:
            self.shadow.mkdir()
            wheel.write_backends(work / "backends")
            privacy.heed_umask(work / "backends/python/libtriton_python.so")
            shadow.link_progress_model(self.shadow)
            for entry in entries.values():
                shadow.link(entry, self.shadow, device.gpu)
            pools = cuda_pool.pool_flags(self.gpus, pool) if self.gpus else []
            command = [*self._command(work, entries, host, ports), *pools]
            variables = {FAIL_DAMAGED_VARIABLE: "1", watchdog.COMMAND_VARIABLE: json.dumps(command)}
            # torch unpacks a compiled network there, and a model that is killed would leave it behind.
            variables["TMPDIR"] = tempfile.mkdtemp(dir=work)
            with _sigterm_blocked():
                self._watchdog = subprocess.Popen(
                    (sys.executable, "-I", watchdog.__file__, work, marker),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=_environment(device, self.gpus, work) | variables,
                    umask=privacy.UMASK,
                    start_new_session=True,  # Ctrl-C is for the launcher, which lets requests finish
                )
        except BaseException:
            shutil.rmtree(work, ignore_errors=True)
            raise
        self._reader = threading.Thread(target=self._read_log, args=(log,), daemon=True)
        self._reader.start()

    def _command(self, work: Path, entries: Survey, host: str, ports: Ports) -> list[str]:
        restriction = f"model-repository,logging,trace:{_CONTROL_HEADER}={self._secret}"
        return [
            str(blind_to_forms(wheel.root() / "bin" / "tritonserver", work)),
            f"--model-repository={self.shadow}",
            f"--backend-directory={work / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._regions}",
            f"--http-address={host}",
            f"--grpc-address={f'[{host}]' if ':' in host else host}",
            f"--metrics-address={host}",
            f"--http-port={ports.http}",
            f"--grpc-port={ports.grpc}",
            f"--metrics-port={ports.metrics}",
            f"--pinned-memory-pool-byte-size={min(_PINNED_BYTES, usable_memory() // 16)}",
            "--model-control-mode=explicit",
            f"--http-restricted-api={restriction}",
            f"--grpc-restricted-protocol={restriction}",
            "--disable-auto-complete-config",  # it would import every model twice
            "--exit-on-error=false",
            "--strict-readiness=false",
            *(f"--load-model={name}" for name in (*entries, PROGRESS_MODEL)),
        ]

    def _read_log(self, log: Say) -> None:
        assert self._watchdog.stdout
        secret_shows = True
        with self._watchdog.stdout as stream:
            for raw in stream:
                self._tail.append(line := raw.decode(errors="replace").rstrip())
                # A line of the log shows that Triton has read its options.
                if secret_shows and _LOGGED.match(line):
                    secret_shows = False
                    # The server may have ended, or a sandbox may forbid this.
                    with contextlib.suppress(psutil.Error, OSError):
                        for server in psutil.Process(self._watchdog.pid).children():
                            privacy.hide_argument(server.pid, self._secret)
                if rejection := _REJECTION.match(line):
                    self._rejected[rejection[1]] = rejection[2]
                self._lacks_pools |= cuda_pool.NO_POOL in line
                log(line)

    def _post(self, path: str, timeout_s: float) -> Any:
        """Call the model control API, and return its JSON."""
        try:
            response = self._http.request(
                "POST",
                f"{self._endpoint}/v2/repository/{path}",
                body="{}",
                # Triton waits for open connections when it stops.
                headers={_CONTROL_HEADER: self._secret, "Connection": "close"},
                timeout=timeout_s,
            )
        except urllib3.exceptions.HTTPError as error:
            raise MonaiTritonError("the server does not answer") from error
        answer = json.loads(response.data or "{}")
        if response.status != 200:
            raise MonaiTritonError(_cause(answer["error"]))
        return answer

    def wait_until_ready(self, stopping: threading.Event) -> None:
        """Wait until Triton has tried to load every model. Raises with the cause if it ends first."""
        deadline = time.monotonic() + _START_S
        while self.alive and time.monotonic() < deadline and not stopping.wait(0.03):
            if self._lacks_pools:
                raise MonaiTritonError(
                    f"GPU {' or '.join(map(str, sorted(self.gpus)))} has no room for Triton's memory "
                    "pool. See nvidia-smi for what else uses it, or pass --device cpu."
                )
            with contextlib.suppress(MonaiTritonError):
                self._post("index", 2)
                return
        self._reader.join(1)
        errors = [line for line in self._tail if re.match(r"E\d{4} |error", line)] or self._tail
        reason = errors[-1].split("] ", 1)[-1] if errors else "it printed nothing"
        raise MonaiTritonError(f"tritonserver did not start: {reason}")

    def models(self, *states: str) -> set[str]:
        """Return the models with a version in one of these states, such as READY or UNLOADING."""
        return {name for name, _ in self.versions(*states)}

    def versions(self, *states: str) -> set[tuple[str, str]]:
        """Return the name and the number of each version that is in one of these states."""
        found = self._post("index", 10)
        return {(m["name"], m["version"]) for m in found if m.get("state") in states}

    def failures(self) -> dict[tuple[str, int | None], str]:
        """Return why loads failed, by model and version. With no version, the config is at fault."""
        failed = {
            (m["name"], int(m["version"]) if "version" in m else None): _cause(m["reason"])
            for m in self._post("index", 10)
            if m.get("state") == "UNAVAILABLE" and m.get("reason", "unloaded") != "unloaded"
        }
        return failed | {(name, None): why for name, why in self._rejected.copy().items()}

    def load(self, name: str) -> None:
        """Load a model, or load it again as its shadow now has it."""
        self._rejected.pop(name, None)
        try:
            self._post(f"models/{name}/load", _START_S)
        except MonaiTritonError as error:
            time.sleep(_LOG_DELAY_S)
            raise MonaiTritonError(self._rejected.get(name, str(error))) from error

    def unload(self, name: str) -> None:
        """Start to unload a model. This returns at once, and its last requests still finish."""
        self._post(f"models/{name}/unload", 30)

    def is_working(self, model: str = "") -> bool:
        """Whether that model, or else any model, is in a run that advances."""
        with contextlib.closing(connect(self._endpoint)) as connection:
            return progress.is_working(connection, model)

    def statistics(self) -> list[dict[str, Any]]:
        """Return Triton's statistics of each version that is loaded."""
        with contextlib.closing(connect(self._endpoint)) as connection:
            return connection.statistics(Deadline(10))

    @property
    def alive(self) -> bool:
        """Whether the server's process still runs."""
        return self._watchdog.poll() is None

    def orphaned_regions(self) -> set[str]:
        """Return the shared memory of models whose process has died, which Triton 24.10 overlooks."""
        regions = {file.name for file in SHM_FOLDER.glob(f"{self._regions}*")}
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._watchdog.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):  # it may have ended just now
                    regions -= set(process.cmdline())
        return regions

    def stop(self, *, gracefully: bool) -> None:
        """End the server, and wait until it has been cleaned up after."""
        assert self._watchdog.stdin
        try:
            if gracefully:
                with contextlib.suppress(BrokenPipeError):  # it has ended already
                    os.write(self._watchdog.stdin.fileno(), b"x")
                self._watchdog.wait()
        finally:
            self._watchdog.stdin.close()
            self._watchdog.wait()


@contextlib.contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Have the processes that start within the block leave SIGTERM to the launcher.

    SLURM and systemd send it to every process of a job, and Triton would fail the requests in flight.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _environment(device: DeviceChoice, gpus: set[int], work: Path) -> dict[str, str]:
    if not gpus:
        # A pipeline and its network take turns on the same cores. By default, the threads of the one
        # that has just ended would go on spinning for milliseconds.
        spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": _SPINS}
        on_cpu = {"CUDA_VISIBLE_DEVICES": "", gpu.DEVICE_VARIABLE: "cpu"}
        return spin | wheel.environment() | on_cpu
    # Triton takes memory on every GPU that it sees. Hiding an earlier one would renumber the rest.
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = given.split(",") if given else list(map(str, range(max(gpus) + 1)))
    return wheel.environment(wheel.link_driver(work / "driver")) | {
        "CUDA_VISIBLE_DEVICES": ",".join(visible[: max(gpus) + 1]),
        gpu.DEVICE_VARIABLE: "cuda" if device.strict else "auto",
    }


def _cause(message: str) -> str:
    """Return a Python model's error without its traceback."""
    return " ".join(message.split("\n\nAt:")[0].split())


def is_worth_showing(line: str) -> bool:
    """Whether a line of Triton's log is a warning, an error or the line for a request."""
    return bool(re.match(r"[WE]\d{4} ", line)) or "request model=" in line
