"""How large Triton's CUDA memory pool must be. The container runs this with the client alone."""

import contextlib
import json
import math
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.budgets import TILE_BYTES
from monai_triton_server.repository import files, layout

_TRITONS_OWN_BYTES = 64 * 2**20


def pool_bytes(repository: Path) -> int:
    """For each GPU: one call's input and scores for every pipeline instance, and Triton's default."""
    total = _TRITONS_OWN_BYTES
    for model in layout.models_in(repository):
        with contextlib.suppress(MonaiTritonError):  # the server names a config that is unreadable
            groups = layout.read_config(model).instance_group
            on_gpu = sum(max(g.count, 1) for g in groups if g.kind != g.KIND_CPU) if groups else 1
            calls = [_call_bytes(model / str(v) / files.PIPELINE) for v in files.versions(model)]
            total += on_gpu * max(calls, default=0)
    return total


def _call_bytes(file: Path) -> int:
    """Reads the JSON by its keys, as the container has neither pydantic nor torch."""
    try:
        spec = json.loads(file.read_bytes())
        side = spec["inferer"].get("roi_size", -1)
        window = [max(n, 0) for n in (side if isinstance(side, list) else [side] * 3)]
        channels = len(spec["input"]["channels"]) + spec["network"]["out_channels"]
        batch = 4 * channels * math.prod(window) * spec["network"]["gpu_batch"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0  # no pipeline, or one that cannot load
    # A fast-mode tile, which also stands for an input whose size follows the scan's.
    return int(max(batch, TILE_BYTES)) if spec.get("task") != "classification" else 0
