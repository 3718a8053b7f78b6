"""What focused mode has to follow in a network's scores, to give some labels of the mask."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from monai_triton_server.plan import labels
from monai_triton_server.plan.labels import LabelPlace
from monai_triton_server.plan.ops import DecodeOp
from monai_triton_server.plan.ops.decoding import (
    Activate,
    Argmax,
    Discretise,
    KeepLargest,
    LookupRegionsd,
    PaintRegions,
    Restore,
)
from monai_triton_server.plan.ops.ensemble import Mean
from monai_triton_server.plan.ops.monai_step import MonaiStep
from monai_triton_server.plan.stored import StoredPart

# Each structure costs a pass over every window's scores. More than this are followed as one.
MOST_STRUCTURES = 8
# Structures are followed in blocks whose sides have at least this many voxels.
BLOCK_SIDE = 4
# At 30% of the voxels a network still sees most organs. At half the scale it often does not.
COARSE_SCALE = 2 / 3


@dataclass(frozen=True)
class Structure:
    """A structure that focused mode follows: the voxels that get any of these classes."""

    classes: tuple[int, ...]
    largest_of: LabelPlace | None = None  # the label that keeps only its largest part, if any
    is_organs: bool = False  # its parts are whole organs, which show at a smaller scale too


@dataclass(frozen=True)
class Focus:
    """How a part's labels come from its classes."""

    threshold: float | None  # that a class's score must reach; None: it must be the highest
    classes: tuple[int, ...]  # all but the background
    # The classes of each label. None: any label may depend on all the classes.
    sources: Mapping[LabelPlace, tuple[int, ...]] | None
    filtered: frozenset[LabelPlace]  # the labels of which only the largest part may be kept
    are_organs: bool = False  # the classes are whole organs, and not lesions

    def of_part(self, part: StoredPart) -> "Focus":
        """Return the focus of one of several parts, whose labels are filtered only after the merge."""
        values = part.values
        classes = tuple(c for c in self.classes if values[c])
        sources = {
            LabelPlace(0, values[c]): tuple(k for k in classes if values[k] == values[c])
            for c in classes
        }
        return replace(
            self,
            classes=classes,
            sources=sources if self.sources else None,
            filtered=frozenset(),
            are_organs=part.reduced_scout,
        )

    def structures(
        self, wanted: Collection[LabelPlace] | None, keep_largest: bool
    ) -> list[Structure]:
        """Return the structures that decide the `wanted` labels, or for None the whole mask."""
        sources = {p: c for p, c in (self.sources or {}).items() if wanted is None or p in wanted}
        if sources and all(set(classes) <= set(self.classes) for classes in sources.values()):
            largest = self.filtered if keep_largest else ()
            found = [Structure(c, p if p in largest else None) for p, c in sources.items()]
        else:
            found = [Structure((c,)) for c in self.classes]
        if len(found) > MOST_STRUCTURES:
            found = [Structure(tuple(c for structure in found for c in structure.classes))]
        return [replace(structure, is_organs=self.are_organs) for structure in found]


def compile_focus(
    before: Sequence[MonaiStep], ops: Sequence[DecodeOp], classes: int
) -> Focus | None:
    """Return the focus, if nearby scores alone decide a voxel's class. `ops` include the `finish`."""
    if Restore(nearest=False) in ops and any(map(_reaches_far, before)):
        return None
    scoring = list(itertools.takewhile(lambda op: isinstance(op, Activate | Restore | Mean), ops))
    first, later = next(iter(ops[len(scoring) :]), None), ops[len(scoring) + 1 :]
    softmax = [op.softmax for op in scoring if isinstance(op, Activate)]
    cut = _cut(first) if isinstance(first, Discretise) else None
    if classes > 1 and (first == Argmax() or (softmax == [True] and cut and cut >= 0.5)):
        threshold = None
    elif not softmax and isinstance(first, PaintRegions):
        return Focus(0, tuple(range(classes)), None, frozenset())
    elif softmax == [False] and cut and 0 < cut < 1:
        threshold = math.log(cut / (1 - cut))
    elif not softmax and cut is not None:
        threshold = cut
    else:
        return None
    places = labels.places(ops, classes) or {}
    sources = defaultdict(list)
    for number, place in places.items():
        if place.value:
            sources[place].append(number)
    channels = max((place.channel for place in places.values()), default=0) + 1
    # A sigmoid makes high scores equal, so that the highest may not win the argmax after it.
    mixing = (threshold is None and False in softmax) or any(
        isinstance(op, MonaiStep | LookupRegionsd | Argmax)
        or (isinstance(op, KeepLargest) and (op.together or op.needs_stock(channels)))
        for op in later
    )
    # Only a last filter sees the labels as the mask has them.
    last = next((op for op in reversed(later) if not isinstance(op, Restore)), None)
    filtered = [
        place
        for place in sources
        if isinstance(last, KeepLargest)
        and not last.together
        and sum(isinstance(op, KeepLargest) for op in later) == 1
        and (not last.values or (place.channel == 0 and place.value in last.values))
    ]
    return Focus(
        threshold,
        tuple(range(threshold is None, classes)),
        None if mixing else {place: tuple(numbers) for place, numbers in sources.items()},
        frozenset(filtered),
    )


def _reaches_far(step: MonaiStep) -> bool:
    """Whether the step interpolates by more than the nearest voxels, and so with negative weights."""
    return bool(re.search("(?i)cubic|lanczos|[2-5]", str(step.arguments.get("mode"))))


def _cut(op: Discretise) -> float | None:
    """Return the lowest value that gets a label, if the op is a plain threshold."""
    threshold = op.stock.transform.threshold[0]
    plain = op.stock.has_only("threshold", "dtype", argmax=False, to_onehot=None, rounding=None)
    return float(threshold) if plain and threshold is not None else None
