"""What SEG, RTSTRUCT and SR share: their sources, segments, identifiers and equipment.

Nothing is copied from the source's headers but what `SourceSeries` cleaned and `Stack` verified.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_triton.core.digests import sha256
from monai_triton.core.report import (
    SegmentationReport,
    has_warning,
    maker_of,
    makers_of,
    versions_of,
)
from monai_triton.formats.dicom.patients import PatientIdentifiers
from monai_triton.formats.dicom.slices import Slice
from monai_triton.formats.dicom.source import SourceSeries, long_string, usable_uid
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.labels import label_colour, values_in

PRODUCT = "monai-triton"
_DESCRIPTION_BYTES = 64

# Stand-ins for a SOP class that an anonymiser spoiled: for single frames, and for multi-frame files.
_CLASSES = {
    "CT": (uid.CTImageStorage, uid.EnhancedCTImageStorage),
    "MR": (uid.MRImageStorage, uid.EnhancedMRImageStorage),
    "PT": (uid.PositronEmissionTomographyImageStorage, uid.EnhancedPETImageStorage),
}
_OTHER_CLASSES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
)


def item(**attributes: Any) -> Dataset:
    """Return a dataset with these attributes, which are given by their keywords."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def code_item(code: Code, **modifiers: Code | None) -> Dataset:
    """Return an item of a code sequence."""
    return item(
        CodeValue=code.value,
        CodingSchemeDesignator=code.scheme_designator,
        CodeMeaning=code.meaning,
        **{name: [code_item(value)] for name, value in modifiers.items() if value is not None},
    )


@dataclass(frozen=True)
class WrittenSegment:
    """A label as it is written, and where the mask holds it."""

    name: str
    colour: tuple[int, int, int]
    channel: int
    value: int
    made_by: SegmentationReport  # which in a merged mask is one of its models
    own_name: str  # as that model calls it

    def __repr__(self) -> str:
        """Return the text that goes into UIDs, which must not follow the name of this class."""
        label = f"name={self.name!r}, colour={self.colour}"
        return f"Segment({label}, channel={self.channel}, value={self.value})"


@dataclass(frozen=True)
class NodeRun:
    """Which series the DICOM node segmented, and how often. A study may get several results."""

    count: int = 0  # of the series' results, each of which replaces the last; 0 without a node
    series: str = ""  # the words that give the source's number and volume
    description: str = ""  # the source's, which is the first text to be cut short

    @classmethod
    def of(
        cls, count: int, source: SourceSeries, number: str, volume: int, description: str
    ) -> "NodeRun":
        """Name the source series, but without a description that may identify its patient."""
        number = number if re.fullmatch(r"-?[0-9]{1,12}", number) else f"..{source.series_uid[-6:]}"
        patient = PatientIdentifiers(source.patient["name"], source.patient["id"])
        series = f", series {number}{f' vol {volume}' * bool(volume)}"
        return cls(count, series, "" if patient.may_be_in(description) else description)


def describe(report: SegmentationReport, run: NodeRun, headline: str = "") -> str:
    """Return a SeriesDescription. The headline leads, if it cuts off only the source's description."""
    use = "DEMO, not for real scans" if has_warning(report, "demo_weights") else "Research only"
    use += ", doubtful" * bool(report.get("accepted")) + ", edited" * has_warning(report, "edited")
    if has_warning(report, "organ_not_found"):  # or it would look like a finding of nothing
        found = any(entry["voxels"] for entry in report["labels"])
        use += ", incomplete" if found else ", organ not found"
    use += f", run {run.count}" * (run.count > 1)
    start = long_string(f"{use}: {report['model']}").encode()
    text = start[: _DESCRIPTION_BYTES - len(run.series)].decode(errors="ignore") + run.series
    if headline and (longer := f"{headline}; {text}") == long_string(longer):
        text = longer
    return long_string(f"{text} {run.description}")


def algorithm_of(report: SegmentationReport) -> tuple[str, str]:
    """Return the name of a segment's algorithm, which is its model, and as its version the weights."""
    return long_string(report["model"]), str(report["weights"]["sha256"] or "unknown")


def remarks(report: SegmentationReport, without: Container[str] = ()) -> str:
    """Return the warnings' codes. Their messages may name a file, and so a patient."""
    given = dict.fromkeys(w["code"] for w in report["warnings"] if w["code"] not in without)
    return f"Warnings: {', '.join(given)}" if given else ""


