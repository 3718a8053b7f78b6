"""A case's reference, and what counts as each of the model's labels there."""

import contextlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from monai_triton.cohort.stored import LIMITS, StoredCase
from monai_triton.core.card import CardLabel
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import identify, is_called, name_key, place_of
from monai_triton.formats.drawn.matching import same_name as same_name
from monai_triton.formats.drawn.paths import LABEL, named_files
from monai_triton.formats.drawn.reading import read_drawing, read_folder
from monai_triton.formats.drawn.regions import DrawnRegion, union
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.volumes import read_volume

Matches = Mapping[str, Sequence[str]]  # by label: the values or names that it has in references
IGNORE = "ignore"  # the label of what was not annotated
_NO_ORGAN = "mask|seg|segmentation|labels?|gt"  # words in the name of a file
_NOT_ANNOTATED = re.compile(
    r"(segment|label)[\W_]*\d+|.*(ignor|(un|not[\W_]*)(label|annot)).*|void|unknown", re.I
)
_CURES = {
    "other_grid": "check that it is this case's, and resample it to the scan",
    "other_scan": "give this case's own reference, or pass --accept other_scan if an anonymiser "
    "has changed it",
}


@dataclass(frozen=True)
class Reference:
    """All that a reference's file, or its file for each label, holds."""

    path: str
    drawing: Drawing
    file_name: str = ""  # without its suffix, if that is not just the case's name
    case_name: str = ""

    @classmethod
    def read(cls, path: str, case: StoredCase, *, any_scan: bool = False) -> "Reference":
        """Raises for one that cannot be read, is no mask, or is of another scan or grid."""

        def read(file: File) -> Drawing:
            scan = _scan_for(file, case)
            try:
                return read_drawing(file, scan, LIMITS, any_scan=any_scan)
            except ScanError as error:
                raise _as_told(error) from error

        names = named_files(path) or {Path(path): ""}
        if len(names) == 1 and (os.path.isfile(path) or LABEL not in path):
            ((file, name),) = names.items()
            drawing = read(File(file))
            # Alone in a folder, a file of one value may be all that is left of one for each label.
            one_of_many = os.path.isdir(path) and not drawing.is_named and _is_binary(drawing)
            if not one_of_many:
                return cls(path, drawing, "" if same_name(name, case.name) else name, case.name)
        return cls(path, read_folder(names, read))

    def region_of(
        self, label: CardLabel, known: Collection[CardLabel], matches: Matches
    ) -> DrawnRegion | None:
        """None where the reference says that the label is absent. Raises where that is a guess.

        `label` may be a region, which has the `values` of several labels.
        """
        labels = _plain_labels([*known, label])
        drawing = _with_ignore(self._named_after_file(labels), labels)
        typed = _texts(label["name"], matches)
        is_ignore = label["name"] in (IGNORE, *_texts(IGNORE, matches))
        if typed:
            own = self._as_typed(drawing, label, labels, typed, matches)
        elif is_ignore:
            found = _identify(drawing, labels) or {}
            others = [own for name, own in matches.items() if not same_name(name, IGNORE)]
            spoken_for = _typed(drawing, [text for texts in others for text in texts])
            own = [s for s, its in found.items() if _is(its, label) and s not in spoken_for]
        else:
            regions = [region["name"] for region in known if _values(region)]
            own = self._by_itself(drawing, label, labels, regions)
        try:
            with reading(self.path):
                for segment in () if is_ignore else own:
                    segment.check()
        except ScanError as error:
            raise _as_told(error) from error
        return union([segment.region() for segment in own])

    def names_any(self, labels: Sequence[CardLabel]) -> bool:
        """Whether it goes by these labels' names, so that its numbers need not be theirs."""
        segments = self._named_after_file(labels).segments
        return any(is_called(segment, label["name"]) for segment in segments for label in labels)

    def as_regions(self, names: Sequence[str]) -> "Reference":
        """Channels that overlap are not one-hot. They are a model's regions, in their order."""
        drawing, voxels = self.drawing, self.drawing.voxels
        if voxels is None or drawing.is_named or not 1 < len(voxels) == len(names):
            return self
        if not all(s.number for s in drawing.segments) or np.count_nonzero(voxels, 0).max() < 2:
            return self
        segments = [replace(s, name=name) for s, name in zip(drawing.segments, names, strict=True)]
        return replace(self, drawing=replace(drawing, segments=segments))

    def _by_itself(
        self, drawing: Drawing, label: CardLabel, labels: list[CardLabel], regions: list[str]
    ) -> list[DrawnSegment]:
        """A segment may be named after one of the model's `regions`, and is then no stranger."""
        if values := _values(label):
            if namesakes := [s for s in drawing.segments if is_called(s, label["name"])]:
                return namesakes
            parts = [e for e in labels if e["value"] in values and e["channel"] == label["channel"]]
            return [s for part in parts for s in self._by_itself(drawing, part, labels, regions)]
        if (found := _identify(drawing, labels)) is None:
            assert drawing.voxels is not None
            cause = f"its {len(drawing.voxels)} channel(s) are not one for each label of the model"
            raise self._unmatched(label, drawing, cause)
        own = [segment for segment, its in found.items() if _is(its, label)]
        wholes = [s for s in found if any(is_called(s, name) for name in regions)]
        if drawing.per_label and len(wholes) >= len(regions) > 0:  # it has a file for each region
            return own
        # One value that the model lacks shows that the others may mean something else too.
        if not any(segment.name for segment in own):
            others = [s for s, its in found.items() if not its and s not in wholes]
            self._check_absence(label, drawing, others)
        return own

    def _as_typed(
        self,
        drawing: Drawing,
        label: CardLabel,
        labels: list[CardLabel],
        typed: Sequence[str],
        matches: Matches,
    ) -> list[DrawnSegment]:
        own, by_number = _typed(drawing, typed), any(text.isdecimal() for text in typed)
        if own and drawing.per_label and label["name"] != IGNORE:  # it may have only some of them
            for text in (t for t in typed if not (t.isdecimal() or _typed(drawing, [t]))):
                self._check_absence(label | {"name": text}, drawing, [])
        namesakes = [s for s in drawing.segments if is_called(s, label["name"]) and s not in own]
        own += [s for s in namesakes if not (own and by_number and s.number)]
        layers = 1 if drawing.voxels is None else len(drawing.voxels)
        numbered = layers == 1 and all(segment.number for segment in drawing.segments)
        if own or label["name"] == IGNORE or (by_number and numbered):
            return own
        # The model's values say nothing here, but for that of what was not annotated.
        found = _identify(drawing, labels) or dict.fromkeys(drawing.segments)
        spoken_for = _typed(drawing, [text for texts in matches.values() for text in texts])
        known = [s for s, its in found.items() if its and (s.name or its["name"] == IGNORE)]
        self._check_absence(label, drawing, [s for s in found if s not in (*spoken_for, *known)])
        return []

    def _check_absence(
        self, label: CardLabel, drawing: Drawing, others: list[DrawnSegment]
    ) -> None:
        """Raise if the label may be one of the `others`, or in a file that is not there."""
        if drawing.per_label:
            listed = some([repr(segment.name) for segment in drawing.segments], 8)
            raise ScanError(
                f"{self.path}: its labels cannot be matched: it has a file for {listed}, and none "
                f"for {label['name']}; give a file for each label, empty if that is absent, or "
                "name the files to score with --match LABEL=NAME",
                "labels_unmatched",
            )
        if strangers := [str(s) for s in others if not (s.empty or is_called(s, "background"))]:
            cause = f"it has {some(strangers, 8)}, which the model does not"
            raise self._unmatched(label, drawing, cause)

    def _unmatched(self, label: CardLabel, drawing: Drawing, cause: str) -> ScanError:
        ways = ["LABEL=VALUE"] * any(segment.number for segment in drawing.segments)
        ways += ["LABEL=NAME"] * drawing.is_named
        cure = f"say what {label['name']} is there, with --match {' or '.join(ways)}"
        return ScanError(
            f"{self.path}: its labels cannot be matched: {cause}; "
            + (cure if ways else "save it as one label map"),
            "labels_unmatched",
        )

    def _named_after_file(self, labels: Sequence[CardLabel]) -> Drawing:
        """A map of one value in `spleen.nii.gz` is the spleen, and says nothing of the liver."""
        drawing = self.drawing
        if not self.file_name or drawing.is_named or not _is_binary(drawing):
            return drawing
        only = next(iter(drawing.segments), DrawnSegment(lambda: None, number=1, empty=True))
        by_value = next((e["name"] for e in labels if place_of(e) == only.place), "")
        words = rf"(?i)(?<![^\W_])({re.escape(self.case_name)}|{_NO_ORGAN})(?![^\W_])"
        name = re.sub(words, "", self.file_name)
        names = [label["name"] for label in labels if label["name"] != IGNORE]
        is_organ = any(same_name(name, own) for own in names) or _other_organs(name, by_value)
        if any(same_name(self.file_name, own) for own in names):
            name = self.file_name
        # A longer name counts only against the value, since `liver_001` may be a case's.
        elif not is_organ or only.empty or same_name(name, by_value):
            return drawing
        return Drawing([replace(only, name=name.strip(" _-."), place=None)], per_label=True)


