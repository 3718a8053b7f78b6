"""The classes of a training set, which count from 1, and each case's masks as one map of them."""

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
from monai_triton.formats.labels import values_in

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


@dataclass(frozen=True)
class Classes:
    """The labels of a training set, in the order of their new values."""

    names: dict[LabelKey, str]
    drawn: list[LabelKey]  # those that only corrections have

    @classmethod
    def of(
        cls,
        made: Iterable[SegmentationReport],
        now: Iterable[SegmentationReport],
        typed: Sequence[str],
        *,
        nameless: bool,
    ) -> "Classes":
        """Take the labels that the models `made` and that the masks have `now`, or those `typed`.

        With `nameless`, a drawn label keeps its name only if that was typed, since an editor may
        name a segment after its file.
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
            name = f"label_{value}" if nameless and not typed and key not in own else label["name"]
            uses[name] += 1
            names[key] = name + f"~{uses[name]}" * (uses[name] > 1)
        return cls(names, [key for key in names if key not in own])

    @property
    def values(self) -> dict[str, int]:
        """Each name's value in the exported masks."""
        return {name: value for value, name in enumerate([BACKGROUND, *self.names.values()])}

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
        values = {key: value for value, key in enumerate(self.names, 1)}
        whole = np.zeros(masks[0].voxels.shape[1:], np.min_scalar_type(len(values)), order="F")
        for mask in masks:
            labels = keyed(mask.report)
            tables = np.zeros((len(mask.voxels), 1 + int(mask.voxels.max())), whole.dtype)
            for key, label in labels.items():
                if label["value"] < tables.shape[1]:
                    tables[place_of(label)] = values.get(key, 0)
            own = self._flattened(table[c] for table, c in zip(tables, mask.voxels, strict=True))
            np.copyto(whole, own, where=own > 0)
        return whole

    def _flattened(self, channels: Iterable[NDArray[Any]]) -> NDArray[Any]:
        first, *others = channels
        for other in others:
            if (both := (first > 0) & (other > 0)).any():
                shared = values_in(first[both]) | values_in(other[both])
                names = [name for name, value in self.values.items() if value in shared]
                raise ScanError(
                    f"{' and '.join(names)} overlap, which one label map cannot hold; choose with "
                    "--labels those that do not",
                    "labels",
                )
            first += other
        return first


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
