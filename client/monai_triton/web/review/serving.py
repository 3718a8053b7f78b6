"""Serve one results folder on loopback, until Ctrl-C."""

import contextlib
import os
import socket
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

import uvicorn

from monai_triton.cohort.review.cohort import Cohort
from monai_triton.core.errors import MonaiTritonError
from monai_triton.web.review import viewer
from monai_triton.web.review.app import create_app


def serve(
    results: Path, port: int, started: Callable[[str], None], tell: Callable[[str], None]
) -> None:
    """`started` gets the page's URL, and `tell` each notice for the user."""
    with contextlib.closing(Cohort(results, tell)) as cohort:
        config = uvicorn.Config(
            create_app(cohort, _viewer()), log_level="warning", timeout_graceful_shutdown=5
        )
        with _listener(port) as listener, contextlib.suppress(KeyboardInterrupt):
            started(f"http://127.0.0.1:{listener.getsockname()[1]}/")
            uvicorn.Server(config).run([listener])


def _viewer() -> bytes:
    try:
        return viewer.script()
    except (OSError, HTTPException) as error:
        raise MonaiTritonError(
            f"the viewer is not installed, and cannot be fetched: {error}. Copy dist/"
            f"{viewer.FILE.name} of npm's @niivue/niivue {viewer.VERSION} into {viewer.FILE.parent}"
        ) from error


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise MonaiTritonError(f"cannot listen on port {port}: {cause}; try --port 0") from error
