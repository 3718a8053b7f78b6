"""Sort DICOM files into series and studies."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from monai_triton.contract import Limits
from monai_triton.errors import ScanError
from monai_triton.formats.files import File
from monai_triton.formats.found import Found
from monai_triton.formats.selection import Rules, Series
from monai_triton.scan import Scan


@dataclass
class _Part:
    """The files of one series in one folder."""

    series: Series
    instances: set[int] = field(default_factory=set)


class Studies:
    def __init__(self) -> None:
        self._parts: dict[tuple[Path, str, str], _Part] = {}
        self._damaged: dict[Path, tuple[File, ScanError]] = {}  # the first in each folder
        self._stubs: list[File] = []
        self._passed_over: Counter[str] = Counter()

    def add(self, file: File, *, alone: bool = False) -> None:
        from monai_triton.formats import dicom

        try:
            found = dicom.summarise(file)
        except ScanError as error:
            if alone:
                raise
            self.add_damaged(file, error)
            return
        if found.not_a_slice:
            self._passed_over[found.not_a_slice] += 1
            return
        # An anonymiser may have emptied the UIDs, which leaves the folder and the number.
        key = (file.location.parent, found.series_uid, "" if found.series_uid else found.number)
        if key not in self._parts:
            described = (found.number, found.description, found.modality, found.thickness_mm)
            self._parts[key] = _Part(Series(found.series_uid, found.study_uid, *described))
        part = self._parts[key]
        part.series.files.append(file)
        part.series.slices += found.frames
        part.instances.add(hash(found.instance_uid))

    def add_damaged(self, file: File, error: ScanError) -> None:
        self._damaged.setdefault(file.location.parent, (file, error))

    def add_stub(self, file: File) -> None:
        """A file too short to say what it is. If it is named like the slices, it was one."""
        self._stubs.append(file)

    def _blame_stubs(self) -> None:
        def pattern(file: File) -> tuple[Path, str]:
            return file.location.parent, re.sub(r"[\d.]+", "0", file.location.name)

        slices = {pattern(part.series.files[0]) for part in self._parts.values()}
        for file in self._stubs:
            if pattern(file) in slices:
                self.add_damaged(
                    file, ScanError(f"{file}: the file is empty or truncated", "unreadable")
                )

    def passed_over(self) -> str:
        return " and ".join(self._passed_over)

    def why_empty(self, rules: Rules) -> str | None:
        if self._parts and rules.uids:
            return f"it holds no series with the UID {' or '.join(sorted(rules.uids))}"
        return f"it holds no volume, only {self.passed_over()}" if self._passed_over else None

    def _studies(self) -> list[list[Series]]:
        """A series may be split over folders; but the same images again are another copy."""
        copies: dict[object, list[_Part]] = {}
        for key, part in self._parts.items():
            known = copies.setdefault(
                (part.series.study_uid, part.series.uid) if part.series.uid else key, []
            )
            whole = next((w for w in known if w.instances.isdisjoint(part.instances)), None)
            if whole is None:
                series = Series(**{**vars(part.series), "files": list(part.series.files)})
                known.append(_Part(series, set(part.instances)))
            else:
                whole.series.files += part.series.files
                whole.series.slices += part.series.slices
                whole.instances |= part.instances
        studies: dict[object, list[Series]] = {}
        for known in copies.values():
            for copy, part in enumerate(known):
                study = part.series.study_uid or _folder(part.series.files)
                studies.setdefault((study, copy), []).append(part.series)
        # A single image is a scout or a snapshot, unless it is all there is.
        return [[s for s in study if s.slices > 1] or study for study in studies.values()]

    def choose(self, rules: Rules, stem_of: Callable[[Path], str]) -> Iterator[Found]:
        self._blame_stubs()
        folders = Counter(folder for folder, *_ in self._parts)
        for study in self._studies():
            try:
                chosen = rules.choose(study)
            except ScanError as error:
                place = _folder([file for series in study for file in series.files])
                mark = Series(study[0].study_uid, study[0].study_uid, "", "", "", None)
                yield Found(
                    str(place), stem_of(place), (), ScanError(f"{place}: {error}", error.code), mark
                )
                continue
            rest = tuple(series for series in study if not any(series is c for c in chosen))
            for series in chosen:
                place = _folder(series.files)
                shared = folders[place] > 1
                stem = stem_of(place) + (
                    f"_series{series.number.strip('+- ')}"
                    if shared and series.number.isdigit()
                    else ""
                )
                yield self._found(series, place, stem, rest)
        for folder, (file, problem) in self._damaged.items():
            if folder not in folders:
                yield Found(str(file), stem_of(file.location), (file.path,), problem)

    def _found(self, series: Series, place: Path, stem: str, rest: tuple[Series, ...]) -> Found:
        paths = {file.path: None for file in series.files}
        # It may be this series' first or last slice, whose loss would leave no gap to notice.
        for folder in {file.location.parent for file in series.files} & self._damaged.keys():
            file, problem = self._damaged[folder]
            return Found(str(place), stem, (*paths, file.path), problem, series, rest)
        return Found(
            str(place), stem, tuple(paths), partial(_read, series.files, str(place)), series, rest
        )


def _folder(files: list[File]) -> Path:
    return Path(os.path.commonpath({file.location.parent for file in files}))


def _read(files: list[File], name: str, limits: Limits) -> Scan:
    from monai_triton.formats import dicom

    return dicom.read_series(files, name, limits)
