"""Each process has its own connections and regions, though a forked one inherits its parent's."""

import os
from collections.abc import Sequence
from multiprocessing.util import Finalize
from typing import Any

from monai_triton.rpc.connection import Endpoint
from monai_triton.rpc.replicas import Replicas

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
            _open.add(replicas)
            # Unlike weakref's, this finalizer also runs when a multiprocessing worker ends.
            made = (replicas, Finalize(self, _close, (replicas,), exitpriority=0))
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


def _close(replicas: Replicas) -> None:
    _open.discard(replicas)
    replicas.close()
