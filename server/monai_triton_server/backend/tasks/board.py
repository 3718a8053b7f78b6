"""The progress model, which knows how far each run on its server is, and can cancel a run.

A pipeline cannot answer while it works, so each of its runs keeps a socket to this process
(`ProgressReporter`). The model's files are in `backend/models`, and its stored model.py imports
this module by name. It imports no torch, to stay small.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import triton_python_backend_utils as pb_utils

from monai_triton.core.contract import REPORT
from monai_triton_server.backend.tasks.privacy import close_shared_memory

_MESSAGE_BYTES = 4096
_REMEMBERED_CANCELS = 1024
_REBIND_S = 0.1


def address() -> str:
    """Return the socket's address, which comes from the server's process and leaves no file."""
    # Containers may share a network, and have the same process IDs.
    return f"\0monai-triton-{os.stat('/proc/self/ns/pid').st_ino}-{os.getppid()}"


@dataclass
class _Run:
    model: str
    request: str
    done: float
    seconds_left: float | None
    reported_at: float = field(default_factory=time.monotonic)


class ProgressModel:
    """Answers clients' questions about the runs that report to its socket."""

    def initialize(self, _: dict[str, str]) -> None:
        """Listen for the runs of this server's models."""
        close_shared_memory()
        self._name, self._lock = secrets.token_hex(8), threading.Lock()
        self._runs: dict[socket.socket, _Run] = {}
        self._steps: Counter[str | socket.socket] = Counter()  # by model, and by run
        self._cancelled: deque[str] = deque(maxlen=_REMEMBERED_CANCELS)  # some are still queued
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        threading.Thread(target=self._accept, args=(self._bind(),), daemon=True).start()

    def _bind(self) -> bool:
        try:
            self._listener.bind(address())
        except OSError:
            return False
        self._listener.listen()
        return True

    def _accept(self, bound: bool) -> None:
        while not bound:  # at a reload, the previous process has the address until it ends
            time.sleep(_REBIND_S)
            bound = self._bind()
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._follow, args=(connection,), daemon=True).start()

    def _follow(self, connection: socket.socket) -> None:
        """Take one run's messages until the run ends, or its process does."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            while message := connection.recv(_MESSAGE_BYTES):
                with self._lock:
                    self._runs[connection] = run = _Run(**json.loads(message))
                    self._steps.update((run.model, connection))
                    if self._steps[connection] == 1 and run.request in self._cancelled:
                        connection.send(b"x")
        with self._lock, connection:
            self._runs.pop(connection, None)
            del self._steps[connection]

    def execute(
        self, requests: list[pb_utils.InferenceRequest]
    ) -> list[pb_utils.InferenceResponse]:
        """Answer the question in each request's parameters with a REPORT."""
        responses = []
        for request in requests:
            asked = json.loads(request.parameters())
            model, run = str(asked.get("model", "")), str(asked.get("request", ""))
            with self._lock:
                if run and asked.get("cancel") is True:
                    self._cancel(run)
                content = json.dumps(self._status(model, run)).encode()
            # Not by DLPack: NumPy logs an error for each capsule that Triton has used.
            report = pb_utils.Tensor(REPORT, np.frombuffer(content, np.uint8))
            responses.append(pb_utils.InferenceResponse(output_tensors=[report]))
        return responses

    def _cancel(self, request: str) -> None:
        self._cancelled.append(request)
        for connection, run in self._runs.items():
            if run.request == request:
                with contextlib.suppress(OSError):  # it has ended just now
                    connection.send(b"x", socket.MSG_DONTWAIT)

    def _status(self, model: str, request: str) -> dict[str, object]:
        now = time.monotonic()
        quiet_s = [now - run.reported_at for run in self._runs.values() if model in ("", run.model)]
        status: dict[str, object] = {
            "board": self._name,
            "model_steps": self._steps[model],
            "quiet_s": min(quiet_s, default=None),
            "run": None,
        }
        for connection, run in self._runs.items():
            if request and run.request == request:
                left = run.seconds_left and max(run.seconds_left - (now - run.reported_at), 0.0)
                status["run"] = {
                    "steps": self._steps[connection],
                    "done": run.done,
                    "seconds_left": left,
                }
        return status


TritonPythonModel = ProgressModel  # the name that Triton looks for, and that model.py imports
