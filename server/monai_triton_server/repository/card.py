"""Keep a pipeline's model card true to its versions. Importing this module needs no torch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from monai_triton.core.card import PARAMETER, ModelCard, VersionCard
from monai_triton.core.contract import PROBABILITIES
from monai_triton.core.report import Mode
from monai_triton_server.plan.steps import any_axis_order, axis_order
from monai_triton_server.plan.stored import FIXED_WINDOWS, PipelineSpec, Proof, SpecError, Weights
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.repository.layout import (
    ModelConfig,
    may_update,
    parameters,
    set_parameters,
)
from monai_triton_server.repository.survey import ModelFolder

if TYPE_CHECKING:
    from monai_triton_server.plan.plan import Plan


def describe(config: ModelConfig, plan: "Plan") -> None:
    """Set the card's flat parameters from the plan of the newest version."""
    image = plan.input
    # Clients permute a scan's axes for any version if this is true, so it must hold for them all.
    any_order = plan.any_axis_order and parameters(config).get("any_axis_order") != "false"
    # Clients refuse a scan that is too large at this spacing, and a crop may be far smaller.
    spacing_mm = None if plan.is_cropped else plan.spacing_mm
    card = ModelCard(plan.task, image.modality, image.channels, spacing_mm, any_order)
    set_parameters(config, {k: v for k, v in card.parameters().items() if k != PARAMETER})
    if all(own.takes_2d for own in plan.chain):
        set_parameters(config, {"min_depth": "1"})


def write_card(
    config: ModelConfig, good: Mapping[int, PipelineVersion], new_proof: Proof | None = None
) -> None:
    """List the `good` versions with all that their plans offer. This imports torch.

    `new_proof` is the newest version's proof, if that is not on disk yet.
    """
    from monai_triton_server.plan.compiler import compile_plan

    listed, entries = listed_versions(config), {}
    config.parameters.pop(PARAMETER, None)
    for number, stored in good.items():
        with contextlib.suppress(SpecError):  # then the version cannot be served either
            plan = compile_plan(stored.spec, stored.export)
            entry = _entry(config, stored, plan.modes, plan.has_probabilities)
            if new_proof and number == max(good):
                entry["proof"] = new_proof.published()
            # A checkout's card names no weights, and git tracks it, so it stays while it fits.
            as_in_git = {**entry, "weights": Weights().published(), "proof": None}
            as_in_git = {k: v for k, v in as_in_git.items() if k not in ("licence", "citations")}
            entries[number] = listed[number] if listed.get(number) == as_in_git else entry
    has_output = any(tensor.name == PROBABILITIES for tensor in config.output)
    if not has_output and any(entry["probabilities"] for entry in entries.values()):
        config.output.add(name=PROBABILITIES, data_type="TYPE_FP16", dims=(-1, -1, -1, -1))
    _list_versions(config, entries)


def refresh_card(config: ModelConfig, good: Mapping[int, PipelineVersion]) -> None:
    """List the `good` versions from their records alone, for the launcher, which has no torch.

    Only a compiled plan tells a version's modes and whether it has probabilities. A version keeps
    what the card says of those, and one that the card lacks promises exact mode alone.
    """
    listed, entries = listed_versions(config), {}
    config.parameters.pop(PARAMETER, None)
    for number, stored in good.items():
        if old := listed.get(number):
            entries[number] = _entry(config, stored, old["modes"], old.get("probabilities", False))
        else:
            entries[number] = _entry(config, stored, ["exact"], probabilities=False)
    _list_versions(config, entries)


def change_version(
    model: ModelFolder, number: int, spec: PipelineSpec | None, entry: VersionCard | None
) -> bool:
    """Fit `model.config` to a version that comes back with this spec and entry, or goes with neither.

    Returns False, and changes nothing, unless that is a pipeline's config and may be updated.
    """
    if not ((config := model.config) and model.kind == "pipeline" and may_update(model.folder)):
        return False
    specs = {n: own for n, own in (model.specs | {number: spec}).items() if own}
    if specs and specs[max(specs)] != model.specs.get(max(model.stamps, default=0)):
        from monai_triton_server.plan.compiler import compile_plan

        with contextlib.suppress(SpecError):  # then that version cannot be served either
            describe(config, compile_plan(specs[max(specs)]))
    if spec and not any_axis_order(spec):
        set_parameters(config, {"any_axis_order": "false"})
    if (listed := listed_versions(config)) or entry:
        _list_versions(config, {n: own for n, own in (listed | {number: entry}).items() if own})
    return True


def listed_versions(config: ModelConfig) -> dict[int, VersionCard]:
    """Return the entries of the config's card, by version."""
    card = ModelCard.from_parameters({PARAMETER: parameters(config).get(PARAMETER, "")})
    return {int(number): entry for number, entry in card.versions.items() if number.isdecimal()}


def _list_versions(config: ModelConfig, entries: Mapping[int, VersionCard]) -> None:
    """Write the card anew, with these entries and with the limits that the config has now."""
    with contextlib.suppress(ValueError):  # a mistyped limit, which the load names
        card = ModelCard.from_parameters(parameters(config))
        versions = {str(number): entries[number] for number in sorted(entries)}
        set_parameters(config, {PARAMETER: replace(card, versions=versions).dumps()})


def _entry(
    config: ModelConfig, stored: PipelineVersion, modes: Sequence[Mode], probabilities: bool
) -> VersionCard:
    # With fixed windows a GPU has no fast mode, so the card promises none.
    has_fast = stored.export.stride and parameters(config).get(FIXED_WINDOWS) != "true"
    proof, about = stored.proof, stored.about
    entry: VersionCard = {
        "labels": [label.published() for label in stored.spec.labels],
        "modes": [mode for mode in modes if has_fast or mode != "fast"],
        "weights": stored.export.weights.published(),
        "probabilities": probabilities,
        "proof": proof.published() if proof else None,
        "axis_order": axis_order(stored.spec),
    }
    if about.licence:
        entry["licence"] = about.licence
    if about.citations:
        entry["citations"] = list(about.citations)
    return entry
