"""This machine's NVIDIA GPUs, and which build of torch suits them.

It imports only the standard library: the Makefile runs it, to learn which extra to install.
"""

import ctypes
import functools
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

DEVICE_VARIABLE = "MONAI_TRITON_DEVICE"  # "cuda" forbids the models to fall back to the CPU
FALLBACK = "GPU fallback:"  # starts a log line that a launcher must not hide

# Each extra's oldest driver, and the lowest compute capability that its torch has kernels for.
_NEEDS = {"cuda13": (580, 7.5), "cuda12": (525, 7.0)}


@dataclass(frozen=True)
class ListedGpu:
    """A GPU as nvidia-smi lists it."""

    name: str
    driver: int | None = None
    capability: float | None = None  # drivers before 510 do not tell

    def suits(self, extra: str) -> bool:
        """Whether that extra's torch runs on this card. An unknown driver or capability passes."""
        driver, capability = _NEEDS[extra]
        return (self.driver or driver) >= driver and (self.capability or capability) >= capability


def _ask(field: str) -> tuple[list[str], str]:
    """Return nvidia-smi's line for each card, or else its complaint."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return [], ""
    return ([], done.stdout + done.stderr) if done.returncode else (done.stdout.splitlines(), "")


def cards() -> list[ListedGpu]:
    """Return the driver's GPUs, but for those that CUDA_VISIBLE_DEVICES hides by number."""

    def numbers(field: str) -> dict[int, float]:
        found = (re.match(r"\s*(\d+\.\d+)", line) for line in _ask(field)[0])
        return {index: float(match[1]) for index, match in enumerate(found) if match}

    if not (names := _ask("name")[0]):
        return []
    drivers, capabilities = numbers("driver_version"), numbers("compute_cap")
    listed = [
        ListedGpu(name.strip(), int(drivers.get(index, 0)) or None, capabilities.get(index))
        for index, name in enumerate(names)
    ]
    return shown(listed, os.environ.get("CUDA_VISIBLE_DEVICES"))


def shown(listed: list[ListedGpu], variable: str | None) -> list[ListedGpu]:
    """Return the cards that this value of CUDA_VISIBLE_DEVICES leaves, in its order."""
    if variable is None or variable.startswith(("GPU-", "MIG-")):
        return listed
    wanted = [int(part) for part in variable.split(",") if part.strip().isdecimal()]
    return [listed[index] for index in wanted if index < len(listed)]


def driver_is_stale() -> bool:
    """Whether the driver's libraries were upgraded under the running kernel module."""
    return "mismatch" in _ask("name")[1]


@functools.cache
def count() -> int:
    """Return how many GPUs CUDA's own library can open in this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    found = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


def extra(found: Sequence[ListedGpu]) -> str | None:
    """Return the newest extra that suits all cards, or else the first, which the server uses."""
    for wanted in (found, found[:1]) if found else ():
        if name := next((e for e in _NEEDS if all(card.suits(e) for card in wanted)), None):
            return name
    return None


def problem(
    found: Sequence[ListedGpu], opened: int, torch_cuda: str | None, error: str | None
) -> str | None:
    """Return why a GPU that is there cannot be used, with the cure, or None if it can.

    `opened` is `count()`; `torch_cuda` is the CUDA version that torch was built for; `error` is
    what torch said when it was asked to compute there.
    """
    if opened and not error:
        return None
    card = found[0] if found else ListedGpu("the GPU")
    best, built_for = extra([card]), f"cuda{(torch_cuda or '').split('.')[0]}"
    driver, capability = _NEEDS["cuda12"]
    if card.capability and card.capability < capability:
        return (
            f"{card.name} has compute capability {card.capability}, and torch needs {capability}. "
            "Use a newer card."
        )
    if best is None:
        return (
            f"{card.name} has driver {card.driver}, and CUDA 12 needs {driver}. Update the driver."
        )
    cure = f"Run `make install EXTRAS=dev,{best}`, or `pip install '.[server,{best}]'`"
    if torch_cuda is None:
        return f"torch is built without CUDA. Run `pip uninstall torch`, then r{cure[1:]}."
    if built_for in _NEEDS and not card.suits(built_for):
        driver, capability = _NEEDS[built_for]
        return (
            f"torch is built for CUDA {torch_cuda}, which needs driver {driver} and compute "
            f"capability {capability}; {card.name} has {card.driver} and {card.capability}. {cure}."
        )
    if not opened:
        return (
            f"nvidia-smi lists {card.name}, but libcuda.so.1 cannot open it. Reboot if the driver "
            "was just updated; in Docker, pass --gpus all."
        )
    return f"torch cannot compute on {card.name} ({error}). See nvidia-smi for what else uses it."


if __name__ == "__main__":
    print(extra(cards()) or "")
