"""Tell a server that hangs from one that is slow, by asking for its statistics during a call."""

import threading
import time
from collections.abc import Callable

from monai_triton.core.errors import DeadlineError, MonaiTritonError, ServerUnavailableError
from monai_triton.rpc.connection import Connection, Deadline, SilentError

# How long a server may say nothing at all: with another to turn to, and without.
_SILENCE_S, _LAST_SILENCE_S = 5.0, 20.0
# One call of a network may take long, so models that finish nothing get at least this.
_STALL_S = 30.0
_SHORTEST_HANG_S = 1.5


class HangWatch:
    """Around one attempt. Ends it with a `SilentError` if the server hangs."""

    def __init__(
        self, connection: Connection, deadline: Deadline, has_other: Callable[[], bool]
    ) -> None:
        self._connection, self._deadline, self._has_other = connection, deadline, has_other
        self._started = self._answered = self._advanced = time.monotonic()
        self._executions: int | None = None
        self._done = threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._done.set()
        if not isinstance(error, ServerUnavailableError | DeadlineError):
            return
        if cause := self._connection.aborted_since(self._started):
            raise SilentError(cause) from error
        idle_s = time.monotonic() - self._advanced
        if isinstance(error, DeadlineError) and idle_s > max(
            self._deadline.seconds / 2, _SHORTEST_HANG_S
        ):
            raise SilentError(f"{error}, and finished no other work: it hangs") from error

    def _run(self) -> None:
        while not self._done.wait(min(1.0, self._deadline.seconds / 10)):
            cause = self._connection.aborted_since(self._started) or self._look()
            if cause and not self._done.is_set():
                self._connection.abort(cause)

    def _look(self) -> str | None:
        """Why to give the server up, if it is time to."""
        url, has_other = self._connection.url, self._has_other()
        patience_s = min(_SILENCE_S, self._deadline.seconds / 3) if has_other else _LAST_SILENCE_S
        try:
            executions = self._connection.executions(Deadline(patience_s / 2))
        except DeadlineError:
            if (silent_s := time.monotonic() - self._answered) < patience_s:
                return None
            return (
                f"{url} did not answer within {silent_s:.0f} s, not even for its status: it hangs"
            )
        except MonaiTritonError:  # a refusal is an answer, and says nothing of progress
            self._answered = self._advanced = time.monotonic()
            return None
        self._answered = time.monotonic()
        if self._executions not in (None, executions):
            self._advanced = self._answered
        self._executions = executions
        idle_s = self._answered - self._advanced
        if has_other and idle_s > max(self._deadline.seconds / 2, _STALL_S):
            return f"the models of {url} finished no work in {idle_s:.0f} s: it hangs"
        return None
