"""Serves the review on loopback, to its own page alone."""

import contextlib
import os
import sys
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import typer
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.core.errors import MonaiTritonError
from monai_triton.web import access
from monai_triton.web.listening import listen
from monai_triton.web.review.routes import as_json, routes

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HOSTS = ("127.0.0.1", "localhost", "::1")  # any port, since it may be forwarded
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # scans stay out of the browser's cache on disk
}
_STATUS_OF_CODE = {"unknown_case": 404, "changed": 409, "conflict": 409, "parameter": 422}


def serve(
    results: Path,
    port: int,
    started: Callable[[str], None],
    tell: Callable[[str], None],
    *,
    reader: str | None = None,
    blind: bool = False,
) -> None:
    """Serve the review until Ctrl-C. `started` gets its URL, and `tell` each notice.

    Without a `reader`, each tab asks for its reader's name.
    """
    browse = sys.stdout.isatty() and (sys.platform != "linux" or bool(os.environ.get("DISPLAY")))
    token, ticket = access.new_secret(), access.new_secret()

    def announce(url: str) -> None:
        started(f"{url}{token}/")
        if browse and sys.platform in ("darwin", "win32"):  # these hide the URL from other accounts
            webbrowser.open(f"{url}{token}/")
        elif browse and access.knows_accounts():  # `ps` shows the browser's arguments to everyone
            typer.launch(f"{url}{ticket}")

    with contextlib.closing(CohortReview(results, tell, blind=blind)) as cohort:
        listen(_app(cohort, reader, token, ticket), "127.0.0.1", port, announce)


def _refusal(request: Request, token: str) -> str | None:
    """Return why a request is refused, if it is. Any account or web page can reach the port."""
    if not access.strip_secret(request.scope, token):
        return "open the whole address that `monai-triton review` printed; each start has a new one"
    host = request.headers.get("host", "")
    if urlsplit(f"//{host}").hostname not in _HOSTS:
        return "open this page as 127.0.0.1 or localhost"
    foreign = request.headers.get("origin", f"http://{host}") != f"http://{host}"
    foreign |= request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if foreign and (request.method, request.scope["path"].rstrip("/")) != ("GET", f"/{token}"):
        return "only the review's own page may ask this"
    if request.method != "GET" and request.headers.get("content-type") != "application/json":
        return "send JSON"
    return None


def _app(cohort: CohortReview, reader: str | None, token: str, ticket: str) -> FastAPI:
    """Return the app, which lies under /`token`/.

    /`ticket` redirects there once, and only for the account that runs the review.
    """
    app, unused = FastAPI(openapi_url=None), {f"/{ticket}"}
    files = {file.name: file.read_bytes() for file in _STATIC.iterdir() if file.suffix in _TYPES}

    @app.middleware("http")
    async def guard(request: Request, route: Callable[[Request], Awaitable[Response]]) -> Response:
        response: Response
        if request.scope["path"] in unused and access.is_same_account(request.scope):
            unused.clear()
            response = RedirectResponse(f"/{token}/")
        elif refusal := _refusal(request, token):
            response = as_json({"detail": refusal}, 403)
        else:
            response = await route(request)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(MonaiTritonError)
    def failed(_: Request, error: MonaiTritonError) -> Response:
        status = _STATUS_OF_CODE.get(error.code, 500)
        return as_json({"detail": str(error), "code": error.code}, status)

    app.include_router(routes(cohort, reader), prefix="/api")

    @app.get("/{name:path}")
    def static(name: str) -> Response:
        if (name := name or "index.html") not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=_TYPES[Path(name).suffix])

    return app
