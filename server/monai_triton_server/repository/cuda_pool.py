"""Which GPUs get a CUDA memory pool, and how large. The container runs this with the client alone."""

import contextlib
import json
import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.budgets import TILE_BYTES
from monai_triton_server.repository import files, layout

# Triton only logs this, and then crashes at the first tensor on a GPU. deploy/serve.sh has it too.
NO_POOL = "Failed to finalize CUDA memory manager"
_TRITONS_OWN_BYTES = 64 * 2**20
_MOST_GPUS = 16


def gpus_of(config: layout.ModelConfig, default: Iterable[int]) -> set[int]:
    """Return the GPUs that a model runs on. An instance that names none gets the `default`."""
    if not config.instance_group:
        return set() if config.platform == "ensemble" else set(default)
    groups = (group for group in config.instance_group if group.kind != group.KIND_CPU)
    return {number for group in groups for number in group.gpus or default}


def used_gpus(repository: Path, count: int) -> set[int]:
    """Return the GPUs in use in NVIDIA's server, where an instance that names none gets them all."""
    used: set[int] = set()
    for model in layout.models_in(repository):
        with contextlib.suppress(MonaiTritonError):  # the server names a config that is unreadable
            used |= gpus_of(layout.read_config(model), range(count))
    return used


def pool_flags(used: Collection[int], size: int) -> list[str]:
    """Return flags that give pools to the `used` GPUs alone: one full GPU would fail all pools."""
    numbers = sorted({*used, *range(_MOST_GPUS)})
    return [f"--cuda-memory-pool-byte-size={n}:{size if n in used else 0}" for n in numbers]


def pool_bytes(repository: Path) -> int:
    """Return a pool's size: Triton's default, and one call's tensors for each pipeline instance."""
    total = _TRITONS_OWN_BYTES
    for model in layout.models_in(repository):
        with contextlib.suppress(MonaiTritonError):  # the server names a config that is unreadable
            groups = layout.read_config(model).instance_group
            on_gpu = sum(max(g.count, 1) for g in groups if g.kind != g.KIND_CPU) if groups else 1
            calls = [_call_bytes(model / str(v) / files.PIPELINE) for v in files.versions(model)]
            total += on_gpu * max(calls, default=0)
    return total


def _call_bytes(file: Path) -> int:
    """Return the bytes of one call. This reads plain JSON, so that the container starts sooner."""
    try:
        spec = json.loads(file.read_bytes())
        batch = _batch_bytes(spec)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0  # no pipeline, or one that cannot load
    # A fast-mode tile, which also stands for an input whose size follows the scan's.
    return max(batch, TILE_BYTES) if spec.get("task") != "classification" else 0


def _batch_bytes(spec: Any) -> int:
    side, stages = spec["inferer"].get("roi_size", -1), spec.get("stages", ())
    window = [max(n, 0) for n in (side if isinstance(side, list) else [side] * 3)]
    channels = len(spec["input"]["channels"]) + spec["network"]["out_channels"]
    channels += sum(len(stage["use"]["channels"]) for stage in stages)
    own = int(4 * channels * math.prod(window) * spec["network"]["gpu_batch"])
    return max([own, *(_batch_bytes(stage["pipeline"]) for stage in stages)])
