"""Which earlier result belongs to each case of a manifest. A result follows its scan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from monai_triton.cohort.record.records import Record, has_result, mark_of
from monai_triton.finding.found import FoundScan
from monai_triton.formats.files import folded


def match_cases(scans: Sequence[FoundScan], records: Mapping[str, Record]) -> dict[str, FoundScan]:
    """The cases that have an earlier result, by its stem."""
    free = {stem: record for stem, record in records.items() if has_result(record)}
    matched = {
        scan.stem: scan
        for scan in scans
        if scan.stem in free and (scan.error or is_of(free[scan.stem], scan))
    }
    by_mark = defaultdict(list)
    for stem in (stem for stem in free if stem not in matched):
        by_mark[mark_of(free[stem])].append(stem)
    left = []
    for scan in [scan for scan in scans if scan.stem not in matched]:
        marks = _marks(scan) if by_mark and not scan.error else ()
        if stems := next((by_mark[mark] for mark in marks if by_mark.get(mark)), None):
            matched[stems.pop(0)] = scan
        else:
            left.append(scan)
    # Its scan has changed, which is dealt with when its turn comes.
    unmatched = {folded(stem): stem for stem in free if stem not in matched}
    for scan in left:
        exact = scan.stem in free and scan.stem not in matched
        if namesake := scan.stem if exact else unmatched.get(folded(scan.stem)):
            matched[namesake] = scan
    return matched


def _marks(scan: FoundScan) -> list[str]:
    if not scan.files:  # in a PACS
        return [scan.content]
    return [mark for mark in (scan.content_if_readable(), scan.fingerprint) if mark]


def is_of(record: Record, scan: FoundScan) -> bool:
    """Whether the result was made from these very files."""
    return record.get("stamp") == scan.stamp or mark_of(record) in _marks(scan)
