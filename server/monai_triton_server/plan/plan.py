"""What a served model does, in types. The compiler makes a plan, and the engine executes it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from monai_triton.core.report import MODES, Mode
from monai_triton_server.plan.focus import Focus
from monai_triton_server.plan.ops import DecodeOp, Op
from monai_triton_server.plan.ops.base import CleanUp, VoxelOp
from monai_triton_server.plan.ops.decoding import Activate, Argmax, KeepLargest, PaintRegions
from monai_triton_server.plan.ops.ensemble import Join
from monai_triton_server.plan.ops.normalising import NormaliseChannels
from monai_triton_server.plan.ops.resizing import ResizeByFaces
from monai_triton_server.plan.stored import InputSpec, Label, NetworkRef, Task, Weights
from monai_triton_server.plan.tiling import Tiling

_USUAL_CROP = 0.2  # of a scan, for the progress


@dataclass(frozen=True)
class StreamedDecode:
    """A decoding that starts with an activation, a linear way back, and an argmax or regions.

    Where the way back is one sampling, these three run slab by slab, and the `rest` follows.
    """

    activation: Activate | None
    choice: Argmax | PaintRegions
    rest: tuple[DecodeOp, ...] = ()
    in_half: bool = False  # the choice is made in half precision, where more scores are equal


@dataclass(frozen=True)
class Decode:
    """From scores to labels: `per_voxel` on each piece as it is blended, the `rest` on the whole."""

    per_voxel: tuple[VoxelOp, ...]
    rest: tuple[DecodeOp, ...] = ()
    streamed: StreamedDecode | None = None  # a cheaper way to the same labels

    @property
    def ops(self) -> tuple[DecodeOp, ...]:
        """All the ops, in their order."""
        return (*self.per_voxel, *self.rest)

    @property
    def has_argmax(self) -> bool:
        """Whether each voxel gets the one class that scores highest."""
        return Argmax() in self.ops


@dataclass(frozen=True)
class Ensemble:
    """Folds that are each passed over the whole image and decoded, and only then joined."""

    each: Decode
    join: Join


@dataclass(frozen=True)
class Probabilities:
    """How the scores that a part decodes become its labels' probabilities on the scan's grid."""

    activation: Activate | None  # None: the scores are probabilities already
    after_restore: bool  # whether the model activates only on the scan's grid
    nearest: bool
    classes: Mapping[Label, tuple[int, ...]]  # whose probabilities add up to each label's
    zero_outside: bool = False  # what a crop has cut off gets a probability of zero
    own_classes: int | None = None  # only the first so many scores count. None: all


@dataclass(frozen=True)
class Part:
    """One network, or one network's folds, with the ops that lead from the scan to its labels."""

    prepare: tuple[Op, ...]
    tiling: Tiling
    networks: tuple[NetworkRef, ...]  # folds; without an `ensemble`, their scores are averaged
    decode: Decode
    stride: int | None = None  # a fast pass's input grows in steps of this; None: there is none
    mirror_axes: tuple[int, ...] = ()  # the scores are averaged over each set of flips along these
    label_map: tuple[int, ...] | None = None  # the plan's value for each that `decode` gives
    shares: tuple[float, ...] | None = None  # of each fold in that average; None: equal ones
    ensemble: Ensemble | None = None  # joins the folds before `decode`
    probabilities: Probabilities | None = None  # None: the part cannot give any
    focus: Focus | None = None  # None: the part has no focused mode

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The modes in which the part can run."""
        has = {"exact": True, "fast": self.stride, "focused": self.focus}
        return tuple(mode for mode in MODES if has[mode])

    @property
    def classes(self) -> int:
        """How many scores a voxel gets."""
        return self.networks[0].out_channels


@dataclass(frozen=True)
class Around:
    """Some labels of an earlier stage, and a margin around them."""

    labels: tuple[Label, ...]
    margin_mm: float


@dataclass(frozen=True)
class EarlierStage:
    """A plan that runs first, and what the later plan takes from it. See `StageUse`."""

    name: str
    plan: "Plan"
    crop: Around | None
    confine: Around | None
    channels: tuple[int, ...]
    averaged: bool
    whole_if_lost: bool = False


@dataclass(frozen=True)
class Plan:
    """A model, from its input to its labels. Where parts overlap, the later part's label counts."""

    task: Task
    input: InputSpec
    parts: tuple[Part, ...]
    finish: tuple[KeepLargest, ...]  # on the merged mask
    labels: tuple[Label, ...]
    weights: Weights
    keep_largest: bool  # unless a request says otherwise
    spacing_mm: tuple[float, ...] | None  # that scans are resampled to, if it is fixed
    any_axis_order: bool  # whether the result is the same however the scan's axes are ordered
    fills_nan: bool  # whether a scan may hold NaN, since its first steps replace that
    mask_shape: tuple[int, ...] | None  # if set, the mask stays on the network's grid
    shared: tuple[Op, ...] = ()  # before all parts. Their merged labels go back through these.
    cleanup: tuple[CleanUp, ...] = ()
    stages: tuple[EarlierStage, ...] = ()
    identity: str = ""  # equal for plans that do the same with the same versions of their networks

    @property
    def chain(self) -> list["Plan"]:
        """This plan, and then the chain of each of its stages."""
        return [self, *(plan for stage in self.stages for plan in stage.plan.chain)]

    @property
    def is_cropped(self) -> bool:
        """Whether the parts see only the box that an earlier stage finds."""
        return any(stage.crop for stage in self.stages)

    @property
    def members(self) -> int:
        """How many plans' probabilities are averaged, this plan's included."""
        return 1 + sum(stage.averaged for stage in self.stages)

    @property
    def work(self) -> float:
        """How long the whole chain takes on a scan, roughly, and only beside other plans."""
        runs = sum(len(part.networks) << len(part.mirror_axes) for part in self.parts)
        own = runs / math.prod(self.spacing_mm or self.input.typical_spacing_mm)
        earlier = sum(stage.plan.work for stage in self.stages)
        return earlier + own * (_USUAL_CROP if self.is_cropped else 1)

    @property
    def networks(self) -> tuple[NetworkRef, ...]:
        """The parts' networks. The engine takes a callable for each, plan by plan of the `chain`."""
        return tuple(network for part in self.parts for network in part.networks)

    @property
    def working_spacing_mm(self) -> tuple[float, ...] | None:
        """`spacing_mm`, or a typical scan's spacing for a model that resamples only within slices."""
        resizes = any(isinstance(op, ResizeByFaces) for op in self.parts[0].prepare)
        return self.spacing_mm or (self.input.typical_spacing_mm if resizes else None)

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The modes in which every part can run."""
        return tuple(mode for mode in MODES if all(mode in part.modes for part in self.parts))

    @property
    def has_probabilities(self) -> bool:
        """Whether a request in exact mode may ask for probabilities."""
        return all(part.probabilities for part in self.parts)

    @property
    def planar(self) -> bool:
        """Whether the model segments 2-D images, and not volumes."""
        return self.task == "segmentation" and self.input.spatial_dims == 2

    @property
    def takes_2d(self) -> bool:
        """Whether a scan may be one voxel deep."""
        return all(part.tiling.slice_axis is not None for part in self.parts)

    @property
    def takes_bytes(self) -> bool:
        """Whether the model refuses values outside 0 to 255."""
        ops = (op for part in self.parts for op in part.prepare)
        return any(isinstance(op, NormaliseChannels) and "bytes" in op.channels for op in ops)

    @property
    def filters(self) -> list[KeepLargest]:
        """The steps that `keep_largest` switches on, in their order."""
        decodes = [part.ensemble.each for part in self.parts if part.ensemble]
        decodes += [part.decode for part in self.parts]
        ops = (*(op for decode in decodes for op in decode.rest), *self.finish)
        return [op for op in ops if isinstance(op, KeepLargest)]

    @property
    def filters_itself(self) -> bool:
        """Whether keeping the largest parts is a step of the model's own chain."""
        return any(op.stock or op.together for op in self.filters)

    @property
    def mask_channels(self) -> int:
        """The number of the mask's channels, which is more than one where labels may overlap."""
        return max(label.channel for label in self.labels) + 1

    @property
    def wide_labels(self) -> bool:
        """Whether the mask needs 16 bits."""
        return max(label.value for label in self.labels) > 255
