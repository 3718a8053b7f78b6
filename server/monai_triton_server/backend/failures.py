"""Errors at Triton's boundary. Its own messages have no codes, and only this module reads them."""

from __future__ import annotations

import traceback

import triton_python_backend_utils as pb_utils

from monai_triton.core.contract import with_code
from monai_triton.core.errors import MonaiTritonError, ScanError, ServerUnavailableError
from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import BatchTooLargeError, is_out_of_memory
from monai_triton_server.engine.observer import CancelledError
from monai_triton_server.repository.integrity import DamagedError

_SHARED_MEMORY_FULL = "No space left"


def not_ready(network: str, version: int) -> ServerUnavailableError:
    """Return the error for a network model that is not loaded."""
    return ServerUnavailableError(f"the network model {network} (version {version}) is not ready")


def from_triton(message: str, network: str, version: int, *, ipc_works: bool) -> Exception:
    """Turn the message with which Triton failed a call of the network into an exception."""
    if is_out_of_memory(RuntimeError(message)) or _SHARED_MEMORY_FULL in message:
        return MemoryError(message)
    # When Triton finds no GPU memory for an input, it sets no error and leaves its handle unwritten.
    if "cudaIpcHandle" in message and ipc_works:
        return MemoryError(message)
    if "batch-size must be <=" in message:
        return BatchTooLargeError(f"{network} failed: {message}")
    if "Stub process" in message or not _is_ready(network, version):
        return not_ready(network, version)
    return RuntimeError(f"{network} failed: {message}")


def is_about_input_size(error: Exception) -> bool:
    """Whether `from_triton` passed on a network's complaint that its layers do not fit an input."""
    return type(error) is RuntimeError and "size" in str(error) and not is_out_of_memory(error)


def for_caller(error: Exception, model: str, version: str) -> MonaiTritonError:
    """Return the error that the caller is told. Tracebacks and paths go to the log alone."""
    if isinstance(error, ScanError | ServerUnavailableError | CancelledError):
        return error
    if isinstance(error, DamagedError):
        return DamagedError(f"{model} version {version} is damaged: {error}")
    if is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # they hold the request's tensors
        memory.release_cached()
        what = "space in /dev/shm" if _SHARED_MEMORY_FULL in str(error) else "memory"
        return MonaiTritonError(f"the server ran out of {what}", "out_of_memory")
    pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
    if isinstance(error, MonaiTritonError):
        return error
    return MonaiTritonError(f"{model} failed with {type(error).__name__}; see the server's log")


def to_response(error: MonaiTritonError) -> pb_utils.InferenceResponse:
    """Return the response for an error, with a status for any client and a code for ours."""
    statuses = {
        ScanError: pb_utils.TritonError.INVALID_ARG,
        ServerUnavailableError: pb_utils.TritonError.UNAVAILABLE,
        CancelledError: pb_utils.TritonError.CANCELLED,
    }
    status = next(
        (status for kind, status in statuses.items() if isinstance(error, kind)),
        pb_utils.TritonError.INTERNAL,
    )
    sent = pb_utils.TritonError(with_code(str(error), error.code), status)
    return pb_utils.InferenceResponse(output_tensors=[], error=sent)


def _is_ready(network: str, version: int) -> bool:
    try:
        return bool(pb_utils.is_model_ready(network, str(version)))
    except pb_utils.TritonModelException:
        return False