def _texts(name: str, matches: Matches) -> Sequence[str]:
    """What the user typed for a label."""
    return next((texts for typed, texts in matches.items() if same_name(typed, name)), ())


def _values(label: CardLabel) -> Sequence[int]:
    """Empty unless it is a region."""
    return cast(Mapping[str, Sequence[int]], label).get("values", ())


def _plain_labels(labels: Sequence[CardLabel]) -> list[CardLabel]:
    """One for each value. A region may hold values that the model's masks never have."""
    places = {place_of(label): label for label in labels if not _values(label)}
    for channel, value in ((e["channel"], value) for e in labels for value in _values(e)):
        places.setdefault(
            (channel, value), CardLabel(value=value, name=f"label {value}", channel=channel)
        )
    return list(places.values())


def _with_ignore(drawing: Drawing, labels: list[CardLabel]) -> Drawing:
    """The ignore label keeps its value under a name that is no organ's, and as the last channel."""
    if not (ignore := next((label for label in labels if label["name"] == IGNORE), None)):
        return drawing

    def meant(segment: DrawnSegment) -> DrawnSegment:
        if drawing.background == len(labels) and segment.place:  # it only looks like a background
            return replace(segment, number=segment.place[0] or None)
        if segment.place == place_of(ignore) and _NOT_ANNOTATED.fullmatch(segment.name or ""):
            return replace(segment, is_coded_as=lambda name: name == IGNORE)
        return segment

    return replace(drawing, segments=list(map(meant, drawing.segments)))


