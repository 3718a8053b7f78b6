"""Which volumes of a received series a model is to segment: by its card, then by `--series`."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_triton.core.card import ModelCard, select_labels, split_labels
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError, ServerError
from monai_triton.finding.discovery import search
from monai_triton.finding.found import FoundScan
from monai_triton.finding.selection import NOT_CHOSEN, Rules, Series
from monai_triton.formats.dicom.reading.header import other_than_volume
from monai_triton.formats.files import File
from monai_triton.node.settings import NodeModel


class PassedOver(Exception):
    """The series is not for this model, which is no fault."""


class NoVolume(PassedOver):
    """The series' images were never meant to form a volume."""


def usable_card(model: NodeModel, listed: Iterable[dict[str, Any]]) -> ModelCard:
    """Return a model's card from the server's list. Raise `ServerError` if the node cannot use it."""
    name, usable = model.name, {m["name"]: m for m in listed if m["task"] == "segmentation"}
    if name not in usable:
        others = ", ".join(usable) or "none"
        raise ServerError(f"the server has no segmentation model {name}; it has: {others}")
    if (count := len(usable[name]["channels"])) > 1:
        raise ServerError(f"{name} takes {count} channels, and a series gives one")
    card = ModelCard.from_listed(usable[name])
    if not (model.rules.names_kind or card.mismatch("any other")):
        raise ServerError(
            f"{name} does not say which modality it is for, so the node needs --series: "
            "modality=MR, description=TEXT, or all if it is sent nothing else"
        )
    if card.newest and (labels := wanted_labels(model, card)) is not None:
        try:
            select_labels(card.newest["labels"], labels)
        except ScanError as error:  # no series is at fault
            raise ServerError(f"{name}: {error}") from error
    return card


def wanted_labels(model: NodeModel, card: ModelCard) -> list[str] | None:
    """Return the labels to ask the model for, or None for all."""
    return list(split_labels(model.labels, card.newest)) if model.labels else None


def choose(folder: Path, study: Iterable[Path], rules: Rules, card: ModelCard) -> list[FoundScan]:
    """Return the volumes to segment, or raise `PassedOver`. Rules may compare them with the `study`."""
    volumes = _suitable(folder, card)
    rivals: list[Series] = []
    for other in (other for other in study if other != folder and rules.compares):
        with contextlib.suppress(PassedOver, ScanError, FileNotFoundError):
            rivals += [s for s, found in _suitable(other, card).items() if not found.error]
    with contextlib.suppress(ScanError):  # no series matches
        wanted = replace(rules, several=True).choose([*volumes, *rivals])
        if chosen := [found for series, found in volumes.items() if series in wanted]:
            return chosen
    raise PassedOver(NOT_CHOSEN)


def _suitable(folder: Path, card: ModelCard) -> dict[Series, FoundScan]:
    found = _search(folder, folder.stat().st_mtime_ns, card.limits)
    for error in (scan.error for scan in found if scan.error and not scan.series):
        raise PassedOver(str(error)) if error.code == "no_scan" else error
    volumes = {scan.series: scan for scan in found if scan.series}
    if any(series.patient for series in volumes):
        raise ScanError("its images are of different patients", "not_a_volume")
    if mismatch := next(filter(None, (card.mismatch(s.modality) for s in volumes)), None):
        raise PassedOver(mismatch)
    if not volumes or (all(s.slices == 1 for s in volumes) and not card.limits.takes_2d):
        raise PassedOver("it is a single image, or only pictures")
    if what := other_than_volume(map(File, sorted(folder.glob("*.dcm")))):
        raise NoVolume(f"it is no volume, but {what}")
    return volumes


@lru_cache(maxsize=16)
def _search(folder: Path, _changed: int, limits: Limits) -> list[FoundScan]:
    """Find a folder's scans, with a cache: each series of a study needs all the others' headers."""
    return search([folder], Rules(several=True), limits).scans
