"""The report of one request. It stays a dictionary, as it is sent, returned and stored."""

import json
from typing import Literal

from typing_extensions import NotRequired, TypedDict

from monai_triton.core import VERSION

FORMAT_VERSION = 1
_ORIGIN_FORMAT_VERSION = 1

Mode = Literal["exact", "fast", "focused"]
MODES: tuple[Mode, ...] = ("exact", "fast", "focused")
# In place of three axis codes: the model is meant to get a scan's axes as the scan has them.
AS_STORED = "as-stored"


class ReportWarning(TypedDict):
    """A finding about a scan or its result. Those in `findings.REFUSED` refuse the scan."""

    code: str
    message: str


class WeightsEntry(TypedDict):
    """Where a network's weights came from."""

    source: str
    sha256: str | None


class CardLabel(TypedDict):
    """A label's value in the mask, its name, and the mask's channel that holds it."""

    value: int
    name: str
    channel: int


class LabelEntry(CardLabel):
    """A label with its measures. Those in ml and mm are None for a scan without an affine.

    They are also None where the organ to crop to was not found, so that the model has not looked.
    """

    voxels: int
    volume_ml: float | None
    mean_intensity: float | None
    centroid_mm: list[float] | None
    extent_mm: list[float] | None
    touches_edge: bool  # of the scan, or of the crop that the model has looked at
    removed_ml: float | None


class Subset(TypedDict):
    """What a mask of only some labels leaves out. An edited mask is read back with this."""

    mask_channels: int  # the channels of the labels that were left out stay, and are empty
    left_out: list[CardLabel]  # as far as the model's card names them


class RegionEntry(TypedDict):
    """A structure that the model was trained for, and the values in a label map that make it up."""

    name: str
    values: list[int]


class LargestParts(TypedDict):
    """A step that keeps only the largest connected parts, if `keep_largest` is on."""

    labels: list[str] | None  # None: all of the model's
    together: bool  # their union is one structure
    count: int  # of the parts that stay


class VicinityEntry(TypedDict):
    """Some labels of an earlier stage, and a margin around them."""

    labels: list[str]
    margin_mm: float


class StageEntry(TypedDict):
    """A model that runs before another, and what the later one takes from it."""

    name: str
    weights: WeightsEntry
    method: "Method"
    crop: NotRequired[VicinityEntry]  # only the box around these is segmented
    confine: NotRequired[VicinityEntry]  # labels that lie outside these are erased
    channels: NotRequired[bool]  # its labels are further channels of the later network's input
    averaged: NotRequired[bool]  # the probabilities of both are averaged


class Method(TypedDict):
    """How a version of a model makes its masks, and what its makers say of it."""

    inference: Literal["nnU-Net", "MONAI"]  # whose way of running a network it follows
    spacing_mm: list[float] | None
    networks: int  # that each give some of the labels
    folds: int  # of each
    joined_by: Literal["mean", "vote"]
    flips: int  # the number of axes that each window is mirrored along
    windows: list[list[int]]  # each size that its networks take; none if they get the whole image
    step: list[float]  # as a share of a window's side: one for all the axes, or one for each
    blending: str
    largest_parts: list[LargestParts]
    stages: NotRequired[list[StageEntry]]  # that run first
    cleanup: NotRequired[list[str]]  # each clean-up of the mask, as a sentence
    # These come from the version's about.json, if it has one.
    title: NotRequired[str]
    citations: NotRequired[list[str]]
    licence: NotRequired[str]
    regions: NotRequired[list[RegionEntry]]
    ignore_label: NotRequired[int]  # marks the voxels of a reference that nobody has annotated


class Report(TypedDict):
    """What every answer says of the model that gave it."""

    format_version: int
    model: str
    model_version: int
    weights: WeightsEntry
    device: str
    precision: str
    form: NotRequired[str | None]  # of the network that ran; None if none did
    versions: NotRequired[dict[str, str]]  # of the server's libraries
    proved: NotRequired[bool]  # by `add`, against its makers' code
    warnings: list[ReportWarning]


class ProbeReport(Report):
    """The answer to a probe."""

    keep_largest: bool
    method: NotRequired[Method]


