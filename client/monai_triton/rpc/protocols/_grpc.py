"""Triton's gRPC protocol."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from monai_triton.core.errors import ScanError, ServerError, UnreachableError
from monai_triton.rpc.connection import Connection, Deadline, Endpoint, InferenceRequest, Reply
from monai_triton.rpc.protocols.messages import from_grpc

_MAX_MESSAGE_BYTES = 2**31 - 1
_REST_BYTES = 2**20  # room for all of a message but its volumes
_FORK_TRIAL_S = 10

_working_in: int | None = None  # the last process in which gRPC was seen to work


def _require_working_grpc(connection: "GrpcConnection") -> None:
    """Refuse to go on in a forked process where gRPC would block for ever, past any deadline."""
    global _working_in

    def trial() -> None:
        with contextlib.suppress(InferenceServerException), connection._new_client() as client:
            client.is_server_live(client_timeout=1)

    if _working_in not in (None, os.getpid()):
        switched_off = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("0", "false")
        thread = threading.Thread(target=trial, daemon=True)
        if not switched_off:
            thread.start()
            thread.join(_FORK_TRIAL_S)
        if switched_off or thread.is_alive():
            raise ServerError(
                "gRPC does not work in this process, which was forked after its parent used gRPC"
                + " with GRPC_ENABLE_FORK_SUPPORT off" * switched_off
                + "; use the server's http:// URL, or start the workers with 'spawn'"
            )
    _working_in = os.getpid()


class GrpcConnection(Connection):
    """tritonclient's gRPC client, with a deadline on every call."""

    codec = tritonclient.grpc
    has_streams = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        _require_working_grpc(self)
        self._client = self._new_client()
        self._starting = threading.Lock()

    def _new_client(self) -> Any:
        local = self.endpoint.host in ("localhost", "127.0.0.1", "::1")
        return tritonclient.grpc.InferenceServerClient(
            self.endpoint.address,
            ssl=self.endpoint.tls,
            root_certificates=self.endpoint.ca_file,
            channel_args=[
                ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
                ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
                ("grpc.use_local_subchannel_pool", 1),  # or two clients would share a socket
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 1000),
                ("grpc.enable_http_proxy", int(not local)),
            ],
        )

    def _disconnect(self) -> None:
        old, self._client = self._client, self._new_client()
        old.close()

    def _call(self, method: str, deadline: Deadline, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"headers": self._headers, "client_timeout": deadline.timeout(self.url)}
        client = self._client
        with self._failures(client, deadline):
            return getattr(client, method)(*args, **kwargs)

    @contextlib.contextmanager
    def _failures(self, client: Any, deadline: Deadline) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            status, message = str(error.status()).rsplit(".", 1)[-1], error.message() or ""
            if status == "DEADLINE_EXCEEDED":
                raise deadline.error(self.url) from error
            raise from_grpc(self.endpoint, status, message) from error
        except ValueError as error:  # the channel was closed: by the user, or by `abort`
            kind = ServerError if client is self._client else UnreachableError
            raise kind(f"the connection to {self.url} is closed") from error

    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]:
        reply = self._call("get_model_config", deadline, model, version, as_json=True)
        return dict(reply["config"])

    def triton_version(self, deadline: Deadline) -> str:
        return str(self._call("get_server_metadata", deadline).version)

    def _statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        reply = self._call("get_inference_statistics", deadline, as_json=True)
        return list(reply.get("model_stats", []))

    def infer(self, request: InferenceRequest, deadline: Deadline) -> Reply:
        result = self._call("infer", deadline, **self._arguments(request))
        return self._decode(request, result.get_response().id, result)

    def start(
        self, request: InferenceRequest, deadline: Deadline
    ) -> tuple[Future[Reply], Callable[[], object]]:
        reply, client, arguments = Future[Reply](), self._client, self._arguments(request)

        def on_reply(result: Any, error: InferenceServerException | None) -> None:
            try:
                with self._failures(client, deadline):
                    if error:
                        raise error
                reply.set_result(self._decode(request, result.get_response().id, result))
            except Exception as failure:
                reply.set_exception(failure)

        # tritonclient keeps its last call in an attribute, where threads would swap theirs, and
        # where a scan and its mask would stay in memory.
        with self._starting:
            call = self._call("async_infer", deadline, callback=on_reply, **arguments)
            vars(client).pop("_call_future", None)
        return reply, call.cancel

    def _arguments(self, request: InferenceRequest) -> dict[str, Any]:
        if request.wire_bytes > _MAX_MESSAGE_BYTES - _REST_BYTES:
            raise ScanError(
                f"the scan or its reply would be {request.wire_bytes:,} bytes, over gRPC's limit of "
                "2 GiB; use shared memory or HTTP, or ask for the probabilities of fewer labels",
                "too_large",
            )
        inputs, outputs = self._encode(request)
        return {
            "model_name": request.model,
            "model_version": request.version,
            "inputs": inputs,
            "outputs": outputs,
            "request_id": request.id,
            "parameters": request.parameters,
        }

    def register(self, kind: str, name: str, fields: dict[str, Any], deadline: Deadline) -> None:
        self._call(f"register_{kind}_shared_memory", deadline, name, **fields)

    def unregister(self, kind: str, name: str, deadline: Deadline) -> None:
        self._call(f"unregister_{kind}_shared_memory", deadline, name)

    def regions(self, deadline: Deadline) -> set[str]:
        return set(self._call("get_system_shared_memory_status", deadline).regions)

    def close(self) -> None:
        self._client.close()
