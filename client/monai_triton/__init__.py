"""A client for MONAI models on NVIDIA's Triton Inference Server."""

import importlib
from typing import TYPE_CHECKING

from monai_triton.core.errors import (
    DeadlineError,
    MonaiTritonError,
    OutputError,
    ScanError,
    ServerError,
    ServerUnavailableError,
)

if TYPE_CHECKING:
    from monai_triton.client import Client
    from monai_triton.cohort.api import evaluate, segment_cohort
    from monai_triton.cohort.comparing.api import compare
    from monai_triton.cohort.exporting.api import export
    from monai_triton.cohort.measuring import measure
    from monai_triton.drafting.api import draft_manifest
    from monai_triton.merging import Segmentations
    from monai_triton.result import Classification, Segmentation
    from monai_triton.rpc.monitor import Progress

__all__ = [
    "Classification",
    "Client",
    "DeadlineError",
    "MonaiTritonError",
    "OutputError",
    "Progress",
    "ScanError",
    "Segmentation",
    "Segmentations",
    "ServerError",
    "ServerUnavailableError",
    "compare",
    "draft_manifest",
    "evaluate",
    "export",
    "measure",
    "segment_cohort",
]

# Imported on first use, so that `monai-triton --help` does not wait for NumPy and gRPC.
_LAZY = dict.fromkeys(("Classification", "Segmentation"), "result")
_LAZY |= {"draft_manifest": "drafting.api"}
_LAZY |= {"Client": "client", "Segmentations": "merging"}
_LAZY |= {"evaluate": "cohort.api", "segment_cohort": "cohort.api", "Progress": "rpc.monitor"}
_LAZY |= {"measure": "cohort.measuring"}
_LAZY |= {"export": "cohort.exporting.api"}
_LAZY |= {"compare": "cohort.comparing.api"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
