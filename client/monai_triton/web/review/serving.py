"""Serve one results folder on loopback, until Ctrl-C."""

import contextlib
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from monai_triton.cohort.review.cohort import Cohort
from monai_triton.core.errors import MonaiTritonError
from monai_triton.web.listening import listen
from monai_triton.web.review import viewer
from monai_triton.web.review.app import create_app


def serve(
    results: Path, port: int, started: Callable[[str], None], tell: Callable[[str], None]
) -> None:
    """`started` gets the page's URL, and `tell` each notice for the user."""
    with contextlib.closing(Cohort(results, tell)) as cohort:
        listen(create_app(cohort, _viewer()), "127.0.0.1", port, started)


def _viewer() -> bytes:
    try:
        return viewer.script()
    except (OSError, HTTPException) as error:
        raise MonaiTritonError(
            f"the viewer is not installed, and cannot be fetched: {error}. Copy dist/"
            f"{viewer.FILE.name} of npm's @niivue/niivue {viewer.VERSION} into {viewer.FILE.parent}"
        ) from error
