"""Spread calls over servers, wait out a full queue, and survive the death of one."""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from monai_triton.core import errors
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import Report
from monai_triton.rpc.connection import Deadline, Endpoint
from monai_triton.rpc.monitor import OnProgress, ServerMonitor
from monai_triton.rpc.pool import RegionPool
from monai_triton.rpc.protocols import connect

T = TypeVar("T")

# A server that has answered before gets this long to come back. Any other fails at once.
_COMEBACK_S = 30.0
_AVOID_S = 5.0  # after a failure, the other servers are preferred for this long
# A server that hung is left alone for this many times as long as it took to find that out.
_HUNG_FACTOR = 10
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
# The embedded server takes about this long to notice a dead model, and accepts requests until then.
_AFTER_LOSS_S = 2.5
_ASKINGS, _ASKING_S = 8, 5.0  # several, since a URL may stand for several servers
_NOT_THERE = (errors.ServerUnavailableError, errors.UnknownModelError)


class Replica:
    """One server: its connection, its regions, and how it has fared lately."""

    def __init__(self, endpoint: Endpoint, shm_permissions: int) -> None:
        self.connection = connect(endpoint)
        self.regions = RegionPool(self.connection, shm_permissions)
        self._served: set[tuple[str, str]] = set()
        self.calls = 0  # in flight
        self.last_chosen = self.last_failed = self.hung_until = -float("inf")
        self.down_since: float | None = -float("inf")  # None while it answers

    @property
    def may_work(self) -> bool:
        """Whether the server answered when it was last asked, or has not been asked lately."""
        now = time.monotonic()
        untried = now - self.last_failed > _AVOID_S and now > self.hung_until
        return self.down_since is None or untried

    def rank(self) -> tuple[bool, bool, int, float]:
        """Return a key that sorts the healthiest and least busy server first."""
        now = time.monotonic()
        return (
            now < self.hung_until,
            now - self.last_failed < _AVOID_S,
            self.calls,
            self.last_chosen,
        )

    def model(self, name: str, version: str, deadline: Deadline) -> ModelInfo:
        """Read a model's config. It is never cached, since the model may have been reloaded."""
        url = self.connection.url
        try:
            info = ModelInfo.from_config(self.connection.config(name, version, deadline))
        except errors.UnknownModelError as error:
            if (name, version) in self._served:  # a server unloads its models as it stops
                raise errors.UnreachableError(f"{url} no longer serves {name}") from error
            entries = self.connection.statistics(deadline)
            loaded = ", ".join(
                sorted({f"{entry['name']} v{entry['version']}" for entry in entries})
            )
            wanted = f"{name} v{version}" if version else name
            cause = f"{url} does not serve {wanted}; it has: {loaded or 'nothing'}"
            raise errors.UnknownModelError(cause) from error
        except errors.SilentError:
            raise
        except errors.ServerUnavailableError as error:
            raise errors.UnreachableError(str(error)) from error  # no scan was at stake
        self._served.add((name, version))
        return info


Attempt = Callable[[Replica, ServerMonitor], T]


