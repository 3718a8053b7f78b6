"""The embedded server: start it, follow the repository, restart it when it breaks, stop it."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from monai_triton.core.contract import PROGRESS_MODEL
from monai_triton.core.errors import MonaiTritonError
from monai_triton.rpc import region
from monai_triton_server import gpu
from monai_triton_server.embedded import preflight, shadow, watchdog, wheel
from monai_triton_server.embedded.device import DeviceChoice, choose, examine
from monai_triton_server.embedded.dormancy import Dormancy
from monai_triton_server.embedded.preflight import Ports
from monai_triton_server.embedded.process import TritonProcess, address
from monai_triton_server.messages import Say
from monai_triton_server.repository import layout, survey
from monai_triton_server.repository.cuda_pool import gpus_of, pool_bytes
from monai_triton_server.repository.survey import ModelFolder, Stamps, Survey
from monai_triton_server.repository.version_locks import FolderLocks

_POLL_S = 0.5
_POLL_S_A_MODEL = 0.025  # so that looking at a large repository takes little from its networks
# Loading and unloading pass through states that look like a dead process, but only briefly.
_POLLS_TO_BE_SURE = 3
_POLLS_WHILE_UNLOADING = 30  # on a busy machine, shared memory outlasts its process by seconds
_DRAIN_S = 120  # and for as long after that as a run advances
_AFTER_RUN_S = 5
_RETRY_S = 5
_ANSWERING = ("READY", "UNLOADING")  # an unloading model still finishes its requests


def _ignore(_: str) -> None:
    pass


class EmbeddedServer:
    """Runs Triton within a `with` block. `say` gets our messages, and `log` gets Triton's log.

    A command that is the server's only client names the `only` models that it needs. That server
    loads no other, calls `while_loading` during its first start, and waits for no request at its end.
    """

    def __init__(
        self,
        repository: Path,
        host: str = "127.0.0.1",
        ports: Ports | None = None,
        say: Say = _ignore,
        log: Say = _ignore,
        device: str = "auto",
        *,
        only: Sequence[str] = (),
        while_loading: Callable[[], None] = lambda: None,
    ) -> None:
        self._repository, self._host, self._wanted_device = repository, host, device
        self.ports = ports or Ports(0, 0, 0)
        self._say, self._log = say, log
        self._only, self._while_loading = only, while_loading
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._last_survey: Survey = {}
        self._loaded: Survey = {}
        self._failures: dict[tuple[Path, Stamps], str] = {}
        self._complaints: set[str] = set()
        self._replacing_until = 0.0
        self._locks = FolderLocks()
        self.models: list[str] = []

    @property
    def grpc_url(self) -> str:
        """The URL at which a client on this machine reaches the server by gRPC."""
        return f"grpc://{address(self._host, self.ports.grpc)}"

    @property
    def http_url(self) -> str:
        """The URL at which a client on this machine reaches the server by HTTP."""
        return f"http://{address(self._host, self.ports.http)}"

    def __enter__(self) -> "EmbeddedServer":
        wheel.check_platform()
        _remove_abandoned()
        preflight.check_shared_memory()
        with contextlib.ExitStack() as stack:
            self.ports = stack.enter_context(preflight.claimed_ports(self._host, self.ports))
            wanted = self._wanted_device
            self._device = DeviceChoice(None) if wanted == "cpu" else choose(wanted, examine())
            if self._device.warning:
                self._say(f"Warning: {self._device.warning}")
            self._start(self._while_loading)
            self._claims = stack.pop_all()  # for a restart
        self._supervisor.start()
        return self

    def _survey(self) -> Survey:
        entries = survey.survey(self._repository, self._failures, self._only)
        entries.pop(PROGRESS_MODEL, None)  # the copy for NVIDIA's server; this one brings its own
        for name, entry in entries.items() if self._only else ():
            # All start side by side, but for the pipelines that will run in the first one's process.
            entry.on_request &= name in self._only[1:]
        return entries

    def _start(self, while_loading: Callable[[], None] = lambda: None) -> None:
        self._failures.clear()
        self._dormancy = Dormancy()
        self._last_survey = entries = self._survey()
        survey.check_servable(self._repository, entries)
        self._loaded = {name: entry for name, entry in entries.items() if not entry.problem}
        pool = pool_bytes(self._repository)
        self._process = TritonProcess(
            self._loaded, self._host, self.ports, self._device, pool, self._on_log_line
        )
        try:
            self._locks.hold(self._served_folders() | {e.folder for e in self._loaded.values()})
            while_loading()
            self._process.wait_until_ready(self._stopping)
            # One version that fails takes all of its model's with it, so load those again.
            self._note_failures(self._loaded)
            known = 0
            while len(self._failures) > known:
                known = len(self._failures)
                self._last_survey = entries = self._survey()
                self._serve(entries, _ignore)
            self.models = _working(entries, self._process.models(*_ANSWERING))
            lines = [line for entry in entries.values() for line in entry.complaints] + [
                f"{name} cannot be served: {why}"
                for (name, version), why in self._process.failures().items()
                if version is None and name in self._loaded
            ]
            called = {call.model for entry in entries.values() for call in entry.network_calls}
            waiting = {
                name: needed
                for name, entry in entries.items()
                for needed in entry.networks
                if needed not in entries
            }
            if not {*self.models, *waiting} - called:
                raise MonaiTritonError("\n".join(lines) or "no model loaded")
        except BaseException:
            self._process.stop(gracefully=False)
            self._locks.close()
            raise
        self._complain(lines)
        for name, needed in waiting.items():
            self._say(f"Warning: {name} will answer UNAVAILABLE until {needed} is added.")

    def _on_log_line(self, line: str) -> None:
        if gpu.FALLBACK in line:
            self._say("Warning: " + line[line.index(gpu.FALLBACK) :].rstrip('"'))
        else:
            self._log(line)

    def _note_failures(self, entries: Survey) -> bool:
        """Remember the versions that Triton could not load. Returns whether any of them is new."""
        known = len(self._failures)
        for (name, version), why in self._process.failures().items():
            if version is not None and name in entries and version in entries[name].versions:
                entry = entries[name]
                self._failures[entry.folder / str(version), entry.stamps[version]] = why
        return len(self._failures) > known

    def _complain(self, lines: list[str]) -> None:
        """Warn of each problem once, and again only after it has been gone."""
        for line in lines:
            if line not in self._complaints:
                self._say(f"Warning: {line}")
        self._complaints = set(lines)

    def _supervise(self) -> None:
        polls: dict[str, int] = {}  # for each region, the polls in a row that found no process
        while not self._stopping.wait(max(_POLL_S, _POLL_S_A_MODEL * len(self._loaded))):
            polls = {name: polls.get(name, 0) + 1 for name in self._process.orphaned_regions()}
            try:
                if not self._process.alive or self._model_has_died(max(polls.values(), default=0)):
                    self._restart("A model's process" if self._process.alive else "The server")
                else:
                    self._follow_repository()
                    self._release_locks()
                    self._renew_unused()
                    if time.monotonic() < self._replacing_until and self._process.is_working():
                        # The busy process may be one that is being replaced.
                        self._replacing_until = time.monotonic() + _DRAIN_S
                    region.remove_abandoned()
            except (MonaiTritonError, OSError) as error:
                if not self._stopping.is_set():
                    self._say(f"Warning: {error}")
                    self._stopping.wait(_RETRY_S)

    def _model_has_died(self, polls: int) -> bool:
        if polls >= _POLLS_WHILE_UNLOADING:
            return True
        if polls < _POLLS_TO_BE_SURE or time.monotonic() < self._replacing_until:
            return False
        # In this order, as an unloading model's region goes before its state changes.
        return not self._process.models("UNLOADING") and bool(self._process.orphaned_regions())

    def _restart(self, what: str) -> None:
        self._say(f"{what} has died; restarting.")
        self._process.stop(gracefully=False)
        self._start()
        self._say("Serving again.")

    def _follow_repository(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # removed just now, as the next look will see
            entries, before = self._survey(), self._last_survey
            self._last_survey = entries
            if entries == before:  # a copy may be half-way: act when two looks agree
                self._complain(self._serve(entries, self._say))

    def _renew_unused(self) -> None:
        """Replace one model that has started and is not needed. Triton lets its requests finish."""
        if not any(entry.on_request for entry in self._loaded.values()):
            return
        for name in self._dormancy.due(self._loaded, self._process.statistics()):
            entry = self._loaded[name]
            unchanged = entry == self._last_survey.get(name) and not _has_lost_a_version(entry)
            if (
                unchanged
                and not self._process.is_working(name)
                and self._locks.hold({entry.folder})
            ):
                shadow.renew(name, self._process.shadow)
                self._load(name, entry, _ignore)
                return

    def _served_folders(self) -> set[Path]:
        return {version.folder for e in self._loaded.values() for version in e.good.values()}

    def _release_locks(self) -> None:
        """Tell `remove` that loading is over, and which versions have answered their last request."""
        if leaving := self._locks.folders - self._served_folders():
            busy = self._process.versions(*_ANSWERING)
            self._locks.release(f for f in leaving if (f.parent.name, f.name) not in busy)

    def _serve(self, entries: Survey, say: Say) -> list[str]:
        """Load and unload models until the server has `entries`. Returns what is wrong with them."""
        complaints = [line for entry in entries.values() for line in entry.complaints]
        leaving = [n for n in self._loaded if n not in entries or _is_emptied(entries[n])]
        for name in sorted(leaving, key=lambda n: -self._loaded[n].rank):  # callers first
            self._unload(name)
            why = "has no good version" if name in entries else "has left the repository"
            say(f"Unloaded {name}, which {why}.")
        for name, entry in entries.items():
            served = self._loaded.get(name)
            if entry.problem or entry == served:
                continue
            if not self._locks.hold({entry.folder}) or _has_lost_a_version(entry):
                break  # `remove` is at work, and a later poll sees what it leaves
            if served and layout.signature(served.config) != layout.signature(entry.config):
                complaints.append(f"{name} has changed its signature; restart to serve that.")
            elif others := self._other_gpus(entry):
                complaints.append(
                    f"{name} is to run on GPU {min(others)}; restart to serve it there."
                )
            elif self._load(name, entry, say):
                continue
            if served and entry.rewrites(served):
                # Triton still has the old network, which a pipeline would report as the new one.
                self._unload(name)
            if self._loaded.get(name) == entry and self._note_failures({name: entry}):
                break  # the next poll knows of this failure, and holds back what depends on it
        return complaints

    def _other_gpus(self, entry: ModelFolder) -> set[int]:
        """Return the GPUs that a model needs, and on which Triton has no memory pool."""
        if self._device.gpu is None:
            return set()
        return gpus_of(entry.config, [self._device.gpu]) - self._process.gpus

    def _unload(self, name: str) -> None:
        self._process.unload(name)
        shutil.rmtree(self._process.shadow / name, ignore_errors=True)
        del self._loaded[name]

    def _load(self, name: str, entry: ModelFolder, say: Say) -> bool:
        replacing, self._loaded[name] = name in self._loaded, entry
        self._locks.hold(self._served_folders())
        shadow.link(entry, self._process.shadow, self._device.gpu)
        try:
            self._process.load(name)
        except MonaiTritonError as error:
            self._say(f"Warning: {name} cannot be loaded: {error}")
            return False
        if replacing:  # the old processes now unload, which Triton's list of models does not show
            self._replacing_until = time.monotonic() + _DRAIN_S
        say(f"Loaded {name}, version {', '.join(map(str, entry.versions))}.")
        return True

    def give_up(self) -> None:
        """Have a start that is under way in another thread fail at once."""
        self._stopping.set()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        drained = False
        try:
            self._supervisor.join()
            if kind is None and not self._only:
                with contextlib.suppress(MonaiTritonError):
                    self._drain()
                    drained = True
        finally:
            self._process.stop(gracefully=drained)
            self._locks.close()
            self._claims.close()
            _remove_abandoned()

    def _drain(self) -> None:
        """Unload the callers first. Triton would stop all models at once, and fail their calls."""
        deadline = time.monotonic() + _DRAIN_S
        for rank in (2, 1):
            names = {name for name, entry in self._loaded.items() if entry.rank == rank}
            for name in names:
                self._process.unload(name)
            while names & self._process.models(*_ANSWERING):
                if time.monotonic() > deadline:
                    if not self._process.is_working():
                        break
                    deadline = time.monotonic() + _AFTER_RUN_S
                time.sleep(0.05)


def _remove_abandoned() -> None:
    """Remove what this user's killed clients and servers have left, which may hold a scan."""
    region.remove_abandoned()
    watchdog.remove_abandoned(region.SHM_FOLDER)


def _working(entries: Survey, ready: set[str]) -> list[str]:
    """Return the models that are loaded together with all that they call."""
    working: set[str] = set()
    for name, entry in entries.items():  # what is called comes first
        if name in ready and not entry.problem and entry.needs <= working:
            working.add(name)
    return sorted(working)


def _has_lost_a_version(entry: ModelFolder) -> bool:
    """Whether a version has gone since the survey, which other models' loads may have delayed."""
    return not all((entry.folder / str(version)).exists() for version in entry.versions)


def _is_emptied(entry: ModelFolder) -> bool:
    """Whether a model has no good version. An unreadable config may be mid-edit, so it is not."""
    return entry.config is not None and not entry.versions
