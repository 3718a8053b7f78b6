"""How well each pair of readers agrees."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

from monai_triton.cohort.record.masks import is_same_mask
from monai_triton.cohort.record.verdicts.history import Verdict, VerdictFile

_Verdicts = tuple[Verdict | None, Verdict | None]


@dataclass(frozen=True)
class ReaderPair:
    """Two readers, and the cases in which their last verdicts are of one mask."""

    readers: tuple[str, str]
    cases: int
    agreed: int
    kappa: float | None  # Cohen's. None if both gave one and the same verdict throughout
    differing: list[str]  # stems


def agreement(files: Mapping[str, VerdictFile]) -> list[ReaderPair]:
    """Return each pair of readers that has a case in common. `files` are from `verdict_files`.

    Neither a settlement nor a correction of the mask takes a case out, which would raise the kappa.
    """
    pairs: dict[tuple[str, str], dict[str, _Verdicts]] = defaultdict(dict)
    for stem, file in files.items():
        own = {name: entry for name, entry in file.standing.items() if name is not None}
        for first, second in combinations(sorted(own), 2):
            if is_same_mask(own[first].mask, own[second].mask):
                pairs[first, second][stem] = own[first].verdict, own[second].verdict
    return [_compared(readers, pairs[readers]) for readers in sorted(pairs)]


def _compared(readers: tuple[str, str], verdicts: Mapping[str, _Verdicts]) -> ReaderPair:
    differing = sorted(stem for stem, (one, other) in verdicts.items() if one != other)
    cases, agreed = len(verdicts), len(verdicts) - len(differing)
    first, second = map(Counter, zip(*verdicts.values(), strict=True))
    by_chance = sum(first[verdict] * second[verdict] for verdict in first)  # of `cases` squared
    kappa = (agreed * cases - by_chance) / room if (room := cases**2 - by_chance) else None
    return ReaderPair(readers, cases, agreed, kappa, differing)
