"""What is known of MONAI's steps by their names. A model asks this before it imports MONAI."""

import itertools
from collections.abc import Sequence

from monai_triton.core.report import AS_STORED
from monai_triton_server.plan.stored import PipelineSpec, Step

_FILL = "SignalFillEmptyd"
_KEEP_NAN_IN_PLACE = (_FILL, "Orientationd", "PickChannelsd", "ScaleIntensityRanged")
# These steps treat all axes alike, and are continuous too.
_SMOOTH_ON_VALUES = (
    *_KEEP_NAN_IN_PLACE,
    "AdjustContrastd",
    "ClipIntensityPercentilesd",
    "CopyItemsd",
    "Identityd",
    "NormalizeIntensityd",
    "RepeatChanneld",
    "ScaleIntensityRangePercentilesd",
    "ScaleIntensityd",
    "ShiftIntensityd",
    "StdShiftIntensityd",
)
_BLIND_TO_AXES = (*_SMOOTH_ON_VALUES, "CastToTyped", "HistogramNormalized", "ThresholdIntensityd")
# These treat all axes alike if each of these arguments does.
_BY_AXIS = {
    "CropForegroundd": ("margin", "k_divisible"),
    "GaussianSmoothd": ("sigma",),
    "MedianSmoothd": ("radius",),
    "Spacingd": ("pixdim", "min_pixdim", "max_pixdim"),
}
# A small change in their input makes a small change in their output, unless `nonzero` is set.
_CONTINUOUS = (
    *_SMOOTH_ON_VALUES,
    "BorderPadd",
    "CenterSpatialCropd",
    "DivisiblePadd",
    "Flipd",
    "GaussianSharpend",
    "GaussianSmoothd",
    "MedianSmoothd",
    "ResizeWithPadOrCropd",
    "Resized",
    "Rotate90d",
    "Spacingd",
    "SpatialCropd",
    "SpatialPadd",
    "Transposed",
)
# These steps run on torch alone.
_ON_TORCH = """
    Activationsd AsDiscreted BorderPadd CastToTyped CenterSpatialCropd CropForegroundd DivisiblePadd
    Invertd LookupRegionsd MapLabelValued MeanEnsembled NormalizeIntensityd Orientationd
    PickChannelsd ResizeWithPadOrCropd Resized ScaleIntensityRanged ScaleIntensityd SpatialPadd
    ThresholdIntensityd VoteEnsembled
    CropNonzero KeepLargestUnion NormaliseChannels PaintRegions PermuteAxes ResizeByCentres
    ResizeByFaces ResizeWithLabels WholeNumbers
""".split()  # noqa: SIM905


def turns_to(steps: Sequence[Step]) -> str | None:
    """Return the axis order that the chain sets, if it does so before any step tells axes apart."""
    turns = (s for s in itertools.takewhile(_is_blind, steps) if s["_target_"] == "Orientationd")
    return next((str(step.get("axcodes") or "RAS") for step in turns), None)


def axis_order(spec: PipelineSpec) -> str | None:
    """Return the axis order as a model card has it. A chain minds the order if any stage does."""
    orders = [_own_order(own) for own in spec.chain]
    return next((order for order in (None, AS_STORED) if order in orders), orders[0])


def _own_order(spec: PipelineSpec) -> str | None:
    if spec.as_stored or spec.input.spatial_dims == 2:  # a 2-D image is taken as it is stored
        return AS_STORED
    return turns_to(spec.preprocessing)


def any_axis_order(spec: PipelineSpec) -> bool:
    """Whether the result is the same however a scan's axes are ordered."""
    return axis_order(spec) not in (None, AS_STORED)


def fills_nan(steps: Sequence[Step]) -> bool:
    """Whether the chain replaces NaN before any step spreads it."""
    names = (step["_target_"] for step in steps)
    return _FILL in itertools.takewhile(lambda name: name in _KEEP_NAN_IN_PLACE, names)


def magnifies_rounding(step: Step) -> bool:
    """Whether the step may treat 0 and 1e-12 quite differently, as a crop to the foreground does."""
    if step["_target_"] == "CastToTyped":
        return "float" not in str(step.get("dtype", "float32"))
    return step["_target_"] not in _CONTINUOUS or bool(step.get("nonzero"))


def run_on_torch_alone(spec: PipelineSpec) -> bool:
    """Whether none of a model's steps needs SciPy or scikit-image."""
    if not all(run_on_torch_alone(stage.pipeline) for stage in spec.stages):
        return False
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
        elif name == "KeepLargestConnectedComponentd":  # the engine does only its plain form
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
