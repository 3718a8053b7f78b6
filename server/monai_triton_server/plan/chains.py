"""How a plan joins its earlier stages, and which chains make no sense."""

from monai_triton.core.card import select_labels
from monai_triton.core.errors import ScanError
from monai_triton_server.plan.ops.geometric import Reorient
from monai_triton_server.plan.ops.label_resizing import ResizeWithLabels
from monai_triton_server.plan.ops.normalising import NormaliseChannels
from monai_triton_server.plan.ops.resizing import CropNonzero, PermuteAxes
from monai_triton_server.plan.plan import Around, EarlierStage, Plan
from monai_triton_server.plan.stored import SpecError, StoredStage, Vicinity


def earlier_stage(stored: StoredStage, plan: Plan) -> EarlierStage:
    """Return the stage whose own plan is `plan`. Raise if it lacks a label that its use names."""

    def around(vicinity: Vicinity | None) -> Around | None:
        if not vicinity:
            return None
        try:
            chosen = select_labels([label.published() for label in plan.labels], vicinity.labels)
        except ScanError as error:
            raise SpecError(f"{stored.name} cannot be a stage: {error}") from error
        labels = tuple(label for label in plan.labels if label.published() in chosen)
        return Around(labels, vicinity.margin_mm)

    use = stored.use
    crop, confine = around(use.crop), around(use.confine)
    return EarlierStage(
        stored.name, plan, crop, confine, use.channels, use.averaged, use.whole_if_lost
    )


def check_chain(plan: Plan) -> None:
    """Raise unless each stage takes the plan's scans, and gives what the plan takes from it."""
    if sum(bool(stage.crop) for stage in plan.stages) > 1:
        raise SpecError("only one stage can give a model its crop")
    if sum(bool(stage.channels) for stage in plan.stages) > 1:
        raise SpecError("only one stage can give a model further channels")
    for stage in plan.stages:
        if misfit := _misfit(stage, plan):
            raise SpecError(f"{stage.name} cannot be a stage: {misfit}")


def _misfit(stage: EarlierStage, plan: Plan) -> str | None:
    earlier = stage.plan
    for own, what in ((earlier, "it"), (plan, "the model")):
        if own.task != "segmentation" or own.mask_shape:
            return f"{what} gives no mask on the scan's grid"
    if earlier.planar != plan.planar:
        return "one of the two takes volumes, and the other 2-D images"
    if (theirs := len(earlier.input.channels)) != (ours := len(plan.input.channels)):
        return f"it takes {theirs} channel(s), and the model {ours}"
    names = [[name.lower() for name in own.input.channels] for own in (earlier, plan)]
    if any(one != other and one in names[1] for one, other in zip(*names, strict=True)):
        return "it takes the channels {}, and the model {}".format(*map(", ".join, names))
    modalities = [(p.input.modality or "").upper().replace("MRI", "MR") for p in (earlier, plan)]
    if all(modalities) and len(set(modalities)) > 1:
        return "it is for {}, and the model for {}".format(*modalities)
    if stage.channels and (earlier.mask_channels > 1 or not _labels_can_follow(plan)):
        return "only a label map can give channels, and only to a model with nnU-Net's steps"
    if stage.averaged and not (
        _class_choice(earlier) and _class_choice(earlier) == _class_choice(plan)
    ):
        return "only nnU-Nets that choose among the same classes can be averaged"
    if stage.averaged and earlier.members > 1:
        return "an ensemble cannot be a member of another"
    return None


def _labels_can_follow(plan: Plan) -> bool:
    """Whether an earlier stage's labels can take the image's way to the network."""
    kinds = Reorient | CropNonzero | NormaliseChannels | ResizeWithLabels | PermuteAxes
    return not plan.shared and all(isinstance(op, kinds) for op in plan.parts[0].prepare)


def _class_choice(plan: Plan) -> object:
    """Return what makes labels of an nnU-Net's scores of a whole scan, or None for another plan."""
    part = plan.parts[0]
    streamed = part.decode.streamed
    if plan.shared or plan.is_cropped or not (part.tiling.step and streamed) or streamed.rest:
        return None
    return streamed.choice, part.classes, plan.labels
