"""What a DICOM file is, whose it is, and the slices that it holds."""

from dataclasses import dataclass

from monai_triton.core.errors import ScanError
from monai_triton.formats.dicom.parsing import Dataset, hint, numbers, read_dataset, sequence, text
from monai_triton.formats.dicom.patients import Patient, PatientIdentifiers
from monai_triton.formats.dicom.slices import Mark, Slice
from monai_triton.formats.files import File, reading

MAX_FRAMES = 20_000
LOCALIZER = "a localizer (scout view)"
COLOUR, UNPLACED = "a colour picture", "an image with no position in space"
_PATIENT = ("PatientID", "PatientName", "PatientSex", "PatientBirthDate", "PatientAge", "StudyDate")
_DERIVED = ("SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "SR", "PR", "KO", "REG", "DOC")
_VOLUME_CLASSES = tuple(
    f"1.2.840.10008.5.1.4.1.1.{n}" for n in ("2", "2.1", "2.2", "4", "4.1", "4.4", "128", "130")
)
# Each mark's attributes, those of multi-frame files first.
_NUMBERS = {
    Mark.ECHO: ("EchoNumbers",),
    Mark.ECHO_TIME: ("EffectiveEchoTime", "EchoTime"),
    Mark.B_VALUE: ("DiffusionBValue",),
    Mark.TIME_POINT: ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    Mark.ACQUISITION: ("FrameAcquisitionNumber", "AcquisitionNumber"),
    Mark.THICKNESS: ("SliceThickness",),
    Mark.TRIGGER: ("NominalCardiacTriggerDelayTime", "TriggerTime"),
}
_TEXTS = {
    Mark.KIND: ("FrameType", "ImageType"),
    Mark.KERNEL: ("ConvolutionKernel",),
    Mark.STACK: ("StackID",),
    Mark.FRAME_OF_REFERENCE: ("FrameOfReferenceUID",),
    Mark.TIME: ("FrameAcquisitionDateTime", "AcquisitionDateTime", "AcquisitionTime"),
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


@dataclass(frozen=True, slots=True)
class Summary:
    """What it takes to sort a file into its series and volume, and to choose between those."""

    patient: Patient
    identifiers: PatientIdentifiers
    study_uid: str
    series_uid: str
    number: str
    description: str
    modality: str
    slices: tuple[Slice, ...]
    not_a_slice: str | None  # why it has no slices
    problem: ScanError | None  # why its slices cannot be placed


def summarise(file: File) -> Summary:
    """Reads the header alone."""
    with reading(file):
        return summarise_header(file, read_dataset(file))


def summarise_header(file: File, header: Dataset) -> Summary:
    """For a header that is already parsed, as a PACS sends it."""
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
    return Summary(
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
    """One for each of the file's frames."""
    count = int(hint(header, "NumberOfFrames") or 1)
    if count > MAX_FRAMES:
        raise ScanError(f"it has {count:,} frames, over the limit of {MAX_FRAMES:,}", "too_large")
    own = sequence(header, "PerFrameFunctionalGroupsSequence")
    shared = sequence(header, "SharedFunctionalGroupsSequence")[:1]
    if count > 1 and len(own) != count:
        raise ScanError(f"it has {count} frames, but not a position for each")
    if not own:
        return [_Frame(header, shared).as_slice(file, None, count)]
    return [_Frame(header, [own[i], *shared]).as_slice(file, i, count) for i in range(count)]


@dataclass(frozen=True)
class _Frame:
    header: Dataset
    groups: list[Dataset]  # its own functional groups, then the shared ones

    def _holder(self, keyword: str) -> Dataset:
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

    def _marks(self) -> dict[Mark, float | str]:
        marks: dict[Mark, float | str] = {}
        for table, read in ((_NUMBERS, hint), (_TEXTS, text)):
            for mark, keywords in table.items():
                values = (read(self._holder(keyword), keyword) for keyword in keywords)
                if (value := next((v for v in values if v not in (None, "")), None)) is not None:
                    marks[mark] = value
        if part := text(self._holder("ComplexImageComponent"), "ComplexImageComponent"):
            marks[Mark.KIND] = f"{marks.get(Mark.KIND, '')}\\{part}"
        return marks

    def as_slice(self, file: File, frame: int | None, count: int) -> Slice:
        header, marks = self.header, self._marks()
        between_rows, between_columns = self._required("PixelSpacing", 2)
        if min(between_rows, between_columns) <= 0:
            raise ScanError("its PixelSpacing is not positive")
        slope, intercept = (
            numbers(self._holder(keyword), keyword, 1)
            for keyword in ("RescaleSlope", "RescaleIntercept")
        )
        number, thickness = hint(header, "InstanceNumber"), float(marks.get(Mark.THICKNESS, 0))
        for mark in marks.keys() & {Mark.THICKNESS, Mark.ECHO_TIME}:  # these carry rounding noise
            marks[mark] = float(f"{marks[mark]:.3g}")
        uid = text(header, "SOPInstanceUID") or text(_meta(header), "MediaStorageSOPInstanceUID")
        if count > 1:
            marks[Mark.INSTANCE] = uid if number is None else number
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
            marks=marks,
        )
