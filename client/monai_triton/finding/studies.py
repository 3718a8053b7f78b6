"""From DICOM files to the volumes that `--series` chooses, each with what is wrong with it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan, NotRead, digest_of
from monai_triton.finding.grouping import TRIED, GivenT, SeriesFiles, common_folder, into_studies
from monai_triton.finding.names import PatientIndex
from monai_triton.finding.selection import NOT_CHOSEN, Rules, Series
from monai_triton.formats.dicom.passes import GapError
from monai_triton.formats.dicom.reading.volumes import Volume, split
from monai_triton.formats.files import File, reading

if TYPE_CHECKING:
    from monai_triton.formats.dicom.reading.header import Summary

_SMALLEST_SLICE_BYTES = 256


@dataclass
class _Option(Generic[GivenT]):
    """A volume that `--series` may choose."""

    series: Series
    volume: Volume
    whole: SeriesFiles[GivenT]
    files: list[File]

    @property
    def place(self) -> Path:
        return Path(self.series.place)

    @property
    def given(self) -> GivenT:
        return next(iter(self.whole.given))

    @property
    def folders(self) -> set[Path]:
        return {file.location.parent for file in self.files}

    @property
    def owner(self) -> str:
        """Tells it from another's series that has the same folder, UID and number."""
        lowest = min(((s.uid, s.position) for s in self.whole.slices), default=None)
        return digest_of(ascii([self.whole.patient, self.whole.first.study_uid, lowest]))


class Studies(Generic[GivenT]):
    """Collects DICOM files. `given` is the path that led to one; None if it only lay beside it."""

    def __init__(self, *, single_slices: bool) -> None:
        self._single_slices = single_slices  # whether one is a scan
        self.patients = PatientIndex()
        self._parts: list[SeriesFiles[GivenT]] = []
        self._by_key: dict[object, list[SeriesFiles[GivenT]]] = defaultdict(list)
        self._unplaced: dict[object, list[str]] = defaultdict(list)
        self._damaged: dict[Path, list[tuple[File, MonaiTritonError, GivenT | None]]] = {}
        self._strangers: dict[File, MonaiTritonError | None] = {}

    def add(self, file: File, given: GivenT | None) -> str | None:
        """Put the file with its series. If it has no slices, returns what it is instead."""
        from monai_triton.formats.dicom.reading import header  # it needs the `dicom` extra

        try:
            found = header.summarise(file)
        except ScanError as error:
            self.add_damaged(file, error, given)
            return None
        self.patients.add(file, found.identifiers, found.study_uid or found.series_uid)
        # An anonymiser may have emptied the UIDs, which leaves the folder and the number.
        number = "" if found.series_uid else found.number
        key = (file.location.parent, found.patient.id, found.series_uid, number)
        if found.not_a_slice:
            if found.not_a_slice != header.LOCALIZER:
                self._unplaced[key].append(f"{file.location.name} is {found.not_a_slice}")
            return found.not_a_slice
        alike = self._by_key[key]
        part = next((p for p in alike[-TRIED:] if p.patient.may_be(found.patient)), None)
        if part is None:
            alike.append(part := SeriesFiles(found, found.patient))
            self._parts.append(part)
        part.patient = part.patient.merged(found.patient)
        part.files.append(file)
        part.slices += found.slices
        part.problem = part.problem or found.problem
        if given is not None:
            part.given[given] = None
        return None

    def add_damaged(self, file: File, error: MonaiTritonError, given: GivenT | None) -> None:
        """A slice that cannot be read. It fails a series of its folder, which it may belong to."""
        self._damaged.setdefault(file.location.parent, []).append((file, error, given))

    def add_stranger(self, file: File, error: MonaiTritonError | None = None) -> None:
        """A file of no known kind. If it is named like the slices, or is all zeros, it was one."""
        self._strangers[file] = error

    def _blame_strangers(self) -> None:
        def pattern(file: File) -> tuple[Path, str]:
            return file.location.parent, re.sub(r"[\da-fA-F]{8,}|[\d.]+", "0", file.location.name)

        slices = [file for part in self._parts for file in part.files[:3]]
        patterns = set(map(pattern, slices))
        suffixes = {(file.location.parent, file.location.suffix) for file in slices}
        for file, error in self._strangers.items():
            alike = (file.location.parent, file.location.suffix) in suffixes
            if pattern(file) in patterns or (alike and _is_zero_filled(file)):
                cause = "the file is empty, truncated or zero-filled"
                self.add_damaged(file, error or ScanError(f"{file}: {cause}", "unreadable"), None)

    def choose(
        self, rules: Rules, stem_of: Callable[[GivenT, Path], str]
    ) -> tuple[list[tuple[GivenT, FoundScan]], list[NotRead]]:
        """The scans that the rules take, each with the path that led to it; and what is left."""
        self._blame_strangers()
        in_folder = Counter(part.files[0].location.parent for part in self._parts)
        studies = self._options()
        taken, chosen, left = [], [], []
        for options in studies:
            # A single image is a scout or a snapshot, unless it is all there is.
            single = [o for o in options if o.series.slices <= 1 and not o.whole.problem]
            if len(single) < len(options):
                left += [NotRead(str(o.files[0]), "a series of one image") for o in single]
                options = [o for o in options if o.series.slices > 1 or o.whole.problem]
            try:
                wanted = {id(series) for series in rules.choose([o.series for o in options])}
            except ScanError as error:
                chosen.append((options[0].given, _undecided(options, error, stem_of)))
                continue
            rest = tuple(o.series for o in options if id(o.series) not in wanted)
            left += [] if wanted else [NotRead(f"{s.place}: {s}", NOT_CHOSEN) for s in rest]
            for option in (o for o in options if id(o.series) in wanted):
                taken.append((option, rest))
                rest = ()
        holed = (o for study in studies for o in study if isinstance(o.volume.problem, GapError))
        with_gap = {folder for option in holed for folder in option.folders}
        blamed = set()
        for option, rest in taken:
            suffix = _suffix(option.series, in_folder[option.place])
            stem = stem_of(option.given, option.place) + suffix
            # A damaged file may be its first or last slice, whose loss leaves no gap to notice;
            # unless another series of that folder has the gap.
            folders = option.folders - (set() if option.volume.problem else with_gap)
            folder = min((f for f in folders if f in self._damaged), default=None)
            blamed.add(folder)
            chosen.append((option.given, self._found(option, stem, rest, folder)))
        for folder, damaged in self._damaged.items():
            named = [(file, error, given) for file, error, given in damaged if given is not None]
            if named and folder not in blamed and folder not in in_folder:
                file, problem, given = named.pop(0)
                chosen.append(
                    (given, FoundScan(str(file), stem_of(given, file.location), (file,), problem))
                )
            left += [NotRead(str(file), "damaged") for file, *_ in named[folder in blamed :]]
        return chosen, left

    def _options(self) -> list[list[_Option[GivenT]]]:
        for key, alike in self._by_key.items():
            for part in alike:
                part.passed_over += self._unplaced.get(key, [])
        studies = [list(_volumes_of(study)) for study in into_studies(self._parts)]
        twins = defaultdict(list)
        for option in (option for study in studies for option in study):
            if self._single_slices and option.series.slices == 1:
                option.volume.problem = None  # that it is no volume
            series = option.series
            twins[series.place, series.uid, series.number, series.volume].append(option)
        for same in (same for same in twins.values() if len(same) > 1):
            seen: Counter[str] = Counter()
            for option in same:
                seen[owner := option.owner] += 1
                option.series = replace(option.series, patient=f"{owner}{seen[owner]}")
        return studies

    def _found(
        self, option: _Option[GivenT], stem: str, rest: tuple[Series, ...], damaged: Path | None
    ) -> FoundScan:
        name, files, problem = option.series.place, tuple(option.files), option.whole.problem
        if damaged is not None:
            file, problem, _ = self._damaged[damaged][0]
            files = (*files, file)
        elif not problem and (error := option.volume.problem):
            problem = ScanError(f"{name}: {error}", error.code)
        load = problem or partial(_read, option.volume, name)
        return FoundScan(name, stem, files, load, option.series, rest)


