"""From `pipeline.json` to a `Plan`. This is the only code in a server that reads a `_target_`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from monai_triton.core.digests import sha256
from monai_triton_server.plan import labels
from monai_triton_server.plan import steps as known
from monai_triton_server.plan.chains import check_chain, earlier_stage
from monai_triton_server.plan.focus import compile_focus
from monai_triton_server.plan.ops import (
    AFTER_NETWORK,
    BEFORE_NETWORK,
    OWN_OPS,
    DecodeOp,
    Op,
    geometric,
)
from monai_triton_server.plan.ops.base import CleanUp, OwnOp, VoxelOp
from monai_triton_server.plan.ops.channels import CHANNEL, OnChannel
from monai_triton_server.plan.ops.decoding import (
    Activate,
    Argmax,
    Discretise,
    KeepLargest,
    KeepLargestUnion,
    LookupRegionsd,
    PaintRegions,
    Restore,
    VoxelStep,
)
from monai_triton_server.plan.ops.ensemble import Join, Mean
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.ops.resizing import ResizeByCentres, ResizeByFaces
from monai_triton_server.plan.plan import (
    Decode,
    EarlierStage,
    Ensemble,
    Part,
    Plan,
    Probabilities,
    StreamedDecode,
)
from monai_triton_server.plan.stored import (
    EVEN_WINDOWS,
    Export,
    PipelineSpec,
    SpecError,
    Step,
    StoredPart,
    validating,
)
from monai_triton_server.plan.tiling import Tiling

_Built = MonaiStep | OwnOp
_INFERERS = ("SlidingWindowInferer", "SliceInferer", "SimpleInferer")


def compile_plan(spec: PipelineSpec, export: Export | None = None) -> Plan:
    """Return a stored model's plan. Without an `export`, the plan has no weights and no fast mode."""
    export, segmenting = export or Export(), spec.task == "segmentation"
    planar = segmenting and spec.input.spatial_dims == 2
    before = [_build(step, planar) for step in spec.preprocessing]
    prepare = _preparation(spec.preprocessing, before, of_volumes=segmenting and not planar)
    networks = (spec.network,) * spec.network.folds
    tiling = compile_tiling(spec.inferer, planar)
    part = Part(prepare, tiling, networks, Decode(()), mirror_axes=spec.flips)
    finish: tuple[KeepLargest, ...] = ()
    if segmenting:
        after, finish = _split_finish(_mean_first(compile_decoding(spec.postprocessing, planar)))
        part = _with_decoding(part, _with_places(after, part.classes))
        part = replace(part, probabilities=_probabilities(after, spec))
        if tiling.window and not part.ensemble:
            stock = [step for step in before if isinstance(step, MonaiStep)]
            part = replace(part, focus=compile_focus(stock, (*after, *finish), part.classes))
    else:  # the label is always the likeliest class, so the chain's own discretising is left out
        steps = (_stock(step) for step in spec.postprocessing)
        scoring = tuple(VoxelStep(step) for step in steps if step.name != "AsDiscreted")
        part = replace(part, decode=Decode(scoring))
    # Outside the body a fast pass leaves equal scores, which only an argmax reads as background.
    one_label = part.decode.has_argmax and not any(label.channel for label in spec.labels)
    if tiling.window and one_label and not (part.ensemble or part.mirror_axes or tiling.step):
        part = replace(part, stride=export.stride)
    parts = tuple(_as_part(part, stored, spec) for stored in spec.parts) or (part,)
    stages = _stages(spec, export)
    if spec.cleanup or any(stage.averaged or stage.channels for stage in stages):
        # Focused and fast mode know only a network's own scores, and the scan that it sees.
        parts = tuple(replace(part, focus=None, stride=None) for part in parts)
    if spec.cleanup or any(stage.confine for stage in stages):
        parts = tuple(replace(part, probabilities=None) for part in parts)
    plan = Plan(
        task=spec.task,
        input=spec.input,
        parts=parts,
        finish=finish,
        labels=spec.labels,
        weights=export.weights,
        keep_largest=spec.keep_largest,
        spacing_mm=None if planar else _spacing_mm([*before, *parts[0].prepare]),
        any_axis_order=known.any_axis_order(spec),
        fills_nan=known.fills_nan(spec.preprocessing),
        mask_shape=spec.mask_shape,
        shared=prepare if spec.parts else (),
        cleanup=_cleanup(spec),
        stages=stages,
        identity=sha256(repr((spec, export)).encode()),
    )
    check_chain(plan)
    return plan


def _stages(spec: PipelineSpec, export: Export) -> tuple[EarlierStage, ...]:
    exports = export.stages or (None,) * len(spec.stages)
    if len(exports) != len(spec.stages):
        raise SpecError("pipeline.json and export.json do not list the same stages")
    pairs = zip(spec.stages, exports, strict=True)
    return tuple(earlier_stage(stage, compile_plan(stage.pipeline, own)) for stage, own in pairs)


