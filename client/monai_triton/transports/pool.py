"""The regions that one client has registered with one server: reused, and always released."""

import contextlib
import threading
from collections.abc import Iterator

from monai_triton.errors import MonaiTritonError, ScanError
from monai_triton.transports.connection import (
    BusyError,
    Connection,
    Deadline,
    SharedMemoryError,
)
from monai_triton.transports.region import (
    PREFIX,
    SHM_FOLDER,
    CudaRegion,
    Region,
    SystemRegion,
    remove_abandoned,
)

_CLEAN_UP_S = 2
_NEW_CONNECTIONS = 4


class RegionPool:
    def __init__(self, connection: Connection, permissions: int) -> None:
        self._connection = connection
        self._permissions = permissions
        self._lock = threading.RLock()
        self._idle: list[Region] = []
        self._all: set[Region] = set()
        self._in_use: list[tuple[str, str]] = []
        self._verified = False
        self._refusal: str | None = None

    @contextlib.contextmanager
    def lease(self, byte_size: int, gpu: int | None, deadline: Deadline) -> Iterator[Region]:
        """A registered region for one request, in a GPU's memory or, with None, in the system's."""
        self._verify(deadline)
        self._retry_in_use()
        region = self._take(byte_size, gpu) or self._create(byte_size, gpu, deadline)
        try:
            yield region
        except (ScanError, BusyError):
            self._idle.append(region)
            raise
        except BaseException:
            # The server may yet write this request's mask into it, over the next one's.
            self._discard(region)
            raise
        self._idle.append(region)

    def _take(self, byte_size: int, gpu: int | None) -> Region | None:
        with self._lock:
            idle = sorted((r for r in self._idle if r.device == gpu), key=lambda r: r.byte_size)
            if not idle:
                return None
            region = next((r for r in idle if r.byte_size >= byte_size), idle[0])
            self._idle.remove(region)
        if region.byte_size >= byte_size:
            return region
        self._discard(region)
        return None

    def _create(self, byte_size: int, gpu: int | None, deadline: Deadline) -> Region:
        region: Region
        region = (
            SystemRegion(byte_size, self._permissions)
            if gpu is None
            else CudaRegion(byte_size, gpu)
        )
        self._all.add(region)
        try:
            region.register(self._connection, deadline)
        except BaseException as error:
            self._discard(region)
            if isinstance(error, ScanError):  # Triton calls any failure here an invalid argument
                raise SharedMemoryError(str(error)) from error
            raise
        return region

    def _discard(self, region: Region) -> None:
        with self._lock:
            if region not in self._all:
                return
            self._all.remove(region)
        try:
            self._unregister(region.kind, region.name)
        finally:
            region.release()

    def _unregister(self, kind: str, name: str) -> None:
        try:
            self._connection.unregister(kind, name, Deadline(_CLEAN_UP_S))
        except MonaiTritonError as error:
            if "in use" in str(error):  # by a request that we gave up on
                self._in_use.append((kind, name))

    def _retry_in_use(self) -> None:
        with self._lock:
            waiting, self._in_use = self._in_use, []
        for kind, name in waiting:
            self._unregister(kind, name)

    def _verify(self, deadline: Deadline) -> None:
        """Find out, once, whether every call to this URL reaches a server that sees our memory."""
        with self._lock:
            if not self._verified and not self._refusal:
                try:
                    self._probe(deadline)
                    self._verified = True
                except SharedMemoryError as error:
                    self._refusal = str(error)
            if self._refusal:
                raise SharedMemoryError(self._refusal)

    def _probe(self, deadline: Deadline) -> None:
        try:
            probe = self._create(64, None, deadline)
        except SharedMemoryError as error:
            if "unable to open" not in str(error).lower():
                raise
            raise SharedMemoryError(
                "the server cannot open this client's shared memory: it is on another machine, in "
                "a container with its own /dev/shm, or runs as another user"
            ) from error
        try:
            seen = [probe.name in c.regions(deadline) for c in self._new_connections()]
            if not all(seen):
                for connection in self._new_connections():
                    connection.unregister(probe.kind, probe.name, deadline)
                raise SharedMemoryError(
                    "the URL leads to several servers, as a load balancer's does"
                )
            self._reclaim(deadline)
        finally:
            self._discard(probe)

    def _new_connections(self) -> Iterator[Connection]:
        for _ in range(_NEW_CONNECTIONS):
            with contextlib.closing(self._connection.endpoint.connect()) as connection:
                yield connection

    def _reclaim(self, deadline: Deadline) -> None:
        """The server shares our /dev/shm, so a region of ours that has no file has no owner."""
        remove_abandoned()
        for name in self._connection.regions(deadline):
            if name.startswith(PREFIX) and not (SHM_FOLDER / name).exists():
                self._unregister("system", name)

    def forget(self) -> None:
        """Start afresh: the server no longer knows our regions, as after a restart."""
        with self._lock:
            idle, self._idle, self._verified = self._idle, [], False
        for region in idle:
            self._discard(region)

    def close(self) -> None:
        self._idle = []
        self._retry_in_use()
        for region in list(self._all):
            self._discard(region)