def _volumes_of(study: list[SeriesFiles[GivenT]]) -> Iterator[_Option[GivenT]]:
    uses = Counter(given for whole in study for given in whole.given)
    for whole in study:
        place, volumes = common_folder(whole.files), [Volume(whole.slices)]
        try:
            with reading(place):
                volumes = volumes if whole.problem else split(whole.slices, whole.first.modality)
        except ScanError as error:
            whole.problem = error
        named = len(volumes) == 1 and any(uses[given] == 1 for given in whole.given)
        for series, volume in describe(whole.first, volumes):
            volume.passed_over += whole.passed_over
            own = list(dict.fromkeys(found.file for found in volume.slices))
            series = replace(series, place=str(place), named=named)
            yield _Option(series, volume, whole, own if len(volumes) > 1 else whole.files)


def describe(first: "Summary", volumes: list[Volume]) -> Iterator[tuple[Series, Volume]]:
    """Each volume of a series, as the user sees it and chooses it."""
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


def _suffix(series: Series, in_its_folder: int) -> str:
    numbered = in_its_folder > 1 and series.number.isdecimal()
    return f"_series{series.number[:12]}" * numbered + series.volume_suffix


def _undecided(
    options: list[_Option[GivenT]], error: ScanError, stem_of: Callable[[GivenT, Path], str]
) -> FoundScan:
    first, place = options[0], common_folder(file for option in options for file in option.files)
    uid = first.series.study_uid
    study = Series(uid, uid, "", "", "", None, patient=first.owner)
    problem, choices = ScanError(f"{place}: {error}", error.code), (o.series for o in options)
    return FoundScan(str(place), stem_of(first.given, place), (), problem, study, tuple(choices))


def _is_zero_filled(file: File) -> bool:
    try:
        return file.size >= _SMALLEST_SLICE_BYTES and not file.head().strip(b"\0")
    except Exception:  # so it cannot be read at all
        return True


def _read(volume: Volume, name: str, limits: Limits) -> Scan:
    from monai_triton.formats.dicom.reading.series import read_volume

    return read_volume(volume, name, limits)
