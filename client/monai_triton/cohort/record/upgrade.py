"""All that is known of the records of earlier releases. They are brought up to date in two steps.

`converted` gives a record today's form as it is read, with no scan and no server. What it cannot
fill in stays missing: a record of 0.1.0 has no digests, and the other modules call it unverified.
The scan's next `segment` then verifies the record against the scan, and stores it in today's form.
"""

from collections.abc import Callable, Collection

from monai_triton.cohort.record.records import Record
from monai_triton.core.errors import ScanError
from monai_triton.core.findings import REFUSED, refuse, refusing
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.finding.channels import FIRST
from monai_triton.finding.found import digest_of
from monai_triton.formats.outputs.ours import checksum
from monai_triton.result import Segmentation


def converted(record: Record, stem: str) -> Record:
    """Return a record that was read from the file of this stem, in today's form."""
    if not record.name:  # of 0.1.0, which only noted the archives that it was asked to store in
        wanted = () if record.error else record.made_from.wanted
        asked = [entry.removeprefix("store ") for entry in wanted if entry.startswith("store ")]
        record = record.replace(name=stem, stored=record.stored or asked or None)
    if not (record.report and record.is_refused):
        return record
    # Up to 0.2.0, a model that does not reorient put `voxel_order` on files too, not only on DICOM.
    if not (record.series_uid or record.study_uid or record.series_description):
        for report in filter(None, (record.report, record.model_report)):
            if "voxel_order" not in report.get("accepted", ()):
                report["warnings"] = [w for w in report["warnings"] if w["code"] != "voxel_order"]
    try:  # they also delivered results with warnings that now refuse a scan
        refuse(record.report["warnings"], record.report.get("accepted", ()))
    except ScanError as error:
        if not record.error:
            message = f"its measures are withheld until segment has judged it anew: {error}"
            return record.replace(error=message, error_code=error.code, transient=True)
    return record


def scan_names(record: Record) -> list[str]:
    """Return the names of a record's scan. Up to 0.2.0, nnU-Net's suffix stayed in the stem."""
    return [name := record.plain_name or record.case_stem, name.removesuffix(FIRST)]


def scan_checksums(scan: Scan, record: Record) -> list[str]:
    """Return each checksum that the record may have for these voxels and this grid, today's first.

    Version 0.2.0 also hashed the codes that the scan's reader gave, which are the report's first.
    So the checksum at index N is that of a reader that gave N warnings.
    """
    grid = None if scan.affine is None else (scan.affine.round(3) + 0).tolist()
    voxels = f"{checksum(scan.voxels)}|{scan.voxels.shape}|{grid}"
    codes = [entry["code"] for entry in record.report["warnings"]] if record.report else []
    return [digest_of(f"{voxels}|{codes[:count]}") for count in range(len(codes) + 1)]


def judged_anew(
    record: Record, scan: Scan, accept: Collection[str], repeat: Callable[[], Segmentation] | None
) -> Record:
    """Return a refused record with what today's rules find in its scan. Raise if they refuse it."""
    assert record.report
    findings, checksums = record.report["warnings"], scan_checksums(scan, record)
    if refusing(findings, accept) and record.scan_checksum in checksums[1:]:
        findings = [*scan.warnings, *findings[checksums.index(record.scan_checksum) :]]
    if refusing(findings, accept) and repeat:
        findings = repeat().report["warnings"]
    accepted = refuse(findings, accept)

    def mended(report: SegmentationReport) -> SegmentationReport:
        others = [entry for entry in report["warnings"] if entry["code"] not in REFUSED]
        # In their old order where none has gone, since `scan_checksums` goes by that.
        warnings = findings if findings == report["warnings"] else [*refusing(findings), *others]
        return report | {"warnings": warnings, "accepted": accepted}

    unedited = record.unedited and record.unedited.replace(report=mended(record.unedited.report))
    return record.replace(report=mended(record.report), unedited=unedited)
