"""Reads a SEG or an RTSTRUCT, and refuses one that was drawn on another scan."""

from collections.abc import Iterator, Sequence

from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.parsing import Dataset, RawDataElement, read_dataset, sequence, text
from monai_triton.formats.dicom.patients import Patient
from monai_triton.formats.dicom.source import SourceSeries, usable_uid
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.drawn import rtstruct, seg
from monai_triton.formats.drawn.segments import Drawing
from monai_triton.formats.files import File

_FRAMES = "ReferencedFrameOfReference"
_SERIES = (["ReferencedSeries"], [_FRAMES, "RTReferencedStudy", "RTReferencedSeries"])


def read(file: File, scan: Scan, *, trusted: bool, any_scan: bool) -> Drawing:
    """Read the file's segments. Its patient and study are checked only against a DICOM scan."""
    dataset = read_dataset(file, pixels=True)
    last = dataset.get_item(max(dataset.keys(), default=0))
    cut = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < 0xFFFFFFFF
    if cut or not (modality := text(dataset, "Modality")):
        raise ScanError("the file is truncated", "unreadable")
    if modality not in ("SEG", "RTSTRUCT"):
        raise ScanError("it is neither a SEG nor an RTSTRUCT", "not_a_mask")
    if isinstance(scan, DicomScan):
        of_this_series = trusted or scan.source.series_uid in _series(dataset)
        if not (of_this_series or any_scan) and (other := _other_scan(dataset, scan.source)):
            raise ScanError(f"it was drawn on {other}", "other_scan")
        if modality == "RTSTRUCT":
            return Drawing(rtstruct.segments(dataset, scan.stack, of_this_series=of_this_series))
    elif modality == "RTSTRUCT":
        raise ScanError("it is an RTSTRUCT, which needs a scan in DICOM", "not_a_mask")
    return Drawing(seg.segments(dataset, scan))


def series_of_seg(file: File) -> set[str] | None:
    """Return the UIDs of the series that a SEG refers to, or None if the file is no SEG."""
    header = read_dataset(file)
    return _series(header) if text(header, "Modality") == "SEG" else None


def _series(dataset: Dataset) -> set[str]:
    items = (item for path in _SERIES for item in _items(dataset, path))
    return {usable_uid(text(item, "SeriesInstanceUID")) for item in items}


def _items(dataset: Dataset, path: Sequence[str]) -> Iterator[Dataset]:
    for item in sequence(dataset, f"{path[0]}Sequence"):
        yield from _items(item, path[1:]) if path[1:] else [item]


def _other_scan(dataset: Dataset, source: SourceSeries) -> str | None:
    """Describe the other scan that the dataset was drawn on, or return None if it may be `source`.

    An anonymiser may change every UID, so UIDs that all differ prove nothing.
    """
    drawn_on = SourceSeries.of(dataset)
    holders = [dataset, *_items(dataset, [_FRAMES])]
    frames = {usable_uid(uid) for item in holders if (uid := text(item, "FrameOfReferenceUID"))}
    if source.attributes["FrameOfReferenceUID"] in frames:
        return None
    if (study := source.attributes["StudyInstanceUID"]) == drawn_on.attributes["StudyInstanceUID"]:
        other = "another series of this study, in another frame of reference"
        return other if frames - {study} else None
    first, second = (Patient.of(s.patient["id"], s.patient["name"]) for s in (source, drawn_on))
    removed = {s.attributes.get("PatientIdentityRemoved") == "YES" for s in (source, drawn_on)}
    if first.nameless or second.nameless or len(removed) > 1:
        return None
    if first.id != second.id if first.id and second.id else first.traits != second.traits:
        return "another patient's scan: its patient, study and frame of reference all differ"
    dates = {s.attributes["StudyDate"] for s in (source, drawn_on)} - {""}
    return "this patient's scan of another day" if len(dates) > 1 else None
