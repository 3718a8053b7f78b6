"""What a DICOM file is, whose it is, and the slices that it holds."""

from dataclasses import dataclass

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import Dataset, hint, numbers, read_dataset, sequence, text
from monai_triton.formats.dicom.patients import Patient, PatientIdentifiers
from monai_triton.formats.dicom.slices import (
    COLOUR,
    LOCALIZER,
    UNPLACED,
    FileSummary,
    Slice,
    SliceTag,
)
from monai_triton.formats.files import File, reading

_MAX_FRAMES = 20_000
_PATIENT = ("PatientID", "PatientName", "PatientSex", "PatientBirthDate", "PatientAge", "StudyDate")
_DERIVED = ("SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "SR", "PR", "KO", "REG", "DOC")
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


def summarise(file: File) -> FileSummary:
    """Read a file's header, without its pixels."""
    with reading(file):
        return summarise_header(file, read_dataset(file))


def summarise_header(file: File, header: Dataset) -> FileSummary:
    """Summarise a header that is already parsed, as a PACS sends it."""
    kind = _sop_class(header)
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
        study_uid=text(header, "StudyInstanceUID"),
        series_uid=text(header, "SeriesInstanceUID"),
        number=text(header, "SeriesNumber"),
        description=text(header, "SeriesDescription"),
        modality=text(header, "Modality"),
        slices=tuple(slices),
        not_a_slice=not_a_slice,
        problem=problem,
    )


def _sop_class(header: Dataset) -> str:
    return text(header, "SOPClassUID") or text(_meta(header), "MediaStorageSOPClassUID")


def _meta(header: Dataset) -> Dataset:
    return getattr(header, "file_meta", header)  # a PACS's metadata has none


def _not_a_slice(header: Dataset, kind: str) -> str | None:
    image_type = text(header, "ImageType").upper()
    if text(header, "Modality") in _DERIVED or not header.get("Rows"):
        return "not an image"
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        return LOCALIZER
    if header.get("SamplesPerPixel", 1) != 1:
        return COLOUR
    placed = text(header, "ImagePositionPatient").strip("\\ ") or any(
        f"{scope}FunctionalGroupsSequence" in header for scope in ("Shared", "PerFrame")
    )
    enhanced = kind in _VOLUME_CLASSES and (hint(header, "NumberOfFrames") or 1) > 1
    return None if placed or enhanced else UNPLACED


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
        uid = text(header, "SOPInstanceUID") or text(_meta(header), "MediaStorageSOPInstanceUID")
        if count > 1:
            tags[SliceTag.INSTANCE] = uid if number is None else number
            number = frame
        return Slice(
            file,
            uid,
            _sop_class(header),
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
