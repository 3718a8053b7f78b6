"""From DICOM files to the volumes that `--series` chooses, each with what is wrong with it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.finding.found import AliasFinder, FoundScan, NotRead, SearchPath, digest_of
from monai_triton.finding.grouping import TRIED, SeriesFiles, common_folder, into_studies
from monai_triton.finding.names import alias_finder
from monai_triton.finding.selection import NOT_CHOSEN, Rules, Series, Study
from monai_triton.formats.dicom.passes import GapError
from monai_triton.formats.dicom.patients import by_patient
from monai_triton.formats.dicom.reading.volumes import Volume, split
from monai_triton.formats.dicom.slices import FileSummary, NotASlice, Slice, SliceTag
from monai_triton.formats.files import File, reading

_SMALLEST_SLICE_BYTES = 256


@dataclass
class _Candidate:
    """A volume that `--series` may choose."""

    series: Series
    volume: Volume
    whole: SeriesFiles  # the series that the volume is part of
    files: list[File]

    @property
    def given(self) -> SearchPath:
        return next(iter(self.whole.given))

    @property
    def folders(self) -> set[Path]:
        return {file.location.parent for file in self.files}

    @property
    def patient_digest(self) -> str:
        """A digest that tells the series from another with the same folder, UID and number."""
        lowest = min(((s.uid, s.position) for s in self.whole.slices), default=None)
        return digest_of(ascii([self.whole.patient, self.whole.first.study_uid, lowest]))


class Studies:
    """The DICOM files of one search.

    `given` is the path that led to a file, or None if the file only lay beside a named slice.
    """

    def __init__(self, *, single_slices: bool) -> None:
        self._single_slices = single_slices  # whether one slice is a scan
        self.patients: dict[File, AliasFinder] = {}
        self._finder = cache(alias_finder)  # the files of a study share one, with its patterns
        self._parts: list[SeriesFiles] = []  # each is what one folder holds of one series
        self._by_key: dict[object, list[SeriesFiles]] = defaultdict(list)
        self._unplaced: dict[object, list[str]] = defaultdict(list)
        self._damaged: dict[Path, list[tuple[File, MonaiTritonError, SearchPath | None]]] = {}
        self._unknown: dict[File, MonaiTritonError | None] = {}

    def add(self, file: File, given: SearchPath | None) -> str | None:
        """Put the file with its series. If it has no slices, return what it is instead."""
        from monai_triton.formats.dicom.reading.header import summarise  # it needs the extra

        try:
            header = summarise(file)
        except ScanError as error:
            self.add_damaged(file, error, given)
            return None
        uid = header.study_uid or header.series_uid
        self.patients[file] = self._finder(header.identifiers, uid)
        # An anonymiser may have emptied the UIDs, which leaves the folder and the number.
        number = "" if header.series_uid else header.number
        key = (file.location.parent, header.patient.id, header.series_uid, number)
        if header.not_a_slice:
            if header.not_a_slice != NotASlice.LOCALIZER:
                self._unplaced[key].append(f"{file.location.name} is {header.not_a_slice}")
            return header.not_a_slice
        paths, alike = {given: None} if given else {}, self._by_key[key]
        new = SeriesFiles(header, header.patient, [file], [*header.slices], paths, header.problem)
        if part := next((p for p in alike[-TRIED:] if p.patient.may_be(header.patient)), None):
            part.join(new)
        else:
            alike.append(new)
            self._parts.append(new)
        return None

    def add_damaged(self, file: File, error: MonaiTritonError, given: SearchPath | None) -> None:
        """Note a slice that cannot be read. It fails the series that it may belong to."""
        self._damaged.setdefault(file.location.parent, []).append((file, error, given))

    def add_unknown(self, file: File, error: MonaiTritonError | None = None) -> None:
        """Note a file of no known format, which may be what is left of a slice."""
        self._unknown[file] = error

    def choose(self, rules: Rules) -> list[NotRead]:
        """Add each scan that the rules take to the path that led to it, and return what is left."""
        self._find_lost_slices()
        in_folder = Counter(part.files[0].location.parent for part in self._parts)
        studies = self._studies()
        left: list[NotRead] = []
        offered = {study[0].series.visit: _without_single_images(study, left) for study in studies}
        visits = by_patient(offered if rules.turn else ())
        chosen: list[tuple[_Candidate, tuple[Series, ...]]] = []
        for visit, study in offered.items():
            own = [[c.series for c in offered[each]] for each in visits.get(visit, ())]
            chosen += _choose_in(study, own or None, rules, left)
        holed = (c for study in studies for c in study if isinstance(c.volume.problem, GapError))
        with_gap = {folder for candidate in holed for folder in candidate.folders}
        blamed = set()
        for candidate, rest in chosen:
            # A damaged file may be its first or last slice, whose loss leaves no gap to notice;
            # unless another series of that folder has the gap.
            folders = candidate.folders - (set() if candidate.volume.problem else with_gap)
            scan = _scan_of(candidate, rest, in_folder)
            if folder := min((f for f in folders if f in self._damaged), default=None):
                blamed.add(folder)
                file, error, _ = self._damaged[folder][0]
                scan = replace(scan, files=(*scan.files, file), load=error)
            candidate.given.add(scan)
        for folder, damaged in self._damaged.items():
            named = [(file, error, given) for file, error, given in damaged if given]
            if named and folder not in blamed and folder not in in_folder:
                file, error, given = named.pop(0)
                given.add_file(file, error)
            left += [NotRead(str(file), "damaged") for file, *_ in named[folder in blamed :]]
        return left

    def _find_lost_slices(self) -> None:
        """Take an unknown file for a damaged slice if it is named like the slices, or all zeros."""

        def pattern(file: File) -> tuple[Path, str]:
            return file.location.parent, re.sub(r"[\da-fA-F]{8,}|[\d.]+", "0", file.location.name)

        slices = [file for part in self._parts for file in part.files[:3]]
        patterns = set(map(pattern, slices))
        suffixes = {(file.location.parent, file.location.suffix) for file in slices}
        for file, error in self._unknown.items():
            alike = (file.location.parent, file.location.suffix) in suffixes
            if pattern(file) in patterns or (alike and _is_zero_filled(file)):
                cause = "the file is empty, truncated or zero-filled"
                self.add_damaged(file, error or ScanError(f"{file}: {cause}", "unreadable"), None)

    def _studies(self) -> list[list[_Candidate]]:
        """Return the volumes of each study."""
        for key, alike in self._by_key.items():
            for part in alike:
                part.passed_over += self._unplaced.get(key, [])
        studies = [list(_volumes_of(study)) for study in into_studies(self._parts)]
        twins = defaultdict(list)
        for candidate in (candidate for study in studies for candidate in study):
            series = candidate.series
            if self._single_slices and series.slices == 1:
                candidate.volume.problem = None  # the problem was that it is no volume
            twins[series.place, series.uid, series.number, series.volume].append(candidate)
        for same in (same for same in twins.values() if len(same) > 1):
            seen: Counter[str] = Counter()
            for candidate in same:
                seen[digest := candidate.patient_digest] += 1
                candidate.series = replace(candidate.series, patient=f"{digest}{seen[digest]}")
        return studies


def _without_single_images(study: list[_Candidate], left: list[NotRead]) -> list[_Candidate]:
    """A single image is a localizer or a snapshot, unless it is all there is."""
    single = [c for c in study if c.series.slices <= 1 and not c.whole.problem]
    if len(single) == len(study):
        return study
    left += [NotRead(str(c.files[0]), "a series of one image") for c in single]
    return [c for c in study if c.series.slices > 1 or c.whole.problem]


def _choose_in(
    study: list[_Candidate], of_patient: list[Study] | None, rules: Rules, left: list[NotRead]
) -> Iterator[tuple[_Candidate, tuple[Series, ...]]]:
    """Yield the study's chosen volumes, the first with those not chosen. Add the rest to `left`."""
    try:
        wanted = {id(series) for series in rules.choose([c.series for c in study], of_patient)}
    except ScanError as error:
        study[0].given.add(_undecided(study, error))
        return
    rest = tuple(c.series for c in study if id(c.series) not in wanted)
    left += [] if wanted else [NotRead(f"{s.place}: {s}", NOT_CHOSEN) for s in rest]
    for candidate in (c for c in study if id(c.series) in wanted):
        yield candidate, rest
        rest = ()


