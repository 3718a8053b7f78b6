"""What DICOM headers say: whose a file is, its slices, and whether they are meant as a volume."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import (
    Dataset,
    hint,
    iso_date,
    numbers,
    read_dataset,
    sequence,
    text,
)
from monai_triton.formats.dicom.patients import Patient, PatientIdentifiers, Visit
from monai_triton.formats.dicom.slices import FileSummary, NotASlice, Slice, SliceTag
from monai_triton.formats.files import File, reading

_MAX_FRAMES = 20_000
_PATIENT = ("PatientID", "PatientName", "PatientSex", "PatientBirthDate", "PatientAge", "StudyDate")
NOT_IMAGES = ("SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "SR", "PR", "KO", "REG", "DOC")
_VOLUME_CLASSES = tuple(
    f"1.2.840.10008.5.1.4.1.1.{n}" for n in ("2", "2.1", "2.2", "4", "4.1", "4.4", "128", "130")
)
# Each tag's attributes, those of multi-frame files first.
_NUMBERS = {
    SliceTag.ECHO: ("EchoNumbers",),
    SliceTag.ECHO_TIME: ("EffectiveEchoTime", "EchoTime"),
    SliceTag.B_VALUE: ("DiffusionBValue",),
    SliceTag.TIME_POINT: ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    SliceTag.ACQUISITION: ("FrameAcquisitionNumber", "AcquisitionNumber"),
    SliceTag.THICKNESS: ("SliceThickness",),
    SliceTag.TRIGGER: ("NominalCardiacTriggerDelayTime", "TriggerTime"),
}
_TEXTS = {
    SliceTag.KIND: ("FrameType", "ImageType"),
    SliceTag.KERNEL: ("ConvolutionKernel",),
    SliceTag.STACK: ("StackID",),
    SliceTag.FRAME_OF_REFERENCE: ("FrameOfReferenceUID",),
    SliceTag.TIME: ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionTime"),
}
# The functional group in which a multi-frame file keeps each attribute.
_GROUPS = {
    "ImagePositionPatient": ("PlanePositionSequence",),
    "ImageOrientationPatient": ("PlaneOrientationSequence",),
    **dict.fromkeys(("PixelSpacing", "SliceThickness"), ("PixelMeasuresSequence",)),
    **dict.fromkeys(("RescaleSlope", "RescaleIntercept"), ("PixelValueTransformationSequence",)),
    **dict.fromkeys(
        ("StackID", "TemporalPositionIndex", "FrameAcquisitionNumber", "FrameAcquisitionDateTime"),
        ("FrameContentSequence",),
    ),
    **dict.fromkeys(
        ("FrameType", "ComplexImageComponent"),
        ("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "PETFrameTypeSequence"),
    ),
    "EffectiveEchoTime": ("MREchoSequence",),
    "DiffusionBValue": ("MRDiffusionSequence",),
    "ConvolutionKernel": ("CTReconstructionSequence",),
    "NominalCardiacTriggerDelayTime": ("CardiacSynchronizationSequence",),
}
_RENDERED = re.compile(r"(?<![A-Z])(MIP|MINIP|MNIP|MAX_IP|MIN_IP|VRT)(?![A-Z])")  # in ImageType
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"  # also the start of its multi-frame classes
_MOST_POSITIONS = 4  # the most that a monitoring series has, or a survey in each of its planes
_LEAST_REPEATS = 3
_TURNED_COSINE = 0.985  # 10 degrees; a volume's damaged headers stray by less

_Planes = dict[tuple[float, ...], Counter[tuple[float | None, ...]]]  # the images at each position


def summarise(file: File) -> FileSummary:
    """Read a file's header, without its pixels."""
    with reading(file):
        return summarise_header(file, read_dataset(file))


