"""Reads a case's reference, and finds each of the model's labels and regions in it."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from monai_triton.cohort.stored import LIMITS, StoredCase
from monai_triton.cohort.structures import IGNORE, Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.report import CardLabel
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import identify, is_called, name_key, place_of, same_name
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.drawn.reading import read_drawing, read_folder
from monai_triton.formats.drawn.regions import DrawnRegion, union, without
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.volumes import codec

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
    """A reference's segments, and the structures that are looked for in them.

    A structure's voxels are None where the reference shows that it is absent. Where that would be
    a guess, the methods raise a `ScanError` with the code `labels_unmatched`.
    """

    path: str
    as_read: Drawing
    structures: Structures
    file_name: str = ""  # without its suffix, if that is not just the case's name
    case_name: str = ""
    preferred: tuple[CardLabel, ...] = ()  # labels that beat others with the same channel and value

    @classmethod
    def read(
        cls,
        path: str,
        case: StoredCase,
        structures: Structures,
        *,
        any_scan: bool = False,
        any_grid: bool = False,
    ) -> "Reference":
        """Read a file or a folder. Raises if it is unreadable, or of another scan or grid.

        With `any_grid`, it serves only to tell which labels it holds.
        """

        def read(file: File) -> Drawing:
            scan = _scan_for(file, case, any_grid)
            with _naming_the_cure():
                return read_drawing(file, scan, LIMITS, any_scan=any_scan)

        names = reference_files(path) or {Path(path): ""}
        if len(names) == 1 and (os.path.isfile(path) or LABEL not in path):
            ((file, name),) = names.items()
            drawing = _named_as_regions(read(File(file)), list(structures.trained_regions))
            # Alone in a folder, a file of one value may be all that is left of one for each label.
            if not (os.path.isdir(path) and _is_nameless_binary(drawing)):
                name = "" if same_name(name, case.name) else name
                return cls(path, drawing, structures, name, case.name)
        return cls(path, read_folder(names, read), structures)

    def region_of(self, name: str) -> DrawnRegion | None:
        """Return the voxels of a label or a region, also where only other regions show them."""
        structures, trained = self.structures, self.structures.trained_regions
        found, is_typed = self.drawn_as(name), bool(structures.typed_for(name))
        if name in structures.regions:
            # A region includes its inner regions, even where their segments were cut out of it.
            inner = [r for r in trained if set(trained[r]) < set(structures.regions[name])]
            known = [r for r in inner if structures.typed_for(r) or not is_typed]
            has_several = len(self.drawing.segments) > 1
            return union([found, *map(self.region_of, known)]) if has_several else found
        value = next((e["value"] for e in structures.labels if e["name"] == name), None)
        around = [region for region in trained if value in trained[region]]
        if found or is_typed or not around:
            return found
        # With a segment for each region, a label is what the inner regions leave of its own.
        rest = union([self.region_of(region) for region in trained if region not in around])
        return without(self.region_of(min(around, key=lambda r: len(trained[r]))), rest)

    def drawn_as(self, name: str) -> DrawnRegion | None:
        """Return the voxels of the segments that stand for a label or a region."""
        structures, typed = self.structures, self.structures.typed_for(name)
        if name not in structures.regions:
            return union([self._label(e) for e in structures.labels if e["name"] == name])
        # A reference that names the model's labels need not number them as the model does.
        named = (self._called(label["name"]) for label in structures.labels)
        if typed and not (name in structures.users_regions and any(named)):
            return self._checked(self._as_typed(name, typed))
        values = structures.regions[name]
        parts = (e for e in self._labels if e["value"] in values and not e["channel"])
        return self._checked(self._called(name) or [s for e in parts for s in self._of_label(e)])

    def ignored(self) -> DrawnRegion | None:
        """Return the voxels that nobody has annotated."""
        return union([self._label(label) for label in self.structures.ignore_labels])

    def _label(self, label: CardLabel) -> DrawnRegion | None:
        if label not in self._labels:  # another label, such as the ignore label, has its value
            return replace(self, preferred=(label,))._label(label)
        name, matches = label["name"], self.structures.matches
        typed = self.structures.typed_for(name)
        if name not in (IGNORE, *self.structures.typed_for(IGNORE)):
            return self._checked(self._as_typed(name, typed) if typed else self._of_label(label))
        if typed:
            return union([segment.region() for segment in self._as_typed(name, typed)])
        taken = self._typed(t for k in matches if not same_name(k, IGNORE) for t in matches[k])
        return union([s.region() for s in self._identified(label) if s not in taken])

    def _checked(self, segments: list[DrawnSegment]) -> DrawnRegion | None:
        with _naming_the_cure(), reading(self.path):
            for segment in segments:
                segment.check()
        return union([segment.region() for segment in segments])

    @cached_property
    def _labels(self) -> list[CardLabel]:
        return list(self.structures.by_place(*self.preferred).values())

    @cached_property
    def drawing(self) -> Drawing:
        """The segments, with what the file's name and the ignore label say of them."""
        return _with_ignore(self._named_after_file(), self._labels)

    def _named_after_file(self) -> Drawing:
        """A map of one value in `spleen.nii.gz` is the spleen, and says nothing of the liver."""
        drawing, labels = self.as_read, self._labels
        if not (self.file_name and _is_nameless_binary(drawing)):
            return drawing
        only = next(iter(drawing.segments), DrawnSegment(lambda: None, number=1, empty=True))
        by_value = next((e["name"] for e in labels if place_of(e) == only.place), "")
        words = rf"(?i)(?<![^\W_])({re.escape(self.case_name)}|{_NO_ORGAN})(?![^\W_])"
        name = re.sub(words, "", self.file_name)
        organs = [label["name"] for label in labels if label["name"] != IGNORE]
        is_organ = any(same_name(name, organ) for organ in organs) or _other_organs(name, by_value)
        if any(same_name(self.file_name, organ) for organ in organs):
            name = self.file_name
        # A longer name counts only against the value, since `liver_001` may be a case's.
        elif not is_organ or only.empty or same_name(name, by_value):
            return drawing
        return Drawing([replace(only, name=name.strip(" _-."), place=None)], per_label=True)

    @cached_property
    def _found(self) -> dict[DrawnSegment, CardLabel | None] | None:
        """Each segment's label. A one-hot map may or may not have a channel for `ignore`."""
        found = identify(self.drawing, self._labels)
        organs = [label for label in self._labels if label["name"] != IGNORE]
        return identify(self.drawing, organs) if found is None else found

    def _called(self, name: str) -> list[DrawnSegment]:
        return [segment for segment in self.drawing.segments if is_called(segment, name)]

    def _typed(self, texts: Iterable[str]) -> list[DrawnSegment]:
        """Return the segments whose number or name is among these texts."""
        segments = self.drawing.segments
        return [s for t in texts for s in segments if t == str(s.number or "") or is_called(s, t)]

    def _identified(self, label: CardLabel) -> list[DrawnSegment]:
        found = (self._found or {}).items()
        return [segment for segment, its in found if its and place_of(its) == place_of(label)]

    def _of_label(self, label: CardLabel) -> list[DrawnSegment]:
        if (found := self._found) is None:
            assert self.drawing.voxels is not None
            count = len(self.drawing.voxels)
            cause = f"its {count} channel(s) are not one for each label of the model"
            raise self._unmatched(label["name"], cause)
        segments, regions = self._identified(label), self.structures.regions
        wholes = [s for s in found if any(is_called(s, name) for name in regions)]
        has_region_files = self.drawing.per_label and len(wholes) >= len(regions) > 0
        # One value that the model lacks shows that the others may mean something else too.
        if not (has_region_files or any(segment.name for segment in segments)):
            others = [s for s, its in found.items() if not its and s not in wholes]
            self._check_absence(label["name"], others)
        return segments

    def _as_typed(self, name: str, typed: Sequence[str]) -> list[DrawnSegment]:
        drawing, segments = self.drawing, self._typed(typed)
        by_number = any(text.isdecimal() for text in typed)
        if segments and drawing.per_label and name != IGNORE:  # some of the files may be missing
            for text in (t for t in typed if not (t.isdecimal() or self._typed([t]))):
                self._check_absence(text, [])
        segments += [s for s in self._called(name) if not (segments and by_number and s.number)]
        layers = 1 if drawing.voxels is None else len(drawing.voxels)
        numbered = layers == 1 and all(segment.number for segment in drawing.segments)
        if segments or name == IGNORE or (by_number and numbered):
            return list(dict.fromkeys(segments))
        # The model's values say nothing here, but for that of what was not annotated.
        found = self._found or dict.fromkeys(drawing.segments)
        taken = self._typed(text for texts in self.structures.matches.values() for text in texts)
        taken += [s for s, its in found.items() if its and (s.name or its["name"] == IGNORE)]
        self._check_absence(name, [segment for segment in found if segment not in taken])
        return []

    def _check_absence(self, name: str, others: list[DrawnSegment]) -> None:
        """Raise if the structure may be one of the `others`, or in a file that is not there."""
        if self.drawing.per_label:
            listed = some([repr(segment.name) for segment in self.drawing.segments], 8)
            cause = f"it has a file for {listed}, and none for {name}"
            cure = (
                "give a file for each label, empty if that is absent, or name the files to score "
                "with --match LABEL=NAME"
            )
            raise self._unmatched(name, cause, cure)
        if strangers := [str(s) for s in others if not (s.empty or is_called(s, "background"))]:
            raise self._unmatched(name, f"it has {some(strangers, 8)}, which the model does not")

    def _unmatched(self, name: str, cause: str, cure: str = "") -> ScanError:
        ways = ["LABEL=VALUE"] * any(segment.number for segment in self.drawing.segments)
        ways += ["LABEL=NAME"] * self.drawing.is_named
        if ways and not cure:
            cure = f"say what {name} is there, with --match {' or '.join(ways)}"
        message = f"its labels cannot be matched: {cause}; {cure or 'save it as one label map'}"
        return ScanError(f"{self.path}: {message}", "labels_unmatched")