def _volumes_of(study: list[SeriesFiles]) -> Iterator[_Candidate]:
    uses = Counter(given for whole in study for given in whole.given)
    visit = max((whole.first.visit for whole in study), key=lambda visit: bool(visit.date))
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
            files = list(dict.fromkeys(image.file for image in volume.slices))
            series = replace(series, place=str(place), named=named, visit=visit)
            yield _Candidate(series, volume, whole, files if len(volumes) > 1 else whole.files)


def describe(first: FileSummary, volumes: list[Volume]) -> Iterator[tuple[Series, Volume]]:
    """Yield each volume of a series with the description by which the user chooses it."""
    stated = first.series_uid, first.study_uid, first.number, first.description, first.modality
    for number, volume in enumerate(volumes, 1):
        thickness_mm = volume.slices[0].thickness_mm if volume.slices else None
        series = Series(*stated, thickness_mm, len(volume.slices), visit=first.visit)
        series = _with_lie(series, volume.slices) if volume.slices else series
        if len(volumes) > 1:
            frames = tuple(sorted({s.frame for s in volume.slices if s.frame is not None}))
            series = replace(series, volume=number, label=volume.label, frames=frames)
        yield series, volume


def _with_lie(series: Series, slices: list[Slice]) -> Series:
    normal, kind = slices[0].normal, str(slices[0].tags.get(SliceTag.KIND, "")).upper()
    return replace(
        series,
        plane=("sagittal", "coronal", "axial")[int(np.abs(normal).argmax())],
        length_mm=float(np.ptp(np.array([image.position for image in slices]) @ normal)),
        derived=kind.startswith("DERIVED"),
    )


