"""The embedded server: start it, follow the repository, restart it when it breaks, stop it."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from monai_triton.errors import MonaiTritonError
from monai_triton.transports import region
from monai_triton_server.embedded import preflight, shadow, wheel
from monai_triton_server.embedded.preflight import Ports
from monai_triton_server.embedded.process import TritonProcess, address
from monai_triton_server.repository import layout

_POLL_S = 0.5
# Loading and unloading pass through states that look like a dead process, but only briefly.
_POLLS_TO_BE_SURE = 3
_POLLS_WHILE_UNLOADING = 30  # on a busy machine, a region outlasts its process by seconds
_DRAIN_S = 120
_RETRY_S = 5


def _ignore(_: str) -> None:
    pass


class EmbeddedServer:
    """A context manager. `say` gets the launcher's messages, and `log` the server's own log."""

    def __init__(
        self,
        repository: Path,
        host: str = "127.0.0.1",
        ports: Ports | None = None,
        say: Callable[[str], None] = _ignore,
        log: Callable[[str], None] = _ignore,
    ) -> None:
        self._repository, self._host = repository, host
        self.ports = ports or Ports(0, 0, 0)
        self._say, self._log = say, log
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._seen: dict[str, shadow.Entry] = {}
        self._loaded: dict[str, shadow.Entry] = {}
        self._refused: dict[str, shadow.Entry] = {}
        self.models: list[str] = []

    @property
    def grpc_url(self) -> str:
        return f"grpc://{address(self._host, self.ports.grpc)}"

    @property
    def http_url(self) -> str:
        return f"http://{address(self._host, self.ports.http)}"

    def __enter__(self) -> "EmbeddedServer":
        wheel.check_platform()
        preflight.check_shared_memory()
        self.ports = preflight.claim_ports(self._host, self.ports)
        self._start()
        self._supervisor.start()
        return self

    def _start(self) -> None:
        self._seen = entries = shadow.survey(self._repository)
        shadow.check_servable(self._repository, entries)
        self._loaded = {name: entry for name, entry in entries.items() if not entry.problem}
        self._process = TritonProcess(self._loaded, self._host, self.ports, self._log)
        try:
            self._process.wait_until_ready(self._stopping)
            problems = {
                n: e.problem for n, e in entries.items() if e.problem
            } | self._process.failures()
            ready = self._process.ready_models()
            lines = [f"{name} cannot be served: {problem}" for name, problem in problems.items()]
            called = {entry.network for entry in entries.values()}
            if not any(n not in called and entries[n].network not in problems for n in ready):
                raise MonaiTritonError("\n".join(lines) or "no model loaded")
        except BaseException:
            self._process.stop(gracefully=False)
            raise
        self.models = sorted(ready)
        for line in lines:
            self._say(f"Warning: {line}")
        for name in self.models:
            if (network := entries[name].network) and network not in entries:
                self._say(f"Warning: {name} will answer UNAVAILABLE until {network} is added.")

    def _supervise(self) -> None:
        polls: dict[str, int] = {}  # for how many in a row each region has had no process
        while not self._stopping.wait(_POLL_S):
            polls = {name: polls.get(name, 0) + 1 for name in self._process.orphaned_regions()}
            try:
                if not self._process.alive or self._model_has_died(max(polls.values(), default=0)):
                    self._restart("A model's process" if self._process.alive else "The server")
                else:
                    self._follow_repository()
                    region.remove_abandoned()
            except (MonaiTritonError, OSError) as error:
                if not self._stopping.is_set():
                    self._say(f"Warning: {error}")
                    self._stopping.wait(_RETRY_S)

    def _model_has_died(self, polls: int) -> bool:
        if polls < _POLLS_TO_BE_SURE:
            return False
        if polls >= _POLLS_WHILE_UNLOADING:
            return True
        # In this order, as an unloading model's region goes before its state changes.
        return not self._process.is_unloading() and bool(self._process.orphaned_regions())

    def _restart(self, what: str) -> None:
        self._say(f"{what} has died; restarting.")
        self._process.stop(gracefully=False)
        self._start()
        self._say("Serving again.")

    def _follow_repository(self) -> None:
        entries, before = shadow.survey(self._repository), self._seen
        self._seen = entries
        if entries != before:
            return  # `add` may be half-way: act when two looks agree
        for name in [n for n in self._loaded if n not in entries or _is_emptied(entries[n])]:
            self._process.unload(name)
            shadow.unlink(name, self._process.shadow)
            del self._loaded[name]
            self._say(f"Unloaded {name}, which has left the repository.")
        for name, entry in entries.items():
            if not entry.problem and entry != self._loaded.get(name):
                self._load(name, entry)

    def _load(self, name: str, entry: shadow.Entry) -> None:
        served = self._loaded.get(name)
        if served and layout.signature(served.config) != layout.signature(entry.config):
            if self._refused.get(name) != entry:
                self._say(f"Warning: {name} has changed its signature; restart to serve that.")
            self._refused[name] = entry
            return
        self._loaded[name] = entry
        shadow.link(entry, self._process.shadow)
        try:
            self._process.load(name)
        except MonaiTritonError as error:
            self._say(f"Warning: {name} cannot be loaded: {error}")
        else:
            self._say(f"Loaded {name}, version {', '.join(map(str, entry.versions))}.")

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._stopping.set()
        drained = False
        try:
            self._supervisor.join()
            if kind is None:
                with contextlib.suppress(MonaiTritonError):
                    self._drain()
                    drained = True
        finally:
            self._process.stop(gracefully=drained)
            region.remove_abandoned()

    def _drain(self) -> None:
        """Triton stops all models at once, which fails the pipelines' calls to their networks."""
        deadline = time.monotonic() + _DRAIN_S
        for rank in (2, 1):
            names = {name for name, entry in self._loaded.items() if entry.rank == rank}
            for name in names:
                self._process.unload(name)
            while names & self._process.ready_models() and time.monotonic() < deadline:
                time.sleep(0.05)


def _is_emptied(entry: shadow.Entry) -> bool:
    """A config that cannot be read may be in the middle of an edit, so that model stays."""
    return entry.config is not None and not entry.versions
