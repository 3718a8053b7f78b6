"""A result's DICOM objects as files' bytes. What builds them is imported on first use."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from monai_triton.core.errors import MonaiTritonError, OutputError, cause_of
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.extras import needs_extra
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.drawn.matching import name_key
from monai_triton.formats.files import File
from monai_triton.formats.kinds import DICOM_SR

if TYPE_CHECKING:
    from pydicom import Dataset

    from monai_triton.formats.dicom.writing.derivation import Derivation, NodeRun


def encode_dicom(
    format: str,
    mask: NDArray[Any],
    scan: Scan,
    report: SegmentationReport,
    run: "NodeRun | None" = None,
    seg: bytes | None = None,
) -> bytes:
    """Return the file of a SEG, an RTSTRUCT or an SR.

    An SR refers to `seg`, to which an editor may have given other UIDs and numbers. Without one,
    it refers to the SEG that we would write.
    """
    if not isinstance(scan, DicomScan):
        raise OutputError(f"{scan.name} is not DICOM, and {format} must refer to DICOM images")
    from monai_triton.formats.dicom.writing.derivation import Derivation

    if format == DICOM_SR and not seg:
        seg = encode_dicom("dicom-seg", mask, scan, report, run)
    buffer = io.BytesIO()
    try:
        derivation = Derivation(mask, scan, report, run)
        dataset = _build(format, derivation, seg)
        others = dataset.get("ContributingEquipmentSequence", [])
        dataset.ContributingEquipmentSequence = [*others, *derivation.equipment()]
        scan.source.shorten_names(dataset)
        dataset.save_as(buffer, enforce_file_format=True)
    except MonaiTritonError:
        raise
    except Exception as error:  # highdicom raises whatever a check of its own runs into
        cause = cause_of(error)
        raise OutputError(f"{scan.name}: no valid {format} can be made: {cause}") from error
    return buffer.getvalue()


def _build(format: str, derivation: "Derivation", seg_content: bytes | None) -> "Dataset":
    from monai_triton.formats.dicom.parsing import read_dataset
    from monai_triton.formats.dicom.source import long_string

    with needs_extra("dicom", "Writing DICOM"):
        from monai_triton.formats.dicom.writing import rtstruct, seg, sr

    if format != DICOM_SR:
        return rtstruct.build(derivation) if format == "rtstruct" else seg.build(derivation)
    dataset = read_dataset(File(Path("the SEG"), content=seg_content), pixels=True)
    unused, labels = sorted(derivation.report["labels"], key=lambda entry: not entry["voxels"]), {}
    for segment in dataset.SegmentSequence:
        name = name_key(str(segment.SegmentLabel))
        label = next((e for e in unused if name_key(long_string(e["name"])) == name), None)
        if label is None:  # the mask has them as one, with one volume
            raise OutputError(
                f"the SEG has several segments called {segment.SegmentLabel!r}, so no "
                f"{DICOM_SR} can give each its volume; merge them, or rename one"
            )
        unused.remove(label)
        labels[int(segment.SegmentNumber)] = label
    return sr.build(derivation, dataset, labels)
