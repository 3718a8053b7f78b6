"""From `pipeline.json` to a `Plan`. This is the only code in a server that reads a `_target_`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from pydantic import ValidationError

from monai_triton_server.plan.ops import AFTER_NETWORK, BEFORE_NETWORK, DecodeOp, geometric
from monai_triton_server.plan.ops.base import VoxelOp
from monai_triton_server.plan.ops.decoding import Activate, Argmax, KeepLargest, Restore, VoxelStep
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.plan import Decode, Part, Plan, Streamed
from monai_triton_server.plan.stored import Export, PipelineSpec, SpecError, Step
from monai_triton_server.plan.tiling import Tiling

_OpT = TypeVar("_OpT")


def compile_plan(spec: PipelineSpec, export: Export | None = None) -> Plan:
    """The plan of a stored model. Without its `export`, it has no weights and no fast mode."""
    export, tiling = export or Export(), compile_tiling(spec.inferer)
    before = [_build(step) for step in spec.preprocessing]
    finish: tuple[KeepLargest, ...] = ()
    if spec.task == "segmentation":
        prepare = _ops(before, BEFORE_NETWORK)
        after, finish = _split_finish(compile_decoding(spec.postprocessing))
        decode = _decode(after, spec.network.out_channels)
    else:
        # An image may be 2-D, and nothing goes back, so stock MONAI runs it all. The label is
        # always the likeliest class, so the chain's own discretising is left out.
        prepare, steps = tuple(before), map(_build, spec.postprocessing)
        decode = Decode(tuple(VoxelStep(step) for step in steps if step.name != "AsDiscreted"))
    one_channel = not any(label.channel for label in spec.labels)
    # Outside the body a fast pass leaves equal scores, which only an argmax reads as background.
    stride = export.stride if tiling.window and decode.has_argmax and one_channel else None
    spacings = [geometric.fixed_spacing_mm(step) for step in before if step.name == "Spacingd"]
    return Plan(
        task=spec.task,
        input=spec.input,
        parts=(Part(prepare, tiling, (spec.network,), decode, stride),),
        finish=finish,
        labels=spec.labels,
        weights=export.weights,
        keep_largest=spec.keep_largest,
        spacing_mm=spacings[0] if spacings else None,
        any_axis_order=reorients(spec.preprocessing),
        mask_shape=spec.mask_shape,
    )


def compile_tiling(inferer: Step) -> Tiling:
    """The windows of MONAI's `SlidingWindowInferer`, or the single one of its `SimpleInferer`."""
    name, arguments = _name_and_arguments(inferer)
    if name not in ("SlidingWindowInferer", "SimpleInferer"):
        raise SpecError(
            f"the inferer {name} cannot be served; SlidingWindowInferer and SimpleInferer can"
        )
    try:
        return Tiling.model_validate(arguments)
    except ValidationError as error:
        first = error.errors()[0]
        raise SpecError(f"the inferer's {first['loc'][0]}: {first['msg']}") from error


def compile_decoding(postprocessing: Sequence[Step]) -> tuple[DecodeOp, ...]:
    """The ops of a segmentation's post-transforms, in their order."""
    return _ops(map(_build, postprocessing), AFTER_NETWORK)


def reorients(preprocessing: Sequence[Step]) -> bool:
    """Whether the chain starts by putting the axes in order, so that the scan's own is no matter."""
    return bool(preprocessing) and preprocessing[0]["_target_"] == "Orientationd"


def moves_voxels(step: Step) -> bool:
    """Whether the way back to the scan has to undo this step."""
    return _build(step).moves_voxels


def _name_and_arguments(step: Step) -> tuple[str, dict[str, object]]:
    return step["_target_"], {name: value for name, value in step.items() if name != "_target_"}


def _build(step: Step) -> MonaiStep:
    name, arguments = _name_and_arguments(step)
    arguments.pop("lazy", None)  # MONAI's Compose overrides it; alone, the step would do nothing
    return MonaiStep(name, arguments)


def _ops(
    steps: Iterable[MonaiStep], table: Mapping[str, Callable[[MonaiStep], Sequence[_OpT]]]
) -> tuple[_OpT | MonaiStep, ...]:
    return tuple(op for s in steps for op in (table[s.name](s) if s.name in table else [s]))


def _split_finish(
    ops: tuple[DecodeOp, ...],
) -> tuple[tuple[DecodeOp, ...], tuple[KeepLargest, ...]]:
    """Any request may ask for the largest parts, so a chain that has no such step gains one."""
    if ops and isinstance(ops[-1], KeepLargest):
        return ops[:-1], (ops[-1],)
    return ops, () if any(isinstance(op, KeepLargest) for op in ops) else (KeepLargest(),)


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
