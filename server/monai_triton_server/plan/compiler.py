"""From `pipeline.json` to a `Plan`. This is the only code in a server that reads a `_target_`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import ValidationError

from monai_triton_server.plan import labels, order
from monai_triton_server.plan.focus import compile_focus
from monai_triton_server.plan.ops import AFTER_NETWORK, BEFORE_NETWORK, DecodeOp, Op, geometric
from monai_triton_server.plan.ops.base import VoxelOp
from monai_triton_server.plan.ops.channels import CHANNEL, OnChannel
from monai_triton_server.plan.ops.decoding import (
    Activate,
    Argmax,
    Discretise,
    KeepLargest,
    Regions,
    Restore,
    VoxelStep,
)
from monai_triton_server.plan.ops.ensemble import Join, Mean
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.plan import Decode, Ensemble, Part, Plan, Probabilities, Streamed
from monai_triton_server.plan.stored import Export, PipelineSpec, SpecError, Step
from monai_triton_server.plan.tiling import Tiling

_OpT = TypeVar("_OpT")
_INFERERS = ("SlidingWindowInferer", "SliceInferer", "SimpleInferer")


def compile_plan(spec: PipelineSpec, export: Export | None = None) -> Plan:
    """The plan of a stored model. Without its `export`, it has no weights and no fast mode."""
    export, segmenting = export or Export(), spec.task == "segmentation"
    planar = segmenting and spec.input.spatial_dims == 2
    before = [_build(step, planar) for step in spec.preprocessing]
    # Our ops are for volumes whose result goes back to the scan. Stock MONAI runs all else.
    table = BEFORE_NETWORK if segmenting and not planar else {}
    prepare: list[Op] = []
    for step, built in zip(spec.preprocessing, before, strict=True):
        prepare += [OnChannel(step[CHANNEL], built)] if CHANNEL in step else _ops([built], table)
    networks, tiling = (spec.network,) * spec.network.folds, compile_tiling(spec.inferer, planar)
    part = Part(tuple(prepare), tiling, networks, Decode(()), mirror_axes=spec.flips)
    finish: tuple[KeepLargest, ...] = ()
    if segmenting:
        after, finish = _split_finish(_mean_first(compile_decoding(spec.postprocessing, planar)))
        part = _with_decoding(part, _with_places(after, part.classes))
        part = replace(part, probabilities=_probabilities(after, spec))
        if tiling.window and not part.ensemble:
            part = replace(part, focus=compile_focus(before, (*after, *finish), part.classes))
    else:  # the label is always the likeliest class, so the chain's own discretising is left out
        steps = (_build(step) for step in spec.postprocessing)
        scoring = tuple(VoxelStep(step) for step in steps if step.name != "AsDiscreted")
        part = replace(part, decode=Decode(scoring))
    # Outside the body a fast pass leaves equal scores, which only an argmax reads as background.
    one_label = part.decode.has_argmax and not any(label.channel for label in spec.labels)
    if tiling.window and one_label and not (part.ensemble or part.mirror_axes):
        part = replace(part, stride=export.stride)
    spacings = [geometric.fixed_spacing_mm(step) for step in before if step.name == "Spacingd"]
    return Plan(
        task=spec.task,
        input=spec.input,
        parts=(part,),
        finish=finish,
        labels=spec.labels,
        weights=export.weights,
        keep_largest=spec.keep_largest,
        spacing_mm=spacings[0] if spacings and not planar else None,
        any_axis_order=order.reorients(before) and not planar,
        fills_nan=order.fills_nan(before),
        mask_shape=spec.mask_shape,
    )


def compile_tiling(inferer: Step, planar: bool = False) -> Tiling:
    """The windows of one of MONAI's inferers. A `planar` image is a volume one voxel deep."""
    name, arguments = _name_and_arguments(inferer)
    if name not in _INFERERS:
        raise SpecError(f"the inferer {name} cannot be served; {', '.join(_INFERERS)} can")
    if planar or name == "SliceInferer":
        axis, size = 2 if planar else arguments.pop("spatial_dim", 0), arguments.get("roi_size", -1)
        size = list(size) if isinstance(size, list) else [size] * 2
        if len(size) != 2 or axis not in (0, 1, 2):
            raise SpecError(f"{name} needs a roi_size of two sides, and a spatial_dim of 0, 1 or 2")
        for pair in ("overlap", "sigma_scale") if planar else ():
            if isinstance(arguments.get(pair), list):
                arguments[pair] = [*arguments[pair], *arguments[pair][-1:]]
        arguments |= {"roi_size": [*size[:axis], 1, *size[axis:]], "slice_axis": axis}
    try:
        return Tiling.model_validate(arguments)
    except ValidationError as error:
        first = error.errors()[0]
        raise SpecError(f"the inferer's {first['loc'][0]}: {first['msg']}") from error


def compile_decoding(postprocessing: Sequence[Step], planar: bool = False) -> tuple[DecodeOp, ...]:
    """The ops of a segmentation's post-transforms, in their order."""
    return _ops((_build(step, planar) for step in postprocessing), AFTER_NETWORK)


def reorients(preprocessing: Sequence[Step]) -> bool:
    """Whether the scan's own axis order is no matter to the chain."""
    return order.reorients([_build(step) for step in preprocessing])


