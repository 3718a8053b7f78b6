"""Which case's earlier results belong to each scan. A stem here is a case's, without a model's tag.

A scan is known by its content, so that one that has moved counts once. Where no record has its
content, it takes over the record of its place, or of its case in a manifest.

A job reads no scan of another share, unless one of its own has changed or has another name: only
then can a result belong across the shares.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import PurePath

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels, digests_of
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Sender
from monai_triton.finding.channels import FIRST
from monai_triton.finding.found import FoundScan, fingerprint_of
from monai_triton.finding.names import hide
from monai_triton.formats.files import folded

_Way = Callable[[FoundScan], Iterable[str | None]]


class Claims:
    """Gives each scan the stem of its earlier result. `free` has the results that no scan claims."""

    def __init__(
        self, scans: Sequence[FoundScan], own: Container[str], folder: Folder, sender: Sender
    ) -> None:
        """`own` has the identities of the scans in this job's share."""
        self._scans, self._folder, self._sender = scans, folder, sender
        self._records, self._limits = folder.first_records(), sender.settings.limits
        self.free = {stem: record for stem, record in self._records.items() if record.has_result}
        self.stems: dict[str, str] = {}  # by identity
        self._places = {record.identity: stem for stem, record in self.free.items()}
        self._present = {scan.identity for scan in scans}
        self._by_digest: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)  # by `_names`
        self._by_case = {folded(stem): stem for stem in self.free}
        self._unverified: dict[str, list[str]] = defaultdict(list)  # by their sources' folders
        for stem, record in self.free.items():
            self._by_digest[record.scan_digest].append(stem)
            for name in _names(record.source, plain_stem(stem)):
                self._by_name[name].append(stem)
            if not record.scan_sha256 and not os.path.exists(record.source):
                self._unverified[os.path.dirname(record.source)].append(stem)
        results, others = dict(self.free), [scan for scan in scans if scan.identity not in own]
        share = [scan for scan in scans if scan.identity in own]
        self._claim(others, [self._untouched])
        self._claim(share, self._ways())
        if others and not all(map(self._is_as_before, share)):
            self.free, self.stems = results, {}
            self._claim(scans, self._ways())
        self._claim(others, [self._in_its_place])

    def _claim(self, scans: Sequence[FoundScan], ways: Iterable[_Way]) -> None:
        for way in ways:
            for scan in (scan for scan in scans if self.free and scan.identity not in self.stems):
                with contextlib.suppress(Exception):  # a bad scan is reported when its job runs
                    if claimed := next((s for s in way(scan) if s in self.free), None):
                        self.stems[scan.identity] = claimed
                        del self.free[claimed]

    def _ways(self) -> list[_Way]:
        """Return the ways in which a scan may find its result's stem, the surest first."""
        if self._scans and self._scans[0].case:
            return [
                self._unchanged_case,
                lambda scan: () if scan.error else self._with_same_files(scan),
                lambda scan: [scan.stem],  # its scan has changed
                self._in_its_place,
            ]
        return [
            self._unchanged,
            # A scan of the same name goes first, in case two have one content.
            lambda scan: self._moved(scan, scan.stem),
            self._moved,
            self._in_its_place,  # its content has changed
            self._rewritten,
            self._by_measures,
        ]

    def _in_its_place(self, scan: FoundScan) -> list[str | None]:
        if scan.case:
            return [scan.stem, self._by_case.get(folded(scan.stem))]
        return [self._places.get(scan.identity)]

    def _untouched(self, scan: FoundScan) -> Iterator[str]:
        stem = scan.stem if scan.case else self._places.get(scan.identity)
        if stem in self.free and self.free[stem].stamp == scan.stamp:
            yield stem

    def _is_as_before(self, scan: FoundScan) -> bool:
        """Return whether a scan is new, or has the result of its own name and its own files."""
        if not (stem := self.stems.get(scan.identity)):
            return True
        record, names = self._records[stem], (scan.stem, hide(scan.stem, scan.aliases))
        stayed = not scan.case and record.identity == scan.identity
        named = stem in names and bool(scan.case or record.identity not in self._present)
        try:
            return (stayed or named) and compare(record, scan) is Likeness.SAME_FILES
        except Exception:  # a bad scan is reported when its job runs
            return False

    def _unchanged_case(self, scan: FoundScan) -> Iterator[str]:
        record = self.free.get(scan.stem)
        if record and (scan.error or compare(record, scan) is Likeness.SAME_FILES):
            yield scan.stem

    def _unchanged(self, scan: FoundScan) -> Iterator[str]:
        if not scan.error and (stem := self._places.get(scan.identity)):
            record = self._records[stem]
            if not record.scan_sha256 or compare(record, scan) is Likeness.SAME_FILES:
                yield stem

    def _with_same_files(self, scan: FoundScan) -> Iterator[str]:
        return (stem for digest in digests_of(scan) for stem in self._by_digest.get(digest, ()))

    def _moved(self, scan: FoundScan, name: str | None = None) -> Iterator[str]:
        stems = (s for s in self._with_same_files(scan) if name in (None, plain_stem(s)))
        for record in (self.free[stem] for stem in stems if stem in self.free):
            gone = record.identity in self._present or not os.path.exists(record.source)
            # A copy of a file under another name, beside the original, is a scan of its own.
            if gone or scan.series or PurePath(record.source).name == PurePath(scan.source).name:
                yield record.case_stem

    def _free_namesakes(self, scan: FoundScan) -> dict[str, Record]:
        stems = (stem for name in _names(scan.source, scan.stem) for stem in self._by_name[name])
        return {stem: self.free[stem] for stem in stems if stem in self.free}

    def _rewritten(self, scan: FoundScan) -> Iterator[str]:
        """Yield results of the same voxels in other files: packed, converted or exported again."""
        beside = {series.uid for series in scan.passed_over}
        read = cache(lambda: scan.read(self._limits))
        for stem, record in self._free_namesakes(scan).items():
            replaced = record.source == scan.source or not os.path.exists(record.source)
            possible = record.scan_checksum and replaced and record.series_uid not in beside
            if possible and compare_voxels(record, read()) is Likeness.SAME_VOXELS:
                yield stem

    def _by_measures(self, scan: FoundScan) -> Iterator[str]:
        """Yield the records that have no digest of their scan, if this scan gives their measures."""
        uid = scan.series.uid if scan.series else ""
        namesakes = [
            stem
            for stem, record in self._free_namesakes(scan).items()
            if plain_stem(stem) == scan.stem or uid or not os.path.exists(record.source)
        ]
        for stem in chain(namesakes, self._renamed_in_place(scan)):
            record = self._records[stem]
            if not record.scan_sha256 and record.series_uid == uid:
                earlier = EarlierResult(self._folder.path, record, self._limits)
                if earlier.has_measures_of(scan.read(self._limits), self._sender):
                    yield stem

    def _renamed_in_place(self, scan: FoundScan) -> Iterator[str]:
        """Yield the records whose fingerprint this file would have under their name."""
        stems = self._unverified[os.path.dirname(scan.source)] if len(scan.paths) == 1 else []
        status = scan.paths[0].stat() if stems else None
        for record, stem in ((self.free[stem], stem) for stem in stems if stem in self.free):
            old_name = os.path.basename(record.source)
            if record.made_from.input == fingerprint_of([(old_name, status)]):
                yield stem

    def displaced(self) -> list[str]:
        """Return the results whose scan is gone, and whose place another result's scan has taken."""
        return [stem for stem, record in self.free.items() if record.identity in self._present]

    def misnamed(self) -> dict[str, str]:
        """Return the stems, by identity, of results whose name would now mean another scan."""
        misnamed = {}
        for now, stem in self.stems.items():
            was = self._records[stem].identity
            named = self._records[stem].case  # by a manifest, and not after its file
            if was != now and not named and (now in self._places or was in self._present):
                misnamed[now] = stem
        return misnamed


def plain_stem(stem: str) -> str:
    """Return a stem without the suffix that tells apart scans of one name."""
    return re.sub(r"_[0-9a-f]{8}_*$", "", stem)


def _names(source: str, stem: str) -> set[str]:
    """Return the names that a moved scan may share with its record: its stem, and its path's end."""
    place = re.sub(r"(\.[a-z]+)+$", "", "/".join(PurePath(source).parts[-2:]), flags=re.I)
    return {stem, stem.removesuffix(FIRST), place}