def _identify(
    drawing: Drawing, labels: list[CardLabel]
) -> dict[DrawnSegment, CardLabel | None] | None:
    """A one-hot map may or may not have a channel for what was not annotated."""
    found = identify(drawing, labels)
    return identify(drawing, [e for e in labels if e["name"] != IGNORE]) if found is None else found


def _is(found: CardLabel | None, label: CardLabel) -> bool:
    return found is not None and place_of(found) == place_of(label)


def _typed(drawing: Drawing, texts: Sequence[str]) -> list[DrawnSegment]:
    """The segments whose number or name a user typed."""
    return [
        segment
        for segment in drawing.segments
        if any(text == str(segment.number or "") or is_called(segment, text) for text in texts)
    ]


def _is_binary(drawing: Drawing) -> bool:
    return drawing.voxels is not None and len(drawing.voxels) == 1 and len(drawing.segments) < 2


def _other_organs(first: str, second: str) -> bool:
    """Whether both are names of anatomy, and share no word."""
    if not re.search(r"[^\W\d_]{3}", first) or set(name_key(first)) & set(name_key(second)):
        return False
    with contextlib.suppress(ImportError, MonaiTritonError):  # it needs the extra
        from monai_triton.formats.dicom.writing.anatomy import anatomy_of

        organs = anatomy_of(first), anatomy_of(second)
        return all(organs) and organs[0] != organs[1]
    return False


def _scan_for(file: File, case: StoredCase) -> Scan:
    """The scan itself is read only where its slices or its patient are needed."""
    with reading(file):
        kind = file.kind()
        if not case.record.report and kind in VOLUME_FORMATS:
            # With no mask to compare it with, all that counts is which labels it holds.
            own = read_volume(file, str(kind), LIMITS)
            return Scan(np.broadcast_to(np.int8(0), own.shape), own.affine)
    if not (kind == "dicom" and case.record.series_uid):
        return case.grid
    from monai_triton.formats.drawn.dicom import series_of_seg  # it needs the extra

    with reading(file):
        series = series_of_seg(file)
    if series is None or case.resampled:
        return case.scan
    if case.record.series_uid not in series:
        with contextlib.suppress(ScanError):  # a SEG is still held to the scan's very voxels
            return case.scan
    return case.grid


def _as_told(error: ScanError) -> ScanError:
    """With a code that is a status, and the way out."""
    if error.code in _CURES:
        return ScanError(f"{error}; {_CURES[error.code]}", error.code)
    return ScanError(str(error), "unreadable")
