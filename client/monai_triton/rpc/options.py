"""What a request asks of a model: held against its card before, and against its report after."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from monai_triton.core import contract
from monai_triton.core.card import CardLabel, VersionCard, select_labels
from monai_triton.core.errors import ScanError, ServerError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import SegmentationReport

_ADD_AGAIN = "run `monai-triton-server add` for it again"


class OutdatedServerError(ServerError):
    """The server's code is older than an option, and ignored it."""

    code = "outdated_server"

    @classmethod
    def of(cls, option: str) -> "OutdatedServerError":
        """From the option's name."""
        return cls(
            f"the server ignored the request for {option}, so its code is older than this "
            "client's; upgrade the server, and rebuild its monai.tar.gz if it has one"
        )


def label_texts(labels: str | int | Iterable[str | int] | None) -> tuple[str, ...] | None:
    """One name or value, or several, as a request has them."""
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
        """Whether it asks for something that differs between a model's versions."""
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
        """Refuse what this version cannot give. Returns the labels to expect, if it has a card."""
        if self.probabilities and self.mode != "exact":
            message = f"probabilities come only in exact mode, not in {self.mode} mode"
            raise ScanError(message, "parameter")
        if self.probabilities and (cause := _why_no_probabilities(model, card)):
            raise ScanError(f"{model.name} gives no probabilities: {cause}", "parameter")
        offered = card["labels"] if card else []
        # Without a card only the server knows the names, but an empty list is wrong for any model.
        known = self.labels is not None and (card or not self.labels)
        return select_labels(offered, self.labels or ()) if known else offered

    def outputs(self, model: ModelInfo, labels: int) -> dict[str, int]:
        """The volumes to fetch, and the number of channels of each."""
        names = (contract.MASK, contract.CONTOUR) if self.contour else (contract.MASK,)
        outputs = {name: model.dims[name][0] for name in names}
        return outputs | {contract.PROBABILITIES: labels} if self.probabilities else outputs

    def confirm(self, report: SegmentationReport) -> None:
        """Raise if the server ignored an option, as an older one does without a word."""
        given = [
            CardLabel(value=e["value"], name=e["name"], channel=e["channel"])
            for e in report["labels"]
        ]
        if self.labels is not None and select_labels(given, self.labels) != given:
            raise OutdatedServerError.of("only some labels")
        if self.probabilities and not report.get("probabilities"):
            raise OutdatedServerError.of("probabilities")


def _why_no_probabilities(model: ModelInfo, card: VersionCard | None) -> str | None:
    if card and card.get("probabilities") is False:
        # A launcher that rewrites an older card says false too.
        return (
            "labels that come from a vote, or are made from regions, have none. If an earlier "
            f"release added it, {_ADD_AGAIN}"
        )
    if not card or not card.get("probabilities") or contract.PROBABILITIES not in model.types:
        return f"an earlier release added it; {_ADD_AGAIN}"
    return None
