"""Import MONAI without the optional libraries that a model's steps do not use.

MONAI imports every one that is installed, which takes each model seconds and 80 MB.
"""

import importlib
import sys

from monai_triton_server.plan.steps import run_on_torch_alone
from monai_triton_server.plan.stored import PipelineSpec

# No transform that may be served uses these.
_NEVER = """
    PIL clearml einops gdown h5py huggingface_hub ignite itk jsonschema lmdb matplotlib mlflow nni
    nrrd onnx onnxruntime openslide pandas pydicom requests tensorboard tensorboardX tifffile
    torchio torchvision transformers zarr
""".split()  # noqa: SIM905
_IMAGING = ("scipy", "skimage")
_hidden: set[str] = set()  # from this process's MONAI


def import_monai(spec: PipelineSpec) -> None:
    """Import MONAI, before anything else does. Each version of a model has its own process."""
    hidden = {*_NEVER, *(_IMAGING if run_on_torch_alone(spec) else ())} - sys.modules.keys()
    _hidden.update(hidden)
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("monai")
    finally:
        for name in hidden:
            del sys.modules[name]


def can_run(spec: PipelineSpec) -> bool:
    """Whether this process's MONAI has all that another model's steps need."""
    return _hidden.isdisjoint(_IMAGING) or run_on_torch_alone(spec)
