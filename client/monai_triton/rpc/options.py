"""What a request asks of a model, and whether the model's card allows that."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from monai_triton.core import contract
from monai_triton.core.card import CardLabel, VersionCard, select_labels
from monai_triton.core.errors import ScanError
from monai_triton.core.model_info import ModelInfo


def label_texts(labels: str | int | Iterable[str | int] | None) -> tuple[str, ...] | None:
    """Return a user's label, or several, as the texts that a request carries."""
    if labels is None:
        return None
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        return tuple(map(str, labels))
    return (str(labels),)


@dataclass(frozen=True)
class SegmentOptions:
    """The arguments of `Client.segment` that say what is to come back."""

    mode: str = "exact"
    keep_largest: bool | None = None
    contour: bool = False
    labels: tuple[str, ...] | None = None
    probabilities: bool = False
    accept: tuple[str, ...] = ()

    @property
    def needs_card(self) -> bool:
        """Whether the request asks for something that differs between a model's versions."""
        return self.labels is not None or self.probabilities

    @property
    def parameters(self) -> dict[str, str | bool]:
        """The request's parameters."""
        parameters: dict[str, str | bool] = {"mode": self.mode, "accept": ",".join(self.accept)}
        if self.keep_largest is not None:
            parameters["keep_largest"] = bool(self.keep_largest)
        if self.labels is not None:
            parameters["labels"] = json.dumps(self.labels)
        return parameters | {"probabilities": True} if self.probabilities else parameters

    def check(self, model: ModelInfo, card: VersionCard | None) -> list[CardLabel]:
        """Refuse what this version cannot give. Return the labels to expect, if it has a card."""
        if self.probabilities and self.mode != "exact":
            message = f"probabilities come only in exact mode, not in {self.mode} mode"
            raise ScanError(message, "parameter")
        gives_them = card and card.get("probabilities") and contract.PROBABILITIES in model.types
        if self.probabilities and not gives_them:
            raise ScanError(
                f"{model.name} gives no probabilities: labels that come from a vote, or are made "
                "from regions, have none. For any other model, run `monai-triton-server add` for "
                "it again",
                "parameter",
            )
        offered = card["labels"] if card else []
        # Without a card only the server knows the names, but an empty list is wrong for any model.
        known = self.labels is not None and (card or not self.labels)
        return select_labels(offered, self.labels or ()) if known else offered

    def outputs(self, model: ModelInfo, labels: int) -> dict[str, int]:
        """Return the names of the volumes to fetch, with the number of channels of each."""
        names = (contract.MASK, contract.CONTOUR) if self.contour else (contract.MASK,)
        outputs = {name: model.dims[name][0] for name in names}
        return outputs | {contract.PROBABILITIES: labels} if self.probabilities else outputs
