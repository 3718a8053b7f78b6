"""The ops that stand in for MONAI's transforms, and the tables that register them.

An entry takes a step, and gives the ops that do its work. For a step with no entry, or with
arguments that its entry does not cover, the op is the step itself: stock MONAI, on the device.
"""

from collections.abc import Callable, Sequence

from monai_triton_server.plan.ops import (
    channels,
    cleanup,
    decoding,
    ensemble,
    geometric,
    label_resizing,
    normalising,
    resizing,
    scale_range,
)
from monai_triton_server.plan.ops.base import Geometric, Intensity, OwnOp, VoxelOp
from monai_triton_server.plan.ops.monai_step import MonaiStep

Op = Geometric | Intensity | MonaiStep
DecodeOp = VoxelOp | decoding.Restore | decoding.KeepLargest | ensemble.Join | MonaiStep

BEFORE_NETWORK: dict[str, Callable[[MonaiStep], Sequence[Op]]] = {
    "Orientationd": geometric.orientation,
    "Spacingd": geometric.spacing,
    "CenterSpatialCropd": geometric.centre_crop,
    "CropForegroundd": geometric.crop_foreground,
    "SpatialPadd": geometric.pad,
    "BorderPadd": geometric.pad,
    "DivisiblePadd": geometric.pad,
    "ResizeWithPadOrCropd": geometric.crop_or_pad,
    "ScaleIntensityRanged": scale_range.scale_range,
}

AFTER_NETWORK: dict[str, Callable[[MonaiStep], Sequence[DecodeOp]]] = {
    "Activationsd": decoding.activations,
    "AsDiscreted": decoding.as_discrete,
    "CastToTyped": decoding.voxel_step,
    "MapLabelValued": decoding.relabel,
    "LabelFilterd": decoding.relabel,
    "LabelToMaskd": decoding.relabel,
    "ThresholdIntensityd": decoding.relabel,
    "ShiftIntensityd": decoding.relabel,
    "ScaleIntensityRanged": decoding.relabel,
    "MeanEnsembled": ensemble.mean,
    "VoteEnsembled": ensemble.vote,
    "Invertd": decoding.invert,
    "KeepLargestConnectedComponentd": decoding.keep_largest,
}

# The ops that MONAI has no transform for. They are stored under their classes' names.
OWN_OPS: dict[str, type[OwnOp]] = {
    op.__name__: op
    for op in (
        resizing.PermuteAxes,
        resizing.CropNonzero,
        resizing.ResizeByFaces,
        resizing.ResizeByCentres,
        resizing.WholeNumbers,
        label_resizing.ResizeWithLabels,
        normalising.NormaliseChannels,
        channels.PickChannelsd,
        decoding.LookupRegionsd,
        decoding.PaintRegions,
        decoding.KeepLargestUnion,
        cleanup.KeepLargestPiece,
        cleanup.RemoveSmallPieces,
        cleanup.RenumberVertebrae,
        cleanup.GrowLabels,
    )
}
