"""DICOM Segmentation objects, through highdicom."""

import re
from typing import Any

import numpy as np

from monai_triton._extras import needs_extra

with needs_extra("dicom", "Writing DICOM-SEG"):
    import highdicom
    from pydicom.sr.codedict import codes

    from monai_triton.formats.dicom_out import PRODUCT, VERSION, Derivation, Segment

_SIDES = ("left", "right")


def build(derivation: Derivation) -> Any:
    sources = list({id(source): source for source in derivation.sources}.values())
    frames = np.stack([derivation.pixels(segment) for segment in derivation.segments], -1)
    slices = derivation.stack.slices
    geometry: dict[str, Any] = {}
    if slices[0].frame is not None:  # in the order of the frames in their file, or files
        whole = len(sources) == 1 and len(slices) == int(sources[0].get("NumberOfFrames") or 1)
        if whole:
            frames = frames[np.argsort([found.frame or 0 for found in slices])]
        else:
            sources = sources[:1]
            geometry["plane_positions"] = [
                highdicom.PlanePositionSequence("PATIENT", found.position.tolist())
                for found in slices
            ]
    return highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=frames,
        segmentation_type="BINARY",
        segment_descriptions=[
            _describe(n, s, derivation) for n, s in enumerate(derivation.segments, 1)
        ],
        series_instance_uid=derivation.uid("seg series"),
        series_number=9001,
        sop_instance_uid=derivation.uid("seg"),
        instance_number=1,
        manufacturer=PRODUCT,
        manufacturer_model_name=PRODUCT,
        software_versions=VERSION,
        device_serial_number="0",
        series_description=derivation.description,
        content_label="SEGMENTATION",
        specific_character_set="ISO_IR 192",
        # Some viewers shift a segmentation that omits its empty frames.
        omit_empty_frames=False,
        **geometry,
    )


def _describe(number: int, segment: Segment, derivation: Derivation) -> Any:
    anatomy = _anatomy(segment.name)
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=segment.name,
        segmented_property_category=codes.SCT.AnatomicalStructure if anatomy else codes.SCT.Tissue,
        segmented_property_type=anatomy or codes.SCT.Tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name=derivation.report["model"][:64],
            family=codes.DCM.ArtificialIntelligence,
            version=str(derivation.report["weights"]["sha256"] or "unknown"),
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )


def _anatomy(name: str) -> Any:
    """The code of this name among DICOM's anatomical segmentation types (CID 7192), if any."""
    words = [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in _SIDES]
    concepts = codes.cid7192.concepts
    return next((code for key, code in concepts.items() if key.lower() == "".join(words)), None)
