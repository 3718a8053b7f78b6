"""What a served model does, in types. The compiler makes a plan, and the engine executes it."""

from dataclasses import dataclass

from monai_triton.core.report import MODES, Mode
from monai_triton_server.plan.ops import DecodeOp, Op
from monai_triton_server.plan.ops.base import VoxelOp
from monai_triton_server.plan.ops.decoding import Activate, Argmax, KeepLargest
from monai_triton_server.plan.stored import Input, Label, NetworkRef, Task, Weights
from monai_triton_server.plan.tiling import Tiling


@dataclass(frozen=True)
class Streamed:
    """A decoding that starts with an activation, a linear way back and an argmax.

    Where the way back is one sampling, those run slab by slab, and then the `rest`.
    """

    activation: Activate | None
    rest: tuple[DecodeOp, ...]


@dataclass(frozen=True)
class Decode:
    """From scores to labels: `per_voxel` on each piece as it is blended, the `rest` on the whole."""

    per_voxel: tuple[VoxelOp, ...]
    rest: tuple[DecodeOp, ...] = ()
    streamed: Streamed | None = None  # a cheaper way to the same labels

    @property
    def has_argmax(self) -> bool:
        """Whether each voxel gets the one class that scores highest."""
        return Argmax() in (*self.per_voxel, *self.rest)


@dataclass(frozen=True)
class Part:
    """One way from the scan to some of the labels."""

    prepare: tuple[Op, ...]
    tiling: Tiling
    networks: tuple[NetworkRef, ...]  # folds, whose scores are averaged
    decode: Decode
    stride: int | None = None  # a fast pass's input grows in steps of this; None: there is none
    mirror_axes: tuple[int, ...] = ()  # the scores are averaged over each set of flips along these
    label_map: tuple[int, ...] | None = None  # the plan's value for each that `decode` gives

    @property
    def classes(self) -> int:
        """How many scores a voxel gets."""
        return self.networks[0].out_channels


@dataclass(frozen=True)
class Plan:
    """A model, from its input to its labels. Where parts overlap, the later one's label counts."""

    task: Task
    input: Input
    parts: tuple[Part, ...]
    finish: tuple[KeepLargest, ...]  # on the merged mask
    labels: tuple[Label, ...]
    weights: Weights
    keep_largest: bool  # unless a request says otherwise
    spacing_mm: tuple[float, ...] | None  # that scans are resampled to, if there is a fixed one
    any_axis_order: bool  # whether the result is the same however the scan's axes are ordered
    mask_shape: tuple[int, ...] | None  # a fixed one: the mask stays on the network's grid

    @property
    def networks(self) -> tuple[NetworkRef, ...]:
        """Those of all the parts, in the order in which the engine takes their callables."""
        return tuple(network for part in self.parts for network in part.networks)

    @property
    def modes(self) -> tuple[Mode, ...]:
        """Those that a request may ask for, and get."""
        return MODES if all(part.stride for part in self.parts) else MODES[:1]

    @property
    def filters_itself(self) -> bool:
        """Whether keeping the largest parts is a step of the model's own chain."""
        ops = (*self.finish, *(op for part in self.parts for op in part.decode.rest))
        return any(isinstance(op, KeepLargest) and op.stock for op in ops)

    @property
    def mask_channels(self) -> int:
        """More than one where labels may overlap."""
        return max(label.channel for label in self.labels) + 1

    @property
    def wide_labels(self) -> bool:
        """Whether the mask needs 16 bits."""
        return max(label.value for label in self.labels) > 255
