"""What the order of a chain's steps allows: any axis order, NaN in the scan, and other roundings."""

import itertools
from collections.abc import Sequence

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


def _is_blind(step: MonaiStep) -> bool:
    if step.name not in _BY_AXIS:
        return step.name in _BLIND_TO_AXES
    values = (step.arguments.get(name) for name in _BY_AXIS[step.name])
    return all(len(set(value)) == 1 for value in values if isinstance(value, list))
