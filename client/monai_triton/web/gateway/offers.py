"""The served models as viewers can take them: one label map each, with a name for every value."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from monai_triton.client import Client
from monai_triton.core.card import CardLabel, ModelCard
from monai_triton.core.report import SegmentationReport
from monai_triton.core.summary import some
from monai_triton.web.gateway.refusals import ASK, Refusal

T = TypeVar("T")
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
    shown: tuple[int, ...]  # indices into `all_labels`
    is_region: bool = False  # whether it is one of several labels that may overlap

    @property
    def labels(self) -> list[CardLabel]:
        """The labels that the entry shows."""
        return [self.all_labels[index] for index in self.shown]

    @cached_property
    def names(self) -> list[str]:
        """The labels' names, made unique. Plugins go by name, and Slicer's drops `background`."""
        names = [" ".join(label["name"].split()) for label in self.all_labels]
        while clashes := {n for n, uses in Counter([*names, "background", ""]).items() if uses > 1}:
            names = [f"{n} {i}".strip() if n in clashes else n for i, n in enumerate(names, 1)]
        return [names[index] for index in self.shown]

    @property
    def consecutive_values(self) -> dict[str, int]:
        """The values 1, 2, 3..., by name."""
        return {name: value for value, name in enumerate(self.names, 1)}

    @property
    def model_values(self) -> dict[str, int]:
        """The model's values by name, or consecutive ones if labels of several channels share one."""
        values = [label["value"] for label in self.labels]
        unique = len(set(values)) == len(values)
        return dict(zip(self.names, values, strict=True)) if unique else self.consecutive_values

    @property
    def description(self) -> str:
        """A line about the entry, for the viewer's menu."""
        scans = f" in {self.card.modality}" if self.card.modality else ""
        demo = self.card.newest and self.card.newest["weights"]["source"] == "demo"
        use = "DEMO weights, not for real scans" if demo else "For research only"
        return f"{some(self.names)}{scans}, by {self.model} v{self.version}. {use}."

    def label_map(
        self, mask: NDArray[Any], report: SegmentationReport, values: dict[str, int]
    ) -> NDArray[Any]:
        """Merge a mask's channels into one map, in which each label has its entry in `values`."""
        identity = itemgetter("name", "channel", "value")
        if list(map(identity, report["labels"])) != list(map(identity, self.all_labels)):
            cause = f"the labels of {self.model} are not those that its card lists"
            raise Refusal(502, cause, f"{ASK} to add the model again")
        channels = mask if mask.ndim == 4 else mask[None]
        dtype = np.min_scalar_type(max(values.values()))
        merged: NDArray[Any] | None = None
        for channel in sorted({label["channel"] for label in self.labels}):
            table = np.zeros(np.iinfo(mask.dtype).max + 1, dtype)
            for label, name in zip(self.labels, self.names, strict=True):
                if label["channel"] == channel:
                    table[label["value"]] = values[name]
            mapped = table[channels[channel].T].T  # in the order in which it lies in memory
            if merged is not None and np.logical_and(merged, mapped).any():
                parts = some([_part_id(self.model, name) for name in self.names], 3)
                cause = f"the labels of {self.model} overlap, which one label map cannot hold"
                raise Refusal(409, cause, f"run them one by one, as the models {parts}")
            merged = mapped if merged is None else merged | mapped
        assert merged is not None
        return merged


class Offers:
    """The viewers' menu. It asks the server anew for each call, since models come and go."""

    def __init__(self, client: Client, only: Sequence[str], log: Callable[[str], None]) -> None:
        self._client, self._only, self._log = client, only, cache(log)  # each line once

    def all(self) -> list[Offer]:
        """Return the entries, in the order of their models' names."""
        served = {m["name"]: m for m in self._client.models() if m["task"] == "segmentation"}
        for name in set(self._only) - served.keys():
            self._log(f"--model {name} is no segmentation model of the server's")
        wanted = (model for name, model in served.items() if not self._only or name in self._only)
        return [offer for model in wanted for offer in self._of(model)]

    def _of(self, model: dict[str, Any]) -> Iterator[Offer]:
        name, version, card = model["name"], max(model["versions"]), ModelCard.from_listed(model)
        if not card.newest:
            self._log(
                f"{name} is not offered, since its config has no card that names its labels; "
                "run `monai-triton-server pack` for its repository, or add the model again"
            )
            return
        labels, modes = card.newest["labels"], sorted(card.newest["modes"], key="exact".__ne__)
        indices = tuple(range(len(labels)))
        whole = Offer(name, name, version, card, tuple(modes), tuple(labels), indices)
        if 0 < len(labels) <= MOST_LABELS:
            yield whole
        if len({label["channel"] for label in labels}) > 1:  # they may overlap
            ids = [_part_id(name, label) for label in whole.names]
            for index, id in enumerate(ids):
                unique = id if ids.count(id) == 1 else f"{id}:{index + 1}"
                yield replace(whole, id=unique, shown=(index,), is_region=True)
        elif len(labels) > MOST_LABELS:
            for part in (indices[start : start + MOST_LABELS] for start in indices[::MOST_LABELS]):
                yield replace(whole, id=f"{name}:{part[0] + 1}-{part[-1] + 1}", shown=part)


def chosen(menu: dict[str, T], id: str) -> T:
    """Return a menu's entry, and refuse a viewer whose list of models is out of date."""
    if id not in menu:
        cure = "connect again, and choose from its list"
        raise Refusal(404, "the server has no such model now", cure)
    return menu[id]


def _part_id(model: str, label: str) -> str:
    """Return the ID of one label's entry. Plugins put it into URLs with little or no quoting."""
    return f"{model}:{re.sub(r'[^A-Za-z0-9_.-]+', '_', label)}"
