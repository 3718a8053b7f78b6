"""Which DICOM files make a series, and which series make a study.

Anonymisers reuse UIDs, so a UID alone never puts two patients together.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from monai_triton.core.errors import MonaiTritonError
from monai_triton.finding.found import SearchPath
from monai_triton.formats.dicom.patients import Patient
from monai_triton.formats.dicom.slices import FileSummary, Slice, SliceTag
from monai_triton.formats.files import File

TRIED = 8  # a file is compared with only this many earlier groups, which keeps the time linear
_SAME_VIEW_MM = 2.0


@dataclass(eq=False)
class SeriesFiles:
    """The files of one series, in one folder or joined from several."""

    first: FileSummary
    patient: Patient
    files: list[File]
    slices: list[Slice]
    given: dict[SearchPath, None]  # the paths that led to the files
    problem: MonaiTritonError | None
    passed_over: list[str] = field(default_factory=list)

    def join(self, other: "SeriesFiles") -> None:
        """Add more files of the same series."""
        self.patient = self.patient.merged(other.patient)
        self.files += other.files
        self.slices += other.slices
        self.given |= other.given
        self.passed_over += other.passed_over
        self.problem = self.problem or other.problem

    @property
    def frame_of_reference(self) -> object:
        """The FrameOfReferenceUID, or None unless there are several slices that agree on it."""
        frames = {image.tags.get(SliceTag.FRAME_OF_REFERENCE) for image in self.slices}
        return frames.pop() if len(frames) == 1 < len(self.slices) else None


def common_folder(files: Iterable[File]) -> Path:
    """Return the deepest folder that holds all the files."""
    folders = {file.location.parent for file in files}
    if len(folders) > 1 and any(f.is_absolute() or ".." in f.parts for f in folders):
        return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))
    return Path(os.path.commonpath(folders))


def into_studies(parts: Iterable[SeriesFiles]) -> list[list[SeriesFiles]]:
    """Group each folder's series into studies, and drop the series that no given path led to."""
    studies: dict[object, list[_Study]] = defaultdict(list)
    for series in (series for series in _join_across_folders(parts) if series.given):
        # With no patient to go by, only series that share their coordinates are one person's.
        frame = series.frame_of_reference if series.patient.nameless else None
        uid = series.first.study_uid or common_folder(series.files)
        alike = studies[series.patient.id, uid, frame]
        if not any(study.try_add(series) for study in reversed(alike[-TRIED:])):
            alike.append(_Study(series))
    return [study.series for alike in studies.values() for study in alike]


def _join_across_folders(parts: Iterable[SeriesFiles]) -> list[SeriesFiles]:
    by_uid: dict[object, list[_ImageIndex]] = defaultdict(list)
    joined = []
    for part in parts:
        first, new = part.first, _ImageIndex(part)
        alike = by_uid[part.patient.id, first.study_uid, first.series_uid or part]
        if earlier := next((i for i in reversed(alike[-TRIED:]) if i.is_continued_by(new)), None):
            earlier.join(new)
        else:
            alike.append(new)
            joined.append(part)
    return joined


class _Study:
    def __init__(self, first: SeriesFiles) -> None:
        self.series: list[SeriesFiles] = []
        self._patient = first.patient
        self._uids: set[str] = set()
        self._titles: dict[tuple[str, str], tuple[Path, object]] = {}
        self.try_add(first)

    def try_add(self, series: SeriesFiles) -> bool:
        """Add the series, unless it shows itself to be of another patient, visit or copy."""
        title, uid = (series.first.number, series.first.description), series.first.series_uid
        folder, frame = series.files[0].location.parent, series.frame_of_reference
        known_folder, known_frame = self._titles.get(title, (folder, frame))
        repeated = known_folder != folder and (frame is None or known_frame != frame)
        if repeated or uid in self._uids or not self._patient.may_be(series.patient):
            return False
        self.series.append(series)
        self._patient = self._patient.merged(series.patient)
        self._uids |= {uid} - {""}
        if len(series.slices) > 1:
            self._titles[title] = folder, frame
        return True


class _ImageIndex:
    """Tells the rest of a series in another folder from a copy, or from another person's scan."""

    def __init__(self, series: SeriesFiles) -> None:
        self._series, self._frame = series, series.frame_of_reference

    # Most series lie in one folder, and never need these three, which cost memory for each slice.
    @cached_property
    def _positions(self) -> dict[tuple[str, int | None], tuple[float, ...]]:
        """Each image's position, by its UID. A UID that all images share says nothing."""
        slices = self._series.slices
        positions = {(image.uid, image.frame): image.position for image in slices if image.uid}
        return {} if len(positions) == 1 < len(slices) else positions

    @cached_property
    def _images(self) -> set[object]:
        """Each image's numbers and position. No two images of a series agree in all of these."""
        return {(*_numbering(image), image.position) for image in self._series.slices}

    @cached_property
    def _views(self) -> dict[tuple[object, ...], tuple[float, ...]]:
        """Each image's field of view, by its numbers. A series never repeats them in another."""
        slices = self._series.slices
        views = {_numbering(image): _view(image) for image in slices}
        return views if len(views) == len(slices) > 2 else {}

    def is_continued_by(self, other: "_ImageIndex") -> bool:
        if not self._series.patient.may_be(other._series.patient):
            return False
        if shared := [key for key in other._positions if key in self._positions]:
            same = all(self._positions[key] == other._positions[key] for key in shared)
            return same and len(shared) < min(len(self._positions), len(other._positions))
        elsewhere = self._frame and other._frame and self._frame != other._frame
        elsewhere = elsewhere or any(
            math.dist(view, self._views.get(key, view)) > _SAME_VIEW_MM
            for key, view in other._views.items()
        )
        return not elsewhere and self._images.isdisjoint(other._images)

    def join(self, other: "_ImageIndex") -> None:
        self._positions |= other._positions
        self._images |= other._images
        self._views |= other._views
        self._series.join(other._series)


def _numbering(image: Slice) -> tuple[object, ...]:
    """Return the image's number, and the tags within whose values that number counts."""
    tags = (SliceTag.KIND, SliceTag.ACQUISITION, SliceTag.ECHO, SliceTag.TIME_POINT)
    return image.number, *map(image.tags.get, (*tags, SliceTag.INSTANCE))


def _view(image: Slice) -> tuple[float, ...]:
    """Return the image's corner within its own plane, and its width."""
    corner_mm = np.reshape(image.orientation, (2, 3)) @ image.position
    return *corner_mm, image.size[0] * image.spacing_mm[0]
