"""Find each scan's record, and choose a stem (the start of its files' names) for a new scan.

A scan is known by its content, so that one that has moved counts once. Where no record has its
content, it takes over the record of its place.
"""

import contextlib
import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import PurePath

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.steps.cases import match_cases
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels, digests_of
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Sender
from monai_triton.core.summary import some
from monai_triton.finding.channels import FIRST, is_numbered
from monai_triton.finding.found import FoundScan, fingerprint_of
from monai_triton.finding.names import hide
from monai_triton.formats.files import folded


@dataclass(frozen=True)
class Job:
    """A scan, and its place in the results folder."""

    found: FoundScan
    stem: str | None  # None for a path that is not there now, and has results from when it was
    supersedes: tuple[str, ...] = ()  # earlier results that took its files together in another way


def plan_jobs(
    scans: Sequence[FoundScan], folder: Folder, sender: Sender
) -> tuple[list[Job], dict[str, str]]:
    """Return a job for each scan, and the new stems, by the old, of results that were renamed."""
    if scans and scans[0].case:
        return _plan_cases(scans, folder)
    _forget_failed_channels(scans, folder)
    claims = _Claims(scans, folder, sender)
    failures = {stem: record for stem, record in folder.records.items() if not record.has_result}
    places = {record.identity: stem for stem, record in failures.items()}
    stems = {s.identity: places[s.identity] for s in scans if s.identity in places} | claims.stems
    claimed = set(stems.values())
    unclaimed = {stem: record for stem, record in failures.items() if stem not in claimed}
    _forget_settled(scans, unclaimed, folder, claims.moves())

    displaced, misnamed = claims.displaced(), claims.misnamed()
    settled = stems.keys() | _lost_sources(scans, folder)
    new = [scan for scan in scans if scan.identity in misnamed or scan.identity not in settled]
    taken = folder.records.keys() - {*displaced, *misnamed.values()}
    wanted = [stem_for(scan, sender.settings.identify) for scan in new]
    uses = Counter(folded(stem) for stem in (*taken, *wanted))
    for scan, own in zip(new, wanted, strict=True):
        stem = own if uses[folded(own)] == 1 else f"{own}_{scan.identity[:8]}"
        while stem in taken:  # of a scan that was here before it moved
            stem += "_"
        stems[scan.identity] = stem

    parts = defaultdict(list)
    for stem, record in claims.free.items():
        if record.series_uid and not record.distinction and stem in taken:
            parts[record.series_uid, record.source].append(stem)
        elif record.other_channels and stem in taken:
            parts["", record.source].append(stem)
    jobs = [Job(scan, stems.get(scan.identity), tuple(_superseded(scan, parts))) for scan in scans]

    # Where scans have taken each other's names, the results follow their own scans.
    for stem in displaced:
        folder.forget(stem, "their scans are gone, and others have taken their names")
    moved = {misnamed[scan.identity]: scan for scan in scans if scan.identity in misnamed}
    if not moved:
        return jobs, {}
    renamed = {stem: stems[scan.identity] for stem, scan in moved.items()}
    folder.rename(renamed, moved)
    folder.notices.append("some scans have taken each other's names, and their results with them")
    return jobs, dict.fromkeys(displaced, "") | renamed


def stem_for(scan: FoundScan, identify: bool) -> str:
    """Return what a new scan's files are called, unless another scan's are called so too."""
    return scan.stem if identify else hide(scan.stem, scan.aliases)


def _plan_cases(scans: Sequence[FoundScan], folder: Folder) -> tuple[list[Job], dict[str, str]]:
    """Do as `plan_jobs` for a manifest. It fixes the stems, so a result with another is renamed."""
    own = {scan.stem for scan in scans}
    failures = {s: r for s, r in folder.records.items() if s not in own and not r.has_result}
    _forget_settled(scans, failures, folder, set())
    earlier = match_cases(scans, folder.records)
    moved = {stem: scan for stem, scan in earlier.items() if stem != scan.stem}
    renamed = {stem: scan.stem for stem, scan in moved.items()}
    displaced = [to for to in renamed.values() if to in folder.records and to not in renamed]
    for stem in displaced:
        reason = "their cases now have other scans" if folder.records[stem].has_result else None
        folder.forget(stem, reason)
    if moved:
        folder.rename(renamed, moved)
        pairs = some([f"{stem} to {to}" for stem, to in renamed.items()])
        folder.notices.append(f"earlier results were renamed after their scans' cases: {pairs}")
    return [Job(scan, scan.stem) for scan in scans], dict.fromkeys(displaced, "") | renamed


