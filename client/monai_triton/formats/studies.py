"""Sort DICOM files into volumes, series and studies. Different patients are never put together."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from monai_triton.contract import Limits
from monai_triton.errors import MonaiTritonError, ScanError
from monai_triton.formats.dicom.slices import Mark, Slice
from monai_triton.formats.dicom.volumes import Volume, split
from monai_triton.formats.files import File, reading
from monai_triton.formats.found import Found, NotRead, digest_of
from monai_triton.formats.selection import NOT_CHOSEN, Rules, Series
from monai_triton.scan import Scan

if TYPE_CHECKING:
    from monai_triton.formats.dicom.header import Summary

GivenT = TypeVar("GivenT", bound=Hashable)

_NO_ONE = re.compile(r"(?i)anon[a-z]*|unknown|none|patient|removed|0*|x*")
_COPIES_TRIED = 8  # a folder is joined to one of so many before it, which keeps the time linear


@dataclass(eq=False)
class _Files(Generic[GivenT]):
    """The files of one series: those in one folder, or those of several folders joined."""

    first: "Summary"
    files: list[File] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    given: dict[GivenT, None] = field(default_factory=dict)  # the paths that led to them
    problem: MonaiTritonError | None = None
    passed_over: list[str] = field(default_factory=list)


class _Joined(Generic[GivenT]):
    """A series may lie in several folders; but another copy, or another's scan, stays apart."""

    def __init__(self, part: _Files[GivenT]) -> None:
        self.whole = part

    @cached_property
    def _places(self) -> dict[tuple[str, int | None], tuple[float, ...]]:
        return {(s.uid, s.frame): s.position for s in self.whole.slices if s.uid}

    @cached_property
    def _turns(self) -> set[object]:
        return {_turn(found) for found in self.whole.slices}

    @cached_property
    def _frames_of_reference(self) -> set[object]:
        return {found.marks.get(Mark.FRAME_OF_REFERENCE) for found in self.whole.slices}

    def takes(self, other: "_Joined[GivenT]") -> bool:
        if shared := [key for key in other._places if key in self._places]:
            same = all(self._places[key] == other._places[key] for key in shared)
            return same and len(shared) < min(len(self._places), len(other._places))
        mine, theirs = self._frames_of_reference, other._frames_of_reference
        elsewhere = len(mine) == len(theirs) == 1 < len(other.whole.slices) and mine != theirs
        return not elsewhere and self._turns.isdisjoint(other._turns)

    def join(self, other: "_Joined[GivenT]") -> None:
        self._places.update(other._places)
        self._turns.update(other._turns)
        self._frames_of_reference.update(other._frames_of_reference)
        whole, part = self.whole, other.whole
        whole.files += part.files
        whole.slices += part.slices
        whole.given |= part.given
        whole.passed_over += part.passed_over
        whole.problem = whole.problem or part.problem


def _turn(found: Slice) -> object:
    """Within one series, no two images agree on all of this."""
    return (
        found.number,
        found.position,
        *(found.marks.get(m) for m in (Mark.KIND, Mark.ACQUISITION)),
    )


