"""DICOM files: what each is, and a series of them as a scan in its modality's units."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton._extras import needs_extra
from monai_triton.contract import Limits, check_affine, warning
from monai_triton.errors import ScanError
from monai_triton.formats.dicom_stack import Slice, Stack
from monai_triton.formats.files import File, reading
from monai_triton.scan import Scan

with needs_extra("dicom", "Reading DICOM"):
    import pydicom
    from pydicom.pixels import apply_modality_lut

# Its remarks on sloppy headers quote their values, which may name a patient.
warnings.filterwarnings("ignore", module=r"pydicom|highdicom")
logging.getLogger("pydicom").propagate = False

_DERIVED = ("SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "SR", "PR", "KO", "REG", "DOC")
_VOLUME_CLASSES = tuple(
    f"1.2.840.10008.5.1.4.1.1.{n}" for n in ("2", "2.1", "2.2", "4", "4.1", "128")
)
_SUMMARY_TAGS = [
    *("SpecificCharacterSet", "ImageType", "SOPClassUID", "SOPInstanceUID", "Modality"),
    *(
        "SeriesDescription",
        "SliceThickness",
        "StudyInstanceUID",
        "SeriesInstanceUID",
        "SeriesNumber",
    ),
    *(
        "ImagePositionPatient",
        "SamplesPerPixel",
        "NumberOfFrames",
        "Rows",
        "SharedFunctionalGroupsSequence",
    ),
]
_AIR_HU = -1000
_MAX_STRAYS = 2


@dataclass(frozen=True, slots=True)
class Summary:
    """What it takes to sort a file into its series, and to choose between series."""

    study_uid: str
    series_uid: str
    instance_uid: str
    number: str
    description: str
    modality: str
    thickness_mm: float | None
    frames: int
    not_a_slice: str | None  # why it is passed over


def _read(file: File, **options: Any) -> Any:
    with file.unpacked() as stream:
        # Seeking backwards in a zip's member starts it again from the top.
        dataset = pydicom.dcmread(
            io.BytesIO(stream.read(2**32)) if file.member and not options else stream,
            force=True,
            **options,
        )
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        uid = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def summarise(file: File) -> Summary:
    with reading(file):
        header = _read(file, stop_before_pixels=True, specific_tags=_SUMMARY_TAGS)
        kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if not kind or (kind in _VOLUME_CLASSES and not header.get("Rows")):
            raise ScanError("the file is truncated: its header ends early", "unreadable")
        thickness = _find(header, None, "PixelMeasuresSequence", "SliceThickness")
        return Summary(
            study_uid=str(header.get("StudyInstanceUID") or ""),
            series_uid=str(header.get("SeriesInstanceUID") or ""),
            instance_uid=str(header.get("SOPInstanceUID") or ""),
            number=str(header.get("SeriesNumber") or ""),
            description=str(header.get("SeriesDescription") or ""),
            modality=str(header.get("Modality") or ""),
            thickness_mm=float(thickness) if thickness else None,
            frames=int(header.get("NumberOfFrames") or 1),
            not_a_slice=_not_a_slice(header, kind),
        )


def _not_a_slice(header: Any, kind: str) -> str | None:
    image_type = str(header.get("ImageType", "")).upper()
    if header.get("Modality") in _DERIVED or not header.get("Rows"):
        return "not an image"
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        return "a localizer (scout view)"
    if header.get("SamplesPerPixel", 1) != 1:
        return "a colour picture"
    placed = header.get("ImagePositionPatient") or "SharedFunctionalGroupsSequence" in header
    enhanced = kind in _VOLUME_CLASSES and int(header.get("NumberOfFrames") or 1) > 1
    return None if placed or enhanced else "an image with no position in space"


def _find(header: Any, frame: int | None, macro: str, keyword: str) -> Any:
    """An attribute from the frame's functional groups, else the shared ones, else the top level."""
    own = (
        []
        if frame is None
        else (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    )
    for groups in (*own, *(header.get("SharedFunctionalGroupsSequence") or [])):
        for item in groups.get(macro) or []:
            if item.get(keyword) is not None:
                return item.get(keyword)
    return header.get(keyword)


def _slices(file: File, header: Any) -> Iterator[Slice]:
    count = int(header.get("NumberOfFrames") or 1)
    enhanced = "PerFrameFunctionalGroupsSequence" in header
    if count > 1 and len(header.get("PerFrameFunctionalGroupsSequence") or []) != count:
        raise ScanError(f"it has {count} frames, but not a position for each")

    def numbers(frame: int | None, macro: str, keyword: str, length: int) -> NDArray[np.float64]:
        values = np.array(_find(header, frame, macro, keyword) or [], dtype=np.float64).ravel()
        if len(values) != length or not np.isfinite(values).all():
            raise ScanError(f"its {keyword} is missing or malformed")
        return values

    for frame in range(count) if enhanced else [None]:
        between_rows, between_columns = numbers(frame, "PixelMeasuresSequence", "PixelSpacing", 2)
        if min(between_rows, between_columns) <= 0:
            raise ScanError("its PixelSpacing is not positive")
        slope, intercept = (
            _find(header, frame, "PixelValueTransformationSequence", f"Rescale{name}")
            for name in ("Slope", "Intercept")
        )
        number = header.get("InstanceNumber") if count == 1 else frame
        yield Slice(
            file,
            header,
            frame,
            position=numbers(frame, "PlanePositionSequence", "ImagePositionPatient", 3),
            orientation=numbers(
                frame, "PlaneOrientationSequence", "ImageOrientationPatient", 6
            ).reshape(2, 3),
            spacing_mm=(between_columns, between_rows),
            size=(int(header.Columns), int(header.Rows)),
            slope=float(slope or 1),
            intercept=float(intercept or 0),
            number=None if number in (None, "") else int(number),
        )


def read_series(files: Sequence[File], name: str, limits: Limits) -> Scan:
    with reading(name):
        limits.check_bytes(sum(file.size for file in files))
        slices: list[Slice] = []
        for file in files:
            with reading(file):
                slices += _slices(file, _read(file))
        slices, notes = _one_stack(slices)
        stack = Stack(slices)
        limits.check_shape(stack.shape)
        check_affine(stack.affine)
        voxels = stack.to_grid(_pixels(stack.slices))
    return Scan(
        voxels,
        stack.affine,
        name,
        files=tuple({file.path: None for file in files if file.content is None}),
        warnings=(*notes, *stack.warnings()),
        modality=slices[0].header.get("Modality") or None,
        stack=stack,
    )


def _one_stack(slices: list[Slice]) -> tuple[list[Slice], list[dict[str, str]]]:
    """Without copies of a file, and without the reference picture that reformats often carry."""
    unique: dict[object, Slice] = {}
    for found in slices:
        content = hash(found.header.get("PixelData"))
        unique.setdefault(
            (found.header.get("SOPInstanceUID"), found.frame, *found.position, content), found
        )
    groups: list[list[Slice]] = []
    for found in unique.values():
        group = next((g for g in groups if g[0].parallel_to(found)), None)
        groups.append([found]) if group is None else group.append(found)
    main = max(groups, key=len)
    strays = [found for group in groups if group is not main for found in group]
    if len(strays) > min(_MAX_STRAYS, len(main) - 2) and strays:
        raise ScanError(
            f"its images differ in orientation, size or spacing ({main[0].file.location.name} and "
            f"{strays[0].file.location.name}), so it is not one volume",
            "not_a_volume",
        )
    notes = [f"{found.file.location.name} lies in another plane" for found in strays]
    if copies := len(slices) - len(unique):
        notes.append(f"{copies} image(s) are duplicates of others")
    return main, [warning("images_passed_over", f"passed over: {note}") for note in notes]


def _pixels(slices: list[Slice]) -> NDArray[Any]:
    """Slice, row, column: as int16 where that loses nothing, else as float32."""
    pixels = np.empty((len(slices), *slices[0].size[::-1]), np.int16)
    decoded: dict[int, NDArray[Any]] = {}
    for index, found in enumerate(slices):
        with reading(found.file):
            key = id(found.header)
            stored = decoded[key] if key in decoded else _decode(found.header)
            if found.frame is not None:
                decoded[key], stored = stored, stored[found.frame]
            else:
                stored = stored[0]
            values = _rescale(stored, found)
        if values.dtype != pixels.dtype == np.int16:
            pixels = pixels.astype(np.float32)
        pixels[index] = values
    return pixels


def _decode(header: Any) -> NDArray[Any]:
    """Frame, row, column. The header keeps no pixels afterwards."""
    syntax = header.file_meta.TransferSyntaxUID
    keyword = next((k for k in ("PixelData", "FloatPixelData") if header.get(k)), None)
    if keyword is None:
        raise ScanError("the file is truncated: it has no pixels", "unreadable")
    try:
        stored = pydicom.pixels.pixel_array(header)
    except Exception as error:
        if syntax.is_transfer_syntax and not syntax.is_compressed:
            raise ScanError("the file is truncated: it has too few pixels", "unreadable") from error
        raise ScanError(
            f"its pixels are damaged, or no decoder reads its transfer syntax, {syntax.name} ({syntax})",
            "unreadable",
        ) from error
    del header[keyword]
    return stored.reshape(-1, header.Rows, header.Columns)


def _rescale(stored: NDArray[Any], found: Slice) -> NDArray[Any]:
    header, slope, intercept = found.header, found.slope, found.intercept
    if header.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, header).astype(np.float32)
    ends = (slope * float(stored.min()) + intercept, slope * float(stored.max()) + intercept)
    whole = stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
    if whole and min(ends) >= -(2**15) and max(ends) < 2**15:
        # Any overflow on the way wraps back, since the result is known to fit.
        values = stored.astype(np.int16)
        if slope != 1:
            values *= np.array(int(slope)).astype(np.int16)
        values += np.array(int(intercept)).astype(np.int16)
    else:
        values = (stored * slope + intercept).astype(np.float32)
    padding = [header.get(k) for k in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if padding[0] is not None and header.get("Modality") == "CT":
        # Scanners write a signed -2000 as an unsigned 63536, so read it in the pixels' own type.
        marks = np.array([p for p in padding if isinstance(p, int)]).astype(stored.dtype)
        if len(marks) and (marks * slope + intercept).max() > _AIR_HU:  # it would pass for tissue
            values[(stored >= marks.min()) & (stored <= marks.max())] = _AIR_HU
    return values
