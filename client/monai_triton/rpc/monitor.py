"""Watch a server during a call, to tell one that is slow from one that hangs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from monai_triton.core import errors
from monai_triton.rpc import progress
from monai_triton.rpc.connection import Connection, Deadline, InferenceRequest, Reply
from monai_triton.rpc.protocols import connect

# Seconds between polls: for a caller who shows progress, and for one who does not.
_SHOWN_EVERY_S, _UNSHOWN_EVERY_S = 0.5, 1.0
# How long a server may answer nothing at all: with another server to turn to, and without.
_SILENCE_S, _LAST_SILENCE_S = 5.0, 20.0
# One call of a network may take long, so models that finish nothing get at least this long.
_STALL_S = 30.0
_SHORTEST_HANG_S = 1.5
_NEVER_S = 1e7
_ALL_BUT_DONE = 0.99  # after the last window, the mask is still to be finished and sent


@dataclass(frozen=True)
class Progress:
    """How far the server has come with a scan. `Client.segment` passes it to `progress`.

    Attributes:
        done: The share of the work that is done, from 0 to 1. It is 1 only once the result has come.
        seconds_left: An estimate of the time left. It is None until the network has first answered,
            and always if the server has no progress model.
    """

    done: float
    seconds_left: float | None


OnProgress = Callable[[Progress], object]


class CallbackError(BaseException):
    """Wraps an error of the caller's progress callback, so that no handler retries the request."""


@dataclass
class _InFlight:
    """A request that awaits its reply, and what the progress model has said about it."""

    request: InferenceRequest
    progress: Progress = Progress(0.0, None)
    seen_running: bool = False


