"""What is known of MONAI's steps by their names. A model asks this before it imports MONAI."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from monai_triton.core.report import AS_STORED
from monai_triton_server.plan.stored import PipelineSpec, Step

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


def turns_to(steps: Sequence[Step]) -> str | None:
    """The order into which the chain puts the axes, if it does before any step tells them apart."""
    turns = (s for s in itertools.takewhile(_is_blind, steps) if s["_target_"] == "Orientationd")
    return next((str(step.get("axcodes") or "RAS") for step in turns), None)


def axis_order(spec: PipelineSpec) -> str | None:
    """As a card has it. A 2-D image is always taken as it is stored."""
    if spec.as_stored or spec.input.spatial_dims == 2:
        return AS_STORED
    return turns_to(spec.preprocessing)


def any_axis_order(spec: PipelineSpec) -> bool:
    """Whether the result is the same however a scan's axes are ordered."""
    return axis_order(spec) not in (None, AS_STORED)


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


def _is_blind(step: Step) -> bool:
    if step["_target_"] not in _BY_AXIS:
        return step["_target_"] in _BLIND_TO_AXES
    values = (step.get(name) for name in _BY_AXIS[step["_target_"]])
    return all(len(set(value)) == 1 for value in values if isinstance(value, list))
