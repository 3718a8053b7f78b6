"""Keep a pipeline's model card true to its versions. The launcher runs this, without torch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from monai_triton.core.card import PARAMETER, Card, VersionCard
from monai_triton.core.report import Mode
from monai_triton_server.plan.stored import FIXED_WINDOWS, Weights
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.repository.layout import ModelConfig, parameters


def publish(
    config: ModelConfig,
    good: Mapping[int, PipelineVersion],
    modes: Mapping[int, Sequence[Mode]] | None = None,
) -> None:
    """Write the card anew, with the `good` versions and the limits as the owner has set them.

    `add` gives each version's `modes`. The launcher, which compiles no plan, keeps those listed.
    """
    flat = parameters(config)
    config.parameters.pop(PARAMETER, None)
    with contextlib.suppress(ValueError):  # a mistyped limit: no card, and the load names the fault
        card, versions = Card.from_parameters(flat), {}
        for number, stored in sorted(good.items()):
            listed = card.versions.get(str(number))
            if not (offered := modes.get(number) if modes else listed and listed["modes"]):
                continue
            # With fixed windows a GPU has no fast mode, so the card promises none.
            tiles = stored.export.stride and flat.get(FIXED_WINDOWS) != "true"
            entry: VersionCard = {
                "labels": [label.published() for label in stored.spec.labels],
                "modes": [mode for mode in offered if tiles or mode != "fast"],
                "weights": stored.export.weights.published(),
            }
            # A checkout's card names no weights, and git tracks it: `add` leaves it while it fits.
            fits = modes and listed == {**entry, "weights": Weights().published()}
            versions[str(number)] = listed if listed and fits else entry
        config.parameters[PARAMETER].string_value = replace(card, versions=versions).dumps()
