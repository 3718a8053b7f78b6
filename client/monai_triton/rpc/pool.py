"""The regions of shared memory that one client has registered with one server."""

import contextlib
import threading
import time
from collections.abc import Iterator

from monai_triton.core.errors import (
    BusyError,
    MonaiTritonError,
    ScanError,
    ServerError,
    SharedMemoryError,
)
from monai_triton.rpc.connection import Connection, Deadline
from monai_triton.rpc.protocols import connect
from monai_triton.rpc.region import CudaRegion, Region, SystemRegion, is_orphan, remove_abandoned

# Triton lets go of a region only some time after its reply, and until then calls it "in use".
_ANSWERED_S = 10.0
# A request that we gave up on may hold its region for minutes, which is not worth waiting for.
_UNANSWERED_S = 1.0
_PAUSE_S = 0.005
_PROBE_S = 20.0
_NEW_CONNECTIONS = 4


class RegionPool:
    """Lends each region to one request at a time, and reuses it. Threads may share the pool."""

    def __init__(self, connection: Connection, permissions: int) -> None:
        self._connection = connection
        self._permissions = permissions
        self._lock, self._verifying = threading.RLock(), threading.Lock()
        self._idle: list[Region] = []
        self._all: set[Region] = set()
        self._discarded: dict[Region, float] = {}  # still registered, and how long to wait for each
        self._closed = False
        self._verified = False
        self._refusal: str | None = None

    @contextlib.contextmanager
    def lease(self, byte_size: int, gpu: int | None, deadline: Deadline) -> Iterator[Region]:
        """Lend a registered region to one request, in a GPU's memory or, with None, the system's."""
        self._verify(deadline)
        self._sweep(deadline)
        region = self._take(byte_size, gpu) or self._create(byte_size, gpu, deadline)
        try:
            yield region
        except (ScanError, BusyError):  # the server has answered, and is done with it
            self._give_back(region)
            raise
        except BaseException:
            # The server may yet write this request's mask into it, over the next one's.
            self._discard(region, _UNANSWERED_S)
            raise
        self._give_back(region)

    def _give_back(self, region: Region) -> None:
        with self._lock:
            if self._closed:  # closing empties a region, so what was read from it is no mask
                self._discard(region)
                raise ServerError("the client was closed during the call")
            self._idle.append(region)

    def _take(self, byte_size: int, gpu: int | None) -> Region | None:
        with self._lock:
            idle = sorted((r for r in self._idle if r.device == gpu), key=lambda r: r.byte_size)
            fitting = next((r for r in idle if r.byte_size >= byte_size), None)
            if idle:
                self._idle.remove(fitting or idle[0])
        if idle and not fitting:  # a larger region takes its place
            self._discard(idle[0])
        return fitting

    def _create(self, byte_size: int, gpu: int | None, deadline: Deadline) -> Region:
        region = (
            SystemRegion(byte_size, self._permissions)
            if gpu is None
            else CudaRegion(byte_size, gpu)
        )
        self._all.add(region)
        try:
            self._connection.register(region.kind, region.name, region.fields(), deadline)
        except BaseException as error:
            self._discard(region, _UNANSWERED_S)
            if isinstance(error, ScanError):  # Triton calls any failure here an invalid argument
                raise SharedMemoryError(str(error)) from error
            raise
        return region

    def _discard(self, region: Region, wait_s: float = _ANSWERED_S) -> None:
        """Give a region up without calling the server, which may be hanging. `_sweep` does that."""
        with self._lock:
            if region not in self._all:
                return
            self._all.remove(region)
            self._discarded[region] = wait_s
        if region.device is None:  # a GPU's memory must outlive the server's use of it
            region.release()

    def _sweep(self, deadline: Deadline) -> bool:
        """Unregister the discarded regions that are no longer in use. Return False on a failure."""
        with self._lock:
            waiting, self._discarded = self._discarded, {}
        try:
            for region in list(waiting):
                if self._unregister(region.kind, region.name, deadline):
                    del waiting[region]
                    region.release()
        except MonaiTritonError:
            return False
        finally:
            with self._lock:
                self._discarded |= waiting
        return True

    def _unregister(self, kind: str, name: str, deadline: Deadline) -> bool:
        try:
            self._connection.unregister(kind, name, deadline)
        except SharedMemoryError as error:  # any other such refusal leaves nothing to wait for
            return error.code != "region_in_use"
        return True

    def _verify(self, deadline: Deadline) -> None:
        """Find out, once, whether every call to this URL reaches a server that sees our memory."""
        with self._verifying:
            if not self._verified and not self._refusal:
                try:
                    self._probe(deadline)
                    self._verified = True
                except SharedMemoryError as error:
                    self._refusal = str(error)
            if self._refusal:
                raise SharedMemoryError(self._refusal)

    def _probe(self, deadline: Deadline) -> None:
        probe = self._create(64, None, deadline)
        try:
            soon = Deadline(min(deadline.left, _PROBE_S))  # no monitor guards these connections
            seen = [probe.name in c.regions(soon) for c in self._new_connections()]
            if not all(seen):
                for connection in self._new_connections():
                    connection.unregister(probe.kind, probe.name, soon)
                raise SharedMemoryError(
                    "the URL leads to several servers, as a load balancer's does"
                )
            self._reclaim(deadline)
        finally:
            self._discard(probe)

    def _new_connections(self) -> Iterator[Connection]:
        for _ in range(_NEW_CONNECTIONS):
            with contextlib.closing(connect(self._connection.endpoint)) as connection:
                yield connection

    def _reclaim(self, deadline: Deadline) -> None:
        """Unregister the regions of dead clients."""
        remove_abandoned()
        for name in self._connection.regions(deadline):
            if is_orphan(name):
                self._unregister("system", name, deadline)

    def forget(self) -> None:
        """Drop the idle regions, which the server no longer knows, as after its restart."""
        with self._lock:
            idle, self._idle, self._verified = self._idle, [], False
        for region in idle:
            self._discard(region)

    def close(self, *, wait: bool) -> None:
        """Release every region. Without `wait`, the server gets only a second to let go of them."""
        with self._lock:
            self._closed, self._idle = True, []
            for region in list(self._all):
                self._discard(region)
        started = time.monotonic()
        while self._discarded:
            wait_s = max(self._discarded.values(), default=0) if wait else _UNANSWERED_S
            left_s = started + wait_s - time.monotonic()
            if left_s <= 0 or not self._sweep(Deadline(left_s)):
                break
            time.sleep(_PAUSE_S * bool(self._discarded))
        # multiprocessing.Pool kills its workers, which leaves their regions to their parent.
        if self._verified and not self._discarded:
            with contextlib.suppress(MonaiTritonError):
                self._reclaim(Deadline(_UNANSWERED_S))
