"""Which files are the channels of one scan. nnU-Net names them CASE_0000, CASE_0001 and so on.

Slices and patients are numbered in the same way, so a name counts only with its neighbours.
"""

import os
import re
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import as_channels
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.finding.names import all_aliases
from monai_triton.formats.files import plain_name
from monai_triton.formats.kinds import VOLUME_SUFFIXES

FIRST = "_0000"
_ENDINGS = "|".join(map(re.escape, (*VOLUME_SUFFIXES, ".png", ".jpg", ".jpeg")))
_NAME = re.compile(rf"(.+)_(00[0-9][0-9])((?:{_ENDINGS})(?:\.gz)?)", re.IGNORECASE)
_NNUNETS_FOLDER = re.compile(r"images(Tr|Ts|Val?)\w*")
_MOST_CHANNELS = 8  # a longer run of numbers counts slices, not channels


@dataclass(frozen=True)
class _NumberedFile:
    """A file that is named as nnU-Net names a channel."""

    path: str
    case: str
    number: int
    ending: str

    @classmethod
    def of(cls, path: str) -> "_NumberedFile | None":
        match = _NAME.fullmatch(Path(path).name)
        return cls(path, match[1], int(match[2]), match[3]) if match else None

    def sibling(self, number: int) -> str:
        return str(Path(self.path).with_name(f"{self.case}_{number:04}{self.ending}"))

    def is_one_of(self, count: int) -> bool:
        """Return whether the file's folder has exactly so many channels of its case."""
        there = [os.path.lexists(self.sibling(number)) for number in range(count + 1)]
        return there == [*[True] * count, False]

    @property
    def folder(self) -> str:
        return os.path.abspath(Path(self.path).parent)

    @property
    def in_nnunets_folder(self) -> bool:
        return bool(_NNUNETS_FOLDER.fullmatch(os.path.basename(self.folder)))


_Case = list[_NumberedFile]  # the files of one case, in the order of their numbers


def as_numbered(scan: FoundScan) -> _NumberedFile | None:
    """Return the scan's file, if its name may be that of one of nnU-Net's channels."""
    return None if scan.series or scan.channels else _NumberedFile.of(scan.name)


def _has_channels(scan: FoundScan, limits: Limits) -> bool:
    """Return whether the scan's one file holds several channels, as a colour picture does."""
    try:
        return not scan.series and scan.read(limits).channels > 1
    except MonaiTritonError:  # the error is reported when the scan is segmented
        return False


def as_cases(
    scans: Sequence[FoundScan], channels: Sequence[str], limits: Limits
) -> list[FoundScan]:
    """Return the scans, with one scan for each of nnU-Net's cases in place of the case's files."""
    by_path = {scan.name: scan for scan in scans}
    folders: dict[tuple[str, str], dict[str, _Case]] = defaultdict(lambda: defaultdict(list))
    for file in filter(None, map(as_numbered, scans)):
        insort(folders[file.folder, file.ending][file.case], file, key=lambda f: f.number)
    cases: list[tuple[_Case, Sequence[str]]] = []
    for folder in folders.values():
        members = (by_path[file.path] for case in folder.values() for file in case)
        sample = next((scan for scan in members if not scan.error), None)
        if len(channels) > 1 and not (sample and _has_channels(sample, limits)):
            cases += [(c, channels) for c in folder.values() if c[0].number < len(channels)]
        else:
            cases += [(case, ["image"]) for case in _one_file_cases(folder.values())]
    used = {file.path for case, _ in cases for file in case}
    stems = {case[0].path: _stems(case[0], by_path[case[0].path]) for case, _ in cases}
    uses = Counter(stem for choices in stems.values() for stem in set(choices))
    uses.update(scan.stem for scan in scans if scan.name not in used)
    made = {}
    for case, needed in cases:
        scan, first = _scan_of(case, [by_path[file.path] for file in case], needed), case[0].path
        made[first] = replace(scan, stem=next((s for s in stems[first] if uses[s] == 1), scan.stem))
    return [made.get(s.name, s) for s in scans if s.name in made or s.name not in used]


def _one_file_cases(cases: Iterable[_Case]) -> Iterator[_Case]:
    """Yield the true cases for a model that takes one file. slice_0000, slice_0001... are none."""
    akin = defaultdict(list)  # cases whose names differ only in their digits
    for case in cases:
        akin[re.sub(r"\d+", "0", case[0].case)].append(case)
    for group in akin.values():
        file, begun = group[0][0], [case for case in group if case[0].number == 0]
        single = [case for case in begun if len(case) == 1]
        if len(group) > 1 and ((file.in_nnunets_folder and begun) or 2 * len(single) >= len(group)):
            yield from (case for case in group if case[-1].number < _MOST_CHANNELS)
        elif len(group) > 1 or file.in_nnunets_folder or not os.path.lexists(file.sibling(1)):
            yield from single


