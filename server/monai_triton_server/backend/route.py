"""The route of tensors between a model's process and Triton's. This needs no Triton to be tested.

A GPU tensor goes by CUDA IPC, which some machines lack, WSL2 among them. A host tensor always works.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from monai_triton_server.engine.faults import cause_of


@dataclass(frozen=True)
class TensorRoute:
    """Whether tensors go `by_host` and, if they do, the `fault` that ruled out the GPU route."""

    by_host: bool = False
    network_device: str | None = None  # with host tensors, an answer cannot show it
    fault: str | None = None


# Calls the network with an input on this device, asks for a host tensor or not, and returns the
# device that the answer lay on.
Call = Callable[[torch.device, bool], torch.device]


def find_route(device: torch.device, call: Call) -> TensorRoute:
    """Try GPU tensors, and choose host tensors if only those work. Any other failure is raised.

    A lack of memory or of the network must not be a RuntimeError: it passes, and proves nothing.
    """
    host = torch.device("cpu")
    try:
        call(device, False)
    except RuntimeError as error:
        fault = cause_of(error)
    else:
        return TensorRoute()
    call(host, True)
    try:
        network_device = call(host, False)
    except RuntimeError:  # only its answer's way differs from the last call, so that was on a GPU
        network_device = torch.device("cuda", device.index or 0)
    return TensorRoute(True, str(network_device), fault)
