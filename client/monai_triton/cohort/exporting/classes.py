"""The classes of a training set, which count from 1, and each case's masks as one map of them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.stored import StoredMask
from monai_triton.core.card import CardLabel, VersionCard, select_labels, split_labels
from monai_triton.core.errors import ScanError
from monai_triton.core.report import SegmentationReport
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import name_key, place_of

BACKGROUND = "background"
_RESERVED = (BACKGROUND, "ignore")  # nnU-Net gives these names a meaning


class LabelKey(NamedTuple):
    """What makes a label the same in all cases. A correction may give it any value."""

    model: str
    name: tuple[str, ...]
    repeat: int  # among the model's labels of that name


def keyed(report: SegmentationReport) -> dict[LabelKey, CardLabel]:
    """Return the labels that a mask was made for, or was given since."""
    left_out = report["subset"]["left_out"] if "subset" in report else []
    own = {place_of(label): label for label in report["labels"]}
    labels, uses = dict[LabelKey, CardLabel](), Counter[tuple[str, ...]]()
    for place, label in sorted(({place_of(each): each for each in left_out} | own).items()):
        name = name_key(label["name"])
        if place in own:
            labels[LabelKey(report["model"], name, uses[name])] = label
        uses[name] += 1
    return labels


Mixture = frozenset[LabelKey]  # the labels that one voxel has. Only regions give it several


def mixtures_in(mask: StoredMask) -> tuple[NDArray[Any], list[Mixture]]:
    """Return a number for each voxel, and the mixture that each number stands for."""
    keys = {place_of(label): frozenset([key]) for key, label in keyed(mask.report).items()}
    numbers, mixtures = mask.voxels[0], [Mixture()]
    for channel, voxels in enumerate(mask.voxels):
        own = [keys.get((channel, value), Mixture()) for value in range(int(voxels.max()) + 1)]
        mixtures = [earlier | label for earlier in mixtures for label in own]
        if channel:
            numbers = numbers.astype(np.uint32) * len(own) + voxels
            used = np.bincount(numbers.ravel("K")) > 0  # or each channel would multiply them
            numbers = (used.cumsum(dtype=np.uint32) - 1)[numbers]
            mixtures = list(itertools.compress(mixtures, used))
    return numbers, mixtures


def count_mixtures(mask: StoredMask) -> Counter[Mixture]:
    """Return how many voxels each mixture has."""
    (numbers, mixtures), counts = mixtures_in(mask), Counter[Mixture]()
    for mixture, count in zip(mixtures, np.bincount(numbers.ravel("K")).tolist(), strict=True):
        counts[mixture] += count
    return counts


@dataclass(frozen=True)
class Classes:
    """The labels of a training set, and the values that its masks have for them."""

    names: dict[LabelKey, str]
    drawn: list[LabelKey]  # those that only corrections have
    sizes: dict[Mixture, int]  # in the order of their values. Only regions' sizes are true

    @classmethod
    def of(
        cls,
        made: Iterable[SegmentationReport],
        now: Iterable[SegmentationReport],
        counted: Iterable[Counter[Mixture]],
        typed: Sequence[str],
        *,
        nameless: bool,
    ) -> "Classes":
        """Take the labels that the models `made` and that the masks have `now`, or those `typed`.

        `counted` has the mixtures of each mask. With `nameless`, a drawn label
        keeps its name only if that was typed, since an editor may name a segment after its file.
        """
        own = _all_labels(made)
        labels = own | {key: label for key, label in _all_labels(now).items() if key not in own}
        models = Counter(key.name for key in labels if not key.repeat)
        offered = {
            key: label | {"name": label["name"] + f" ({key.model})" * (models[key.name] > 1)}
            for key, label in labels.items()
        }
        if typed:
            offered = _selected(offered, typed)
        names: dict[LabelKey, str] = {}
        uses = Counter(_RESERVED)
        for value, (key, label) in enumerate(offered.items(), 1):
            is_safe = key in own or label["name"].casefold() in ",".join(typed).casefold()
            name = label["name"] if is_safe or not nameless else f"label_{value}"
            uses[name] += 1
            names[key] = name + f"~{uses[name]}" * (uses[name] > 1)
        sizes, places = Counter[Mixture](), {key: place for place, key in enumerate(names)}
        for mixture, count in (item for each in counted for item in each.items() if item[1]):
            sizes[mixture.intersection(names)] += count
        shared = {key for mixture in sizes if len(mixture) > 1 for key in mixture}
        mixtures = {*filter(None, sizes), *(Mixture([key]) for key in names if key not in shared)}
        order = sorted(mixtures, key=lambda m: (len(m), sorted(map(places.__getitem__, m))))
        return cls(names, [key for key in names if key not in own], {m: sizes[m] for m in order})

    @property
    def titles(self) -> list[str]:
        """What each value of the exported masks means, from 0 on."""
        each = ((name for key, name in self.names.items() if key in m) for m in self.sizes)
        return [BACKGROUND, *map(" & ".join, each)]

    def for_nnunet(self) -> dict[str, object]:
        """Return the keys of dataset.json. If any labels overlap, all are nnU-Net's regions."""
        if all(len(mixture) == 1 for mixture in self.sizes):
            return {"labels": {name: value for value, name in enumerate(self.titles)}}
        values = {mixture: value for value, mixture in enumerate(self.sizes, 1)}
        holding = {key: [mixture for mixture in values if key in mixture] for key in self.names}
        # nnU-Net paints each predicted region over the earlier ones, and with a single value.
        order = sorted(holding, key=lambda key: -sum(map(self.sizes.__getitem__, holding[key])))
        painted = [
            max(holding[key], key=lambda m: (m.isdisjoint(order[after:]), self.sizes[m]))
            for after, key in enumerate(order, 1)
        ]
        regions = {self.names[key]: [values[m] for m in holding[key]] for key in order}
        return {
            "labels": {BACKGROUND: 0, **regions},
            "regions_class_order": [values[mixture] for mixture in painted],
        }

    def check(self, reports: Sequence[SegmentationReport]) -> None:
        """Raise if a case's masks were not made for every class, and so show one as background."""
        known = {*self.drawn, *(key for report in reports for key in keyed(report))}
        if lacking := [name for key, name in self.names.items() if key not in known]:
            raise ScanError(
                f"it was not segmented for {some(lacking)}, as other cases were; segment it "
                "again, or choose with --labels those that all cases have",
                "labels",
            )

    def paint(self, masks: Sequence[StoredMask]) -> NDArray[Any]:
        """Return one map of the classes. Where models overlap, the later one wins."""
        values = {mixture: value for value, mixture in enumerate(self.sizes, 1)}
        whole = np.zeros(masks[0].voxels.shape[1:], np.min_scalar_type(len(values)), order="F")
        for numbers, mixtures in map(mixtures_in, masks):
            table = [values.get(mixture.intersection(self.names), 0) for mixture in mixtures]
            own = np.array(table, whole.dtype)[numbers]
            np.copyto(whole, own, where=own > 0)
        return whole


def _all_labels(reports: Iterable[SegmentationReport]) -> dict[LabelKey, CardLabel]:
    """Return the labels of all these masks, model by model and by value."""
    labels = {key: label for report in reports for key, label in keyed(report).items()}
    models = list(dict.fromkeys(key.model for key in labels))
    order = sorted(labels, key=lambda key: (models.index(key.model), place_of(labels[key]), key))
    return {key: labels[key] for key in order}


def _selected(labels: dict[LabelKey, CardLabel], typed: Sequence[str]) -> dict[LabelKey, CardLabel]:
    offered = list(labels.values())
    card = VersionCard(labels=offered, modes=[], weights={"source": "", "sha256": None})
    try:
        texts = list(split_labels(typed, card))
        chosen = select_labels(offered, texts)
    except ScanError as error:
        raise ValueError(str(error).replace("the model has", "the masks have", 1)) from None
    if len({key.model for key in labels}) > 1 and any(map(str.isdecimal, texts)):
        raise ValueError("each model has its own values, so give --labels the labels' names")
    return {key: label for key, label in labels.items() if label in chosen}
