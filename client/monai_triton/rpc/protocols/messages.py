"""What a failed call means. No other module of the client reads a server's messages.

Our models send a code. Triton, gRPC and urllib3 send none, and their statuses are coarse, so their
text decides.
"""

from monai_triton.core.contract import split_code
from monai_triton.core.errors import (
    MonaiTritonError,
    ScanError,
    ServerError,
    ServerUnavailableError,
)
from monai_triton.rpc.connection import (
    BusyError,
    Endpoint,
    SharedMemoryError,
    UnknownModelError,
    UnreachableError,
)

USUAL_PORTS = "Triton's usual ports are 8000 for http://, 8001 for grpc:// and 8002 for metrics"
_REGION_CODES = {
    "in use": "region_in_use",
    "unable to find": "region_unknown",
    "unable to open": "region_hidden",
}


def from_server(url: str, status: str, text: str) -> MonaiTritonError:
    """Return the error for a server's or a proxy's refusal. `status` is gRPC's name for it."""
    message, code = split_code(" ".join(text.split()))
    if status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        refusal = f"{url} refused the credentials ({status}); check the token"
        return ServerError(refusal, "credentials")
    if code is None and (error := _from_triton(url, message)):
        return error
    if code in ("unavailable", "cancelled") or status in ("UNAVAILABLE", "CANCELLED"):
        return ServerUnavailableError(f"{url} is unavailable: {message}", code)
    if status == "INVALID_ARGUMENT" and code not in ("damaged", "out_of_memory", "internal"):
        return ScanError.from_text(message, code or "refused")
    return ServerError(f"{url}: {message}", code)


def _from_triton(url: str, message: str) -> MonaiTritonError | None:
    text = message.lower()
    if _has(text, "shared memory pool", "no space left"):
        advice = "enlarge it (in Docker: --shm-size)"
        full = f"{url} has no space left in its /dev/shm for this scan; {advice}"
        return ServerError(full, "out_of_memory")
    if "maximum queue size" in text:
        return BusyError(f"{url} is busy: the model's queue is full", "busy")
    if _has(text, "unknown model", "is not at ready state"):
        return UnknownModelError(f"{url}: {message}")
    if "shared memory" in text:
        code = next((code for sign, code in _REGION_CODES.items() if sign in text), None)
        return SharedMemoryError(message, code)
    if _has(text, "stub process", "is stopping"):
        return ServerUnavailableError(f"{url} is unavailable: {message}")
    return None


def from_grpc(endpoint: Endpoint, status: str, text: str) -> MonaiTritonError:
    """Return the error for a failed gRPC call, be it a refusal or a failure of the connection."""
    url = str(endpoint)
    if split_code(text)[1]:
        return from_server(url, status, text)
    if endpoint.tls and _has(text.lower(), "handshake", "certificate", "peer name"):
        return ServerError(f"TLS with {url} failed: {text}", "tls")
    if _has(text, "failed to connect", "resol", "status: 503"):  # "resolve", or "resolution"
        reason = text.rsplit(": ", 1)[-1]
        if _has(text, "http1", "SETTINGS", "Socket closed", "reset"):
            reason += f"; is it a gRPC port? {USUAL_PORTS}"
        return UnreachableError(f"no server answers at {url} ({reason})")
    # A proxy resets the stream when its server is gone.
    return from_server(url, "UNAVAILABLE" if "RST_STREAM" in text else status, text)


def from_tls(url: str, error: Exception) -> ServerError:
    """Return the error for a failure of TLS, which for urllib3 includes a closed connection."""
    if "EOF" in str(error):
        return ServerUnavailableError(f"{url} closed the connection")
    return ServerError(f"TLS with {url} failed: {error}", "tls")


def _has(text: str, *signs: str) -> bool:
    return any(sign in text for sign in signs)
