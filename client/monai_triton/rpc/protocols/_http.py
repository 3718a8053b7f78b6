"""Triton's HTTP protocol.

tritonclient encodes the bodies, but urllib3 carries them: tritonclient's own connections belong
to one thread, and take no deadline per call.
"""

import contextlib
import json
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import quote

import tritonclient.http
import urllib3

from monai_triton.core import errors
from monai_triton.rpc.connection import Connection, Deadline, Endpoint, InferenceRequest, Reply
from monai_triton.rpc.protocols.messages import USUAL_PORTS, from_server, from_tls

T = TypeVar("T")

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
} | dict.fromkeys((502, 503, 504), "UNAVAILABLE")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_BLOCK_BYTES = 2**20
_CONNECT_S = 10


class HttpConnection(Connection):
    """A pool of connections, whose sockets are tracked so that `abort` can shut them."""

    codec = tritonclient.http
    has_streams = False

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        trust = {"ca_certs": endpoint.ca_file} if endpoint.tls else {}
        self._pool = urllib3.connection_from_url(self.url, maxsize=32, retries=False, **trust)
        # The thread that last used each socket.
        self._users = users = weakref.WeakKeyDictionary[socket.socket, threading.Thread]()

        class Tracked(self._pool.ConnectionCls):  # type: ignore[name-defined]
            timeout: float

            def connect(self) -> None:
                # urllib3's own timeout for connecting would also limit the sending of a scan.
                whole, self.timeout = self.timeout, min(self.timeout, _CONNECT_S)
                super().connect()
                self.timeout = whole
                self.sock.settimeout(whole)
                users[self.sock] = threading.current_thread()

            def request(self, *args: Any, **kwargs: Any) -> None:
                if self.sock:
                    users[self.sock] = threading.current_thread()
                super().request(*args, **kwargs)

        self._pool.ConnectionCls = Tracked

    def _disconnect(self, only: threading.Thread | None = None) -> None:
        for reference in self._users.keyrefs():
            if (used := reference()) and only in (None, self._users.get(used)):
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(used, socket.SHUT_RDWR)  # the raw one, under any TLS

    def _call(
        self, path: str, deadline: Deadline, body: bytes | None = None, **headers: str
    ) -> tuple[bytes, urllib3.HTTPHeaderDict]:
        """Send a GET, or with a body a POST, and return the reply's body and headers."""
        if body:
            headers["Content-Length"] = str(len(body))
        try:
            response = self._pool.request(
                "GET" if body is None else "POST",
                f"{self.endpoint.path}/v2/{path}".rstrip("/"),
                body=self._blocks(body, deadline) if body else None,
                headers=self._headers | headers,
                timeout=urllib3.Timeout(total=deadline.timeout(self.url)),
                preload_content=False,
            )
            blocks = []
            # A socket's timeout is per read, so a slow stream would never reach it.
            while block := response.read1(_BLOCK_BYTES):
                blocks.append(block)
                deadline.timeout(self.url)
            response.release_conn()
        except urllib3.exceptions.NewConnectionError as error:
            reason = str(error).rsplit("] ", 1)[-1]
            raise errors.UnreachableError(f"no server answers at {self.url} ({reason})") from error
        except urllib3.exceptions.SSLError as error:
            raise from_tls(self.url, error) from error
        except urllib3.exceptions.HTTPError as error:
            timed_out = isinstance(error, urllib3.exceptions.TimeoutError)
            if not deadline.left or (timed_out and deadline.left < 1):
                raise deadline.error(self.url) from error
            if timed_out:
                cause = f"{self.url} did not answer within {_CONNECT_S} s"
                raise errors.SilentError(cause) from error
            raise errors.ServerUnavailableError(f"{self.url} closed the connection") from error
        content = b"".join(blocks)
        if response.status != 200:
            raise self._refusal(response.status, content)
        return content, response.headers

    def _blocks(self, body: bytes, deadline: Deadline) -> Iterator[Any]:
        for start in range(0, len(body), 8 * _BLOCK_BYTES):
            deadline.timeout(self.url)
            yield memoryview(body)[start : start + 8 * _BLOCK_BYTES]

    def _refusal(self, status: int, content: bytes) -> Exception:
        name = _STATUSES.get(status, "UNKNOWN")
        try:
            return from_server(self.url, name, str(json.loads(content)["error"]))
        except (ValueError, LookupError, TypeError):  # not Triton's reply, but a gateway's
            if status == 503:
                return errors.UnreachableError(f"no server answers behind {self.url} (HTTP 503)")
            if status in (404, 405):
                return self._not_triton(f"HTTP {status}")
            return from_server(self.url, "UNKNOWN" if status == 400 else name, f"HTTP {status}")

    def _not_triton(self, sign: str) -> errors.ServerError:
        cause = f"{self.url} is not Triton's HTTP service ({sign}); {USUAL_PORTS}"
        return errors.ServerError(cause, "not_triton")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._not_triton("its reply is something else") from error

    def _get(self, path: str, deadline: Deadline, read: Callable[[Any], T]) -> T:
        body, _ = self._call(path, deadline)
        with self._reading():
            return read(json.loads(body))

    @staticmethod
    def _model_path(model: str, version: str) -> str:
        return f"models/{quote(model, safe='')}" + (f"/versions/{version}" if version else "")

    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]:
        path = f"{self._model_path(model, version)}/config"
        return self._get(path, deadline, lambda reply: {**reply, "name": reply["name"]})

    def triton_version(self, deadline: Deadline) -> str:
        return self._get("", deadline, lambda reply: str(reply["version"]))

    def _statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        return self._get("models/stats", deadline, lambda reply: list(reply["model_stats"]))

    def infer(self, request: InferenceRequest, deadline: Deadline) -> Reply:
        codec = tritonclient.http.InferenceServerClient
        inputs, outputs = self._encode(request)
        body, json_bytes = codec.generate_request_body(
            inputs, outputs, request_id=request.id, parameters=request.parameters
        )
        path = f"{self._model_path(request.model, request.version)}/infer"
        lengths = {} if json_bytes is None else {_HEADER_LENGTH: str(json_bytes)}
        content, headers = self._call(path, deadline, body, **lengths)
        with self._reading():
            result = codec.parse_response_body(content, header_length=headers.get(_HEADER_LENGTH))
            return self._decode(request, result.get_response().get("id"), result)

    def start(
        self, request: InferenceRequest, deadline: Deadline
    ) -> tuple[Future[Reply], Callable[[], object]]:
        reply = Future[Reply]()

        def send() -> None:
            try:
                reply.set_result(self.infer(request, deadline))
            except Exception as error:
                reply.set_exception(error)

        def abandon() -> None:
            if not reply.done():  # an answered request's socket is back in the pool for others
                self._disconnect(only=thread)

        (thread := threading.Thread(target=send, daemon=True)).start()
        return reply, abandon

    def register(self, kind: str, name: str, fields: dict[str, Any], deadline: Deadline) -> None:
        body = json.dumps(fields, default=lambda handle: {"b64": handle.decode()})
        self._call(f"{kind}sharedmemory/region/{name}/register", deadline, body.encode())

    def unregister(self, kind: str, name: str, deadline: Deadline) -> None:
        self._call(f"{kind}sharedmemory/region/{name}/unregister", deadline, b"{}")

    def regions(self, deadline: Deadline) -> set[str]:
        path = "systemsharedmemory/status"
        return self._get(path, deadline, lambda reply: {entry["name"] for entry in reply})

    def close(self) -> None:
        self._pool.close()
