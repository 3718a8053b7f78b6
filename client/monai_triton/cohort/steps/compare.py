"""The one comparison of a scan with the record of an earlier result."""

from collections.abc import Callable
from enum import Enum, auto

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.upgrade import scan_checksums
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan


class Likeness(Enum):
    """How a scan compares with the one that a result was made from."""

    SAME_FILES = auto()
    SAME_VOXELS = auto()  # on the same grid
    CHANGED = auto()
    UNKNOWN = auto()  # the record has no digest of its scan, or the scan cannot be read


def compare(record: Record, found: FoundScan, read: Callable[[], Scan] | None = None) -> Likeness:
    """Compare the scan's files. If they differ and there is a way to `read` them, the voxels."""
    if record.stamp == found.stamp or record.scan_digest in digests_of(found):
        return Likeness.SAME_FILES
    if read and record.scan_checksum:
        return compare_voxels(record, read())
    readable = not found.files or found.content_if_readable()
    return Likeness.CHANGED if record.scan_sha256 and readable else Likeness.UNKNOWN


def compare_voxels(record: Record, scan: Scan) -> Likeness:
    """Compare the scan's voxels and grid, whatever files hold them."""
    if not record.scan_checksum:
        return Likeness.UNKNOWN
    same = record.scan_checksum in scan_checksums(scan, record)
    return Likeness.SAME_VOXELS if same else Likeness.CHANGED


def digests_of(found: FoundScan) -> list[str]:
    """Return each `Record.scan_digest` that a record of these very files may have."""
    if not found.files:  # it is in a PACS
        return [found.content]
    return [digest for digest in (found.content_if_readable(), found.fingerprint) if digest]
