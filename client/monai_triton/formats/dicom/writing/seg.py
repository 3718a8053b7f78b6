"""DICOM Segmentation objects, through highdicom."""

from collections.abc import Iterable, Iterator, Sequence

import highdicom
import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage
from pydicom.valuerep import format_number_as_ds

from monai_triton.core import VERSION
from monai_triton.formats.dicom.writing.anatomy import UNKNOWN, anatomy_of
from monai_triton.formats.dicom.writing.derivation import (
    PRODUCT,
    Derivation,
    WrittenSegment,
    algorithm_of,
    item,
    remarks,
)

# With more segments, only the first keeps its empty frames: 117 full ones take 4 MB a slice.
_MOST_FULL_SEGMENTS = 16


def build(derivation: Derivation) -> Dataset:
    """Return the SEG. highdicom gets stand-ins for the slices, whose references are set after."""
    slices, first = derivation.stack.slices, derivation.segments[0]
    seg = highdicom.seg.Segmentation(
        source_images=_stand_ins(derivation),
        pixel_array=derivation.pixels(first)[..., None],
        segmentation_type="BINARY",
        segment_descriptions=[_describe(1, first, derivation)],
        series_instance_uid=derivation.uid("seg series"),
        series_number=derivation.series_number(1),
        sop_instance_uid=derivation.uid("seg"),
        instance_number=1,
        manufacturer=PRODUCT,
        manufacturer_model_name=PRODUCT,
        software_versions=VERSION,
        device_serial_number="0",
        series_description=derivation.description(),
        content_label="SEGMENTATION",
        specific_character_set="ISO_IR 192",
        # Some viewers shift a segmentation that omits its empty frames.
        omit_empty_frames=False,
    )
    frames = seg.PerFrameFunctionalGroupsSequence
    references = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    indices = [int(image.ReferencedSOPInstanceUID.rpartition(".")[2]) for image in references]
    for image, index in zip(references, indices, strict=True):
        image.update(derivation.image(slices[index]))
    images = (derivation.image(plane, with_frame=False) for plane in slices)
    instances = list({image.ReferencedSOPInstanceUID: image for image in images}.values())
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
    seg.SourceImageSequence = instances
    if comment := remarks(derivation.report):
        seg.ImageComments = comment
    if len(derivation.segments) > 1:
        _add_further_segments(seg, derivation, indices)
    return seg


def _decimals(values: ArrayLike) -> list[str]:
    return [format_number_as_ds(round(float(value), 10) + 0.0) for value in np.ravel(values)]


def _stand_ins(derivation: Derivation) -> list[Dataset]:
    stack, source, first = derivation.stack, derivation.source, derivation.stack.slices[0]
    shared = {
        **source.attributes,
        "SOPClassUID": CTImageStorage,
        "SeriesInstanceUID": source.series_uid,
        "Modality": "CT",
        "Columns": first.size[0],
        "Rows": first.size[1],
        "PixelSpacing": _decimals(first.spacing_mm[::-1]),
        "ImageOrientationPatient": _decimals(stack.axes[:2]),
        "SliceThickness": _decimals(stack.step_mm),
        "LossyImageCompression": "01" if source.lossy else "00",
    }
    if stack.regular:
        shared["SpacingBetweenSlices"] = shared["SliceThickness"]
    return [
        item(**shared, SOPInstanceUID=f"2.25.{index}", ImagePositionPatient=_decimals(corner_mm))
        for index, corner_mm in enumerate(stack.corners_mm)
    ]


def _describe(
    number: int, segment: WrittenSegment, derivation: Derivation
) -> highdicom.seg.SegmentDescription:
    anatomy = anatomy_of(segment.own_name) or UNKNOWN
    model, weights = algorithm_of(segment.made_by)
    description = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.name,
        segmented_property_category=anatomy.category,
        segmented_property_type=anatomy.type,
        algorithm_type=derivation.algorithm_type,
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name=model, family=codes.DCM.ArtificialIntelligence, version=weights
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )
    description.update(anatomy.as_attributes("SegmentedPropertyTypeCodeSequence"))
    return description


def _add_further_segments(seg: Dataset, derivation: Derivation, slices: Sequence[int]) -> None:
    """Add the other segments to a SEG that has the first one's frames, which lie on `slices`.

    highdicom would hold a whole volume for each segment.
    """
    segments, first_frames = derivation.segments, list(seg.PerFrameFunctionalGroupsSequence)
    full = len(segments) <= _MOST_FULL_SEGMENTS
    seg.SegmentSequence = [_describe(n, each, derivation) for n, each in enumerate(segments, 1)]
    frames, planes = [], []
    for number, segment in enumerate(segments, 1):
        identification = [item(ReferencedSegmentNumber=number)]
        kept = slices if full or number == 1 else derivation.slices_of(segment)
        for first, index in zip(first_frames, slices, strict=True):
            if index in kept:
                _, *place = first.FrameContentSequence[0].DimensionIndexValues
                frame = item(
                    DerivationImageSequence=first.DerivationImageSequence,
                    FrameContentSequence=[item(DimensionIndexValues=[number, *place])],
                    PlanePositionSequence=first.PlanePositionSequence,
                    SegmentIdentificationSequence=identification,
                )
                frames.append(frame)
                planes.append((segment, index))
    seg.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
    seg.pop("DimensionOrganizationType", None)  # "3D" is for one frame at each position
    seg.PerFrameFunctionalGroupsSequence, seg.NumberOfFrames = frames, len(frames)
    seg.SegmentsOverlap = "YES" if derivation.overlaps else "NO"
    seg.PixelData = b"".join(_packed(derivation.pixels(*plane) for plane in planes))


def _packed(planes: Iterable[NDArray[np.bool_]]) -> Iterator[bytes]:
    """Pack the frames' bits with no padding between frames, to an even number of bytes."""
    left = np.zeros(0, bool)
    for plane in planes:
        bits = np.concatenate([left, plane.ravel()])
        whole, left = np.split(bits, [len(bits) - len(bits) % 16])
        yield np.packbits(whole, bitorder="little").tobytes()
    yield np.packbits(np.pad(left, (0, -len(left) % 16)), bitorder="little").tobytes()