def _named_as_regions(drawing: Drawing, regions: Sequence[str]) -> Drawing:
    """Name overlapping channels after the model's regions, in order. They cannot be one-hot."""
    voxels, segments = drawing.voxels, drawing.segments
    if voxels is None or drawing.is_named or not 1 < len(voxels) == len(regions):
        return drawing
    if not all(segment.number for segment in segments) or np.count_nonzero(voxels, 0).max() < 2:
        return drawing
    named = [replace(s, name=name) for s, name in zip(segments, regions, strict=True)]
    return replace(drawing, segments=named)


def _with_ignore(drawing: Drawing, labels: list[CardLabel]) -> Drawing:
    """Mark the ignore label where it has a name that is no organ's, or is the last channel."""
    if not (ignore := next((label for label in labels if label["name"] == IGNORE), None)):
        return drawing

    def marked(segment: DrawnSegment) -> DrawnSegment:
        if drawing.background == len(labels) and segment.place:  # it only looks like a background
            return replace(segment, number=segment.place[0] or None)
        if segment.place == place_of(ignore) and _NOT_ANNOTATED.fullmatch(segment.name or ""):
            return replace(segment, is_coded_as=lambda name: name == IGNORE)
        return segment

    return replace(drawing, segments=list(map(marked, drawing.segments)))