class Studies(Generic[GivenT]):
    """`given` is the path that led to a file, or None for one that only lay beside such a file."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Path, tuple[str, ...], str, str], _Files[GivenT]] = {}
        self._unplaced: dict[object, list[str]] = defaultdict(list)
        self._damaged: dict[Path, list[tuple[File, MonaiTritonError, GivenT | None]]] = {}
        self._strangers: dict[File, MonaiTritonError | None] = {}

    def add(self, file: File, given: GivenT | None) -> str | None:
        """Returns what the file is instead, if it has no slices."""
        from monai_triton.formats.dicom import header

        try:
            found = header.summarise(file)
        except ScanError as error:
            self.add_damaged(file, error, given)
            return None
        # An anonymiser may have emptied the UIDs, which leaves the folder and the number.
        number = "" if found.series_uid else found.number
        key = (file.location.parent, found.patient, found.series_uid, number)
        if found.not_a_slice:
            if found.not_a_slice != header.LOCALIZER and found.series_uid:
                self._unplaced[key].append(f"{file.location.name} is {found.not_a_slice}")
            return found.not_a_slice
        part = self._parts.setdefault(key, _Files(found))
        part.files.append(file)
        part.slices += found.slices
        part.problem = part.problem or found.problem
        if given is not None:
            part.given[given] = None
        return None

    def add_damaged(self, file: File, error: MonaiTritonError, given: GivenT | None) -> None:
        self._damaged.setdefault(file.location.parent, []).append((file, error, given))

    def add_stranger(self, file: File, error: MonaiTritonError | None = None) -> None:
        """A file of no known kind. If it is named like the slices, or is all zeros, it was one."""
        self._strangers[file] = error

    def _blame_strangers(self) -> None:
        def pattern(file: File) -> tuple[Path, str]:
            return file.location.parent, re.sub(r"[\da-fA-F]{8,}|[\d.]+", "0", file.location.name)

        like_slices = {pattern(file) for part in self._parts.values() for file in part.files[:3]}
        suffixes = {
            (p.files[0].location.parent, p.files[0].location.suffix) for p in self._parts.values()
        }
        for file, error in self._strangers.items():
            alike = (file.location.parent, file.location.suffix) in suffixes
            if pattern(file) in like_slices or (alike and _is_zero_filled(file)):
                cause = "the file is empty, truncated or zero-filled"
                self.add_damaged(file, error or ScanError(f"{file}: {cause}", "unreadable"), None)

    def _studies(self) -> list[list[_Files[GivenT]]]:
        copies: dict[object, list[_Joined[GivenT]]] = defaultdict(list)
        for key, part in self._parts.items():
            part.passed_over += self._unplaced.get(key, [])
            first, new = part.first, _Joined(part)
            known = copies[
                (first.patient, first.visit, first.study_uid, first.series_uid)
                if first.series_uid
                else key
            ]
            whole = next((w for w in reversed(known[-_COPIES_TRIED:]) if w.takes(new)), None)
            known.append(new) if whole is None else whole.join(new)
        studies = defaultdict(list)
        for known in copies.values():
            for copy, joined in enumerate(known):
                if joined.whole.given:
                    studies[_study_of(joined.whole), copy].append(joined.whole)
        return list(studies.values())

    def choose(
        self, rules: Rules, stem_of: Callable[[GivenT, Path], str]
    ) -> tuple[list[tuple[GivenT, Found]], list[NotRead]]:
        self._blame_strangers()
        in_folder = Counter(folder for folder, *_ in self._parts)
        patients = defaultdict(set)
        for folder, patient, *_ in self._parts:
            patients[folder].add(patient)
        chosen, left, blamed = [], [], set()
        for study in self._studies():
            options = list(self._options(study, patients))
            blamed |= {file.location.parent for whole in study for file in whole.files}
            # A single image is a scout or a snapshot, unless it is all there is.
            real = [o for o in options if o.series.slices > 1 or o.whole.problem] or options
            if len(real) < len(options):
                single = (o for o in options if o.series.slices <= 1 and not o.whole.problem)
                left += [NotRead(str(o.files[0]), "a series of one image") for o in single]
            try:
                taken = {id(series) for series in rules.choose([o.series for o in real])}
            except ScanError as error:
                chosen.append(_undecided(real, error, stem_of))
                continue
            rest = tuple(o.series for o in real if id(o.series) not in taken)
            if not taken:
                left += [NotRead(f"{o.place}: {o.series}", NOT_CHOSEN) for o in real]
            for option in (o for o in real if id(o.series) in taken):
                given = next(iter(option.whole.given))
                stem = stem_of(given, option.place) + option.suffix(in_folder[option.place] > 1)
                chosen.append((given, replace(self._found(option, stem), passed_over=rest)))
                rest = ()
        for folder, damaged in self._damaged.items():
            named = [(file, error, given) for file, error, given in damaged if given is not None]
            if named and folder not in blamed:
                file, problem, given = named[0]
                chosen.append(
                    (given, Found(str(file), stem_of(given, file.location), (file,), problem))
                )
                left += [NotRead(str(other), "damaged") for other, *_ in named[1:]]
        return chosen, left

    @staticmethod
    def _options(
        study: list[_Files[GivenT]], patients: dict[Path, set[tuple[str, ...]]]
    ) -> Iterator["_Option[GivenT]"]:
        uses = Counter(given for whole in study for given in whole.given)
        for whole in study:
            first, place = whole.first, _folder(whole.files)
            volumes = [Volume(whole.slices)]
            if not whole.problem:
                try:
                    with reading(place):
                        volumes = split(whole.slices, first.modality)
                except ScanError as error:
                    whole.problem = error
            alone = len(patients.get(place, ())) == 1 or place not in patients
            for series, volume in describe(first, volumes):
                volume.passed_over += whole.passed_over
                named = len(volumes) == 1 and any(uses[given] == 1 for given in whole.given)
                patient = "" if alone else digest_of(ascii(first.patient))
                own = list(dict.fromkeys(found.file for found in volume.slices))
                files = own if len(volumes) > 1 else whole.files
                yield _Option(
                    replace(series, named=named, patient=patient), volume, whole, place, files
                )

    def _found(self, option: "_Option[GivenT]", stem: str) -> Found:
        name, files = str(option.place), tuple(option.files)
        problem = option.whole.problem
        if not problem and (error := option.volume.problem):
            problem = ScanError(f"{name}: {error}", error.code)
        # It may be this series' first or last slice, whose loss would leave no gap to notice.
        for folder in sorted({file.location.parent for file in files} & self._damaged.keys()):
            file, problem, _ = self._damaged[folder][0]
            files = (*files, file)
        return Found(
            name, stem, files, problem or partial(_read, option.volume, name), option.series
        )


@dataclass(frozen=True)
class _Option(Generic[GivenT]):
    """A volume that `--series` may choose."""

    series: Series
    volume: Volume
    whole: _Files[GivenT]
    place: Path
    files: list[File]

    def suffix(self, shares_folder: bool) -> str:
        number = self.series.number[:12]
        series = f"_series{number}" if shares_folder and number.isdecimal() else ""
        return series + self.series.volume_suffix


def describe(first: "Summary", volumes: list[Volume]) -> Iterator[tuple[Series, Volume]]:
    for number, volume in enumerate(volumes, 1):
        series = Series(
            first.series_uid,
            first.study_uid,
            first.number,
            first.description,
            first.modality,
            volume.slices[0].thickness_mm if volume.slices else None,
            len(volume.slices),
        )
        if len(volumes) > 1:
            frames = tuple(sorted({s.frame for s in volume.slices if s.frame is not None}))
            series = replace(series, volume=number, label=volume.label, frames=frames)
        yield series, volume


def _undecided(
    options: list[_Option[GivenT]], error: ScanError, stem_of: Callable[[GivenT, Path], str]
) -> tuple[GivenT, Found]:
    given, first = next(iter(options[0].whole.given)), options[0].series
    place = _folder([file for option in options for file in option.files])
    patient = digest_of(ascii(options[0].whole.first.patient))
    mark = Series(first.study_uid, first.study_uid, "", "", "", None, patient=patient)
    problem = ScanError(f"{place}: {error}", error.code)
    choices = tuple(option.series for option in options)
    return given, Found(str(place), stem_of(given, place), (), problem, mark, choices)


def _study_of(whole: _Files[GivenT]) -> object:
    first = whole.first
    nameless = all(_NO_ONE.fullmatch(re.sub(r"[\W_]", "", value)) for value in first.patient[:2])
    # With no patient to go by, only series that share their coordinates are surely one person's.
    frames = {found.marks.get(Mark.FRAME_OF_REFERENCE) for found in whole.slices if nameless}
    frame = frames.pop() if len(frames) == 1 and len(whole.slices) > 1 else None
    return first.patient, first.visit, first.study_uid or _folder(whole.files), frame


def _is_zero_filled(file: File) -> bool:
    try:
        return file.size > 0 and not file.head().strip(b"\0")
    except OSError:
        return True


def _folder(files: list[File]) -> Path:
    folders = {file.location.parent for file in files}
    if len(folders) > 1 and any(f.is_absolute() or ".." in f.parts for f in folders):
        return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))
    return Path(os.path.commonpath(folders))


def _read(volume: Volume, name: str, limits: Limits) -> Scan:
    from monai_triton.formats.dicom.series import read_volume

    return read_volume(volume, name, limits)
