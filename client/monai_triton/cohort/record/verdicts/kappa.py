"""How well each pair of readers agrees."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product

from monai_triton.cohort.record.masks import is_same_mask
from monai_triton.cohort.record.verdicts.history import Verdict, VerdictEntry, VerdictFile

_Verdicts = tuple[Verdict | None, Verdict | None]


@dataclass(frozen=True)
class ReaderPair:
    """Two readers, and in each case their verdicts on the last mask that both have judged."""

    readers: tuple[str, str]
    cases: int
    agreed: int
    kappa: float | None  # Cohen's. None if both gave one and the same verdict throughout
    differing: dict[str, _Verdicts]  # by stem
    left_out: int  # the cases that both have judged, but never on the same mask


def agreement(files: Mapping[str, VerdictFile]) -> list[ReaderPair]:
    """Return each pair of readers that has a case in common. `files` are from `verdict_files`.

    Neither a settlement nor a correction of the mask takes a case out, which would raise the kappa.
    """
    pairs: dict[tuple[str, str], dict[str, _Verdicts]] = defaultdict(dict)
    left_out = Counter[tuple[str, str]]()
    for stem, file in files.items():
        own = _own_verdicts(file)
        for first, second in combinations(sorted(own), 2):
            for one, other in product(own[first], own[second]):
                if is_same_mask(one.mask, other.mask):
                    pairs[first, second][stem] = one.verdict, other.verdict
                    break
            else:
                left_out[first, second] += bool(own[first] and own[second])
    return [_compared(readers, pairs[readers], left_out[readers]) for readers in sorted(pairs)]


def _own_verdicts(file: VerdictFile) -> dict[str, list[VerdictEntry]]:
    """Return each reader's verdicts since that reader last cleared the case, the newest first."""
    own: dict[str, list[VerdictEntry]] = {}
    for entry in file.history:
        if entry.verdict is not None and not entry.settles:
            own[entry.reader] = [entry, *own.get(entry.reader, ())] if entry.verdict else []
    return own


def _compared(
    readers: tuple[str, str], verdicts: Mapping[str, _Verdicts], left_out: int
) -> ReaderPair:
    differing = {stem: pair for stem, pair in sorted(verdicts.items()) if pair[0] != pair[1]}
    cases, agreed = len(verdicts), len(verdicts) - len(differing)
    first, second = map(Counter, zip(*verdicts.values(), strict=True))
    by_chance = sum(first[verdict] * second[verdict] for verdict in first)  # of `cases` squared
    kappa = (agreed * cases - by_chance) / room if (room := cases**2 - by_chance) else None
    return ReaderPair(readers, cases, agreed, kappa, differing, left_out)