class _Claims:
    """Gives each scan the stem of its earlier result. `free` has the results that no scan claims."""

    def __init__(self, scans: Sequence[FoundScan], folder: Folder, sender: Sender) -> None:
        self._scans, self._folder, self._sender = scans, folder, sender
        self._records, self._limits = folder.records, sender.settings.limits
        self.free = {stem: record for stem, record in folder.records.items() if record.has_result}
        self.stems: dict[str, str] = {}  # by identity
        self._places = {record.identity: stem for stem, record in self.free.items()}
        self._present = {scan.identity for scan in scans}
        self._by_digest: dict[tuple[str, str | None], list[str]] = defaultdict(list)  # and name
        self._by_name: dict[str, list[str]] = defaultdict(list)  # by `_names`
        self._unverified: dict[str, list[str]] = defaultdict(list)  # by their sources' folders
        for stem, record in self.free.items():
            for name in (_plain(stem), None):
                self._by_digest[record.scan_digest, name].append(stem)
            for shared in _names(record.source, _plain(stem)):
                self._by_name[shared].append(stem)
            if not record.scan_sha256 and not os.path.exists(record.source):
                self._unverified[os.path.dirname(record.source)].append(stem)
        # The surest way first. A scan of the same name goes first, in case two have one content.
        by_files = (self._unchanged, self._namesake, self._any_name, self._changed)
        for way in (*by_files, self._rewritten, self._by_measures):
            for scan in (scan for scan in scans if self.free and scan.identity not in self.stems):
                with contextlib.suppress(Exception):  # a bad scan is reported when its job runs
                    if claimed := next((s for s in way(scan) if s in self.free), None):
                        self.stems[scan.identity] = claimed
                        del self.free[claimed]

    def _unchanged(self, scan: FoundScan) -> Iterator[str]:
        if not scan.error and (stem := self._places.get(scan.identity)):
            record = self._records[stem]
            if not record.scan_sha256 or compare(record, scan) is Likeness.SAME_FILES:
                yield stem

    def _namesake(self, scan: FoundScan) -> Iterator[str]:
        return self._with_content(scan, scan.stem)

    def _any_name(self, scan: FoundScan) -> Iterator[str]:
        return self._with_content(scan, None)

    def _with_content(self, scan: FoundScan, name: str | None) -> Iterator[str]:
        for digest in digests_of(scan):
            for stem in self._by_digest.get((digest, name), ()):
                source, place = self._records[stem].source, self._records[stem].identity
                gone = place in self._present or not os.path.exists(source)
                # A copy of a file under another name, beside the original, is a scan of its own.
                if gone or scan.series or PurePath(source).name == PurePath(scan.source).name:
                    yield stem

    def _changed(self, scan: FoundScan) -> Iterator[str]:
        if stem := self._places.get(scan.identity):
            yield stem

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
            if _plain(stem) == scan.stem or uid or not os.path.exists(record.source)
        ]
        for stem in chain(namesakes, self._renamed_in_place(scan)):
            record = self._records[stem]
            if not record.scan_sha256 and record.series_uid == uid:
                earlier = EarlierResult(self._folder.path, record, self._limits)
                if earlier.has_measures_of(scan.read(self._limits), self._sender):
                    yield stem

    def _renamed_in_place(self, scan: FoundScan) -> Iterator[str]:
        """A file keeps its size and time, so under its old name it has its old fingerprint."""
        stems = self._unverified[os.path.dirname(scan.source)] if len(scan.paths) == 1 else []
        status = scan.paths[0].stat() if stems else None
        for record, stem in ((self.free[stem], stem) for stem in stems if stem in self.free):
            old_name = os.path.basename(record.source)
            if record.made_from.input == fingerprint_of([(old_name, status)]):
                yield stem

    def moves(self) -> set[tuple[str, str]]:
        """Return the folder that each scan with a result was in, and the one that it is in now."""
        claimed = (scan for scan in self._scans if scan.identity in self.stems)
        return {_move(self._records[self.stems[scan.identity]], scan) for scan in claimed}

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