class ServerMonitor:
    """Polls a server during one attempt, and keeps the times of its last answer and last work.

    The polls run in a thread for the length of a `with` block. If the server hangs, the block ends
    with `SilentError`. An attempt that ends within half a second causes no poll.
    """

    def __init__(
        self,
        connection: Connection,
        deadline: Deadline,
        on_progress: OnProgress | None = None,
        has_other_server: Callable[[], bool] = lambda: False,
    ) -> None:
        self._connection, self.deadline = connection, deadline
        self._on_progress, self._has_other_server = on_progress, has_other_server
        usual_s = _SHOWN_EVERY_S if on_progress else _UNSHOWN_EVERY_S
        self._interval_s = min(usual_s, deadline.seconds / 10)
        self._started_at = self._answered_at = self._worked_at = time.monotonic()
        self._executions: int | None = None
        self._in_flight: _InFlight | None = None
        self._asks_progress = bool(on_progress) or deadline.follows_progress
        self._progress_connection: Connection | None = None
        self._polling, self._done = threading.Lock(), threading.Event()
        self._news = threading.Event()  # set when a poll has ended, or the reply has come

    def __enter__(self) -> "ServerMonitor":
        threading.Thread(target=self._poll_until_done, daemon=True).start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._done.set()
        if not isinstance(error, errors.ServerUnavailableError | errors.DeadlineError):
            return
        if cause := self._connection.aborted_since(self._started_at):
            raise errors.SilentError(cause) from error
        if isinstance(error, errors.DeadlineError) and self._is_idle(_SHORTEST_HANG_S):
            raise errors.SilentError(f"{error}, and finished no other work: it hangs") from error

    def infer(self, request: InferenceRequest) -> Reply:
        """Send a request and wait for its reply. If the wait is cut short, cancel the request."""
        limit = Deadline(_NEVER_S) if self.deadline.follows_progress else self.deadline
        reply, abandon = self._connection.start(request, limit)
        self.deadline.note(request.id, 0)
        self._in_flight = in_flight = _InFlight(request)
        try:
            return self._wait(reply, in_flight)
        except errors.BusyError:
            if self.deadline.follows_progress:  # the queue may be full behind a run that advances
                self._poll()
            self._show(in_flight.progress)
            raise
        except (errors.ScanError, errors.SharedMemoryError, errors.UnknownModelError):
            raise  # it was refused, so nothing runs
        except BaseException:
            abandon()
            if not self._connection.has_streams:
                progress.cancel(self._connection, request)
            raise
        finally:
            self._in_flight = None

    def has_finished_work(self, limit: Deadline) -> bool:
        """Ask the server whether any model has finished a call since the last such question."""
        before, self._executions = self._executions, self._connection.executions(limit)
        return before not in (None, self._executions)

    def _wait(self, reply: "Future[Reply]", in_flight: _InFlight) -> Reply:
        reply.add_done_callback(lambda _: self._news.set())
        while not reply.done():
            self._news.wait(2 * self._interval_s)
            self._news.clear()
            if reply.done():
                break
            self._show(in_flight.progress)
            if self.deadline.follows_progress and not self.deadline.left and not reply.done():
                url, seconds = self._connection.url, self.deadline.seconds
                raise errors.DeadlineError(f"{url} made no progress for {seconds:g} s")
        return reply.result()

    def _show(self, latest: Progress) -> None:
        if self._on_progress:
            try:
                self._on_progress(latest)
            except Exception as error:
                raise CallbackError(error) from error

    def _is_idle(self, at_least_s: float) -> bool:
        return time.monotonic() - self._worked_at > max(self.deadline.seconds / 2, at_least_s)

    def _poll_until_done(self) -> None:
        while not self._done.wait(self._interval_s):
            cause = self._connection.aborted_since(self._started_at) or self._poll()
            if cause and not self._done.is_set():
                self._connection.abort(cause)
            self._news.set()
        self._close_progress_connection()

    def _poll(self) -> str | None:
        """Look for a sign of work, and return why to give the server up if it is time to.

        The deadline goes by the closest sign there is, so that others' work hides no run that hangs:
        the request's own steps, else its model's steps, else the calls that any model has finished.
        """
        url, has_other, in_flight = self._connection.url, self._has_other_server(), self._in_flight
        silence_s = min(_SILENCE_S, self.deadline.seconds / 3) if has_other else _LAST_SILENCE_S
        with self._polling:
            limit = Deadline(silence_s / 2)
            steps = in_flight and self._steps(in_flight, min(progress.ASKING_S, silence_s / 4))
            try:
                if (steps and self.deadline.note(*steps)) or self.has_finished_work(limit):
                    self._worked_at = time.monotonic()
                if in_flight and not steps and not in_flight.seen_running:
                    self.deadline.note(url, self._executions or 0)
            except errors.DeadlineError:
                if (silent_s := time.monotonic() - self._answered_at) < silence_s:
                    return None
                return f"{url} did not answer within {silent_s:.0f} s, not even for its status: it hangs"
            except errors.MonaiTritonError:  # a refusal is an answer, and is no sign of a stall
                self._worked_at = time.monotonic()
            self._answered_at = time.monotonic()
        if has_other and self._is_idle(_STALL_S):
            idle_s = self._answered_at - self._worked_at
            return f"the models of {url} finished no work in {idle_s:.0f} s: it hangs"
        return None

    def _steps(self, in_flight: _InFlight, timeout_s: float) -> tuple[str, int] | None:
        """Ask the progress model for the closest count of steps, and return it with its source."""
        request, status = in_flight.request, None
        if self._asks_progress:
            if not self._connection.has_streams and not self._progress_connection:
                self._progress_connection = connect(self._connection.endpoint)
            # Over gRPC the questions share the request's connection, and so reach its server.
            connection, limit = self._progress_connection or self._connection, Deadline(timeout_s)
            try:
                status = progress.ask(connection, limit, model=request.model, request=request.id)
            except errors.UnknownModelError:
                self._asks_progress = False
            except errors.MonaiTritonError:  # the progress model has died, or a proxy blocks it
                in_flight.seen_running = False
        if status and (run := status["run"]):
            done = max(in_flight.progress.done, min(run["done"], _ALL_BUT_DONE))
            in_flight.progress, in_flight.seen_running = Progress(done, run["seconds_left"]), True
            return request.id, run["steps"]
        # A balancer of connections may give the next connection to the server that has the request.
        self._close_progress_connection()
        # A run that was seen has just ended, or another server behind a balancer has answered.
        if status and status["model_steps"] and not in_flight.seen_running:
            return status["board"], status["model_steps"]
        return None

    def _close_progress_connection(self) -> None:
        if self._progress_connection:
            self._progress_connection.close()
            self._progress_connection = None
