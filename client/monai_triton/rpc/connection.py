"""What gRPC and HTTP have in common: the calls, their deadlines, and what their errors mean."""

import secrets
import ssl
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from numpy.typing import NDArray

from monai_triton.core.errors import (
    DeadlineError,
    MonaiTritonError,
    ScanError,
    ServerError,
    ServerUnavailableError,
)

_DEFAULT_PORTS = {"grpc": 8001, "http": 8000, "grpcs": 443, "https": 443}
USUAL_PORTS = "Triton's usual ports are 8000 for http://, 8001 for grpc:// and 8002 for metrics"


class UnreachableError(ServerUnavailableError):
    """The request never got to a model."""


class SilentError(UnreachableError, DeadlineError):
    """The server hangs: it accepts requests, and answers none."""


class BusyError(ServerUnavailableError):
    """The model's queue is full."""


class UnknownModelError(ServerError):
    """The server has no such model or version."""


class SharedMemoryError(ServerError):
    """Shared memory cannot be used with this server."""


class TokenError(ValueError):
    """The token cannot be sent."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def timeout(self, url: str) -> float:
        """The seconds that a call may take. Raises if there are none."""
        if not (left := self.left):
            raise self.error(url)
        return left

    def error(self, url: str) -> DeadlineError:
        return DeadlineError(f"{url} did not answer within {self.seconds:g} s")


def check_token(token: str | None, name: str = "the token") -> None:
    """The libraries' own refusals would print it."""
    if token and not (token.isascii() and token.isprintable()):
        fault = "ends in a newline" if token[-1] in "\r\n" else "has a character"
        raise TokenError(f"{name} {fault} that an HTTP header cannot hold; remove it")


@dataclass(frozen=True)
class Endpoint:
    scheme: str
    host: str
    port: int
    path: str = ""
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    @classmethod
    def parse(cls, url: str, token: str | None, ca_file: str | None) -> "Endpoint":
        try:
            parts = urlsplit(url)
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            host = parts.hostname or ""
        except (KeyError, ValueError):
            host = ""
        if not host:
            raise ValueError(
                f"expected a URL such as grpc://HOST:8001 or http://HOST:8000 (grpcs:// and "
                f"https:// for TLS), got {url!r}"
            )
        check_token(token)
        if ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise ValueError(f"{ca_file} is not a readable PEM certificate") from error
        return cls(parts.scheme, host, port, parts.path.rstrip("/"), token, ca_file)

    @property
    def tls(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"


@dataclass(frozen=True)
class Shared:
    """A stretch of a registered region."""

    region: str
    byte_size: int
    offset: int


@dataclass(frozen=True)
class Input:
    datatype: str
    shape: tuple[int, ...]
    data: NDArray[Any] | Shared


@dataclass(frozen=True)
class Request:
    model: str
    version: str
    inputs: dict[str, Input]
    outputs: dict[str, Shared | None]
    parameters: dict[str, str | bool] = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # the reply must repeat it


class Connection(ABC):
    """Safe to use from several threads. `kind` is "system" or "cuda"."""

    codec: ModuleType  # tritonclient's module for the protocol

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = str(endpoint)
        self._aborted = (-float("inf"), "")

    @abstractmethod
    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]: ...

    @abstractmethod
    def statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        """An entry for each version of each loaded model."""

    @abstractmethod
    def infer(self, request: Request, deadline: Deadline) -> dict[str, NDArray[Any]]:
        """The outputs that were not sent to shared memory."""

    @abstractmethod
    def register(self, name: str, byte_size: int, deadline: Deadline) -> None: ...

    @abstractmethod
    def register_cuda(
        self, name: str, handle: bytes, device: int, byte_size: int, deadline: Deadline
    ) -> None: ...

    @abstractmethod
    def unregister(self, kind: str, name: str, deadline: Deadline) -> None: ...

    @abstractmethod
    def regions(self, deadline: Deadline) -> set[str]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None:
        """Fail the calls in flight, in every thread. Later ones connect anew."""

    def abort(self, cause: str) -> None:
        self._aborted = (time.monotonic(), cause)
        self._disconnect()

    def aborted_since(self, moment: float) -> str | None:
        """The cause, if so."""
        at, cause = self._aborted
        return cause if at >= moment else None

    def executions(self, deadline: Deadline) -> int:
        """How many calls all the models have finished. It grows while the server works."""
        return sum(int(entry.get("execution_count", 0)) for entry in self.statistics(deadline))

    def _encode(self, request: Request) -> tuple[list[Any], list[Any]]:
        inputs, outputs = [], []
        for name, tensor in request.inputs.items():
            inputs.append(self.codec.InferInput(name, list(tensor.shape), tensor.datatype))
            if isinstance(data := tensor.data, Shared):
                inputs[-1].set_shared_memory(data.region, data.byte_size, data.offset)
            else:
                inputs[-1].set_data_from_numpy(data.reshape(tensor.shape))
        for name, shared in request.outputs.items():
            outputs.append(self.codec.InferRequestedOutput(name))
            if shared:
                outputs[-1].set_shared_memory(shared.region, shared.byte_size, shared.offset)
        return inputs, outputs

    def _decode(self, request: Request, reply_id: object, result: Any) -> dict[str, NDArray[Any]]:
        if reply_id != request.id:
            raise ServerError(
                f"{self.url} sent the reply to another request; does a proxy cache or mix them?"
            )
        if missing := [name for name in request.outputs if result.get_output(name) is None]:
            raise ServerError(f"{self.url} replied without {', '.join(missing)}")
        return {name: result.as_numpy(name) for name, to in request.outputs.items() if not to}

    def _error(self, status: str, message: str) -> MonaiTritonError:
        """`status` is gRPC's name for it. Triton's codes are coarse, so the text decides first."""
        text, message = message.lower(), " ".join(message.split())
        if status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            return ServerError(f"{self.url} refused the credentials ({status}); check the token")
        if "shared memory pool" in text or "no space left" in text:
            return ServerError(
                f"{self.url} has no space left in its /dev/shm for this scan; enlarge it "
                "(in Docker: --shm-size)"
            )
        if "maximum queue size" in text:
            return BusyError(f"{self.url} is busy: the model's queue is full")
        if "unknown model" in text or "is not at ready state" in text:
            return UnknownModelError(f"{self.url}: {message}")
        if "shared memory" in text:
            return SharedMemoryError(message)
        if (
            "stub process" in text
            or "is stopping" in text
            or status in ("UNAVAILABLE", "CANCELLED")
        ):
            return ServerUnavailableError(f"{self.url} is unavailable: {message}")
        if status == "INVALID_ARGUMENT":
            return ScanError(message, "refused")
        return ServerError(f"{self.url}: {message}")
