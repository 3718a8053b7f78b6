"""How a plan joins its earlier stages, and which chains make no sense."""

from monai_triton.core.card import select_labels
from monai_triton.core.errors import ScanError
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
    return EarlierStage(stored.name, plan, crop, confine, use.channels, use.averaged)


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
    modalities = [(p.input.modality or "").upper().replace("MRI", "MR") for p in (earlier, plan)]
    if all(modalities) and len(set(modalities)) > 1:
        return "it is for {}, and the model for {}".format(*modalities)
    if stage.channels and (earlier.mask_channels > 1 or plan.shared):
        return "only a label map can give channels, and only to a model of one part"
    if stage.averaged and not (
        _class_choice(earlier) and _class_choice(earlier) == _class_choice(plan)
    ):
        return "only models that choose among the same classes can be averaged"
    return None


def _class_choice(plan: Plan) -> object:
    """Return what makes labels of a plan's scores, or None if that is more than one choice."""
    part, *others = plan.parts
    streamed = part.decode.streamed
    if others or plan.shared or part.ensemble or not streamed or streamed.rest:
        return None
    return streamed.choice, part.classes, plan.labels