def _equipment(report: SegmentationReport) -> Dataset:
    name, weights = algorithm_of(report)
    model = f"model version {report['model_version']}, weights SHA-256 {weights}"
    return item(
        PurposeOfReferenceCodeSequence=[code_item(codes.DCM.ProcessingEquipment)],
        Manufacturer=PRODUCT,
        ManufacturerModelName=name,
        SoftwareVersions=[long_string(" ".join(each)) for each in versions_of(report).items()],
        ContributionDescription=f"{model}, {report['mode']} mode",
    )


class Derivation:
    """A mask on a series' original slices, ready to be written as a new series."""

    def __init__(
        self, mask: NDArray[Any], scan: DicomScan, report: SegmentationReport, run: NodeRun | None
    ) -> None:
        self.stack, self.source = scan.stack, scan.source
        self.report, self._run = report, run or NodeRun()
        self.algorithm_type = "SEMIAUTOMATIC" if has_warning(report, "edited") else "AUTOMATIC"
        self._labels = [
            np.ascontiguousarray(self.stack.to_slices(channel))
            for channel in (mask if mask.ndim == 4 else mask[None])
        ]
        self._digest = sha256(b"".join(m.tobytes() for m in self._labels))
        entries = list(enumerate(report["labels"]))
        # An empty mask still describes a segment; an absent label among others is left out.
        self.segments = [
            WrittenSegment(
                long_string(entry["name"]),
                label_colour(number),
                entry["channel"],
                entry["value"],
                *maker_of(report, entry),
            )
            for number, entry in [e for e in entries if e[1]["voxels"]] or entries[:1]
        ]

    def pixels(
        self, segment: WrittenSegment, index: int | slice = slice(None)
    ) -> NDArray[np.bool_]:
        """Return the segment's mask as slice, row and column, or on the slice of that `index`."""
        return np.asarray(self._labels[segment.channel][index] == segment.value)

    def slices_of(self, segment: WrittenSegment) -> list[int]:
        """Return the indices of the slices that hold some of the segment."""
        return [n for n, here in enumerate(self._values[segment.channel]) if segment.value in here]

    @cached_property
    def _values(self) -> list[list[set[int]]]:
        return [[values_in(plane) for plane in channel] for channel in self._labels]

    @property
    def overlaps(self) -> bool:
        """Whether some pixel is in two segments."""
        channels = [self._labels[n] for n in {segment.channel for segment in self.segments}]
        return len(channels) > 1 and any(
            np.count_nonzero(planes, axis=0).max() > 1 for planes in zip(*channels, strict=True)
        )

    def description(self, headline: str = "") -> str:
        """Return the SeriesDescription, which is all that a PACS's list shows of the result."""
        return describe(self.report, self._run, headline)

    def series_number(self, last_digit: int) -> int:
        """Return a number above the scanner's own series, and above those of earlier runs."""
        return 9000 + 10 * max(self._run.count - 1, 0) + last_digit

    def equipment(self) -> list[Dataset]:
        """Return the items of ContributingEquipmentSequence: each model, its weights and programs."""
        return [_equipment(report) for report in makers_of(self.report)]

    def uid(self, purpose: str) -> uid.UID:
        """Return a UID that depends only on the result, so storing it twice makes one series."""
        first = self.stack.slices[0]
        entropy = [
            purpose,
            self._digest,
            self.report["model"],
            str(self.report["weights"]),
            str(np.array(first.position)),
            first.uid or self.source.series_uid,
        ]
        if lowest := min(image.frame or 0 for image in self.stack.slices):
            entropy.append(str(lowest))  # another volume of the same file
        if "subset" in self.report:  # the same voxels may be described as other segments
            entropy.append(str(self.segments))
        entropy += [str(part["report"]["weights"]) for part in self.report.get("merged", [])]
        if self._run.count:  # a series may come again under a corrected patient or study
            whose = [self.source.attributes[key] for key in ("PatientID", "StudyInstanceUID")]
            entropy.append(ascii([self._run.count, *whose]))
        return uid.generate_uid(entropy_srcs=entropy)

    def image(self, image: Slice, *, with_frame: bool = True) -> Dataset:
        """Return a reference to one of the source's slices."""
        sop_class = uid.UID(image.sop_class)
        single = image.frame is not None and any(sop_class == pair[0] for pair in _CLASSES.values())
        if sop_class.type != "SOP Class" or single:
            sop_class = _CLASSES.get(self.source.modality, _OTHER_CLASSES)[image.frame is not None]
        seed = (self.source.series_uid, image.position if image.frame is None else image.file.size)
        reference = item(
            ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=usable_uid(image.uid, *seed)
        )
        if with_frame and image.frame is not None:
            reference.ReferencedFrameNumber = image.frame + 1
        return reference
