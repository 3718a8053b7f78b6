"""How a request tells the progress model how far it is."""

from __future__ import annotations

import contextlib
import json
import socket
import time

import triton_python_backend_utils as pb_utils
from typing_extensions import override

from monai_triton_server.backend.instance import CancelWatcher
from monai_triton_server.backend.tasks import board
from monai_triton_server.engine.observer import Stage


class ProgressReporter(CancelWatcher):
    """Reports each step of one request to the progress model, and learns there of a cancellation.

    It never waits for the progress model, and works as well on a server that has none.
    """

    def __init__(self, model: str, request: pb_utils.InferenceRequest) -> None:
        super().__init__([request])
        self._names = {"model": model, "request": request.request_id()}
        self._socket = _new_socket()
        self._first_call_at: float | None = None
        self._done = 0.0
        self._ends_at: float | None = None

    def __enter__(self) -> ProgressReporter:
        self._report()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @override
    def timed(self, stage: Stage, seconds: float) -> None:
        super().timed(stage, seconds)
        self._report()

    @override
    def progressed(self, done: float, total: int) -> None:
        if done and self._first_call_at is not None:
            now, self._done = time.monotonic(), done / max(done, total)
            self._ends_at = self._first_call_at + (now - self._first_call_at) / self._done
        self._report()

    @override
    def is_cancelled(self) -> bool:
        # Asked before each call. The time spent on preparing says nothing of the calls' pace.
        self._first_call_at = self._first_call_at or time.monotonic()
        with contextlib.suppress(OSError):
            if self._socket.recv(1, socket.MSG_PEEK):
                return True
        return super().is_cancelled()

    def _report(self) -> None:
        left = self._ends_at and max(self._ends_at - time.monotonic(), 0.0)
        message = json.dumps({**self._names, "done": self._done, "seconds_left": left})
        with contextlib.suppress(OSError):
            try:
                self._socket.send(message.encode(), socket.MSG_NOSIGNAL)
            except BlockingIOError:  # the progress model is behind, and will hear of a later step
                pass
            except OSError:  # this is the first step, or the progress model was loaded anew
                self._socket.close()
                self._socket = _new_socket()
                self._socket.connect(board.address())
                self._socket.send(message.encode(), socket.MSG_NOSIGNAL)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
