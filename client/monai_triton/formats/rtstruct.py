"""DICOM RT Structure Sets: a closed contour for each island on each original slice."""

import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton._extras import needs_extra
from monai_triton.formats.dicom_stack import Slice

with needs_extra("dicom", "Writing RTSTRUCT"):
    import contourpy
    from pydicom import Dataset, FileMetaDataset, uid

    from monai_triton.formats.dicom_out import (
        PATIENT_AND_STUDY,
        PRODUCT,
        VERSION,
        Derivation,
        Segment,
    )

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def _item(**attributes: Any) -> Any:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def build(derivation: Derivation) -> Any:
    source, now = derivation.sources[0], datetime.datetime.now()
    numbered = list(enumerate(derivation.segments, 1))
    structures = _item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=derivation.uid("rtstruct"),
        SeriesInstanceUID=derivation.uid("rtstruct series"),
        **{
            k: source[k].value
            for k in (*PATIENT_AND_STUDY, "StudyInstanceUID", "FrameOfReferenceUID")
        },
        Modality="RTSTRUCT",
        SeriesNumber=9002,
        InstanceNumber=1,
        SeriesDescription=derivation.description,
        OperatorsName=None,
        Manufacturer=PRODUCT,
        SoftwareVersions=VERSION,
        StructureSetLabel="SEGMENTATION",
        StructureSetDate=now.strftime("%Y%m%d"),
        StructureSetTime=now.strftime("%H%M%S"),
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_frame_of_reference(derivation)],
        StructureSetROISequence=[
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=source.FrameOfReferenceUID,
                ROIName=segment.name,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for number, segment in numbered
        ],
        ROIContourSequence=[_contours(number, segment, derivation) for number, segment in numbered],
        RTROIObservationsSequence=[
            _item(
                ObservationNumber=n,
                ReferencedROINumber=n,
                RTROIInterpretedType="ORGAN",
                ROIInterpreter=None,
            )
            for n, _ in numbered
        ],
    )
    structures.PatientName = str(source.PatientName or "")  # as text, not in the source's encoding
    structures.ReferringPhysicianName = str(source.ReferringPhysicianName or "")
    structures.file_meta = FileMetaDataset()
    # With explicit VR a contour could hold only 64 KB.
    structures.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return structures


def _image(found: Slice, source: Any) -> Any:
    frame = {} if found.frame is None else {"ReferencedFrameNumber": found.frame + 1}
    return _item(
        ReferencedSOPClassUID=source.SOPClassUID,
        ReferencedSOPInstanceUID=source.SOPInstanceUID,
        **frame,
    )


def _frame_of_reference(derivation: Derivation) -> Any:
    source = derivation.sources[0]
    images = [
        _image(*pair) for pair in zip(derivation.stack.slices, derivation.sources, strict=True)
    ]
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=images)
        ],
    )
    return _item(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])


def _contours(number: int, segment: Segment, derivation: Derivation) -> Any:
    contours = []
    planes = zip(
        derivation.pixels(segment), derivation.stack.slices, derivation.sources, strict=True
    )
    for inside, found, source in planes:
        for polygon in _polygons(inside):
            points_mm = found.position + (polygon * found.spacing_mm) @ found.orientation
            contours.append(
                _item(
                    ContourImageSequence=[_image(found, source)],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points_mm),
                    ContourData=[f"{mm:.4f}" for mm in points_mm.ravel()],  # DS holds 16 bytes
                )
            )
    optional = {"ContourSequence": contours} if contours else {}
    return _item(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour), **optional)


def _polygons(inside: NDArray[np.bool_]) -> Iterator[NDArray[np.float64]]:
    """Column and row of each island's outline, half-way between pixel centres."""
    if not inside.any():
        return
    tracer = contourpy.contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset")
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outer, *holes = (_corners(ring[:-1] - 1) for ring in np.split(points, offsets[1:-1]))
        for hole in holes:
            outer = _with_keyhole(outer, hole)
        yield outer


def _corners(ring: NDArray[np.float64]) -> NDArray[np.float64]:
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return np.asarray(ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])


def _with_keyhole(outer: NDArray[np.float64], hole: NDArray[np.float64]) -> NDArray[np.float64]:
    """Join a hole by a channel of no width. Readers disagree on what a contour inside another means."""
    distances = np.linalg.norm(outer[:, None] - hole, axis=-1)
    leave, enter = np.unravel_index(distances.argmin(), distances.shape)
    return np.concatenate([outer[: leave + 1], hole[enter:], hole[: enter + 1], outer[leave:]])