class Replicas:
    """The servers of one client in one process."""

    def __init__(self, endpoints: Sequence[Endpoint], shm_permissions: int) -> None:
        self.all = [Replica(endpoint, shm_permissions) for endpoint in endpoints]
        self.compared: set[tuple[str, int | None]] = set()  # models whose weights agree on all
        self._lock = threading.Lock()
        self._weights: dict[tuple[str, int], tuple[str | None, float]] = {}
        _open.add(self)

    def call(
        self, attempt: Attempt[T], deadline: Deadline, on_progress: OnProgress | None = None
    ) -> T:
        """Run `attempt` on the least busy server, and on others if that one is full or away.

        If a server dies under the scan, only one more gets it, since the scan may be what kills them.
        """
        pause, lost = _FIRST_PAUSE_S, False
        silent: set[Replica] = set()
        tried = self.hung()
        while True:
            replica = self._choose(tried)
            tried.add(replica)
            try:
                result = self.call_on(replica, attempt, deadline, on_progress)
            except _NOT_THERE as error:
                # The class itself, and no subclass, means that the server died under the scan.
                just_lost = type(error) is errors.ServerUnavailableError
                if isinstance(error, errors.BusyError):
                    replica.down_since = None
                else:
                    replica.last_failed = time.monotonic()
                    if just_lost or replica.down_since is None:
                        replica.down_since = replica.last_failed
                if lost and just_lost:
                    raise
                lost |= just_lost
                if isinstance(error, errors.SilentError):
                    silent.add(replica)
                    if not deadline.left and self._has_other(replica):
                        raise errors.DeadlineError(str(error)) from error  # the next call may work
                if len(tried) == len(self.all):
                    unknown = isinstance(error, errors.UnknownModelError) and not lost
                    if unknown or pause >= deadline.left or not self._worth_waiting():
                        raise
                    wait = _AFTER_LOSS_S if just_lost else pause * random.uniform(0.5, 1)
                    time.sleep(min(wait, deadline.left / 2))
                    pause, tried = min(2 * pause, _LONGEST_PAUSE_S), silent | self.hung()
                    if len(tried) == len(self.all):
                        raise
            else:
                replica.down_since, replica.hung_until = None, -float("inf")
                return result
            finally:
                with self._lock:
                    replica.calls -= 1

    def call_on(
        self,
        replica: Replica,
        attempt: Attempt[T],
        deadline: Deadline,
        on_progress: OnProgress | None,
    ) -> T:
        """Run `attempt` on this one server, for no longer than the server shows signs of life."""
        started = time.monotonic()
        has_other = partial(self._has_other, replica)
        try:
            with ServerMonitor(replica.connection, deadline, on_progress, has_other) as monitor:
                return attempt(replica, monitor)
        except errors.SilentError:
            now = time.monotonic()
            until = now + _HUNG_FACTOR * min(now - started, _COMEBACK_S)
            replica.hung_until = max(replica.hung_until, until)
            replica.down_since = -float("inf")
            raise

    def hung(self) -> set[Replica]:
        """Return the servers that hung lately, or none if no other server may work."""
        now = time.monotonic()
        hung = {r for r in self.all if now < r.hung_until}
        return hung if any(r.may_work for r in self.all if r not in hung) else set()

    def _has_other(self, replica: Replica) -> bool:
        return any(other.may_work for other in self.all if other is not replica)

    def _worth_waiting(self) -> bool:
        now = time.monotonic()
        return any(r.down_since is None or now - r.down_since < _COMEBACK_S for r in self.all)

    def _choose(self, tried: set[Replica]) -> Replica:
        with self._lock:
            replica = min((r for r in self.all if r not in tried), key=Replica.rank)
            replica.calls += 1
            replica.last_chosen = time.monotonic()
            return replica

    def check_weights(self, report: Report, asked_at: float, *, pinned: bool) -> None:
        """Refuse a report whose weights differ from an earlier report's.

        Weights may change only with a new version, or once no server has the earlier ones any more.
        """
        model, version = report["model"], report["model_version"]
        sha256 = report["weights"]["sha256"]
        with self._lock:
            seen = dict(self._weights)
            self._weights.setdefault((model, version), (sha256, time.monotonic()))
        for (name, other_version), (other, seen_at) in seen.items():
            newer = other_version > version and seen_at < asked_at and not pinned
            if name == model and other != sha256 and (other_version == version or newer):
                if self._still_served(model, other_version, other):
                    raise errors.DifferentWeightsError.of(model, other, sha256)
                with self._lock:
                    self._weights.pop((model, other_version), None)
                    self._weights.setdefault((model, version), (sha256, time.monotonic()))

    def _still_served(self, model: str, version: int, sha256: str | None) -> bool:
        """Return whether any server that answers still has these weights as this version."""
        for replica in set(self.all) - self.hung():
            deadline = Deadline(_ASKING_S)
            for _ in range(_ASKINGS):
                with contextlib.suppress(*_NOT_THERE, errors.DeadlineError):
                    stated = replica.model(model, str(version), deadline).card.versions
                    card = stated.get(str(version))
                    if not card or card["weights"]["sha256"] == sha256:
                        return True
        return False

    def close(self) -> None:
        """Release every server's regions, without waiting for one that hangs."""
        _open.discard(self)
        for replica in self.all:
            replica.regions.close(wait=time.monotonic() > replica.hung_until)
            replica.connection.close()


# Keeps a child from collecting what it inherited, whose destructors would act on the parent's.
_open: set[Replicas] = set()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def _this_process() -> tuple[int, int]:
    return os.getpid(), _forks  # a descendant may be given a dead ancestor's ID


class PerProcess:
    """A client's `Replicas`, made in each process on first use and closed when that process ends."""

    def __init__(self, endpoints: Sequence[Endpoint], shm_permissions: int) -> None:
        self._arguments = (endpoints, shm_permissions)
        self._made: dict[tuple[int, int], tuple[Replicas, Finalize]] = {}
        self._closed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}

    def get(self) -> Replicas:
        """Return this process's replicas. Raise ValueError once the client is closed."""
        process = _this_process()
        if process not in self._made and not self._closed:
            replicas = Replicas(*self._arguments)
            # Unlike weakref's, this finalizer also runs when a multiprocessing worker ends.
            made = (replicas, Finalize(self, replicas.close, exitpriority=0))
            if self._made.setdefault(process, made) is not made:  # another thread was first
                made[1]()
        if self._closed:
            self.close()
            raise ValueError("the client is closed")
        return self._made[process][0]

    def close(self) -> None:
        """Close this process's replicas, and leave those of other processes alone."""
        self._closed = True
        if made := self._made.get(_this_process()):
            made[1]()
