"""DICOM Segmentation objects, through highdicom."""

import numpy as np
from numpy.typing import ArrayLike

from monai_triton.core import VERSION
from monai_triton.extras import needs_extra

with needs_extra("dicom", "Writing DICOM-SEG"):
    import highdicom
    from pydicom import Dataset
    from pydicom.sr.codedict import codes
    from pydicom.uid import CTImageStorage
    from pydicom.valuerep import format_number_as_ds

    from monai_triton.formats.dicom.source import long_string
    from monai_triton.formats.dicom.writing.anatomy import UNKNOWN, anatomy_of
    from monai_triton.formats.dicom.writing.derivation import (
        PRODUCT,
        Derivation,
        WrittenSegment,
        item,
    )
    from monai_triton.formats.dicom.writing.frames import add_further_segments


def build(derivation: Derivation) -> Dataset:
    """Return the SEG. highdicom gets stand-ins for the slices, whose references are set after."""
    slices = derivation.stack.slices
    seg = _segmentation(derivation, _stand_ins(derivation))
    frames = seg.PerFrameFunctionalGroupsSequence
    references = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    indices = [int(image.ReferencedSOPInstanceUID.rpartition(".")[2]) for image in references]
    for image, index in zip(references, indices, strict=True):
        image.update(derivation.image(slices[index]))
    images = (derivation.image(plane, with_frame=False) for plane in slices)
    instances = list({image.ReferencedSOPInstanceUID: image for image in images}.values())
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
    seg.SourceImageSequence = instances
    if remarks := derivation.remarks():
        seg.ImageComments = remarks
    if further := list(enumerate(derivation.segments, 1))[1:]:
        seg.SegmentSequence.extend([_describe(n, segment, derivation) for n, segment in further])
        add_further_segments(seg, derivation, indices)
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


def _segmentation(derivation: Derivation, sources: list[Dataset]) -> Dataset:
    """Return a SEG that has only the first segment."""
    first = derivation.segments[0]
    return highdicom.seg.Segmentation(
        source_images=sources,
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


def _describe(
    number: int, segment: WrittenSegment, derivation: Derivation
) -> highdicom.seg.SegmentDescription:
    anatomy = anatomy_of(segment.name) or UNKNOWN
    description = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.name,
        segmented_property_category=anatomy.category,
        segmented_property_type=anatomy.type,
        algorithm_type=derivation.algorithm_type,
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name=long_string(derivation.report["model"]),
            family=codes.DCM.ArtificialIntelligence,
            version=str(derivation.report["weights"]["sha256"] or "unknown"),
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )
    description.update(item(SegmentedPropertyTypeCodeSequence=[anatomy.type_item()]))
    if region := anatomy.region_item():
        description.update(item(AnatomicRegionSequence=[region]))
    return description
