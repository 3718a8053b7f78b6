"""Triton's gRPC protocol."""

from collections.abc import Callable
from typing import Any

import tritonclient.grpc
from numpy.typing import NDArray
from tritonclient.utils import InferenceServerException

from monai_triton.errors import ScanError, ServerError
from monai_triton.transports.connection import (
    Connection,
    Deadline,
    Endpoint,
    Request,
    Shared,
    UnreachableError,
)

_MAX_MESSAGE_BYTES = 2**31 - 1


class GrpcConnection(Connection):
    codec = tritonclient.grpc

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        local = endpoint.host in ("localhost", "127.0.0.1", "::1")
        self._client = tritonclient.grpc.InferenceServerClient(
            endpoint.address,
            ssl=endpoint.tls,
            root_certificates=endpoint.ca_file,
            channel_args=[
                ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
                ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
                ("grpc.use_local_subchannel_pool", 1),  # a new connection is really new
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 1000),
                ("grpc.enable_http_proxy", int(not local)),
            ],
        )

    def _call(
        self, method: Callable[..., Any], deadline: Deadline, *args: Any, **kwargs: Any
    ) -> Any:
        timeout = deadline.timeout(self.url)
        try:
            return method(*args, headers=self.endpoint.headers, client_timeout=timeout, **kwargs)
        except InferenceServerException as error:
            status, message = str(error.status()).rsplit(".", 1)[-1], error.message() or ""
            if status == "DEADLINE_EXCEEDED":
                raise deadline.error(self.url) from error
            if (
                any(word in message.lower() for word in ("handshake", "certificate", "peer name"))
                and self.endpoint.tls
            ):
                raise ServerError(f"TLS with {self.url} failed: {message}") from error
            if any(text in message for text in ("failed to connect", "resol", "status: 503")):
                reason = message.rsplit(": ", 1)[-1]
                raise UnreachableError(f"no server answers at {self.url} ({reason})") from error
            if "RST_STREAM" in message:  # a proxy's way to say that its server is gone
                status = "UNAVAILABLE"
            raise self._error(status, message) from error
        except ValueError as error:
            raise ServerError(f"the connection to {self.url} is closed") from error

    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]:
        reply = self._call(self._client.get_model_config, deadline, model, version, as_json=True)
        return dict(reply["config"])

    def statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        reply = self._call(self._client.get_inference_statistics, deadline, as_json=True)
        return list(reply.get("model_stats", []))

    def infer(self, request: Request, deadline: Deadline) -> dict[str, NDArray[Any]]:
        sent = sum(i.data.nbytes for i in request.inputs.values() if not isinstance(i.data, Shared))
        if sent > _MAX_MESSAGE_BYTES - 2**16:
            raise ScanError(
                f"the scan is {sent:,} bytes, over gRPC's limit of 2 GiB; use shared memory, "
                "HTTP, or a model that takes int16",
                "too_large",
            )
        inputs, outputs = self._encode(request)
        result = self._call(
            self._client.infer,
            deadline,
            request.model,
            inputs,
            request.version,
            outputs,
            parameters=request.parameters,
        )
        return self._decode(request, result)

    def register(self, name: str, byte_size: int, deadline: Deadline) -> None:
        self._call(
            self._client.register_system_shared_memory, deadline, name, f"/{name}", byte_size
        )

    def register_cuda(
        self, name: str, handle: bytes, device: int, byte_size: int, deadline: Deadline
    ) -> None:
        register = self._client.register_cuda_shared_memory
        self._call(register, deadline, name, handle, device, byte_size)

    def unregister(self, kind: str, name: str, deadline: Deadline) -> None:
        self._call(getattr(self._client, f"unregister_{kind}_shared_memory"), deadline, name)

    def regions(self, deadline: Deadline) -> set[str]:
        return set(self._call(self._client.get_system_shared_memory_status, deadline).regions)

    def close(self) -> None:
        self._client.close()
