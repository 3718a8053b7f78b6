"""What gRPC and HTTP have in common: the calls, their deadlines and their errors."""

import secrets
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from numpy.typing import NDArray

from monai_triton.core.contract import PROBABILITIES, PROGRESS_MODEL
from monai_triton.core.errors import DeadlineError, OutdatedServerError, ServerError, TokenError

_DEFAULT_PORTS = {"grpc": 8001, "http": 8000, "grpcs": 443, "https": 443}

Reply = dict[str, NDArray[Any]]


class ProgressTimeout(float):
    """A timeout that counts only the seconds since the server last made progress."""


class Deadline:
    """The moment by which a call, with all its retries, must have ended."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.follows_progress = seconds, isinstance(seconds, ProgressTimeout)
        self._end = time.monotonic() + seconds
        self._counts: dict[str, int] = {}

    def note(self, source: str, count: int) -> bool:
        """Return whether a source's count of work has changed. That restarts a `ProgressTimeout`."""
        changed = self._counts.get(source, count) != count
        if changed and self.follows_progress:
            self._end = time.monotonic() + self.seconds
        self._counts[source] = count
        return changed

    @property
    def left(self) -> float:
        """The seconds that are left, which are never negative."""
        return max(self._end - time.monotonic(), 0.0)

    def timeout(self, url: str) -> float:
        """Return the seconds that a call may take. Raise `DeadlineError` if none are left."""
        if not (left := self.left):
            raise self.error(url)
        return left

    def error(self, url: str) -> DeadlineError:
        """Return the error for a server that did not answer by this deadline."""
        return DeadlineError(f"{url} did not answer within {self.seconds:g} s")


def check_token(token: str | None, name: str = "the token") -> None:
    """Refuse a token that no header can hold. gRPC's and urllib3's refusals would print it."""
    if token and not (token.isascii() and token.isprintable()):
        fault = "ends in a newline" if token[-1] in "\r\n" else "has a character"
        raise TokenError(f"{name} {fault} that an HTTP header cannot hold; remove it")


@dataclass(frozen=True)
class Endpoint:
    """A server's address, with the token and the certificate for calling it."""

    scheme: str
    host: str
    port: int
    path: str = ""
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    @classmethod
    def parse(cls, url: str, token: str | None, ca_file: str | None) -> "Endpoint":
        """Read a URL. Raise ValueError for a URL, a token or a certificate that cannot be used."""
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
        """Whether the scheme is `grpcs` or `https`."""
        return self.scheme.endswith("s")

    @property
    def address(self) -> str:
        """HOST:PORT, with an IPv6 host in brackets."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"


@dataclass(frozen=True)
class RegionSpan:
    """The bytes that one tensor takes in a registered region of shared memory."""

    region: str
    byte_size: int
    offset: int


@dataclass(frozen=True)
class InputTensor:
    """A tensor, whose data travels in the request or lies in a region."""

    datatype: str
    shape: tuple[int, ...]
    data: NDArray[Any] | RegionSpan


@dataclass(frozen=True)
class InferenceRequest:
    """A request to a model. An output goes to its span, or with None comes in the reply."""

    model: str
    version: str
    inputs: dict[str, InputTensor]
    outputs: dict[str, RegionSpan | None]
    parameters: dict[str, str | bool] = field(default_factory=dict)
    wire_bytes: int = 0  # of the volumes in the request or in its reply, whichever are larger
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # the reply must repeat it


class Connection(ABC):
    """The calls of Triton's protocol. Safe to use from several threads."""

    codec: ModuleType  # tritonclient's module for the protocol
    # True for gRPC: calls share one socket, and Triton tells a model when a call is abandoned.
    has_streams: bool

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = str(endpoint)
        self._headers = {"authorization": f"Bearer {endpoint.token}"} if endpoint.token else {}
        self._aborted = (-float("inf"), "")

    @abstractmethod
    def config(self, model: str, version: str, deadline: Deadline) -> dict[str, Any]:
        """Return the model's config.pbtxt, as JSON."""

    @abstractmethod
    def triton_version(self, deadline: Deadline) -> str:
        """Return Triton's version, such as 2.51.0."""

    @abstractmethod
    def _statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        """Return an entry for each version of each loaded model."""

    @abstractmethod
    def infer(self, request: InferenceRequest, deadline: Deadline) -> Reply:
        """Send a request, and return the outputs that did not go to shared memory."""

    @abstractmethod
    def start(
        self, request: InferenceRequest, deadline: Deadline
    ) -> tuple[Future[Reply], Callable[[], object]]:
        """Send a request. Return its future reply, and a function that drops it and no other."""

    @abstractmethod
    def register(self, kind: str, name: str, fields: dict[str, Any], deadline: Deadline) -> None:
        """Have the server map a region. `kind` is `system` or `cuda`, and `fields` locate it."""

    @abstractmethod
    def unregister(self, kind: str, name: str, deadline: Deadline) -> None:
        """Have the server let go of a region."""

    @abstractmethod
    def regions(self, deadline: Deadline) -> set[str]:
        """Return the names of the system regions that any client has registered."""

    @abstractmethod
    def close(self) -> None:
        """Drop the connection for good."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Fail the calls in flight, in every thread. Later ones connect anew."""

    def abort(self, cause: str) -> None:
        """Fail the calls in flight, and keep the cause for their threads to report."""
        self._aborted = (time.monotonic(), cause)
        self._disconnect()

    def aborted_since(self, moment: float) -> str | None:
        """Return the cause of the last `abort`, unless it came before this `time.monotonic()`."""
        at, cause = self._aborted
        return cause if at >= moment else None

    def statistics(self, deadline: Deadline) -> list[dict[str, Any]]:
        """Return the statistics of each loaded version, leaving out the progress model's."""
        return [entry for entry in self._statistics(deadline) if entry["name"] != PROGRESS_MODEL]

    def executions(self, deadline: Deadline) -> int:
        """Return how many calls all the models have finished. It grows while the server works."""
        return sum(int(entry.get("execution_count", 0)) for entry in self.statistics(deadline))

    def _encode(self, request: InferenceRequest) -> tuple[list[Any], list[Any]]:
        inputs, outputs = [], []
        for name, tensor in request.inputs.items():
            inputs.append(self.codec.InferInput(name, list(tensor.shape), tensor.datatype))
            if isinstance(data := tensor.data, RegionSpan):
                inputs[-1].set_shared_memory(data.region, data.byte_size, data.offset)
            else:
                inputs[-1].set_data_from_numpy(data.reshape(tensor.shape))
        for name, shared in request.outputs.items():
            outputs.append(self.codec.InferRequestedOutput(name))
            if shared:
                outputs[-1].set_shared_memory(shared.region, shared.byte_size, shared.offset)
        return inputs, outputs

    def _decode(self, request: InferenceRequest, reply_id: object, result: Any) -> Reply:
        if reply_id != request.id:
            raise ServerError(
                f"{self.url} sent the reply to another request; does a proxy cache or mix them?"
            )
        if missing := [name for name in request.outputs if result.get_output(name) is None]:
            if PROBABILITIES in missing:
                raise OutdatedServerError.of("probabilities")
            raise ServerError(f"{self.url} replied without {', '.join(missing)}")
        return {name: result.as_numpy(name) for name, to in request.outputs.items() if not to}