def _plain(stem: str) -> str:
    """Return a stem without the suffix that tells apart scans of one name."""
    return re.sub(r"_[0-9a-f]{8}_*$", "", stem)


def _names(source: str, stem: str) -> set[str]:
    """Return the names that a moved scan may share with its record: its stem, and its path's end."""
    place = re.sub(r"(\.[a-z]+)+$", "", "/".join(PurePath(source).parts[-2:]), flags=re.I)
    return {stem, stem.removesuffix(FIRST), place}


def _with_parents(source: str) -> tuple[PurePath, ...]:
    return PurePath(source), *PurePath(source).parents


def _move(record: Record, scan: FoundScan) -> tuple[str, str]:
    return os.path.dirname(record.source), os.path.dirname(scan.source)


def _forget_failed_channels(scans: Sequence[FoundScan], folder: Folder) -> None:
    """Drop the row of a file that failed alone, as CASE_0000, and is now a channel of its case."""
    parts = ((part, scan) for scan in scans for part in scan.channels or [scan])
    own = {part.source: scan for part, scan in parts if is_numbered(part)}
    for stem, record in list(folder.records.items()):
        scan, name = own.get(record.source), re.search(r"_00\d\d$", _plain(stem))
        if scan and name and not (record.has_result or scan.stem.endswith(name[0])):
            folder.forget(stem)


def _forget_settled(
    scans: Sequence[FoundScan],
    failures: dict[str, Record],
    folder: Folder,
    moves: set[tuple[str, str]],
) -> None:
    """Drop a failure's row once its path gives scans, or its scan is found elsewhere."""
    if not failures:
        return
    real = [scan for scan in scans if scan.series or not scan.error]
    above = {p for scan in real for p in _with_parents(scan.source)}
    above |= {PurePath(os.path.abspath(path)) for scan in real for path in scan.paths}
    by_name = {scan.stem: scan for scan in scans}
    places = {record.identity for record in folder.records.values()}
    new = cache(lambda: {s.content_if_readable() for s in scans if s.identity not in places})
    for stem, record in failures.items():
        namesake, gone = by_name.get(_plain(stem)), not os.path.exists(record.source)
        known = record.scan_sha256
        if namesake is None:
            moved = bool(gone and known) and known in new()
        elif gone and (not known or _move(record, namesake) in moves):
            moved = True  # with its neighbours, and perhaps mended since
        else:
            moved = bool(known) and known == namesake.content_if_readable()
        # Several series may share a folder, and one of them says nothing of another's failure.
        own_series = record.series_uid and os.path.isdir(record.source)
        if moved or (PurePath(record.source) in above and not own_series):
            folder.forget(stem)


def _lost_sources(scans: Sequence[FoundScan], folder: Folder) -> set[str]:
    """Return the identities of paths that give no scan now, and gave some of the results."""
    results = [record for record in folder.records.values() if record.has_result]
    above = {path for record in results for path in _with_parents(record.source)}
    series = {PurePath(record.source) for record in results if record.series_uid}

    def is_lost(scan: FoundScan) -> bool:
        path, pattern = PurePath(scan.source), glob.escape(scan.name) != scan.name
        return path in above or (not os.path.lexists(path) and (pattern or path.parent in series))

    return {s.identity for s in scans if results and s.error and not s.series and is_lost(s)}


def _superseded(scan: FoundScan, parts: dict[tuple[str, str], list[str]]) -> Iterator[str]:
    for channel in filter(is_numbered, scan.channels[1:]):  # it was given first
        yield from parts.get(("", channel.source), ())
    if not scan.series or not parts:
        return
    folders = {os.path.realpath(folder) for folder in {f.location.parent for f in scan.files}}
    sources = folders | {scan.source} if scan.series.distinction else folders - {scan.source}
    for source in sources:
        yield from parts.get((scan.series.uid, source), ())