def _is_nameless_binary(drawing: Drawing) -> bool:
    is_one_map = drawing.voxels is not None and len(drawing.voxels) == 1
    return is_one_map and len(drawing.segments) < 2 and not drawing.is_named


def _other_organs(first: str, second: str) -> bool:
    """Whether both are names of anatomy, and share no word."""
    if not re.search(r"[^\W\d_]{3}", first) or set(name_key(first)) & set(name_key(second)):
        return False
    with contextlib.suppress(ImportError, MonaiTritonError):  # it needs the extra
        from monai_triton.formats.dicom.writing.anatomy import anatomy_of

        organs = anatomy_of(first), anatomy_of(second)
        return all(organs) and organs[0] != organs[1]
    return False


def _scan_for(file: File, case: StoredCase, any_grid: bool) -> Scan:
    """Return the grid to read a reference onto: the scan itself only if its DICOM is needed."""
    with reading(file):
        kind = file.kind()
        if any_grid and kind in VOLUME_FORMATS:
            stored = codec(str(kind)).read(file, LIMITS)
            return Scan(np.broadcast_to(np.int8(0), stored.shape), stored.affine)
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


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    """Give an error its way out, and a code that is a status of evaluation.csv."""
    try:
        yield
    except ScanError as error:
        if error.code in _CURES:
            raise ScanError(f"{error}; {_CURES[error.code]}", error.code) from error
        raise ScanError(str(error), "unreadable") from error