def _scan_of(
    candidate: _Candidate, rest: tuple[Series, ...], in_folder: Counter[Path]
) -> FoundScan:
    """Return a chosen volume's scan. Its stem has the series' number if a folder holds several."""
    from monai_triton.formats.dicom.reading.series import read_volume  # it needs the extra

    series, problem, place = candidate.series, candidate.whole.problem, Path(candidate.series.place)
    numbered = in_folder[place] > 1 and series.number.isdecimal()
    suffix = f"_series{series.number[:12]}" * numbered + series.volume_suffix
    if not problem and (error := candidate.volume.problem):
        problem = ScanError(f"{series.place}: {error}", error.code)
    load = problem or partial(read_volume, candidate.volume, series.place)
    stem = candidate.given.stem(place) + suffix
    return FoundScan(series.place, stem, tuple(candidate.files), load, series, rest)


def _undecided(study: list[_Candidate], error: ScanError) -> FoundScan:
    """Return the failed scan that stands for a study in which the rules could not choose."""
    first, place = study[0], common_folder(file for candidate in study for file in candidate.files)
    uid = first.series.study_uid
    series = Series(uid, uid, "", "", "", None, patient=first.patient_digest)
    advice = "; or choose in the table that `monai-triton manifest` drafts" * (len(study) > 1)
    problem, choices = ScanError(f"{place}: {error}{advice}", error.code), (c.series for c in study)
    return FoundScan(str(place), first.given.stem(place), (), problem, series, tuple(choices))


def _is_zero_filled(file: File) -> bool:
    try:
        return file.size >= _SMALLEST_SLICE_BYTES and not file.head().strip(b"\0")
    except Exception:  # a file that cannot be read at all is as good as lost
        return True
