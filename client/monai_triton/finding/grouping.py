"""Which DICOM files make a series, and which series a study. Anonymisers reuse UIDs, so a UID alone
never puts two patients together."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.dicom.patients import Patient
from monai_triton.formats.dicom.slices import Mark, Slice
from monai_triton.formats.files import File

if TYPE_CHECKING:
    from monai_triton.formats.dicom.reading.header import Summary

GivenT = TypeVar("GivenT", bound=Hashable)

TRIED = 8  # a file is compared with only this many earlier groups, which keeps the time linear
_SAME_VIEW_MM = 2.0


@dataclass(eq=False)
class SeriesFiles(Generic[GivenT]):
    """The files of one series: those in one folder, or those of several folders joined."""

    first: "Summary"
    patient: Patient
    files: list[File] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)
    given: dict[GivenT, None] = field(default_factory=dict)  # the paths that led to them
    problem: MonaiTritonError | None = None
    passed_over: list[str] = field(default_factory=list)

    @property
    def frame_of_reference(self) -> object:
        """None unless its slices agree on one."""
        frames = {found.marks.get(Mark.FRAME_OF_REFERENCE) for found in self.slices}
        return frames.pop() if len(frames) == 1 < len(self.slices) else None


def common_folder(files: Iterable[File]) -> Path:
    """The deepest folder that holds them all."""
    folders = {file.location.parent for file in files}
    if len(folders) > 1 and any(f.is_absolute() or ".." in f.parts for f in folders):
        return Path(os.path.commonpath([os.path.abspath(folder) for folder in folders]))
    return Path(os.path.commonpath(folders))


def into_studies(parts: Sequence[SeriesFiles[GivenT]]) -> list[list[SeriesFiles[GivenT]]]:
    """Join each folder's series across folders, and group them. Drops those that no path led to."""
    copies: dict[object, list[_Joined[GivenT]]] = defaultdict(list)
    for part in parts:
        first, new = part.first, _Joined(part)
        known = copies[
            (part.patient.id, first.study_uid, first.series_uid) if first.series_uid else part
        ]
        if earlier := next((j for j in reversed(known[-TRIED:]) if j.takes(new)), None):
            earlier.join(new)
        else:
            known.append(new)
    studies: dict[object, list[_Study[GivenT]]] = defaultdict(list)
    order = {part: index for index, part in enumerate(parts)}
    for joined in sorted(
        (j for known in copies.values() for j in known), key=lambda j: order[j.whole]
    ):
        whole = joined.whole
        if whole.given:
            # With no patient to go by, only series that share their coordinates are one person's.
            frame = whole.frame_of_reference if whole.patient.nameless else None
            alike = studies[
                whole.patient.id, whole.first.study_uid or common_folder(whole.files), frame
            ]
            if not any(study.takes(whole) for study in reversed(alike[-TRIED:])):
                alike.append(_Study(whole))
    return [study.series for alike in studies.values() for study in alike]


class _Study(Generic[GivenT]):
    def __init__(self, first: SeriesFiles[GivenT]) -> None:
        self.series: list[SeriesFiles[GivenT]] = []
        self._patient = first.patient
        self._uids: set[str] = set()
        self._titles: dict[tuple[str, str], tuple[Path, object]] = {}
        self.takes(first)

    def takes(self, whole: SeriesFiles[GivenT]) -> bool:
        """Adds the series, unless it shows itself to be of another patient, visit or copy."""
        first, folder, frame = whole.first, whole.files[0].location.parent, whole.frame_of_reference
        its_folder, its_frame = self._titles.get((first.number, first.description), (folder, frame))
        repeated = its_folder != folder and (frame is None or its_frame != frame)
        if repeated or first.series_uid in self._uids or not self._patient.may_be(whole.patient):
            return False
        self.series.append(whole)
        self._patient = self._patient.merged(whole.patient)
        self._uids |= {first.series_uid} - {""}
        if len(whole.slices) > 1:
            self._titles[first.number, first.description] = folder, frame
        return True


class _Joined(Generic[GivenT]):
    """A series may lie in several folders; but another copy, or another's scan, stays apart."""

    def __init__(self, part: SeriesFiles[GivenT]) -> None:
        self.whole, self._frame = part, part.frame_of_reference

    # Most series lie in one folder, and never need these three, which cost memory for each slice.
    @cached_property
    def _places(self) -> dict[object, tuple[float, ...]]:
        slices = self.whole.slices
        places: dict[object, tuple[float, ...]] = {
            (s.uid, s.frame): s.position for s in slices if s.uid
        }
        return {} if len(places) == 1 < len(slices) else places  # a shared UID says nothing

    @cached_property
    def _turns(self) -> set[object]:
        """Within one series, no two images agree on all of this."""
        return {(*_turn(found), found.position) for found in self.whole.slices}

    @cached_property
    def _views(self) -> dict[object, tuple[float, ...]]:
        """Within one series, the numbering does not begin again with another field of view."""
        slices = self.whole.slices
        views: dict[object, tuple[float, ...]] = {_turn(found): _view(found) for found in slices}
        return views if len(views) == len(slices) > 2 else {}

    def takes(self, other: "_Joined[GivenT]") -> bool:
        if not self.whole.patient.may_be(other.whole.patient):
            return False
        if shared := [key for key in other._places if key in self._places]:
            same = all(self._places[key] == other._places[key] for key in shared)
            return same and len(shared) < min(len(self._places), len(other._places))
        elsewhere = self._frame and other._frame and self._frame != other._frame
        elsewhere = elsewhere or any(
            math.dist(view, self._views.get(key, view)) > _SAME_VIEW_MM
            for key, view in other._views.items()
        )
        return not elsewhere and self._turns.isdisjoint(other._turns)

    def join(self, other: "_Joined[GivenT]") -> None:
        self._places |= other._places
        self._turns |= other._turns
        self._views |= other._views
        whole, part = self.whole, other.whole
        whole.patient = whole.patient.merged(part.patient)
        whole.files += part.files
        whole.slices += part.slices
        whole.given |= part.given
        whole.passed_over += part.passed_over
        whole.problem = whole.problem or part.problem


def _turn(found: Slice) -> tuple[object, ...]:
    marks = (Mark.KIND, Mark.ACQUISITION, Mark.ECHO, Mark.TIME_POINT, Mark.INSTANCE)
    return found.number, *map(found.marks.get, marks)


def _view(found: Slice) -> tuple[float, ...]:
    """Its corner within its own plane, and its width."""
    corner_mm = np.reshape(found.orientation, (2, 3)) @ found.position
    return *corner_mm, found.size[0] * found.spacing_mm[0]
