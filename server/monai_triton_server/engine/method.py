"""How a version makes its masks, read off its plan for a paper's methods."""

from typing import cast

from monai_triton.core.report import LargestParts, Method, StageEntry, VicinityEntry
from monai_triton_server.plan.ops.decoding import KeepLargest
from monai_triton_server.plan.ops.ensemble import Vote
from monai_triton_server.plan.plan import Around, EarlierStage, Plan
from monai_triton_server.plan.stored import About


def method_of(plan: Plan, about: About) -> Method:
    """Return a report's `method`. A plan's parts differ only in their windows and their labels."""
    part = plan.parts[0]
    tiling, windows = part.tiling, dict.fromkeys(p.tiling.network_window for p in plan.parts)
    overlaps = tiling.overlap if isinstance(tiling.overlap, tuple) else (tiling.overlap,)
    method: Method = {
        "inference": "nnU-Net" if tiling.step else "MONAI",
        "spacing_mm": list(plan.spacing_mm) if plan.spacing_mm else None,
        "networks": len(plan.parts),
        "folds": len(part.networks),
        "joined_by": "vote" if part.ensemble and isinstance(part.ensemble.join, Vote) else "mean",
        "flips": len(part.mirror_axes),
        "windows": [list(window) for window in windows if window],
        "step": [tiling.step] if tiling.step else [round(1 - share, 6) for share in overlaps],
        "blending": "gaussian" if tiling.step else tiling.mode,
        "largest_parts": [_largest_parts(op, plan) for op in plan.filters],
    }
    if plan.stages:
        method["stages"] = list(map(_stage_entry, plan.stages))
    if plan.cleanup:
        names = {label.value: label.name for label in plan.labels}
        method["cleanup"] = [op.sentence(names) for op in plan.cleanup]
    return cast(Method, {**method, **about.published()})


def _stage_entry(stage: EarlierStage) -> StageEntry:
    plan = stage.plan
    method, weights = method_of(plan, About()), plan.weights.published()
    entry: StageEntry = {"name": stage.name, "weights": weights, "method": method}
    if stage.crop:
        entry["crop"] = _vicinity(stage.crop)
    if stage.confine:
        entry["confine"] = _vicinity(stage.confine)
    if stage.channels:
        entry["channels"] = True
    if stage.averaged:
        entry["averaged"] = True
    return entry


def _vicinity(around: Around) -> VicinityEntry:
    return {"labels": [label.name for label in around.labels], "margin_mm": around.margin_mm}


def _largest_parts(op: KeepLargest, plan: Plan) -> LargestParts:
    names = {(label.channel, label.value): label.name for label in plan.labels}
    places = op.places or [(place, place) for place in names]
    by_channel = any(channel for (channel, _), _ in places)
    # Where each label has a channel, MONAI takes the first for the background's unless told.
    chosen = [
        end
        for (channel, value), end in places
        if ((channel if by_channel else value) in op.values)
        or not (op.values or (by_channel and op.stock and not channel))
    ]
    labels = [name for place, name in names.items() if place in chosen]
    arguments = op.stock.arguments if op.stock else {}
    return {
        "labels": None if len(labels) == len(names) else labels,
        "together": op.together or not arguments.get("independent", True),
        "count": arguments.get("num_components", 1),
    }
