"""TorchScript, for Triton's libtorch backend."""

import zipfile

from monai_triton_server.runtimes.base import Runtime

RUNTIME = Runtime(
    title="TorchScript",
    platform="pytorch_libtorch",
    backend="pytorch",
    file="model.pt",
    # The JIT would profile and recompile for every new batch size and tile shape.
    parameters={"DISABLE_OPTIMIZED_EXECUTION": "true"},
    exporter=f"{__name__}.exporting:TorchScriptExporter",
    loader=f"{__name__}.loading:load",
    looks_whole=zipfile.is_zipfile,
    takes_gpu_tensors=True,
    has_folds=True,
)