def summarise_header(file: File, header: Dataset) -> FileSummary:
    """Summarise a header that is already parsed, as a PACS sends it."""
    kind = _sop_uid(header, "SOPClassUID")
    if (not kind or kind in _VOLUME_CLASSES) and not header.get("Rows"):
        raise ScanError("the file is truncated: its header ends early", "unreadable")
    not_a_slice, problem = _not_a_slice(header, kind), None
    slices: list[Slice] = []
    try:
        with reading(file):
            slices = [] if not_a_slice else slices_of(file, header)
    except ScanError as error:
        problem = error
    id, name, sex, born, age, date = (text(header, keyword) for keyword in _PATIENT)
    other_names, other_ids = text(header, "OtherPatientNames"), text(header, "OtherPatientIDs")
    return FileSummary(
        patient=Patient.of(id, name, sex, born, age, date),
        identifiers=PatientIdentifiers(f"{name}\\{other_names}", f"{id}\\{other_ids}", born),
        visit=visit_of(header),
        study_uid=text(header, "StudyInstanceUID"),
        series_uid=text(header, "SeriesInstanceUID"),
        number=text(header, "SeriesNumber"),
        description=text(header, "SeriesDescription"),
        modality=text(header, "Modality"),
        slices=tuple(slices),
        not_a_slice=not_a_slice,
        problem=problem,
    )


def visit_of(header: Dataset) -> Visit:
    """Return what an image's header, or a PACS's answer to a search, says of the study."""
    id, name, born = (text(header, key) for key in ("PatientID", "PatientName", "PatientBirthDate"))
    others = (text(header, key) for key in ("StudyTime", "AccessionNumber", "StudyDescription"))
    return Visit(id, name, born, iso_date(header, "StudyDate"), *others)


def _sop_uid(header: Dataset, keyword: str) -> str:
    meta = getattr(header, "file_meta", header)  # a PACS's metadata has none
    return text(header, keyword) or text(meta, f"MediaStorage{keyword}")


def _not_a_slice(header: Dataset, kind: str) -> str | None:
    image_type = text(header, "ImageType").upper()
    if text(header, "Modality") in NOT_IMAGES or not header.get("Rows"):
        return "not an image"
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        return NotASlice.LOCALIZER
    if header.get("SamplesPerPixel", 1) != 1:
        return NotASlice.COLOUR
    placed = text(header, "ImagePositionPatient").strip("\\ ") or any(
        f"{scope}FunctionalGroupsSequence" in header for scope in ("Shared", "PerFrame")
    )
    enhanced = kind in _VOLUME_CLASSES and (hint(header, "NumberOfFrames") or 1) > 1
    return None if placed or enhanced else NotASlice.UNPLACED


def slices_of(file: File, header: Dataset) -> list[Slice]:
    """Return a slice for each of the file's frames."""
    count = int(hint(header, "NumberOfFrames") or 1)
    if count > _MAX_FRAMES:
        raise ScanError(f"it has {count:,} frames, over the limit of {_MAX_FRAMES:,}", "too_large")
    frames = sequence(header, "PerFrameFunctionalGroupsSequence")
    shared = sequence(header, "SharedFunctionalGroupsSequence")[:1]
    if count > 1 and len(frames) != count:
        raise ScanError(f"it has {count} frames, but not a position for each")
    if not frames:
        return [_Frame(header, shared).as_slice(file, None, count)]
    return [_Frame(header, [frames[i], *shared]).as_slice(file, i, count) for i in range(count)]


