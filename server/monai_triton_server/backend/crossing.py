"""How tensors cross between a model's process and Triton's. This needs no Triton to be tested.

A GPU tensor crosses by CUDA IPC, which some machines lack, WSL2 among them. Host tensors always do.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from monai_triton_server.engine.faults import cause_of


@dataclass(frozen=True)
class Crossing:
    """Whether tensors go `by_host`, and the `fault` of the direct way that made them."""

    by_host: bool = False
    network_device: str | None = None  # with host tensors, an answer cannot show it
    fault: str | None = None


# Calls the network with an input on this device, asks for a host tensor or not, and returns the
# device that the answer lay on.
Call = Callable[[torch.device, bool], torch.device]


def find_crossing(device: torch.device, call: Call) -> Crossing:
    """Host tensors, if they work where GPU tensors do not. Any other failure is raised.

    A lack of memory or of the network must not be a RuntimeError: it passes, and proves nothing.
    """
    host = torch.device("cpu")
    try:
        call(device, False)
    except RuntimeError as error:
        fault = cause_of(error)
    else:
        return Crossing()
    call(host, True)
    try:
        network_device = call(host, False)
    except RuntimeError:  # only its answer's way differs from the last call, so that was on a GPU
        network_device = torch.device("cuda", device.index or 0)
    return Crossing(True, str(network_device), fault)
