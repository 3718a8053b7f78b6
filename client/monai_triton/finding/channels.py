"""Which files are the channels of one scan. nnU-Net names them CASE_0000, CASE_0001 and so on.

Slices and patients are numbered in the same way, so a name counts only together with its neighbours.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import Scan, as_channels
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.formats.files import plain_name
from monai_triton.formats.kinds import VOLUME_FORMATS

FIRST = "_0000"
_ENDINGS = (*(s for f in VOLUME_FORMATS.values() for s in f.suffixes), ".png", ".jpg", ".jpeg")
_NAME = re.compile(
    rf"(.+)_(00[0-9][0-9])((?:{'|'.join(map(re.escape, _ENDINGS))})(?:\.gz)?)", re.IGNORECASE
)
_NNUNETS_FOLDER = re.compile(r"images(Tr|Ts|Val?)\w*")
_MOST_CHANNELS = 8  # a longer run of numbers is of slices
_WAY_OUT = (
    "If the numbers mean something else, give a manifest with a column named for each channel"
)


@dataclass(frozen=True)
class _Name:
    """A file's, if it is like nnU-Net's."""

    folder: Path
    case: str
    number: int
    ending: str

    @classmethod
    def of(cls, path: str) -> "_Name | None":
        match = _NAME.fullmatch(Path(path).name)
        return cls(Path(path).parent, match[1], int(match[2]), match[3]) if match else None

    def sibling(self, number: int) -> str:
        return str(self.folder / f"{self.case}_{number:04}{self.ending}")

    def is_one_of(self, count: int) -> bool:
        """Whether its folder has just so many files of its case."""
        there = [os.path.lexists(self.sibling(number)) for number in range(count + 1)]
        return there == [*[True] * count, False]

    @property
    def place(self) -> str:
        return os.path.abspath(self.folder)

    @property
    def in_nnunets_folder(self) -> bool:
        return bool(_NNUNETS_FOLDER.fullmatch(os.path.basename(self.place)))


_Files = list[tuple[_Name, FoundScan]]  # of one case


def is_numbered(scan: FoundScan) -> bool:
    """Whether it may be one of nnU-Net's channels."""
    return bool(_name_of(scan))


def _name_of(scan: FoundScan) -> _Name | None:
    return None if scan.series or scan.channels else _Name.of(scan.name)


def has_channels(scan: FoundScan, limits: Limits) -> bool:
    """Whether its one file holds several, as a colour picture does."""
    try:
        return not scan.series and scan.read(limits).channels > 1
    except MonaiTritonError:  # it is reported when the scan's turn comes
        return False


def as_cases(
    scans: Sequence[FoundScan], channels: Sequence[str], limits: Limits
) -> list[FoundScan]:
    """The scans, with one for each of nnU-Net's cases in place of its files."""
    folders: dict[tuple[str, str], dict[str, _Files]] = defaultdict(lambda: defaultdict(list))
    for scan in scans:
        if name := _name_of(scan):
            folders[name.place, name.ending][name.case].append((name, scan))
    made: list[tuple[_Files, FoundScan]] = []
    for cases in folders.values():
        sorted_cases = [sorted(files, key=lambda file: file[0].number) for files in cases.values()]
        sample = next((s for files in sorted_cases for _, s in files if not s.error), None)
        if len(channels) > 1 and not (sample and has_channels(sample, limits)):
            own = [files for files in sorted_cases if files[0][0].number < len(channels)]
            made += [(files, _case(files, channels)) for files in own]
        else:
            made += [(files, _case(files, ["image"])) for files in _of_one_file(sorted_cases)]
    used = {scan.name for files, _ in made for _, scan in files}
    wishes = [_stems(*files[0]) for files, _ in made]
    uses = Counter(stem for stems in wishes for stem in set(stems))
    uses.update(scan.stem for scan in scans if scan.name not in used)
    firsts = {
        files[0][1].name: replace(case, stem=next((s for s in stems if uses[s] == 1), case.stem))
        for (files, case), stems in zip(made, wishes, strict=True)
    }
    return [firsts.get(s.name, s) for s in scans if s.name in firsts or s.name not in used]


