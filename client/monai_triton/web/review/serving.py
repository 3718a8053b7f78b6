"""Serve one results folder on loopback, until Ctrl-C."""

import contextlib
import sys
import webbrowser
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

import typer

from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.core.errors import MonaiTritonError
from monai_triton.web import access
from monai_triton.web.listening import listen
from monai_triton.web.review import viewer
from monai_triton.web.review.app import create_app


def serve(
    results: Path,
    port: int,
    started: Callable[[str], None],
    tell: Callable[[str], None],
    *,
    browse: bool,
) -> None:
    """Serve the review. `started` gets its URL, `tell` each notice, and `browse` opens the page."""
    token, ticket = access.new_secret(), access.new_secret()

    def announce(url: str) -> None:
        started(f"{url}{token}/")
        if browse and sys.platform in ("darwin", "win32"):  # these hide the URL from other accounts
            webbrowser.open(f"{url}{token}/")
        elif browse and access.knows_accounts():  # `ps` shows the browser's arguments to everyone
            typer.launch(f"{url}{ticket}")

    with contextlib.closing(CohortReview(results, tell)) as cohort:
        listen(create_app(cohort, _viewer(), token, ticket), "127.0.0.1", port, announce)


def _viewer() -> bytes:
    try:
        return viewer.script()
    except (OSError, HTTPException) as error:
        raise MonaiTritonError(
            f"the viewer is not installed, and cannot be fetched: {error}. Copy dist/"
            f"{viewer.FILE.name} of npm's @niivue/niivue {viewer.VERSION} into {viewer.FILE.parent}"
        ) from error
