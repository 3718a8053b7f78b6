"""Which earlier result belongs to each case of a manifest. A result follows its scan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.compare import Likeness, compare, digests_of
from monai_triton.finding.found import FoundScan
from monai_triton.formats.files import folded


def match_cases(scans: Sequence[FoundScan], records: Mapping[str, Record]) -> dict[str, FoundScan]:
    """Return the cases that have an earlier result, by that result's stem."""
    free = {stem: record for stem, record in records.items() if record.has_result}
    matched = {
        scan.stem: scan
        for scan in scans
        if scan.stem in free
        and (scan.error or compare(free[scan.stem], scan) is Likeness.SAME_FILES)
    }
    by_digest = defaultdict(list)
    for stem in (stem for stem in free if stem not in matched):
        by_digest[free[stem].scan_digest].append(stem)
    left = []
    for scan in [scan for scan in scans if scan.stem not in matched]:
        digests = digests_of(scan) if by_digest and not scan.error else ()
        if stems := next(filter(None, map(by_digest.get, digests)), None):
            matched[stems.pop(0)] = scan
        else:
            left.append(scan)
    # These cases have other scans now, which is dealt with when their turn comes.
    unmatched = {folded(stem): stem for stem in free if stem not in matched}
    for scan in left:
        exact = scan.stem in free and scan.stem not in matched
        if namesake := scan.stem if exact else unmatched.get(folded(scan.stem)):
            matched[namesake] = scan
    return matched