def _of_one_file(cases: list[_Files]) -> Iterable[_Files]:
    """Those that are nnU-Net's, where a case is one file: slice_0000, slice_0001... are not."""
    akin = defaultdict(list)
    for files in cases:
        akin[re.sub(r"\d+", "0", files[0][0].case)].append(files)
    for group in akin.values():
        name, begun = group[0][0][0], [files for files in group if files[0][0].number == 0]
        whole = [files for files in begun if len(files) == 1]
        if len(group) > 1 and ((name.in_nnunets_folder and begun) or 2 * len(whole) >= len(group)):
            yield from (files for files in group if files[-1][0].number < _MOST_CHANNELS)
        elif len(group) > 1 or name.in_nnunets_folder or not os.path.lexists(name.sibling(1)):
            yield from whole


def _case(files: _Files, channels: Sequence[str]) -> FoundScan:
    (name, first), parts = files[0], [scan for _, scan in files]
    numbers = [name.number for name, _ in files]
    if numbers == list(range(len(channels))):
        return joined(parts) if len(parts) > 1 else first
    lacking = [f"_{n:04} ({channel})" for n, channel in enumerate(channels) if n not in numbers]
    extra = [f"_{number:04}" for number in numbers if number >= len(channels)]
    faults = [f"lacks {some(lacking)}"] * bool(lacking) + [f"also has {some(extra)}"] * bool(extra)
    advice = "Give all of its files, or their folder"
    if extra:
        advice = f"--exclude '*{extra[0]}.*' leaves that number out"
    error = ScanError(
        f"{name.sibling(0)}: the model takes {len(channels)} file(s) for a case, and {name.case} "
        f"{' and '.join(faults)}. {advice}",
        "channels",
    )
    # It is known by its first channel's place, whichever files it has.
    return FoundScan(name.sibling(0), first.stem, (), error, channels=tuple(parts))


def _stems(name: _Name, first: FoundScan) -> list[str]:
    """The best first. A label map in labelsTs has the bare case for its name."""
    with_folders = first.stem.removesuffix(f"_{name.number:04}")
    bare = name.in_nnunets_folder or any(file.member for file in first.files)
    return [stem for stem in (plain_name(name.case) * bare, with_folders) if stem] or [first.stem]


def channel_order(paths: Sequence[str], *, stated: bool = False) -> list[int]:
    """The order in which files that were given together are one scan's channels.

    Raises if their names show that they are not. With `stated`, the user has named each one's channel.
    """
    given, count = list(range(len(paths))), len(paths)
    names = {at: name for at, path in enumerate(paths) if (name := _Name.of(path))}
    whole = {(name.place, name.case) for name in names.values() if name.is_one_of(count)}
    numbers = [name.number for name in names.values()]
    placed = any(n.in_nnunets_folder and n.number < _MOST_CHANNELS for n in names.values())
    if len(names) < 2 or not (whole or placed or 0 in numbers):  # as in ct_0017 and pet_0017
        return given
    two_cases = len({name.case for name in names.values()}) > 1 or len(whole) > 1
    if stated and not (two_cases and whole and len(set(numbers)) > 1):
        return given
    if not two_cases and numbers == list(names):
        return given
    if not two_cases and sorted(numbers) == given:
        return sorted(given, key=numbers.__getitem__)
    what = "different cases" if two_cases else f"other channels than _0000 to _{count - 1:04}"
    advice = "" if stated else f". {_WAY_OUT}"
    raise ScanError(f"{some(list(paths))} are named as nnU-Net names {what}{advice}", "channels")


def in_order(parts: Sequence[FoundScan]) -> FoundScan:
    """One scan of files that were given together, in the order that their names show, if any."""
    try:
        scan = joined([parts[at] for at in channel_order([part.name for part in parts])])
    except ScanError as error:
        return replace(joined(parts), load=error)
    names = [_name_of(part) for part in scan.channels]
    if (name := names[0]) and name.number == 0 and names[1] and names[1].number == 1:
        return replace(scan, stem=_stems(name, scan)[0])
    return scan


def joined(parts: Sequence[FoundScan]) -> FoundScan:
    """One scan, with these for its channels."""
    files = tuple(file for part in parts for file in part.files)
    aliases = {text: alias for part in parts for text, alias in part.aliases.items()}
    load = next((part.error for part in parts if part.error), None) or partial(_read, parts)
    return replace(parts[0], files=files, load=load, channels=tuple(parts), aliases=aliases)


def _read(channels: Sequence[FoundScan], limits: Limits) -> Scan:
    return as_channels([channel.read(limits) for channel in channels])