def _scan_of(case: _Case, parts: list[FoundScan], channels: Sequence[str]) -> FoundScan:
    """Join a case's files, or fail the case if it has not exactly one file for each channel."""
    numbers, place = [file.number for file in case], case[0].sibling(0)
    if numbers == list(range(len(channels))):
        return _joined(parts) if len(parts) > 1 else parts[0]
    lacking = [f"_{n:04} ({channel})" for n, channel in enumerate(channels) if n not in numbers]
    extra = [f"_{number:04}" for number in numbers if number >= len(channels)]
    faults = [f"lacks {some(lacking)}"] * bool(lacking) + [f"also has {some(extra)}"] * bool(extra)
    advice = "Give all of its files, or their folder"
    if extra:
        advice = f"--exclude '*{extra[0]}.*' leaves that number out"
    error = ScanError(
        f"{place}: the model takes {len(channels)} file(s) for a case, and {case[0].case} "
        f"{' and '.join(faults)}. {advice}",
        "channels",
    )
    # The case is known by its first channel's place, whichever files it has.
    return FoundScan(place, parts[0].stem, (), error, channels=tuple(parts))


def _stems(file: _NumberedFile, scan: FoundScan) -> list[str]:
    """Return names for a case's outputs, the best first. nnU-Net's labels have the bare case's."""
    with_folders = scan.stem.removesuffix(f"_{file.number:04}")
    bare = file.in_nnunets_folder or any(source.member for source in scan.files)
    return [stem for stem in (plain_name(file.case) * bare, with_folders) if stem] or [scan.stem]


def channel_order(paths: Sequence[str], *, named: bool = False) -> list[int]:
    """Return the order in which files that were given together are one scan's channels.

    Raise if their names show that they are not. With `named`, the user has said which is which.
    """
    given, count = list(range(len(paths))), len(paths)
    files = {at: file for at, path in enumerate(paths) if (file := _NumberedFile.of(path))}
    complete = {(file.folder, file.case) for file in files.values() if file.is_one_of(count)}
    numbers = [file.number for file in files.values()]
    placed = any(f.in_nnunets_folder and f.number < _MOST_CHANNELS for f in files.values())
    if len(files) < 2 or not (complete or placed or 0 in numbers):  # as in ct_0017 and pet_0017
        return given
    two_cases = len({file.case for file in files.values()}) > 1 or len(complete) > 1
    if named and not (two_cases and complete and len(set(numbers)) > 1):
        return given
    if not two_cases and numbers == list(files):
        return given
    if not two_cases and sorted(numbers) == given:
        return sorted(given, key=numbers.__getitem__)
    what = "different cases" if two_cases else f"other channels than _0000 to _{count - 1:04}"
    advice = "" if named else ". If that is wrong, name a manifest's columns after the channels"
    raise ScanError(f"{some(list(paths))} are named as nnU-Net names {what}{advice}", "channels")


def only_scan(path: str, scans: Sequence[FoundScan]) -> FoundScan:
    """Return the one scan that a path holds, or a failed one that lists the several."""
    if len(scans) == 1:
        return scans[0]
    listed = some([str(scan.series or scan.name) for scan in scans])
    error = ScanError(f"{path} holds {len(scans)} scans, not one: {listed}", "several_scans")
    return FoundScan(path, scans[0].stem, (), error, aliases=all_aliases(scans))


def may_be_one_scan(found: Sequence[Sequence[FoundScan]], limits: Limits) -> bool:
    """Return whether some arguments, given by the scans of each, may be one scan's channels."""
    firsts = [scans[0] for scans in found]
    several = (scan for scans in found if len(scans) > 1 for scan in scans)
    if any(map(as_numbered, several)) or any(_has_channels(scan, limits) for scan in firsts):
        return False
    try:
        channel_order(names := [scan.name for scan in firsts])
    except ScanError:  # if they are incomplete cases, each gets an error of its own
        return not any(scan.error for scan in as_cases(firsts, names, limits))
    return True


def as_one_scan(
    found: Sequence[Sequence[FoundScan]], *, in_columns: bool = False, named: bool = False
) -> FoundScan:
    """Join what was found for each channel, in the order that the files' names show, if any.

    A manifest's channels are `in_columns`, whose order never changes, and which may be `named`.
    """
    parts = [scans[0] for scans in found]
    scan, paths = _joined(parts), [part.name for part in parts]
    if crowded := next((scans for scans in found if len(scans) > 1), None):
        cause = f"{crowded[0].name}: a channel must be one scan, not {len(crowded)}"
        error, aliases = ScanError(cause, "channels"), all_aliases(chain(*found))
        return FoundScan(scan.name, scan.stem, scan.files, error, aliases=aliases)
    try:
        order = channel_order(paths, named=named)
    except ScanError as refusal:
        return replace(scan, load=refusal)
    if in_columns and order != sorted(order):
        advice = "swap them, or name each column after its channel"
        cause = f"{some(paths)} are not in the order of their numbers; {advice}"
        return replace(scan, load=ScanError(cause, "channels"))
    scan = _joined([parts[at] for at in order])
    first, second = map(as_numbered, scan.channels[:2])
    if first and second and (first.number, second.number) == (0, 1):
        return replace(scan, stem=_stems(first, scan)[0])
    return scan


def _joined(parts: Sequence[FoundScan]) -> FoundScan:
    """Return one scan with the parts as its channels."""
    files, aliases = tuple(file for part in parts for file in part.files), all_aliases(parts)
    error = next((part.error for part in parts if part.error), None)
    load = error or (lambda limits: as_channels([part.read(limits) for part in parts]))
    return replace(parts[0], files=files, load=load, channels=tuple(parts), aliases=aliases)