class SegmentationReport(Report):
    """The report of a mask. The client adds `subset`, and how the scan travelled."""

    mode: Mode
    keep_largest: bool
    axis_order: NotRequired[str | None]  # as on its version's card
    method: NotRequired[Method]
    labels: list[LabelEntry]
    windows: dict[str, int]
    seconds: dict[str, float]
    accepted: NotRequired[list[str]]  # the codes among its warnings that would have refused it
    probabilities: NotRequired[bool]  # true where they were sent with the mask
    subset: NotRequired[Subset]
    transport: NotRequired[str]
    transport_reason: NotRequired[str]
    # Of a mask that the client has merged. It has no version or weights of its own: 0, and None.
    merged: NotRequired[list["MergedPart"]]


class MergedPart(TypedDict):
    """One of the models of a merged mask."""

    offset: int  # that is added to its labels' values
    report: SegmentationReport  # of its own mask


class ModelAnswer(TypedDict, total=False):
    """One model's part of a `JointReport`: an error, a probe's report, or a report and its channels."""

    error: str
    probe: ProbeReport
    report: SegmentationReport
    channels: dict[str, tuple[int, int]]  # by output: its first channel, and the one after its last


class JointReport(TypedDict, total=False):
    """The report of a request that names several models. Their volumes are stacked as channels."""

    answers: list[ModelAnswer]  # in the order of the request
    axis_order: str  # `AS_STORED`, if that is any of the models'


class ClassificationReport(Report):
    """The report of one classified image."""

    label: str
    probabilities: dict[str, float]
    batch_size: int
    seconds: dict[str, float]


def warning(code: str, message: str) -> ReportWarning:
    """Return an entry for a report's `warnings`. docs/reference/troubleshooting.md has the codes."""
    return {"code": code, "message": message}


def cut_by_edge(label: str) -> ReportWarning:
    """Return the warning for a label that touches the scan's edge."""
    return warning("touches_edge", f"{label} is cut by the scan's edge; its volume is too low")


def cut_by_crop(label: str) -> ReportWarning:
    """Return the warning for a label that reaches a side of the box that the model has looked at."""
    return warning("touches_crop", f"{label} is cut by the model's crop; its volume is too low")


def covered(label: str) -> ReportWarning:
    """Return the warning for a label of a merged mask that has lost voxels to a later model."""
    return warning("covered", f"{label} is covered by a later model's label; its volume is too low")


def has_warning(report: Report, code: str) -> bool:
    """Return whether one of the report's warnings has this code."""
    return any(entry["code"] == code for entry in report["warnings"])


def versions_of(report: Report) -> dict[str, str]:
    """Return the versions of the programs that made a result, this client among them."""
    return {**report.get("versions", {}), "client": VERSION}


def makers_of(report: SegmentationReport) -> list[SegmentationReport]:
    """Return the report of each model that has a part in the mask."""
    return [part["report"] for part in report.get("merged", [])] or [report]


def maker_of(report: SegmentationReport, label: CardLabel) -> tuple[SegmentationReport, str]:
    """Return the report of the model that made a label, and that model's name for the label."""
    for part in report.get("merged", []):
        for own in part["report"]["labels"]:
            if (own["channel"], own["value"] + part["offset"]) == (
                label["channel"],
                label["value"],
            ):
                return part["report"], own["name"]
    return report, label["name"]


def origin_of(report: SegmentationReport) -> str:
    """Return JSON for a mask's header that says what made it, without any text that names a patient."""
    return json.dumps({"format_version": _ORIGIN_FORMAT_VERSION, **_origin(report)})


def _origin(report: SegmentationReport) -> dict[str, object]:
    what = ("model", "model_version", "weights")
    how = ("mode", "keep_largest", "device", "precision", "form")
    made: dict[str, object] = {key: report.get(key) for key in (*what, *how)}
    if "merged" in report:
        parts = [{"offset": part["offset"], **_origin(part["report"])} for part in report["merged"]]
        made = {"model": report["model"], "merged": parts}
    return {**made, "versions": versions_of(report), "edited": has_warning(report, "edited")}
