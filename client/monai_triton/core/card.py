"""The model card: what a model takes and gives, as the parameters of its config publish it.

The flat parameters, which a model's owner may edit, state the task, the input and the limits. The
JSON parameter `model_card` repeats them for other programs, and adds each version's labels.
"""

import csv
import difflib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.report import CardLabel as CardLabel
from monai_triton.core.report import Mode, WeightsEntry
from monai_triton.core.summary import some

PARAMETER = "model_card"
FORMAT_VERSION = 1
# The parameters that describe a model. All the others say how its process is to run.
DESCRIBING = ("task", "modality", "channels", "spacing_mm", "any_axis_order", PARAMETER)


class CardProof(TypedDict):
    """What `add` found when it compared a version with its makers' own code, on one scan."""

    # The last stage that was seen to agree. `nothing`: that scan showed nothing either way.
    proved: Literal["mask", "scores", "nothing"]
    against: str
    scan: Literal["synthetic", "given"]
    dice: float | None  # the lowest of the labels compared
    labels_compared: int
    score_error: float | None
    caveats: list[str]


class VersionCard(TypedDict):
    """The part of a card that may differ between the versions of a model."""

    labels: list[CardLabel]
    modes: list[Mode]
    weights: WeightsEntry
    probabilities: NotRequired[bool]  # whether a request in exact mode may ask for them
    proof: NotRequired[CardProof | None]
    # The order, such as LAS, to which it turns every scan; `as-stored`; or None, if unknown.
    axis_order: NotRequired[str | None]
    # What its makers ask of those who use it, if they say.
    licence: NotRequired[str]
    citations: NotRequired[list[str]]


@dataclass(frozen=True)
class ModelCard:
    """What a client may know before it sends a scan."""

    task: str = "other"  # as for a bare network, or a model that is not ours
    modality: str | None = None
    channels: tuple[str, ...] = ()
    spacing_mm: tuple[float, ...] | None = None  # that scans are resampled to
    any_axis_order: bool = False  # whether every version turns a scan to an order of its own
    limits: Limits = field(default_factory=Limits)
    versions: Mapping[str, VersionCard] = field(default_factory=dict)  # by number

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> "ModelCard":
        """Read a config's parameters. Only the versions come from the JSON card."""
        spacing, channels = parameters.get("spacing_mm"), parameters.get("channels")
        return cls(
            task=parameters.get("task", "other"),
            modality=parameters.get("modality") or None,
            channels=tuple(channels.split(",")) if channels else (),
            spacing_mm=tuple(float(mm) for mm in spacing.split(",")) if spacing else None,
            any_axis_order=parameters.get("any_axis_order") == "true",
            limits=Limits.from_parameters(parameters),
            versions=_versions(parameters.get(PARAMETER, "")),
        )

    @classmethod
    def from_listed(cls, model: Mapping[str, Any]) -> "ModelCard":
        """Read an entry of `Client.models`, and keep only the version that will answer."""
        stated, newest = dict(model["card"]), str(max(model["versions"]))
        del stated["format_version"]
        stated["versions"] = {n: entry for n, entry in stated["versions"].items() if n == newest}
        stated |= {key: tuple(stated[key] or ()) for key in ("channels", "spacing_mm")}
        stated["limits"] = Limits(**stated["limits"])
        return cls(**stated)

    @property
    def newest(self) -> VersionCard | None:
        """The card of the highest version, or None if the card lists no version."""
        return self.versions[max(self.versions, key=int)] if self.versions else None

    def mismatch(self, modality: str | None) -> str | None:
        """Return why a scan of this DICOM modality is not for the model, or None if it is."""
        expected = (self.modality or "").upper().replace("MRI", "MR")
        if expected in ("CT", "MR", "PT") and modality and modality != expected:
            return f"the scan's modality is {modality}, but the model is for {expected}"
        return None

    def dumps(self) -> str:
        """Return the card as JSON, which is the value of the `model_card` parameter."""
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self))

    def parameters(self) -> dict[str, str]:
        """Return the config's parameters: the flat ones, and the JSON card."""
        return {
            "task": self.task,
            "modality": self.modality or "",
            "channels": ",".join(self.channels),
            "spacing_mm": ",".join(f"{mm:g}" for mm in self.spacing_mm or ()),
            "any_axis_order": str(self.any_axis_order).lower(),
            PARAMETER: self.dumps(),
        }


def _versions(text: str) -> dict[str, VersionCard]:
    """Read the JSON card's versions. An absent, damaged or newer card has none, and is no error."""
    try:
        card, keys = json.loads(text), VersionCard.__required_keys__
        whole = {n: entry for n, entry in card["versions"].items() if keys <= entry.keys()}
        return whole if card["format_version"] == FORMAT_VERSION else {}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def select_labels(labels: Sequence[CardLabel], wanted: Sequence[str]) -> list[CardLabel]:
    """Return the labels that `wanted` names, by name or else by value, in the model's order.

    The client and the server both read a request's labels with this function.
    """
    if not wanted:
        raise ScanError("labels must name at least one label", "parameter")
    chosen = [label for text in wanted for label in _named(labels, text)]
    return [label for label in labels if label in chosen]


def split_labels(typed: Iterable[str], card: VersionCard | None) -> Iterator[str]:
    """Split each text at its commas, except within double quotes or if it is one label's name."""
    for text in typed:
        try:
            select_labels(card["labels"] if card else [], [text])
            yield text
        except ScanError:
            cells = next(csv.reader([" ".join(text.split())], skipinitialspace=True), [])
            yield from (cell.strip() for cell in cells if cell.strip())


def _named(labels: Sequence[CardLabel], text: str) -> list[CardLabel]:
    for found in (
        [label for label in labels if label["name"] == text],
        [label for label in labels if _loosely(label["name"]) == _loosely(text)],
        [label for label in labels if str(label["value"]) == text.strip()],
    ):
        if found:
            return found
    names = [label["name"] for label in labels]
    close = difflib.get_close_matches(text, names, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"it has {some(names, 12)}"
    raise ScanError(f"the model has no label {text!r}; {hint}", "parameter")


def _loosely(name: str) -> list[str]:
    return name.casefold().replace("_", " ").split()
