"""Triton's HTTP protocol.

tritonclient encodes the bodies, but urllib3 carries them: tritonclient's own connections belong
to one thread, and take no deadline per call.
"""

import json
from typing import Any
from urllib.parse import quote

import tritonclient.http
import urllib3
from numpy.typing import NDArray

from monai_triton.errors import ServerError, ServerUnavailableError
from monai_triton.transports.connection import (
    Connection,
    Deadline,
    Endpoint,
    Request,
    UnreachableError,
)

_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
} | dict.fromkeys((502, 503, 504), "UNAVAILABLE")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_BLOCK_BYTES = 2**20


class HttpConnection(Connection):
    codec = tritonclient.http

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        trust = {"ca_certs": endpoint.ca_file} if endpoint.tls else {}
        self._pool = urllib3.connection_from_url(self.url, maxsize=32, retries=False, **trust)

    def _call(
        self,
        path: str,
        deadline: Deadline,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[bytes, Any]:
        """The reply's body and headers."""
        try:
            response = self._pool.request(
                "GET" if body is None else "POST",
                f"{self.endpoint.path}/v2/{path}",
                body=body and self._blocks(body, deadline),
                headers=self.endpoint.headers
                | ({"Content-Length": str(len(body))} if body else {})
                | (headers or {}),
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
            raise UnreachableError(f"no server answers at {self.url} ({reason})") from error
        except urllib3.exceptions.SSLError as error:
            if "EOF" not in str(error):
                raise ServerError(f"TLS with {self.url} failed: {error}") from error
            raise ServerUnavailableError(f"{self.url} closed the connection") from error
        except urllib3.exceptions.HTTPError as error:
            if isinstance(error, urllib3.exceptions.TimeoutError) or not deadline.left:
                raise deadline.error(self.url) from error
            raise ServerUnavailableError(f"{self.url} closed the connection") from error
        content = b"".join(blocks)
        if response.status != 200:
            raise self._refusal(response.status, content)
        return content, response.headers

    def _blocks(self, body: bytes, deadline: Deadline) -> Any:
        for start in range(0, len(body), 8 * _BLOCK_BYTES):
            deadline.timeout(self.url)
            yield memoryview(body)[start : start + 8 * _BLOCK_BYTES]

    def _refusal(self, status: int, content: bytes) -> Exception:
        try:
            return self._error(_STATUSES.get(status, "UNKNOWN"), str(json.loads(content)["error"]))
        except (ValueError, LookupError, TypeError):  # not Triton's reply, but a gateway's
            if status == 503:
                return UnreachableError(f"no server answers behind {self.url} (HTTP 503)")
            name = _STATUSES.get(status, "UNKNOWN") if status != 400 else "UNKNOWN"
            return self._error(name, f"HTTP {status}")

    def _json(self, path: str, deadline: Deadline, content: dict[str, Any] | None = None) -> Any:
        body, _ = self._call(
            path, deadline, None if content is None else json.dumps(content).encode()
        )
        try:
            return json.loads(body or "{}")
        except ValueError as error:
            raise ServerError(
                f"{self.url} is not a Triton server: it does not reply in JSON"
            ) from error

    @staticmethod
    def _model_path(model: str, version: str) -> str:
        return f"models/{quote(model, safe='')}" + (f"/versions/{version}" if version else "")

    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]:
        return dict(self._json(f"{self._model_path(model, version)}/config", deadline))

    def statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        return list(self._json("models/stats", deadline)["model_stats"])

    def infer(self, request: Request, deadline: Deadline) -> dict[str, NDArray[Any]]:
        codec = tritonclient.http.InferenceServerClient
        inputs, outputs = self._encode(request)
        body, json_bytes = codec.generate_request_body(
            inputs, outputs, parameters=request.parameters
        )
        path = f"{self._model_path(request.model, request.version)}/infer"
        lengths = {} if json_bytes is None else {_HEADER_LENGTH: str(json_bytes)}
        content, headers = self._call(path, deadline, body, lengths)
        result = codec.parse_response_body(content, header_length=headers.get(_HEADER_LENGTH))
        return self._decode(request, result)

    def register(self, name: str, byte_size: int, deadline: Deadline) -> None:
        region = {"key": f"/{name}", "offset": 0, "byte_size": byte_size}
        self._json(f"systemsharedmemory/region/{name}/register", deadline, region)

    def register_cuda(
        self, name: str, handle: bytes, device: int, byte_size: int, deadline: Deadline
    ) -> None:
        region = {
            "raw_handle": {"b64": handle.decode()},
            "device_id": device,
            "byte_size": byte_size,
        }
        self._json(f"cudasharedmemory/region/{name}/register", deadline, region)

    def unregister(self, kind: str, name: str, deadline: Deadline) -> None:
        self._json(f"{kind}sharedmemory/region/{name}/unregister", deadline, {})

    def regions(self, deadline: Deadline) -> set[str]:
        return {region["name"] for region in self._json("systemsharedmemory/status", deadline)}

    def close(self) -> None:
        self._pool.close()
