"""What a failed call means. No other module of the client reads a server's messages.

Our models send a code. Triton, gRPC and urllib3 send none, and their statuses are coarse, so their
text decides.
"""

from monai_triton.core import errors
from monai_triton.core.contract import split_code
from monai_triton.rpc.connection import Endpoint

USUAL_PORTS = "Triton's usual ports are 8000 for http://, 8001 for grpc:// and 8002 for metrics"
_REGION_CODES = {"in use": "region_in_use", "unable to find": "region_unknown"}


def from_server(url: str, status: str, text: str) -> errors.MonaiTritonError:
    """Return the error for a server's or a proxy's refusal. `status` is gRPC's name for it."""
    message, code = split_code(" ".join(text.split()))
    if status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        refusal = f"{url} refused the credentials ({status}); check the token"
        return errors.ServerError(refusal, "credentials")
    if code is None and (error := _from_triton(url, message)):
        return error
    if code in ("unavailable", "cancelled") or status in ("UNAVAILABLE", "CANCELLED"):
        return errors.ServerUnavailableError(f"{url} is unavailable: {message}", code)
    if status == "INVALID_ARGUMENT" and code not in ("damaged", "out_of_memory", "internal"):
        return errors.ScanError.from_text(message, code or "refused")
    return errors.ServerError(f"{url}: {message}", code)


def from_answer(url: str, text: str) -> errors.MonaiTritonError:
    """Return the error of one of the models that have shared a request. It has no status."""
    return from_server(url, "INVALID_ARGUMENT", text)


def _from_triton(url: str, message: str) -> errors.MonaiTritonError | None:
    text = message.lower()
    if _has(text, "shared memory pool", "no space left"):
        advice = "enlarge it (in Docker: --shm-size)"
        full = f"{url} has no space left in its /dev/shm for this scan; {advice}"
        return errors.ServerError(full, "out_of_memory")
    if "maximum queue size" in text:
        return errors.BusyError(f"{url} is busy: the model's queue is full", "busy")
    if _has(text, "unknown model", "is not at ready state"):
        return errors.UnknownModelError(f"{url}: {message}")
    if "shared memory" in text and "unable to open" in text:
        return errors.SharedMemoryError(
            "the server cannot open this client's shared memory: it is on another machine, in "
            "a container with its own /dev/shm, or runs as another user"
        )
    if "shared memory" in text:
        code = next((code for sign, code in _REGION_CODES.items() if sign in text), None)
        return errors.SharedMemoryError(message, code)
    if _has(text, "stub process", "is stopping"):
        return errors.ServerUnavailableError(f"{url} is unavailable: {message}")
    return None


def from_grpc(endpoint: Endpoint, status: str, text: str) -> errors.MonaiTritonError:
    """Return the error for a failed gRPC call, be it a refusal or a failure of the connection."""
    url = str(endpoint)
    if split_code(text)[1]:
        return from_server(url, status, text)
    if endpoint.tls and _has(text.lower(), "handshake", "certificate", "peer name"):
        return errors.ServerError(f"TLS with {url} failed: {text}", "tls")
    if _has(text, "failed to connect", "resol", "status: 503"):  # "resolve", or "resolution"
        reason = text.rsplit(": ", 1)[-1]
        if _has(text, "http1", "SETTINGS", "Socket closed", "reset"):
            reason += f"; is it a gRPC port? {USUAL_PORTS}"
        return errors.UnreachableError(f"no server answers at {url} ({reason})")
    # A proxy resets the stream when its server is gone.
    return from_server(url, "UNAVAILABLE" if "RST_STREAM" in text else status, text)


def from_tls(url: str, error: Exception) -> errors.ServerError:
    """Return the error for a failure of TLS, which for urllib3 includes a closed connection."""
    if "EOF" in str(error):
        return errors.ServerUnavailableError(f"{url} closed the connection")
    return errors.ServerError(f"TLS with {url} failed: {error}", "tls")


def _has(text: str, *signs: str) -> bool:
    return any(sign in text for sign in signs)
