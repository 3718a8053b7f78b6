"""A DICOM measurement report (TID 1500) with the volume of each segment of a SEG."""

from collections.abc import Iterator, Mapping

from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_triton.core import VERSION
from monai_triton.core.report import (
    LabelEntry,
    SegmentationReport,
    covered,
    cut_by_crop,
    cut_by_edge,
    has_warning,
    maker_of,
)
from monai_triton.formats.dicom.source import long_string
from monai_triton.formats.dicom.writing.anatomy import UNKNOWN, anatomy_of
from monai_triton.formats.dicom.writing.derivation import (
    PRODUCT,
    Derivation,
    algorithm_of,
    item,
    remarks,
)

_MILLILITRE = Code("mL", "UCUM", "milliliter")
_PROCEDURES = {
    "CT": Code("25045-6", "LN", "CT unspecified body region"),
    "MR": Code("25056-3", "LN", "MRI unspecified body region"),
    "PT": Code("44136-0", "LN", "PET unspecified body region"),
}
_ANY_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_OF_ONE_LABEL = ("touches_edge", "touches_crop")  # the warnings that its own group states


def build(derivation: Derivation, seg: Dataset, labels: Mapping[int, LabelEntry]) -> Dataset:
    """Return the report. `labels` has the measures of the SEG's segments, by their numbers."""
    source = derivation.source
    device = sr.DeviceObserverIdentifyingAttributes(
        uid=uid.generate_uid(entropy_srcs=[PRODUCT]), name=PRODUCT
    )
    content = sr.MeasurementReport(
        observation_context=sr.ObservationContext(
            observer_device_context=sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=_PROCEDURES.get(source.modality, _ANY_PROCEDURE),
        imaging_measurements=[_group(derivation, seg, *pair) for pair in labels.items()],
    )
    images = [derivation.image(plane) for plane in derivation.stack.slices]
    evidence = [
        (seg.SeriesInstanceUID, seg.SOPClassUID, seg.SOPInstanceUID),
        *((source.series_uid, i.ReferencedSOPClassUID, i.ReferencedSOPInstanceUID) for i in images),
    ]
    # The volumes are of the scan's grid, where an edit may miss every slice that the SEG has.
    measures = [(n, e["name"], e["volume_ml"], e["touches_edge"]) for n, e in labels.items()]
    stated = ascii([seg.SOPInstanceUID, measures, remarks(derivation.report)])
    # A lone label's volume leads the description, since some viewers list what they cannot show.
    label, *others = labels.values()
    over = "over " * any(_shortfalls(derivation.report, label))
    volume_ml = None if others else label["volume_ml"]
    headline = "" if volume_ml is None else f"{label['name']} {over}{volume_ml:.1f} ml"
    return sr.ComprehensiveSR(
        evidence=[
            item(**source.attributes, SeriesInstanceUID=s, SOPClassUID=c, SOPInstanceUID=i)
            for s, c, i in evidence
        ],
        content=content,
        series_instance_uid=derivation.uid(f"sr series {stated}"),
        series_number=derivation.series_number(3),
        sop_instance_uid=derivation.uid(f"sr {stated}"),
        instance_number=1,
        manufacturer=PRODUCT,
        software_versions=VERSION,
        series_description=derivation.description(headline),
        specific_character_set="ISO_IR 192",
        is_complete=True,
    )


def _group(
    derivation: Derivation, seg: Dataset, number: int, label: LabelEntry
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    name, volume_ml = long_string(label["name"]), label["volume_ml"]
    made_by, own_name = maker_of(derivation.report, label)
    anatomy = anatomy_of(own_name) or UNKNOWN
    site = sr.FindingSite(anatomy.region or anatomy.type, anatomy.side)
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(derivation.uid(f"segment {number}"), name),
        referenced_segment=sr.ReferencedSegment(
            seg.SOPClassUID,
            seg.SOPInstanceUID,
            number,
            source_series=sr.SourceSeriesForSegmentation(derivation.source.series_uid),
        ),
        finding_category=anatomy.category,
        finding_type=anatomy.type,
        finding_sites=[site] if anatomy.region or anatomy.side else None,
        algorithm_id=sr.AlgorithmIdentification(*algorithm_of(made_by)),
        measurements=(
            None
            if volume_ml is None
            else [sr.Measurement(codes.SCT.Volume, volume_ml, _MILLILITRE)]
        ),
    )
    comments = [*_shortfalls(derivation.report, label), remarks(made_by, _OF_ONE_LABEL)]
    for comment in filter(None, comments):
        group[0].ContentSequence.append(sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
    return group


def _shortfalls(report: SegmentationReport, label: LabelEntry) -> Iterator[str]:
    """Yield each reason why the label's volume is too low, or is not known."""
    name, (made_by, own_name) = long_string(label["name"]), maker_of(report, label)
    if has_warning(made_by, "organ_not_found"):
        yield f"{name} was not measured, since the organ that the model looks in was not found"
    if label["touches_edge"]:
        cut = cut_by_crop if cut_by_crop(own_name) in made_by["warnings"] else cut_by_edge
        yield cut(name)["message"]
    if covered(label["name"]) in report["warnings"]:
        yield covered(name)["message"]
