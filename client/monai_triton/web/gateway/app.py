"""The gateway's application: who may call it, how it answers errors, and how it starts."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from monai_triton.addresses import is_loopback
from monai_triton.client import Client
from monai_triton.core.errors import OutputError, cause_of
from monai_triton.web import access
from monai_triton.web.gateway import auto3dseg, home, monai_label
from monai_triton.web.gateway.refusals import ASK, Refusal
from monai_triton.web.gateway.service import Gateway, GatewaySettings, address_of
from monai_triton.web.listening import listen

_SWEEP_S = 60


def origin(text: str) -> str:
    """Return an origin as a browser would send it. Raise ValueError for anything but one origin."""
    found = re.fullmatch(r"(https?)://([^/\s*@?#]+?)(:\d+)?/?", text.strip().lower())
    if not found:
        raise ValueError(f"--allow-origin takes one such as http://viewer:3000; got {text!r}")
    usual = {"http": ":80", "https": ":443"}[found[1]]
    return f"{found[1]}://{found[2]}{'' if found[3] in (None, usual) else found[3]}"


def serve(
    client: Client,
    settings: GatewaySettings,
    started: Callable[[str, bool], None],
    log: Callable[[str], None],
) -> None:
    """Serve until Ctrl-C. `started` gets the URL and whether it has the key; `log` gets the log's lines."""
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # the caller is told
    gateway = Gateway(client, settings, log)
    # Off loopback even our own account needs the key: a container's forwarder may run as us.
    for_owner = is_loopback(settings.host) and access.knows_accounts()

    def sweep() -> None:
        while not gateway.stopping.wait(min(_SWEEP_S, max(settings.keep_s, 1))):
            with contextlib.suppress(OSError):  # the next upload meets it too, and is told
                gateway.uploads.expire()

    def announce(url: str) -> None:
        started(url if for_owner else f"{url}{key}/", not for_owner)

    with contextlib.ExitStack() as stack:
        try:
            key = home.prepare(settings.folder)
            stack.enter_context(home.scratch(settings.folder))
            gateway.uploads.expire()
            gateway.shelf.tidy()
        except OSError as error:
            raise OutputError.of(settings.folder, error) from error
        threading.Thread(target=sweep, daemon=True).start()
        app = _create_app(gateway, key, for_owner)
        listen(app, settings.host, settings.port, announce, gateway.stopping.set)


def _create_app(gateway: Gateway, key: str, for_owner: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.upload_bytes = gateway.settings.upload_bytes
    app.include_router(monai_label.routes(gateway))
    app.include_router(auto3dseg.routes(gateway))
    app.add_middleware(_Guard, gateway=gateway, key=key, for_owner=for_owner)
    app.add_middleware(CORSMiddleware, allow_origins=gateway.settings.origins, allow_methods=["*"])

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        if error.status_code == 400:
            return _reply(Refusal(400, "the request's form cannot be read", "send it again"))
        cause = "this gateway only runs automatic segmentation, and keeps submitted labels"
        return _reply(Refusal(error.status_code, cause, "load a volume, choose a model and run it"))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        names = " and ".join(f"`{entry['loc'][-1]}`" for entry in error.errors())
        cause = f"the URL lacks a valid {names}"
        return _reply(Refusal(400, cause, "see docs/reference/gateway.md"))

    return app


class _Guard:
    """Turns away strangers and other sites' pages, and answers every error with its sentence."""

    def __init__(self, app: ASGIApp, gateway: Gateway, key: str, for_owner: bool) -> None:
        self._app, self._gateway, self._origins = app, gateway, gateway.settings.origins
        self._key, self._for_owner = key, for_owner
        self._hosts = {urlsplit(allowed).hostname for allowed in self._origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["path"] = "/" + scope["path"].lstrip("/")  # a plugin may add a slash of its own
        has_key, request = access.strip_secret(scope, self._key), Request(scope)
        if not has_key and not (
            self._for_owner and await run_in_threadpool(access.is_same_account, scope)
        ):
            cure = f"{ASK} for its address with the key, which is like http://HOST:PORT/KEY/"
            await _reply(Refusal(403, "the gateway needs its key", cure))(scope, receive, send)
            return
        try:
            self._check(request, has_key)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal, cause = Refusal.of(error), error.__cause__ or error
            is_fault = refusal.status >= 500 and cause is not refusal
            detail = f" ({cause_of(cause)})" if is_fault else ""
            self._gateway.log_for_viewer(request, f"Error: {refusal}")
            self._gateway.log(f"{address_of(request)}: {refusal}{detail}")
            await _reply(refusal)(scope, receive, send)

    def _check(self, request: Request, has_key: bool) -> None:
        """Refuse other sites' pages. CORS only hides the reply: a browser sends a form unasked."""
        if (page := request.headers.get("origin")) is not None and page not in self._origins:
            cure = f"{ASK} to pass --allow-origin {page[:200]}"
            raise Refusal(403, "this page may not use the gateway", cure)
        # Another site can have its own name resolve to this machine, but it lacks the key.
        host = request.headers.get("host", "").lower().rsplit(":", 1)[0].strip("[]")
        if not has_key and host not in self._hosts and not is_loopback(host):
            raise Refusal(403, "the gateway serves only this machine", "call it as 127.0.0.1")


def _reply(refusal: Refusal) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"}
    return PlainTextResponse(str(refusal).encode(errors="replace"), refusal.status, headers)
