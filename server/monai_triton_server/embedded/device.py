"""Whether the embedded server uses the GPU: `--device`, against what really works here."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server import gpu

# In a process of its own, which takes its CUDA context with it. `is_available` alone is not
# enough: it is true on a card for which torch has no kernels.
_TRIAL = """
import json, torch
from monai_triton_server.engine.faults import cause_of
found = {"cuda": torch.version.cuda, "error": None}
try:
    ones = torch.ones(1, 1, 4, 4, 4, device="cuda")
    torch.nn.functional.conv3d(ones, ones).item()
    found["name"] = torch.cuda.get_device_name()
except Exception as error:
    found["error"] = cause_of(error)
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Gpu:
    """What was found. With neither a name nor a problem, there is no GPU."""

    name: str | None = None
    cuda: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Choice:
    """Where the models run. `strict` forbids them to fall back to the CPU."""

    on_gpu: bool
    strict: bool = False
    warning: str | None = None


def examine() -> Gpu:
    """Try to compute on the first GPU, if there is one."""
    cards = gpu.cards()
    if not cards and not gpu.count():
        stale = "the NVIDIA driver was updated while it ran. Reboot."
        return Gpu(problem=stale if gpu.driver_is_stale() else None)
    if not importlib.util.find_spec("torch"):
        return Gpu(problem="torch is not installed. Install the 'server' extra.")
    done = subprocess.run([sys.executable, "-c", _TRIAL], capture_output=True, text=True)
    if done.returncode:
        last = (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]
        return Gpu(problem=f"torch fails to start ({last}). Install it again.")
    found = json.loads(done.stdout.splitlines()[-1])
    problem = gpu.problem(cards, gpu.count(), found["cuda"], found["error"])
    return Gpu(None if problem else found["name"], found["cuda"], problem)


def choose(device: str, found: Gpu) -> Choice:
    """What `--device auto` or `--device cuda` comes to on this machine."""
    if found.name:
        return Choice(on_gpu=True, strict=device == "cuda")
    if device == "cuda":
        reason = found.problem or "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        raise MonaiTritonError(f"--device cuda cannot be met: {reason}")
    warning = found.problem and (
        f"there is a GPU, but the models will run on the CPU: {found.problem} "
        "--device cpu silences this."
    )
    return Choice(on_gpu=False, warning=warning)
