"""Whether a compiled network can run on this machine. `doctor` reads this module, so it needs no torch."""

import importlib.metadata
import platform
import re
from pathlib import Path

from monai_triton_server.plan.stored import Compiled

COMPILE_AGAIN = "To compile it for this machine, run its `add` again here."
# The extensions that a compiler may use unasked, among the flags that Linux lists for a CPU.
_INSTRUCTIONS = re.compile(
    r"(sse|ssse|avx|amx|apx|fma|f16c|bmi|abm|movbe|popcnt|gfni|asimd|sve|bf16|i8mm|atomics).*"
)


def torch_release() -> str:
    """Return the installed torch's version, without the name of its build."""
    return importlib.metadata.version("torch").partition("+")[0]


def instruction_sets() -> set[str]:
    """Return this CPU's architecture and its extensions."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return {
        platform.machine(),
        *filter(_INSTRUCTIONS.fullmatch, listed[1].split() if listed else ()),
    }


def hardware_misfit(compiled: Compiled, capability: float | None) -> str | None:
    """Return why the code cannot run on a GPU of this compute `capability`, or else on the CPU."""
    if compiled.gpu_capability != capability:
        return f"it was compiled for {device_name(compiled.gpu_capability)}, not for {device_name(capability)}"
    if missing := sorted(set(compiled.instruction_sets) - instruction_sets()):
        return f"it was compiled for a CPU with {', '.join(missing)}, which this one lacks"
    return None


def misfit(compiled: Compiled, capability: float | None) -> str | None:
    """Return why the installed torch cannot run the code there."""
    if compiled.torch != torch_release():
        return f"it was compiled with torch {compiled.torch}, and this is torch {torch_release()}"
    return hardware_misfit(compiled, capability)


def device_name(capability: float | None) -> str:
    """Name a GPU by its compute capability. None stands for the CPU."""
    return f"a GPU of compute capability {capability}" if capability else "the CPU"