def _cleanup(spec: PipelineSpec) -> tuple[CleanUp, ...]:
    ops = tuple(op for op in map(_build, spec.cleanup) if isinstance(op, CleanUp))
    if len(ops) < len(spec.cleanup) or (ops and not spec.parts):
        raise SpecError("`cleanup` takes only clean-ups, and only of a model that has `parts`")
    return ops


def _preparation(
    steps: Sequence[Step], built: Sequence[_Built], *, of_volumes: bool
) -> tuple[Op, ...]:
    """Return the ops before the network. Only a segmentation of volumes gets the faster ops."""
    prepare: list[Op] = []
    for step, op in zip(steps, built, strict=True):
        if isinstance(op, MonaiStep) and known.magnifies_rounding(step):
            prepare = [_rounding_as_monai(earlier) for earlier in prepare]
        if isinstance(op, MonaiStep) and CHANNEL in step:
            prepare.append(OnChannel(step[CHANNEL], op))
        elif isinstance(op, MonaiStep) and of_volumes and op.name in BEFORE_NETWORK:
            prepare += BEFORE_NETWORK[op.name](op)
        elif isinstance(op, Op):
            prepare.append(op)
        else:
            raise SpecError(f"{step['_target_']} cannot come before the network")
    return tuple(prepare)


def _rounding_as_monai(op: Op) -> Op:
    return replace(op, rounds_as_monai=True) if isinstance(op, geometric.Resample) else op


def _as_part(model: Part, stored: StoredPart, spec: PipelineSpec) -> Part:
    """Return one of a model's several parts. `model` is the spec compiled without its parts."""
    folds, left = divmod(len(model.networks), len(spec.parts))
    if left or model.ensemble or len(stored.values) != model.classes:
        raise SpecError("each part needs as many folds, and a value for each of their classes")
    built = [_build(step) for step in stored.preprocessing]
    model = replace(model, prepare=_preparation(stored.preprocessing, built, of_volumes=True))
    return replace(
        model,
        decode=_decode(model.decode.ops, model),  # its rounding depends on the part's resampling
        tiling=compile_tiling(stored.inferer or spec.inferer),
        networks=model.networks[:folds],
        label_map=stored.values,
        probabilities=_of_part(stored, spec) if model.decode.has_argmax else None,
        focus=model.focus and model.focus.of_part(stored),
    )


def _of_part(stored: StoredPart, spec: PipelineSpec) -> Probabilities | None:
    """Return nnU-Net's softmax. The classes that only fill a part up would take a share of it."""
    if not stored.classes:
        return None
    own = range(stored.classes)
    given = (label for label in spec.labels if label.value in stored.values)
    classes = {g: tuple(c for c in own if stored.values[c] == g.value) for g in given}
    return Probabilities(Activate(softmax=True), True, False, classes, True, stored.classes)


def _spacing_mm(before: Sequence[_Built | Op]) -> tuple[float, ...] | None:
    for step in before:
        if isinstance(step, MonaiStep) and step.name == "Spacingd":
            return geometric.fixed_spacing_mm(step)
        if isinstance(step, ResizeByFaces | ResizeByCentres):
            return tuple(filter(None, step.spacing_mm)) if all(step.spacing_mm) else None
    return None


def compile_tiling(inferer: Step, planar: bool = False) -> Tiling:
    """Return an inferer's windows. A `planar` image is a volume one voxel deep."""
    name, arguments = _name_and_arguments(inferer)
    if name not in (*_INFERERS, EVEN_WINDOWS):
        raise SpecError(f"the inferer {name} cannot be served; {', '.join(_INFERERS)} can")
    if (name == EVEN_WINDOWS) != ("step" in arguments) or "half_sums" in arguments:
        raise SpecError(f"only {EVEN_WINDOWS} has a step, and no inferer states its half_sums")
    if name != EVEN_WINDOWS and (planar or name == "SliceInferer"):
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
    """Return the ops of a segmentation's post-transforms, in their order."""
    ops: list[DecodeOp] = []
    for step in postprocessing:
        built = _build(step, planar)
        if isinstance(built, MonaiStep):
            ops += AFTER_NETWORK[built.name](built) if built.name in AFTER_NETWORK else [built]
        elif isinstance(built, KeepLargestUnion):
            ops.append(KeepLargest(built.values, together=True))
        elif isinstance(built, VoxelOp):
            ops.append(built)
        else:
            raise SpecError(f"{step['_target_']} cannot come after the network")
    return tuple(ops)


def moves_voxels(step: Step) -> bool:
    """Whether the way back to the scan has to undo this step of MONAI's."""
    return step["_target_"] not in OWN_OPS and _stock(step).moves_voxels


def _name_and_arguments(step: Step) -> tuple[str, dict[str, Any]]:
    return step["_target_"], {k: v for k, v in step.items() if k not in ("_target_", CHANNEL)}


def _build(step: Step, planar: bool = False) -> _Built:
    name, arguments = _name_and_arguments(step)
    if name not in OWN_OPS:
        return _stock(step, planar)
    with validating(f"{name} refuses its arguments"):
        return OWN_OPS[name].model_validate(arguments)


