"""What is known of MONAI's steps by their names. A model asks this before it imports MONAI."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from monai_triton_server.plan.stored import PipelineSpec

if TYPE_CHECKING:
    from monai_triton_server.plan.ops.monai_step import MonaiStep

_FILL = "SignalFillEmptyd"
_KEEP_NAN_IN_PLACE = (_FILL, "Orientationd", "PickChannelsd", "ScaleIntensityRanged")
_BLIND_TO_AXES = (
    *_KEEP_NAN_IN_PLACE,
    "AdjustContrastd",
    "CastToTyped",
    "ClipIntensityPercentilesd",
    "CopyItemsd",
    "HistogramNormalized",
    "Identityd",
    "NormalizeIntensityd",
    "RepeatChanneld",
    "ScaleIntensityRangePercentilesd",
    "ScaleIntensityd",
    "ShiftIntensityd",
    "StdShiftIntensityd",
    "ThresholdIntensityd",
)
# These treat all axes alike if each of these arguments does.
_BY_AXIS = {
    "CropForegroundd": ("margin", "k_divisible"),
    "GaussianSmoothd": ("sigma",),
    "MedianSmoothd": ("radius",),
    "Spacingd": ("pixdim", "min_pixdim", "max_pixdim"),
}
# A small change in their input makes a small change in their output, unless `nonzero` is set.
_CONTINUOUS = (
    *_KEEP_NAN_IN_PLACE,
    "AdjustContrastd",
    "BorderPadd",
    "CenterSpatialCropd",
    "ClipIntensityPercentilesd",
    "CopyItemsd",
    "DivisiblePadd",
    "Flipd",
    "GaussianSharpend",
    "GaussianSmoothd",
    "Identityd",
    "MedianSmoothd",
    "NormalizeIntensityd",
    "RepeatChanneld",
    "ResizeWithPadOrCropd",
    "Resized",
    "Rotate90d",
    "ScaleIntensityRangePercentilesd",
    "ScaleIntensityd",
    "ShiftIntensityd",
    "Spacingd",
    "SpatialCropd",
    "SpatialPadd",
    "StdShiftIntensityd",
    "Transposed",
)
# These steps run on torch alone.
_ON_TORCH = """
    Activationsd AsDiscreted BorderPadd CastToTyped CenterSpatialCropd CropForegroundd DivisiblePadd
    Invertd LookupRegionsd MapLabelValued MeanEnsembled NormalizeIntensityd Orientationd
    PickChannelsd ResizeWithPadOrCropd Resized ScaleIntensityRanged ScaleIntensityd SpatialPadd
    ThresholdIntensityd VoteEnsembled
    CropNonzero KeepLargestUnion NormaliseChannels PaintRegions PermuteAxes ResizeByCentres
    ResizeByFaces
""".split()  # noqa: SIM905


def reorients(steps: Sequence[MonaiStep]) -> bool:
    """Whether the chain puts the axes in order before any step tells them apart."""
    return any(step.name == "Orientationd" for step in itertools.takewhile(_is_blind, steps))


def fills_nan(steps: Sequence[MonaiStep]) -> bool:
    """Whether the chain replaces NaN before any step spreads it."""
    leading = itertools.takewhile(lambda step: step.name in _KEEP_NAN_IN_PLACE, steps)
    return any(step.name == _FILL for step in leading)


def magnifies_rounding(step: MonaiStep) -> bool:
    """Whether it may treat 0 and 1e-12 quite differently, as a crop to the foreground does."""
    if step.name == "CastToTyped":
        return "float" not in str(step.transform.dtype)
    return step.name not in _CONTINUOUS or bool(step.arguments.get("nonzero"))


def run_on_torch_alone(spec: PipelineSpec) -> bool:
    """Whether none of its steps needs SciPy or scikit-image."""
    one_channel = False
    own = (step for part in spec.parts for step in part.preprocessing)
    for arguments in map(dict, (*spec.preprocessing, *own, *spec.postprocessing)):
        name = arguments.pop("_target_")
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


def _is_blind(step: MonaiStep) -> bool:
    if step.name not in _BY_AXIS:
        return step.name in _BLIND_TO_AXES
    values = (step.arguments.get(name) for name in _BY_AXIS[step.name])
    return all(len(set(value)) == 1 for value in values if isinstance(value, list))
