"""Import MONAI without the optional libraries that a model's steps do not use.

MONAI imports every one that is installed, which takes each model seconds and 80 MB.
"""

import importlib
import sys

from monai_triton_server.plan.stored import PipelineSpec

# No transform that may be served uses these.
_NEVER = """
    PIL clearml einops gdown h5py huggingface_hub ignite itk jsonschema lmdb matplotlib mlflow nni
    nrrd onnx onnxruntime openslide pandas pydicom requests tensorboard tensorboardX tifffile
    torchio torchvision transformers zarr
""".split()  # noqa: SIM905
_IMAGING = ("scipy", "skimage")
# These steps run on torch alone.
_ON_TORCH = """
    Activationsd AsDiscreted BorderPadd CastToTyped CenterSpatialCropd CropForegroundd DivisiblePadd
    Invertd LookupRegionsd MapLabelValued MeanEnsembled NormalizeIntensityd Orientationd
    PickChannelsd ResizeWithPadOrCropd Resized ScaleIntensityRanged ScaleIntensityd SpatialPadd
    ThresholdIntensityd VoteEnsembled
    CropNonzero KeepLargestUnion NormaliseChannels PaintRegions PermuteAxes ResizeByCentres
    ResizeByFaces
""".split()  # noqa: SIM905


def import_monai(spec: PipelineSpec) -> None:
    """Call it before anything else imports MONAI. Each model's version has a process of its own."""
    hidden = {*_NEVER, *(_IMAGING if _torch_will_do(spec) else ())} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("monai")
    finally:
        for name in hidden:
            del sys.modules[name]


def _torch_will_do(spec: PipelineSpec) -> bool:
    one_channel = False
    for name, arguments in spec.steps:
        if arguments.get("to_onehot") or name == "PickChannelsd":
            one_channel = False
        elif arguments.get("argmax") is True and arguments["keys"] == "pred":
            one_channel = True
        if name == "Spacingd":  # a number stands for one of SciPy's splines
            fits = arguments.get("mode", "bilinear") in ("bilinear", "nearest")
        elif name == "KeepLargestConnectedComponentd":  # the engine's own does only the plain one
            fits = one_channel and arguments.keys() <= {"keys", "applied_labels"}
        else:
            fits = name in _ON_TORCH
        if not fits:
            return False
    return True
