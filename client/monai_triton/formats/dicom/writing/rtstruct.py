"""DICOM RT Structure Sets: a closed contour for each island on each original slice."""

import datetime
from collections.abc import Iterator

import contourpy
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid

from monai_triton.core import VERSION
from monai_triton.formats.dicom.writing.anatomy import anatomy_of
from monai_triton.formats.dicom.writing.derivation import (
    PRODUCT,
    Derivation,
    WrittenSegment,
    algorithm_of,
    item,
)

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def build(derivation: Derivation) -> Dataset:
    """Return the structure set, with a region of interest for each segment."""
    source, now = derivation.source.attributes, datetime.datetime.now()
    numbered = list(enumerate(derivation.segments, 1))
    structures = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=derivation.uid("rtstruct"),
        SeriesInstanceUID=derivation.uid("rtstruct series"),
        **source,
        Modality="RTSTRUCT",
        SeriesNumber=derivation.series_number(2),
        InstanceNumber=1,
        SeriesDescription=derivation.description(),
        OperatorsName=None,
        Manufacturer=PRODUCT,
        SoftwareVersions=VERSION,
        StructureSetLabel="SEGMENTATION",
        StructureSetDate=now.strftime("%Y%m%d"),
        StructureSetTime=now.strftime("%H%M%S"),
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_frame_of_reference(derivation)],
        StructureSetROISequence=[
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=source["FrameOfReferenceUID"],
                ROIName=segment.name,
                ROIGenerationAlgorithm=derivation.algorithm_type,
                ROIGenerationDescription=algorithm_of(segment.made_by)[0],
            )
            for number, segment in numbered
        ],
        ROIContourSequence=[_contours(number, segment, derivation) for number, segment in numbered],
        RTROIObservationsSequence=[_observation(number, segment) for number, segment in numbered],
    )
    structures.file_meta = FileMetaDataset()
    # With explicit VR a contour could hold only 64 KB.
    structures.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return structures


def _observation(number: int, segment: WrittenSegment) -> Dataset:
    observation = item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType="ORGAN",
        ROIInterpreter=None,
    )
    if anatomy := anatomy_of(segment.own_name):
        observation.update(anatomy.as_attributes("RTROIIdentificationCodeSequence"))
    return observation


def _frame_of_reference(derivation: Derivation) -> Dataset:
    source = derivation.source
    images = [derivation.image(plane) for plane in derivation.stack.slices]
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.attributes["StudyInstanceUID"],
        RTReferencedSeriesSequence=[
            item(SeriesInstanceUID=source.series_uid, ContourImageSequence=images)
        ],
    )
    return item(
        FrameOfReferenceUID=source.attributes["FrameOfReferenceUID"],
        RTReferencedStudySequence=[study],
    )


def _contours(number: int, segment: WrittenSegment, derivation: Derivation) -> Dataset:
    contours, stack = [], derivation.stack
    # At the stated positions, since a planning system finds a contour's slice by its height.
    for index in derivation.slices_of(segment):
        plane = stack.slices[index]
        for polygon in _polygons(derivation.pixels(segment, index)):
            points_mm = plane.position + (polygon * plane.spacing_mm) @ stack.axes[:2]
            contours.append(
                item(
                    ContourImageSequence=[derivation.image(plane)],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points_mm),
                    ContourData=[f"{mm:.4f}" for mm in points_mm.ravel()],  # DS holds 16 bytes
                )
            )
    optional = {"ContourSequence": contours} if contours else {}
    return item(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour), **optional)


def _polygons(inside: NDArray[np.bool_]) -> Iterator[NDArray[np.float64]]:
    """Yield each island's outline as columns and rows, half-way between pixel centres."""
    columns, rows = (np.flatnonzero(inside.any(axis)) for axis in (0, 1))
    box = np.pad(inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    corner = (columns[0] - 1, rows[0] - 1)
    tracer = contourpy.contour_generator(z=box, fill_type="OuterOffset")
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outer, *holes = (_corners(ring[:-1] + corner) for ring in np.split(points, offsets[1:-1]))
        for hole in holes:
            outer = _with_keyhole(outer, hole)
        yield outer


def _corners(ring: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a ring without the points at which it runs straight on."""
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return np.asarray(ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]])


def _with_keyhole(outer: NDArray[np.float64], hole: NDArray[np.float64]) -> NDArray[np.float64]:
    """Join a hole to its outline by a slit, since readers disagree about nested contours."""
    distances = np.linalg.norm(outer[:, None] - hole, axis=-1)
    leave, enter = np.unravel_index(distances.argmin(), distances.shape)
    return np.concatenate([outer[: leave + 1], hole[enter:], hole[: enter + 1], outer[leave:]])
