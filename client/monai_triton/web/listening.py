"""Serve an application until Ctrl-C."""

import contextlib
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from monai_triton.core.errors import MonaiTritonError


def listen(
    app: FastAPI,
    host: str,
    port: int,
    started: Callable[[str], None],
    stopping: Callable[[], None] = lambda: None,
) -> None:
    """Serve until Ctrl-C. `started` gets the URL, and `stopping` is called before the last requests end."""

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            stopping()
            super().handle_exit(sig, frame)

    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise MonaiTritonError(f"cannot listen on port {port}: {cause}; try --port 0") from error
    with listener, contextlib.suppress(KeyboardInterrupt):
        started(f"http://{name}:{listener.getsockname()[1]}/")
        Server(config).run([listener])
