"""The served models as viewers can take them: one label map each, with a name for every value."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.client import Client
from monai_triton.core.card import CardLabel, ModelCard
from monai_triton.core.errors import ScanError, ServerError, ServerUnavailableError
from monai_triton.core.findings import REFUSED
from monai_triton.core.report import SegmentationReport
from monai_triton.core.summary import some
from monai_triton.web.gateway.refusals import ASK, Refusal

MOST_LABELS = 255  # MONAI Label's plugins take bytes


@dataclass(frozen=True)
class Offer:
    """An entry in a viewer's menu: a model, or a part of its labels."""

    id: str
    model: str
    version: int
    card: ModelCard
    modes: tuple[str, ...]
    all_labels: tuple[CardLabel, ...]
    shown: tuple[int, ...]  # indices of those
    is_region: bool = False  # one of several that may overlap

    @property
    def labels(self) -> list[CardLabel]:
        """Those that it shows."""
        return [self.all_labels[index] for index in self.shown]

    @cached_property
    def names(self) -> list[str]:
        """Plugins know a segment by its name, and Slicer's drops one called `background`."""
        names = [" ".join(label["name"].split()) for label in self.all_labels]
        while clashes := {n for n, uses in Counter([*names, "background", ""]).items() if uses > 1}:
            names = [f"{n} {i}".strip() if n in clashes else n for i, n in enumerate(names, 1)]
        return [names[index] for index in self.shown]

    @property
    def gapless(self) -> dict[str, int]:
        """From 1, by name."""
        return {name: value for value, name in enumerate(self.names, 1)}

    @property
    def own_values(self) -> dict[str, int]:
        """The model's, by name, unless labels of several channels share one."""
        values = [label["value"] for label in self.labels]
        unique = len(set(values)) == len(values)
        return dict(zip(self.names, values, strict=True)) if unique else self.gapless

    @property
    def description(self) -> str:
        """In one line."""
        scans = f" in {self.card.modality}" if self.card.modality else ""
        demo = self.card.newest and self.card.newest["weights"]["source"] == "demo"
        use = "DEMO weights, not for real scans" if demo else "For research only"
        return f"{some(self.names)}{scans}, by {self.model} v{self.version}. {use}."

    def label_map(
        self, mask: NDArray[Any], report: SegmentationReport, values: dict[str, int]
    ) -> NDArray[Any]:
        """`mask` has a first axis if it has several channels. `values` are the new ones, by name."""
        if _plain(report["labels"]) != _plain(self.all_labels):
            cause = f"the labels of {self.model} are not those that its card lists"
            raise Refusal(502, cause, f"{ASK} to add the model again")
        channels, dtype = (
            mask if mask.ndim == 4 else mask[None],
            np.min_scalar_type(max(values.values())),
        )
        merged: NDArray[Any] | None = None
        for channel in sorted({label["channel"] for label in self.labels}):
            table = np.zeros(np.iinfo(mask.dtype).max + 1, dtype)
            for label, name in zip(self.labels, self.names, strict=True):
                if label["channel"] == channel:
                    table[label["value"]] = values[name]
            own = table[channels[channel].T].T  # in the order in which it lies in memory
            if merged is not None and np.logical_and(merged, own).any():
                parts = some([_part_id(self.model, name) for name in self.names], 3)
                cause = f"the labels of {self.model} overlap, which one label map cannot hold"
                raise Refusal(409, cause, f"run them one by one, as the models {parts}")
            merged = own if merged is None else merged | own
        assert merged is not None
        return merged


class Offers:
    """Asked anew for each call, since models come and go."""

    def __init__(self, client: Client, only: Sequence[str], tell: Callable[[str], None]) -> None:
        self._client, self._only, self._tell = client, only, cache(tell)  # each line once
        self._tried: dict[tuple[str, int], Sequence[CardLabel]] = {}

    def all(self) -> list[Offer]:
        """In the order of their models' names."""
        served = {m["name"]: m for m in self._client.models() if m["task"] == "segmentation"}
        for name in set(self._only) - served.keys():
            self._tell(f"--model {name} is no segmentation model of the server's")
        wanted = (model for name, model in served.items() if not self._only or name in self._only)
        return [offer for model in wanted for offer in self._of(model)]

    def _of(self, model: dict[str, Any]) -> Iterator[Offer]:
        name, version, card = model["name"], max(model["versions"]), ModelCard.from_listed(model)
        labels = card.newest["labels"] if card.newest else self._by_trying(name, version, card)
        modes = sorted(card.newest["modes"] if card.newest else ["exact"], key="exact".__ne__)
        indices = tuple(range(len(labels)))
        whole = Offer(name, name, version, card, tuple(modes), tuple(labels), indices)
        if 0 < len(labels) <= MOST_LABELS:
            yield whole
        if len({label["channel"] for label in labels}) > 1:  # they may overlap
            ids = [_part_id(name, own) for own in whole.names]
            for index, id in enumerate(ids):
                unique = id if ids.count(id) == 1 else f"{id}:{index + 1}"
                yield replace(whole, id=unique, shown=(index,), is_region=True)
        elif len(labels) > MOST_LABELS:
            for part in (indices[start : start + MOST_LABELS] for start in indices[::MOST_LABELS]):
                yield replace(whole, id=f"{name}:{part[0] + 1}-{part[-1] + 1}", shown=part)

    def _by_trying(self, name: str, version: int, card: ModelCard) -> Sequence[CardLabel]:
        """A model that 0.1.0 added names its labels only in a report."""
        if (name, version) not in self._tried:
            noise = np.random.default_rng(0).integers(1, 99, (len(card.channels) or 1, 8, 8, 8))
            try:
                result = self._client.segment(
                    noise, affine=np.eye(4), model=name, version=version, accept=REFUSED
                )
                self._tried[name, version] = result.report["labels"]
            except ServerUnavailableError:
                raise
            except (ScanError, ServerError) as error:
                self._tell(f"{name} is not offered, since its labels are unknown: {error}")
        return self._tried.get((name, version), [])


def no_such_model() -> Refusal:
    """The viewer's list is out of date."""
    return Refusal(
        404, "the server has no such model now", "connect again, and choose from its list"
    )


def _part_id(model: str, label: str) -> str:
    """Plugins put it into URLs with little or no quoting."""
    return f"{model}:{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)}"


def _plain(labels: Sequence[CardLabel]) -> list[tuple[str, int, int]]:
    return [(label["name"], label["channel"], label["value"]) for label in labels]
