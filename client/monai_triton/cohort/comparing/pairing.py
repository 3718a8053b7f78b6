"""Which case of A has the same scan as which case of B. What the cases are called is no evidence."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.comparing.sides import ComparedFolder, Unpaired
from monai_triton.cohort.record.grouping import by_case
from monai_triton.cohort.record.records import Record
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine, same_grid, turned_like
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.counting import each_case

_ROUNDING = 1e-6  # of the largest value. A converter may apply a scan's slope in single precision


@dataclass(eq=False)
class _Case:
    """A case of one folder, and what is known of its scan."""

    side: ComparedFolder
    record: Record  # the one that knows the scan best
    twin: "_Case | None" = None  # another case that is known to have the same scan
    unread: str = ""  # why its scan could not be looked at

    @property
    def scan(self) -> "_Case":
        """The one case that stands for all that have this scan."""
        case = self
        while case.twin:
            case = case.twin
        return case


@dataclass(frozen=True)
class _Likeness:
    """A scan in a form that no voxel order, file format or type of voxel changes."""

    shape: tuple[int, ...]
    affine: Affine
    profile: NDArray[np.float64]  # the mean of each plane, along each axis of each channel
    mean: float
    rounding: float

    @classmethod
    def of(cls, scan: Scan) -> "_Likeness":
        assert scan.affine is not None
        profiles, largest = [], 0.0
        for channel in scan.voxels.reshape(-1, *scan.shape):
            voxels, affine = turned_like(channel, scan.affine, np.eye(4))
            voxels = np.nan_to_num(voxels, posinf=0, neginf=0)
            largest = max(largest, float(voxels.max()), -float(voxels.min()))
            flat = voxels.mean(2, dtype=np.float64)
            profiles += [flat.mean(1), flat.mean(0), voxels.mean((0, 1), dtype=np.float64)]
        profile = np.concatenate(profiles)
        shape = (scan.channels, *voxels.shape)
        return cls(shape, affine, profile, float(profile.mean()), largest * _ROUNDING)

    def fits(self, other: "_Likeness") -> bool:
        return (
            math.isclose(self.mean, other.mean, abs_tol=self.rounding)
            and self.shape == other.shape
            and same_grid(self.affine, other.affine, self.shape[1:])
            and np.allclose(self.profile, other.profile, 0, self.rounding)
        )


@dataclass(frozen=True)
class Pairing:
    """The paired cases, each as a record of A and one of B, and all the other cases."""

    pairs: list[tuple[Record, Record]]
    unpaired: list[Unpaired]
    notices: list[str]


def pair_cases(a: ComparedFolder, b: ComparedFolder) -> Pairing:
    """Pair each case with at most one other. Scans are read only where the records cannot tell."""
    unpaired: list[Unpaired] = []
    firsts, seconds = (list(_cases(side, unpaired)) for side in (a, b))
    if a.is_same_as(b):
        return Pairing([(c.record, c.record) for c in firsts], unpaired[: len(unpaired) // 2], [])
    cases = [*firsts, *seconds]
    for key in (lambda r: r.scan_sha256, lambda r: r.scan_checksum):
        _join(_grouped(cases, key))
    # A record of the first release knows only its files' place, sizes and times.
    by_place = _grouped(cases, lambda r: r.made_from.input and (*_place(r), r.made_from.input))
    _join([group for group in by_place if len({c.record.scan_sha256 for c in group} - {None}) < 2])
    shared = {case.scan for case in firsts} & {case.scan for case in seconds}
    left = [[case for case in own if case.scan not in shared] for own in (firsts, seconds)]
    if all(left):
        _join(list(_alike(*left)))
    pairs = _one_to_one(firsts, seconds)
    paired = {case for pair in pairs for case in pair}
    for own, others in ((firsts, seconds), (seconds, firsts)):
        unpaired += _explained([case for case in own if case not in paired], others)
    by_scan = defaultdict(list)
    for first, _ in pairs:
        by_scan[first.scan].append(a.name_of(first.record))
    repeats = [" = ".join(names) for names in by_scan.values() if len(names) > 1]
    notices = [f"these have one scan, and each counts as a case: {some(repeats)}"] * bool(repeats)
    return Pairing([(first.record, second.record) for first, second in pairs], unpaired, notices)


def _place(record: Record) -> tuple[str, ...]:
    return record.source, record.series_uid, record.distinction, *record.other_channels


def _cases(side: ComparedFolder, unpaired: list[Unpaired]) -> Iterator[_Case]:
    """Yield the cases of the folder's cohort, and add the others to `unpaired`."""
    for _, records in sorted(by_case(side.records.values()).items()):
        current = [record for record in records if not (record.outdated or record.superseded)]
        if records[0].is_withdrawn:
            reason = "withdrawn from its manifest"
        elif not current:
            reason = "its mask is of an earlier scan; run segment again"
        else:
            yield _Case(side, current[0])
            continue
        unpaired.append(Unpaired(side.letter, "case", side.name_of(records[0]), reason))
    for stem in sorted(side.folder.damaged):
        unpaired.append(Unpaired(side.letter, "case", stem, "its record is damaged"))