@dataclass(frozen=True)
class _Frame:
    header: Dataset
    groups: list[Dataset]  # its own functional groups, then the shared ones

    def _holder(self, keyword: str) -> Dataset:
        """Return the functional group that states the attribute, or else the header."""
        for groups in self.groups:
            for name in _GROUPS.get(keyword, ()):
                for item in sequence(groups, name, small=True)[:1]:
                    if text(item, keyword):
                        return item
        return self.header

    def _required(self, keyword: str, count: int) -> tuple[float, ...]:
        if not (values := numbers(self._holder(keyword), keyword, count)):
            raise ScanError(f"its {keyword} is missing")
        return values

    def _tags(self) -> dict[SliceTag, float | str]:
        tags: dict[SliceTag, float | str] = {}
        for table, read in ((_NUMBERS, hint), (_TEXTS, text)):
            for tag, keywords in table.items():
                values = (read(self._holder(keyword), keyword) for keyword in keywords)
                if (value := next((v for v in values if v not in (None, "")), None)) is not None:
                    tags[tag] = value
        if part := text(self._holder("ComplexImageComponent"), "ComplexImageComponent"):
            tags[SliceTag.KIND] = f"{tags.get(SliceTag.KIND, '')}\\{part}"
        return tags

    def as_slice(self, file: File, frame: int | None, count: int) -> Slice:
        header, tags = self.header, self._tags()
        between_rows, between_columns = self._required("PixelSpacing", 2)
        if min(between_rows, between_columns) <= 0:
            raise ScanError("its PixelSpacing is not positive")
        slope, intercept = (
            numbers(self._holder(keyword), keyword, 1)
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        number, thickness = hint(header, "InstanceNumber"), float(tags.get(SliceTag.THICKNESS, 0))
        for tag in tags.keys() & {SliceTag.THICKNESS, SliceTag.ECHO_TIME}:  # drop rounding noise
            tags[tag] = float(f"{tags[tag]:.3g}")
        uid = _sop_uid(header, "SOPInstanceUID")
        if count > 1:
            tags[SliceTag.INSTANCE] = uid if number is None else number
            number = frame
        return Slice(
            file,
            uid,
            _sop_uid(header, "SOPClassUID"),
            frame,
            number=None if number is None else int(number),
            position=self._required("ImagePositionPatient", 3),
            orientation=self._required("ImageOrientationPatient", 6),
            spacing_mm=(between_columns, between_rows),
            size=(int(header.Columns), int(header.Rows)),
            thickness_mm=thickness if thickness > 0 else None,
            slope=slope[0] if slope else None,
            intercept=intercept[0] if intercept else None,
            tags=tags,
        )


def other_than_volume(files: Iterable[File]) -> str | None:
    """Return what a series is meant as, or None as soon as it may be a volume, even a broken one."""
    planes: _Planes = defaultdict(Counter)
    slices: list[Slice] = []
    rendered, captures, unplaced = True, True, 0
    for file in files:
        try:
            with reading(file):
                summary = summarise_header(file, header := read_dataset(file))
                location = hint(header, "SliceLocation")  # anonymisers may erase only positions
                kind, frames = text(header, "SOPClassUID"), hint(header, "NumberOfFrames") or 1
        except ScanError:
            return None
        if summary.problem:
            unplaced += int(frames)
            captures &= f"{kind}.".startswith(f"{_SECONDARY_CAPTURE}.")
        for image in summary.slices:
            slices.append(image)
            rendered &= bool(_RENDERED.search(str(image.tags.get(SliceTag.KIND, "")).upper()))
            plane = planes[tuple(np.round(image.orientation, 2))]
            plane[(*np.round(image.position, 1), location)] += 1
            if len(plane) > _MOST_POSITIONS and not rendered:
                return None
    if unplaced:
        return "pictures" if not slices and (captures or unplaced == 1) else None
    if len(slices) < 2:
        return None
    return "projections, such as a MIP" if rendered else _by_planes(planes, slices)


def _by_planes(planes: _Planes, slices: list[Slice]) -> str | None:
    most = max(map(len, planes.values()))
    if len(planes) > 1:
        turned = any(abs(image.normal @ slices[0].normal) < _TURNED_COSINE for image in slices)
        few = most <= (_MOST_POSITIONS if len(planes) > 2 else 1)
        return f"views in {len(planes)} planes" if turned and few else None
    (positions,) = planes.values()
    if most == 1:
        erased = not any(slices[0].position)  # as by an anonymiser
        return None if erased else f"{len(slices)} images at one position"
    watched = most <= _MOST_POSITIONS and min(positions.values()) >= _LEAST_REPEATS
    return f"{len(slices)} images at {most} positions" if watched else None
