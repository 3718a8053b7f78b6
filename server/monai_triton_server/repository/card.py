"""Keep a pipeline's model card true to its versions. The launcher runs this, without torch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from monai_triton.core.card import PARAMETER, ModelCard, VersionCard
from monai_triton.core.report import Mode
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import FIXED_WINDOWS, Proof, Weights
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.repository.layout import ModelConfig, parameters


class Capabilities(NamedTuple):
    """What only a version's compiled plan tells."""

    modes: Sequence[Mode]
    probabilities: bool


def publish(
    config: ModelConfig,
    good: Mapping[int, PipelineVersion],
    offers: Mapping[int, Capabilities] | None = None,
    unwritten: Mapping[int, Proof] | None = None,
) -> None:
    """Write the card anew, with the `good` versions and the limits as the owner has set them.

    `add` gives each version's `offers`, and the proofs that are not on disk yet. The launcher,
    which compiles no plan, keeps the offers that are listed.
    """
    flat = parameters(config)
    config.parameters.pop(PARAMETER, None)
    with contextlib.suppress(ValueError):  # a mistyped limit: no card, and the load names the fault
        card, versions = ModelCard.from_parameters(flat), {}
        for number, stored in sorted(good.items()):
            listed = card.versions.get(str(number))
            as_listed = listed and Capabilities(listed["modes"], listed.get("probabilities", False))
            if not (offer := offers.get(number) if offers else as_listed):
                continue
            # With fixed windows a GPU has no fast mode, so the card promises none.
            tiles = stored.export.stride and flat.get(FIXED_WINDOWS) != "true"
            proof = (unwritten or {}).get(number) or stored.proof
            entry: VersionCard = {
                "labels": [label.published() for label in stored.spec.labels],
                "modes": [mode for mode in offer.modes if tiles or mode != "fast"],
                "weights": stored.export.weights.published(),
                "probabilities": offer.probabilities,
                "proof": proof.published() if proof else None,
                "axis_order": axis_order(stored.spec),
            }
            # A checkout's card names no weights, and git tracks it: `add` leaves it while it fits.
            fits = offers and listed == {**entry, "weights": Weights().published(), "proof": None}
            versions[str(number)] = listed if listed and fits else entry
        config.parameters[PARAMETER].string_value = replace(card, versions=versions).dumps()
