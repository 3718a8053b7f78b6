"""Wait for a reply: pass its progress on, keep a patient deadline off, and cancel if cut short."""

import contextlib
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass

from monai_triton.core.errors import DeadlineError, MonaiTritonError, ScanError
from monai_triton.rpc import progress
from monai_triton.rpc.connection import (
    BusyError,
    Connection,
    Deadline,
    InferenceRequest,
    Reply,
    SharedMemoryError,
    UnknownModelError,
)
from monai_triton.rpc.protocols import connect

_SHOWN_EVERY_S, _UNSHOWN_EVERY_S = 0.5, 5.0
_NEVER_S = 1e7
_ALL_BUT_DONE = 0.99  # after the last window, the mask is still to be finished and sent


@dataclass(frozen=True)
class Progress:
    """How far a scan is.

    Attributes:
        done: The share of the work, from 0 to 1. It is 1 only when the result has come.
        seconds_left: An estimate. None until the network has first answered, and from a server
            that tells no progress.
    """

    done: float
    seconds_left: float | None


OnProgress = Callable[[Progress], object]


class CallbackError(BaseException):
    """Carries the caller's own `error` past all that would take it for the server's, and retry."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Following:
    """One request. A reply that comes within half a second costs no further question."""

    def __init__(
        self,
        connection: Connection,
        request: InferenceRequest,
        deadline: Deadline,
        show: OnProgress | None,
    ) -> None:
        self._connection, self._request = connection, request
        self._deadline, self._show = deadline, show
        self._progress = Progress(0.0, None)
        self._has_board, self._seen_running = True, False
        self._own_line: Connection | None = None

    def reply(self) -> Reply:
        """The outputs that were not sent to shared memory."""
        limit = Deadline(_NEVER_S) if self._deadline.patient else self._deadline
        pending = self._connection.start(self._request, limit)
        try:
            return self._wait(pending.reply)
        except BusyError:
            self._look()  # the queue may be full behind a run that advances
            raise
        except (ScanError, SharedMemoryError, UnknownModelError):  # refused, so nothing runs
            raise
        except BaseException:
            pending.abandon()
            if not self._connection.has_streams:
                progress.cancel(self._connection, self._request)
            raise
        finally:
            self._hang_up()

    def _wait(self, reply: "futures.Future[Reply]") -> Reply:
        pause_s = _SHOWN_EVERY_S if self._show else _UNSHOWN_EVERY_S
        while True:
            with contextlib.suppress(futures.TimeoutError):
                return reply.result(min(pause_s, self._deadline.seconds / 10))
            self._look()
            if self._deadline.patient and not self._deadline.left and not reply.done():
                url, seconds = self._connection.url, self._deadline.seconds
                raise DeadlineError(f"{url} made no progress for {seconds:g} s")

    def _look(self) -> None:
        if self._show or self._deadline.patient:
            with contextlib.suppress(MonaiTritonError):  # a `Watch` judges a server that fails
                self._ask()
        if self._show:
            try:
                self._show(self._progress)
            except Exception as error:
                raise CallbackError(error) from error

    def _ask(self) -> None:
        """Goes by the closest sign there is, so that others' work does not hide a run that hangs."""
        status = self._status()
        if not (run := status and status["run"]):
            self._hang_up()  # a balancer of connections may give the next one to the scan's server
        if run:
            self._seen_running = True
            self._deadline.note(self._request.id, run["steps"], known=0)
            done = max(self._progress.done, min(run["done"], _ALL_BUT_DONE))
            self._progress = Progress(done, run["seconds_left"])
        elif self._seen_running:
            return  # it has just ended, or a balancer gave the question to another server
        elif status and status["model_steps"]:
            self._deadline.note(status["board"], status["model_steps"])
        elif self._deadline.patient:
            self._deadline.note(self._connection.url, self._connection.executions(self._soon()))

    def _soon(self) -> Deadline:
        return Deadline(min(progress.ASKING_S, self._deadline.left))

    def _line(self) -> Connection:
        """For questions. Over gRPC they share the scan's connection, and so its server."""
        if self._connection.has_streams:
            return self._connection
        self._own_line = self._own_line or connect(self._connection.endpoint)
        return self._own_line

    def _hang_up(self) -> None:
        if self._own_line:
            self._own_line.close()
            self._own_line = None

    def _status(self) -> progress.Status | None:
        if self._has_board:
            try:
                request, soon = self._request, self._soon()
                return progress.ask(self._line(), soon, model=request.model, request=request.id)
            except UnknownModelError:
                self._has_board = False
            except MonaiTritonError:  # the board has died, or a gateway keeps us from it
                self._seen_running = False
        return None