def _grouped(cases: Sequence[_Case], key: Callable[[Record], Hashable]) -> list[list[_Case]]:
    groups = defaultdict(list)
    for case in cases:
        if value := key(case.record):
            groups[value].append(case)
    return list(groups.values())


def _join(groups: Sequence[Sequence[_Case]]) -> None:
    """Note that the cases of each group have one scan."""
    for first, *others in groups:
        for other in others:
            if other.scan is not first.scan:
                other.scan.twin = first.scan


def _alike(firsts: list[_Case], seconds: list[_Case]) -> Iterator[tuple[_Case, _Case]]:
    """Read the scans, and yield each two that are one, as a series and its converted copy are."""

    def read(case: _Case) -> _Likeness | None:
        stored = case.side.case(case.record)
        try:
            likeness = _Likeness.of(stored.scan)
        except MonaiTritonError as error:
            case.unread = str(error)
            return None
        case.unread = "".join(stored.doubts)
        return None if stored.doubts else likeness

    cases = [*firsts, *seconds]
    found = dict(zip(cases, each_case("Pairing", read, cases), strict=True))
    for first in firsts:
        if own := found[first]:
            yield from ((first, s) for s in seconds if (other := found[s]) and own.fits(other))


def _one_to_one(firsts: list[_Case], seconds: list[_Case]) -> list[tuple[_Case, _Case]]:
    """Where several cases have one scan, pair them by name, then by their files and references."""
    partners: dict[_Case, _Case] = {}
    keys: list[Callable[[Record], Hashable]] = [
        lambda record: record.case_name,
        lambda record: (record.scan_sha256, frozenset(record.stated_references.values())),
        lambda record: frozenset(record.stated_references.values()),
        lambda record: None,
    ]
    for key in keys:
        taken, free = set(partners.values()), defaultdict(list)
        for case in (case for case in seconds if case not in taken):
            free[case.scan, key(case.record)].append(case)
        for case in (case for case in firsts if case not in partners):
            if waiting := free[case.scan, key(case.record)]:
                partners[case] = waiting.pop(0)
    return [(case, partners[case]) for case in firsts if case in partners]


def _explained(cases: list[_Case], others: list[_Case]) -> Iterator[Unpaired]:
    """Yield why each of these cases has no partner among the `others`."""
    scans, namesakes = {c.scan for c in others}, {c.record.case_name: c for c in others}
    for case in cases:
        letter, name = case.side.letter, case.record.case_name
        other, namesake = "B" if letter == "A" else "A", namesakes.get(name)
        if case.scan in scans:
            reason = "it repeats the scan of another case"
        elif case.unread:
            reason = f"its scan cannot be checked: {case.unread}"
        elif namesake and namesake.unread:
            reason = f"the scan of its namesake in {other} cannot be checked"
        elif namesake:
            reason = f"its namesake in {other} has another scan"
        else:
            reason = f"its scan is not in {other}"
        yield Unpaired(letter, "case", case.side.name_of(case.record), reason)
