"""The instance's device, and tensors across the boundary between Triton and torch."""

import ctypes
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_KEPT_BYTES = 512 * 2**20


def prepare_device(args: dict[str, str]) -> torch.device:
    """Select the instance's device, which Triton names but does not select."""
    _keep_freed_memory()
    if args["model_instance_kind"] != "GPU":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pb_utils.Logger.log_warn(
            f"{args['model_name']}: torch {torch.__version__} cannot use this GPU; using the CPU"
        )
        return torch.device("cpu")
    device = torch.device("cuda", int(args["model_instance_device_id"]))
    torch.cuda.set_device(device)
    return device


def _keep_freed_memory() -> None:
    # By default glibc maps each large tensor afresh, and the page faults cost more than the sums.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    libc.mallopt(_M_MXFAST, 0)  # or cached scraps keep freed tensors from being joined and reused


def release_freed_memory() -> None:
    """Hand the holes in the heap back to the system, which `free` does only for its end."""
    ctypes.CDLL(None).malloc_trim(0)


def to_torch(tensor: Any) -> torch.Tensor:
    return torch.from_dlpack(tensor)


def bytes_to_triton(name: str, content: bytes) -> Any:
    return to_triton(name, torch.frombuffer(bytearray(content), dtype=torch.uint8)[None])


def to_triton(name: str, tensor: torch.Tensor) -> Any:
    # Triton waits for the GPU's stream only when given the tensor itself, never for a capsule;
    # it overlooks a stride on the first axis; and its NumPy route sends nothing under NumPy 2.
    return pb_utils.Tensor.from_dlpack(name, tensor.contiguous())
