"""Reading other libraries' errors. Across processes, only their text arrives."""

import re

_OUT_OF_MEMORY = (
    "out of memory",  # torch, CUDA and CuPy
    "can't allocate memory",  # torch on the CPU
    "cannot allocate memory",
    "bad_alloc",
    "_status_alloc_failed",  # cuDNN, cuBLAS, cuFFT and cuSPARSE
    "allocation_failed",  # cuDNN 9
    "failed to allocate",  # ONNX Runtime and Triton
    "is smaller than requested bytes",  # ONNX Runtime's arena
    "outofmemory",  # TensorRT
    "cudaerrormemoryallocation",
)


class BatchTooLargeError(RuntimeError):
    """The network refuses so many inputs at once, and may take fewer."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether any of the libraries is saying that it lacks memory."""
    return isinstance(error, MemoryError) or any(p in str(error).lower() for p in _OUT_OF_MEMORY)


def asks_for_less(error: BaseException) -> bool:
    """Whether a smaller batch may succeed."""
    return is_out_of_memory(error) or isinstance(error, BatchTooLargeError)


def cause_of(error: BaseException) -> str:
    """Return an error's cause in one line, without TorchScript's traceback or CUDA's hints."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)]
    return (raised[-1] if raised else lines[0]).strip()