def _stock(step: Step, planar: bool = False) -> MonaiStep:
    name, arguments = _name_and_arguments(step)
    arguments.pop("lazy", None)  # MONAI's Compose overrides it; alone, the step would do nothing
    return MonaiStep(name, arguments, planar)


def _mean_first(ops: tuple[DecodeOp, ...]) -> tuple[DecodeOp, ...]:
    """Average the folds before the way back, which is linear, so that it is taken only once."""
    scoring = len(list(itertools.takewhile(lambda op: isinstance(op, Activate), ops)))
    if [type(op) for op in ops[scoring : scoring + 2]] != [Restore, Mean]:
        return ops
    return (*ops[:scoring], ops[scoring + 1], ops[scoring], *ops[scoring + 2 :])


def _split_finish(
    ops: tuple[DecodeOp, ...],
) -> tuple[tuple[DecodeOp, ...], tuple[KeepLargest, ...]]:
    """Split off the last largest-part filters. A chain without any gains one, for requests to ask for."""
    unions = [op for op in ops if isinstance(op, KeepLargest) and op.together]
    if unions and list(ops[-len(unions) :]) == unions:
        return ops[: -len(unions)], tuple(unions)
    if ops and isinstance(ops[-1], KeepLargest):
        return ops[:-1], (ops[-1],)
    return ops, () if any(isinstance(op, KeepLargest) for op in ops) else (KeepLargest(),)


def _with_places(ops: tuple[DecodeOp, ...], classes: int) -> tuple[DecodeOp, ...]:
    """Tell each `KeepLargest` which labels it sees, since later ops may give them other values."""

    def placed(op: KeepLargest, at: int) -> KeepLargest:
        here = labels.places(ops[:at], classes) or {}
        ends = {place: labels.follow({0: place}, ops[at:]).get(0) for place in here.values()}
        return replace(op, places=tuple((a, b) for a, b in ends.items() if a.value and b))

    return tuple(placed(op, at) if isinstance(op, KeepLargest) else op for at, op in enumerate(ops))


def _with_decoding(part: Part, ops: tuple[DecodeOp, ...]) -> Part:
    joins = [(at, op) for at, op in enumerate(ops) if isinstance(op, Join)]
    # nnU-Net's inferer averages the folds itself.
    if len(joins) != (len(part.networks) > 1 and not part.tiling.step):
        raise SpecError(
            f"{len(part.networks)} network(s) cannot be joined by {len(joins)} ensemble step(s)"
        )
    for at, join in joins:
        shares = join.shares(len(part.networks)) if isinstance(join, Mean) else None
        if shares and not at:  # blending is linear, so scores can be averaged window by window
            part = replace(part, shares=shares)
        else:
            part = replace(part, ensemble=Ensemble(_decode(ops[:at], part), join))
        ops = ops[at + 1 :]
    return replace(part, decode=_decode(ops, part))


def _decode(ops: tuple[DecodeOp, ...], part: Part) -> Decode:
    if ops[:2] == (Activate(softmax=True), Argmax()):
        ops = ops[1:]  # a softmax keeps the order of the classes
    leading = itertools.takewhile(lambda op: isinstance(op, VoxelOp), ops)
    per_voxel = tuple(op for op in leading if isinstance(op, VoxelOp))
    activation = ops[0] if ops and isinstance(ops[0], Activate) else None
    following = ops[1:] if activation else ops
    choice = following[1] if following[:1] == (Restore(nearest=False),) and following[1:] else None
    streamed = None
    if (part.classes > 1 and isinstance(choice, Argmax)) or isinstance(choice, PaintRegions):
        resizes = (op for op in part.prepare if isinstance(op, ResizeByFaces))
        in_half = any(op.back.rounding == "scipy" for op in resizes)
        streamed = StreamedDecode(activation, choice, following[2:], in_half)
    return Decode(per_voxel, ops[len(per_voxel) :], streamed)


def _probabilities(ops: tuple[DecodeOp, ...], spec: PipelineSpec) -> Probabilities | None:
    """Return how to get probabilities. None unless the labels come straight from the scores."""
    scoring = list(itertools.takewhile(lambda op: isinstance(op, Activate | Restore | Mean), ops))
    labelling = ops[len(scoring) :]
    activations = [op for op in scoring if isinstance(op, Activate)]
    if (
        spec.mask_shape
        or not (labelling and isinstance(labelling[0], Argmax | Discretise))
        or any(isinstance(op, Join | LookupRegionsd) for op in labelling)
        or len(activations) > 1
    ):
        return None
    activation = activations[0] if activations else Activate(isinstance(labelling[0], Argmax))
    kinds = [type(op) for op in scoring]
    is_nnunet = spec.inferer["_target_"] == EVEN_WINDOWS
    # nnU-Net takes its softmax last, and only when it is asked for probabilities.
    late = is_nnunet or (bool(activations) and Restore in kinds[: kinds.index(Activate)])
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
        after_restore=late,
        nearest=Restore(nearest=True) in ops,
        classes=classes,
        zero_outside=is_nnunet,
    )