def moves_voxels(step: Step) -> bool:
    """Whether the way back to the scan has to undo this step."""
    return _build(step).moves_voxels


def _name_and_arguments(step: Step) -> tuple[str, dict[str, Any]]:
    return step["_target_"], {k: v for k, v in step.items() if k not in ("_target_", CHANNEL)}


def _build(step: Step, planar: bool = False) -> MonaiStep:
    name, arguments = _name_and_arguments(step)
    arguments.pop("lazy", None)  # MONAI's Compose overrides it; alone, the step would do nothing
    return MonaiStep(name, arguments, planar)


def _ops(
    steps: Iterable[MonaiStep], table: Mapping[str, Callable[[MonaiStep], Sequence[_OpT]]]
) -> tuple[_OpT | MonaiStep, ...]:
    return tuple(op for s in steps for op in (table[s.name](s) if s.name in table else [s]))


def _mean_first(ops: tuple[DecodeOp, ...]) -> tuple[DecodeOp, ...]:
    """The way back is linear, so the folds' mean can take it once, in place of each fold."""
    scoring = len(list(itertools.takewhile(lambda op: isinstance(op, Activate), ops)))
    if [type(op) for op in ops[scoring : scoring + 2]] != [Restore, Mean]:
        return ops
    return (*ops[:scoring], ops[scoring + 1], ops[scoring], *ops[scoring + 2 :])


def _split_finish(
    ops: tuple[DecodeOp, ...],
) -> tuple[tuple[DecodeOp, ...], tuple[KeepLargest, ...]]:
    """Any request may ask for the largest parts, so a chain that has no such step gains one."""
    if ops and isinstance(ops[-1], KeepLargest):
        return ops[:-1], (ops[-1],)
    return ops, () if any(isinstance(op, KeepLargest) for op in ops) else (KeepLargest(),)


def _with_places(ops: tuple[DecodeOp, ...], classes: int) -> tuple[DecodeOp, ...]:
    """Tell each `KeepLargest` which labels it sees, since later ops may give them other values."""

    def told(op: KeepLargest, at: int) -> KeepLargest:
        here = labels.places(ops[:at], classes) or {}
        ends = {place: labels.follow({0: place}, ops[at:]).get(0) for place in here.values()}
        return replace(op, places=tuple((a, b) for a, b in ends.items() if a.value and b))

    return tuple(told(op, at) if isinstance(op, KeepLargest) else op for at, op in enumerate(ops))


def _with_decoding(part: Part, ops: tuple[DecodeOp, ...]) -> Part:
    joins = [(at, op) for at, op in enumerate(ops) if isinstance(op, Join)]
    if len(joins) != (len(part.networks) > 1):
        raise SpecError(
            f"{len(part.networks)} network(s) cannot be joined by {len(joins)} ensemble step(s)"
        )
    for at, join in joins:
        shares = join.shares(len(part.networks)) if isinstance(join, Mean) else None
        if shares and not at:  # blending is linear, so scores can be averaged window by window
            part = replace(part, shares=shares)
        else:
            part = replace(part, ensemble=Ensemble(_decode(ops[:at], part.classes), join))
        ops = ops[at + 1 :]
    return replace(part, decode=_decode(ops, part.classes))


def _decode(ops: tuple[DecodeOp, ...], classes: int) -> Decode:
    if ops[:2] == (Activate(softmax=True), Argmax()):
        ops = ops[1:]  # a softmax keeps the order of the classes
    leading = itertools.takewhile(lambda op: isinstance(op, VoxelOp), ops)
    per_voxel = tuple(op for op in leading if isinstance(op, VoxelOp))
    activation = ops[0] if ops and isinstance(ops[0], Activate) else None
    following = ops[1:] if activation else ops
    streams = classes > 1 and following[:2] == (Restore(nearest=False), Argmax())
    streamed = Streamed(activation, following[2:]) if streams else None
    return Decode(per_voxel, ops[len(per_voxel) :], streamed)


def _probabilities(ops: tuple[DecodeOp, ...], spec: PipelineSpec) -> Probabilities | None:
    """None unless the labels come straight from the classes' scores."""
    scoring = list(itertools.takewhile(lambda op: isinstance(op, Activate | Restore | Mean), ops))
    labelling = ops[len(scoring) :]
    activations = [op for op in scoring if isinstance(op, Activate)]
    if (
        spec.mask_shape
        or not (labelling and isinstance(labelling[0], Argmax | Discretise))
        or any(isinstance(op, Join | Regions) for op in labelling)
        or len(activations) > 1
    ):
        return None
    activation = activations[0] if activations else Activate(isinstance(labelling[0], Argmax))
    kinds = [type(op) for op in scoring]
    of_each_fold = kinds[: kinds.index(Mean)] if Mean in kinds else []
    found = labels.places(ops, spec.network.out_channels) or {}
    classes = {
        label: tuple(c for c, place in found.items() if place == (label.channel, label.value))
        for label in spec.labels
    }
    most = max(map(len, classes.values()))
    if (
        Restore in of_each_fold
        or not all(classes.values())
        or (most > 1 and not activation.softmax)
    ):
        return None
    return Probabilities(
        activation=None if Activate in of_each_fold else activation,
        after_restore=bool(activations) and Restore in kinds[: kinds.index(Activate)],
        nearest=Restore(nearest=True) in ops,
        classes=classes,
    )
