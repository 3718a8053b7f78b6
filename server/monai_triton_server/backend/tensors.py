"""The instance's device, and tensors across the boundary between Triton and torch."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server import gpu
from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.repository.files import CONFIG

Requests = list["pb_utils.InferenceRequest"]
Responses = list["pb_utils.InferenceResponse"]
Outputs = list["pb_utils.Tensor"]
# A parameter of a pipeline's call of its network: the answer may lie on a GPU. No other answer does.
# For an ensemble's step Triton takes pinned memory when its pool is short, and never fills that.
GPU_ANSWER = "gpu_answer"


def prepare_device(args: dict[str, str]) -> tuple[torch.device, str | None]:
    """Select the instance's device, which Triton names but does not select.

    If the instance ought to have a GPU and cannot use one, returns the CPU and the reason.
    """
    if args["model_instance_kind"] != "GPU":
        wanted = os.environ.get(gpu.DEVICE_VARIABLE)
        if wanted == "cpu" or _is_meant_for_cpu() or not (wanted == "cuda" or gpu.count()):
            return torch.device("cpu"), None
        reason = "Triton sees no GPU that it supports (see nvidia-smi; in Docker, pass --gpus all)"
        return torch.device("cpu"), fall_back_to_cpu(args["model_name"], reason)
    device = torch.device("cuda", int(args["model_instance_device_id"]))
    try:
        torch.ones(1, device=device).add_(1).item()  # a card may be there, and lack kernels
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        reason = f"torch {torch.__version__} cannot use this GPU ({cause_of(error)})"
        return torch.device("cpu"), fall_back_to_cpu(args["model_name"], reason)
    torch.cuda.set_device(device)
    return device, None


def _is_meant_for_cpu() -> bool:
    """Read config.pbtxt itself, as Triton fills in the kind in the config that it passes on."""
    config = Path(pb_utils.get_model_dir()).with_name(CONFIG)
    return config.exists() and bool(re.search(rb"(?m)^[^#\n]*KIND_CPU", config.read_bytes()))


def fall_back_to_cpu(model: str, reason: str) -> str:
    """Log a fallback to the CPU, or raise if that is forbidden. Returns a note for reports."""
    if os.environ.get(gpu.DEVICE_VARIABLE) == "cuda":
        raise MonaiTritonError(f"{reason}, and the device is to be cuda")
    return log_fallback(model, f"{reason}; using the CPU")


def log_fallback(model: str, note: str) -> str:
    """Warn in the log, in the form that the launcher looks for. Returns the note."""
    pb_utils.Logger.log_warn(f"{gpu.FALLBACK} {model}: {note}")
    return note


def input_of(request: pb_utils.InferenceRequest, name: str) -> torch.Tensor:
    """Return a request's input, with its batch axis. It shares Triton's memory."""
    return torch.from_dlpack(pb_utils.get_input_tensor_by_name(request, name))


def bytes_to_triton(name: str, content: bytes) -> pb_utils.Tensor:
    """Return bytes as a tensor of uint8, in a batch of one."""
    return to_triton(name, torch.frombuffer(bytearray(content), dtype=torch.uint8)[None])


def json_to_triton(name: str, value: object) -> pb_utils.Tensor:
    """Return a value as a tensor that holds its JSON in UTF-8."""
    return bytes_to_triton(name, json.dumps(value).encode())


def to_triton(name: str, tensor: torch.Tensor) -> pb_utils.Tensor:
    """Return a Triton tensor that shares this one's memory, if that is contiguous."""
    # Triton waits for the GPU's stream only when given the tensor itself, never for a capsule;
    # it overlooks a stride on the first axis; and its NumPy route sends nothing under NumPy 2.
    return pb_utils.Tensor.from_dlpack(name, tensor.contiguous())
