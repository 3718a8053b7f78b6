"""Whether the embedded server uses the GPU: `--device`, against what really works here."""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server import gpu
from monai_triton_server.repository.cuda_pool import gpus_of
from monai_triton_server.repository.survey import ModelFolder

# This runs in a process of its own, which takes its CUDA context with it. `is_available` alone is not
# enough: it is true on a card for which torch has no kernels.
_TRIAL = """
import json, torch
from monai_triton_server.engine.faults import cause_of
found = {"cuda": torch.version.cuda, "error": None}
for index in range(max(torch.cuda.device_count(), 1)):
    try:
        ones = torch.ones(1, 1, 4, 4, 4, device=f"cuda:{index}")
        torch.nn.functional.conv3d(ones, ones).item()
        found |= {"name": torch.cuda.get_device_name(index), "index": index, "error": None}
        break
    except Exception as error:
        found["error"] = found["error"] or cause_of(error)
print(json.dumps(found))
"""


@dataclass(frozen=True)
class GpuTrial:
    """The outcome of trying the GPUs. With neither a name nor a problem, there is no GPU."""

    name: str | None = None
    cuda: str | None = None
    problem: str | None = None
    index: int = 0


@dataclass(frozen=True)
class DeviceChoice:
    """Where the models run. `strict` forbids them to fall back to the CPU."""

    gpu: int | None  # for each model whose config names no GPU; None: all run on the CPU
    strict: bool = False
    warning: str | None = None

    def gpus_for(self, entries: Iterable[ModelFolder]) -> set[int]:
        """Return the GPUs that these models run on or, if none, the one that a later model gets."""
        if self.gpu is None:
            return set()
        named = (gpus_of(entry.config, [self.gpu]) for entry in entries if entry.config)
        return set().union(*named) or {self.gpu}


def examine() -> GpuTrial:
    """Find the first GPU on which torch can compute."""
    cards = gpu.cards()
    if not cards and not gpu.count():
        stale = "the NVIDIA driver was updated while it ran. Reboot."
        return GpuTrial(problem=stale if gpu.driver_is_stale() else None)
    if not importlib.util.find_spec("torch"):
        return GpuTrial(problem="torch is not installed. Install the 'server' extra.")
    done = subprocess.run([sys.executable, "-c", _TRIAL], capture_output=True, text=True)
    if done.returncode:
        last = (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]
        return GpuTrial(problem=f"torch fails to start ({last}). Install it again.")
    found = json.loads(done.stdout.splitlines()[-1])
    problem = gpu.problem(cards, gpu.count(), found["cuda"], found["error"])
    return GpuTrial(
        None if problem else found["name"], found["cuda"], problem, found.get("index", 0)
    )


def choose(device: str, found: GpuTrial) -> DeviceChoice:
    """Decide what `--device auto` or `--device cuda` means on this machine."""
    if found.name:
        return DeviceChoice(found.index, strict=device == "cuda")
    if device == "cuda":
        reason = found.problem or "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        raise MonaiTritonError(f"--device cuda cannot be met: {reason}")
    warning = found.problem and (
        f"there is a GPU, but the models will run on the CPU: {found.problem} "
        "--device cpu silences this."
    )
    return DeviceChoice(None, warning=warning)
