"""Which record is which scan's, and what a new scan's files are called.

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

from monai_triton.cohort.earlier import Earlier
from monai_triton.cohort.folder import Folder
from monai_triton.cohort.records import Record, has_result, scan_checksum
from monai_triton.cohort.work import Worker
from monai_triton.finding.found import Found, fingerprint_of


@dataclass(frozen=True)
class Job:
    found: Found
    stem: str | None  # None for a path that is not there now, and has results from when it was
    supersedes: tuple[str, ...] = ()  # results of a part of its series, or of its volumes merged


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    # Results whose scans have taken each other's names, by their stems now; and those that lost
    # their name to one of them.
    renamed: dict[str, Job]
    displaced: list[str]


def plan_jobs(scans: Sequence[Found], folder: Folder, worker: Worker) -> Plan:
    claims = _Claims(scans, folder, worker)
    failures = {stem: record for stem, record in folder.records.items() if not has_result(record)}
    places = {record["identity"]: stem for stem, record in failures.items()}
    stems = {s.identity: places[s.identity] for s in scans if s.identity in places} | claims.stems
    claimed = set(stems.values())
    unclaimed = {stem: record for stem, record in failures.items() if stem not in claimed}
    _forget_settled(scans, unclaimed, folder, claims.moves())

    displaced, misnamed = claims.displaced(), claims.misnamed()
    lost = _lost_sources(scans, folder)
    new = [
        s
        for s in scans
        if s.identity in misnamed or not (s.identity in stems or s.identity in lost)
    ]
    taken = folder.records.keys() - {*displaced, *misnamed.values()}
    # Case-blind, as macOS and Windows are.
    uses = Counter(stem.casefold() for stem in (*taken, *(scan.stem for scan in new)))
    for scan in new:
        stem = scan.stem if uses[scan.stem.casefold()] == 1 else f"{scan.stem}_{scan.identity[:8]}"
        while stem in taken:  # of a scan that was here before it moved
            stem += "_"
        stems[scan.identity] = stem

    parts = defaultdict(list)
    for stem, record in claims.free.items():
        if record["series_uid"] and not record.get("distinction") and stem in taken:
            parts[record["series_uid"], record["source"]].append(stem)
    jobs = [Job(scan, stems.get(scan.identity), tuple(_superseded(scan, parts))) for scan in scans]
    renamed = {misnamed[j.found.identity]: j for j in jobs if j.found.identity in misnamed}
    return Plan(jobs, renamed, displaced)


class _Claims:
    """The stem of each scan's earlier result, and the results that no scan claims."""

    def __init__(self, scans: Sequence[Found], folder: Folder, worker: Worker) -> None:
        self._scans, self._folder, self._worker = scans, folder, worker
        self.free = {stem: record for stem, record in folder.records.items() if has_result(record)}
        self.stems: dict[str, str] = {}  # by identity
        self._places = {record["identity"]: stem for stem, record in self.free.items()}
        self._present = {scan.identity for scan in scans}
        self._known: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
        self._akin: dict[str, list[str]] = defaultdict(list)  # by `_names`
        self._undigested: dict[str, list[str]] = defaultdict(list)  # by their sources' folders
        for stem, record in self.free.items():
            mark = record.get("scan_sha256") or record["made_from"]["input"]
            for key in ((mark, _plain(stem)), (mark, None)):
                self._known[key].append(stem)
            for name in _names(record["source"], _plain(stem)):
                self._akin[name].append(stem)
            if not record.get("scan_sha256") and not os.path.exists(record["source"]):
                self._undigested[os.path.dirname(record["source"])].append(stem)
        # Namesakes come before others, in case two scans have the same content.
        by_files = (self._unchanged, self._namesake, self._any_name, self._changed)
        for way in (*by_files, self._rewritten, self._unproven):
            for scan in (scan for scan in scans if self.free and scan.identity not in self.stems):
                with contextlib.suppress(Exception):  # its own turn will say what is wrong with it
                    if claimed := next((s for s in way(scan) if s in self.free), None):
                        self.stems[scan.identity] = claimed
                        del self.free[claimed]

    def _unchanged(self, scan: Found) -> Iterator[str]:
        if not scan.error and (stem := self._places.get(scan.identity)):
            record = self._folder.records[stem]
            known = record.get("scan_sha256")
            if not known or record["stamp"] == scan.stamp or known == scan.content:
                yield stem

    def _namesake(self, scan: Found) -> Iterator[str]:
        return self._with_content(scan, scan.stem)

    def _any_name(self, scan: Found) -> Iterator[str]:
        return self._with_content(scan, None)

    def _with_content(self, scan: Found, name: str | None) -> Iterator[str]:
        for mark in (scan.content, *[scan.fingerprint] * bool(scan.files)):
            for stem in self._known.get((mark, name), ()):
                source, place = (self._folder.records[stem][k] for k in ("source", "identity"))
                gone = place in self._present or not os.path.exists(source)
                # A copy of a file under another name, beside the original, is a scan of its own.
                if gone or scan.series or PurePath(source).name == PurePath(scan.source).name:
                    yield stem

    def _changed(self, scan: Found) -> Iterator[str]:
        if stem := self._places.get(scan.identity):
            yield stem

    def _free_kin(self, scan: Found) -> dict[str, Record]:
        stems = (stem for name in _names(scan.source, scan.stem) for stem in self._akin[name])
        return {stem: self.free[stem] for stem in stems if stem in self.free}

    def _rewritten(self, scan: Found) -> Iterator[str]:
        """The same voxels in other files: packed, converted, or exported again with new UIDs."""
        beside = {series.uid for series in scan.passed_over}
        checksums = {
            record["scan_checksum"]: stem
            for stem, record in self._free_kin(scan).items()
            if "scan_checksum" in record
            and record["series_uid"] not in beside
            and (record["source"] == scan.source or not os.path.exists(record["source"]))
        }
        if checksums and (stem := checksums.get(scan_checksum(scan.read(self._worker.limits)))):
            yield stem

    def _unproven(self, scan: Found) -> Iterator[str]:
        """A record with no digest of its scan, which was renamed, or copied without its times."""
        limits, uid = self._worker.limits, scan.series.uid if scan.series else ""
        namesakes = [
            stem
            for stem, record in self._free_kin(scan).items()
            if _plain(stem) == scan.stem or uid or not os.path.exists(record["source"])
        ]
        for stem in chain(namesakes, self._renamed_in_place(scan)):
            record = self._folder.records[stem]
            if not record.get("scan_sha256") and record["series_uid"] == uid:
                earlier = Earlier(self._folder.path, stem, record, limits)
                if earlier.is_of(scan.read(limits), self._worker):
                    yield stem

    def _renamed_in_place(self, scan: Found) -> Iterator[str]:
        """A file keeps its size and time, so under its old name it has its old fingerprint."""
        stems = self._undigested[os.path.dirname(scan.source)] if len(scan.paths) == 1 else []
        status = scan.paths[0].stat() if stems else None
        for record, stem in ((self.free[stem], stem) for stem in stems if stem in self.free):
            old_name = os.path.basename(record["source"])
            if record["made_from"]["input"] == fingerprint_of([(old_name, status)]):
                yield stem

    def moves(self) -> set[tuple[str, str]]:
        """The folder that each scan with a result was in, and the one that it is in now."""
        records, claimed = (
            self._folder.records,
            (s for s in self._scans if s.identity in self.stems),
        )
        return {_move(records[self.stems[scan.identity]], scan) for scan in claimed}

    def displaced(self) -> list[str]:
        """Results whose scan is gone, and whose place another result's scan has taken."""
        return [stem for stem, record in self.free.items() if record["identity"] in self._present]

    def misnamed(self) -> dict[str, str]:
        """The stems, by identity, of results whose name would now mean another scan."""
        moved = {
            identity: stem
            for identity, stem in self.stems.items()
            if self._folder.records[stem]["identity"] != identity
        }
        return {
            identity: stem
            for identity, stem in moved.items()
            if identity in self._places or self._folder.records[stem]["identity"] in self._present
        }


def _plain(stem: str) -> str:
    return re.sub(r"_[0-9a-f]{8}_*$", "", stem)


def _names(source: str, stem: str) -> set[str]:
    """What a scan may still share with its record: its stem, or its folder's name and its own."""
    return {stem, re.sub(r"(\.[a-z]+)+$", "", "/".join(PurePath(source).parts[-2:]), flags=re.I)}


def _with_parents(source: str) -> tuple[PurePath, ...]:
    return PurePath(source), *PurePath(source).parents


def _move(record: Record, scan: Found) -> tuple[str, str]:
    return os.path.dirname(record["source"]), os.path.dirname(scan.source)


def _forget_settled(
    scans: Sequence[Found], failures: dict[str, Record], folder: Folder, moves: set[tuple[str, str]]
) -> None:
    """A failure is no row any more once its path gives scans, or its scan is found elsewhere."""
    if not failures:
        return
    real = [scan for scan in scans if scan.series or not scan.error]
    above = {p for scan in real for p in _with_parents(scan.source)}
    above |= {PurePath(os.path.abspath(path)) for scan in real for path in scan.paths}
    by_name = {scan.stem: scan for scan in scans}
    places = {record["identity"] for record in folder.records.values()}
    new = cache(lambda: {s.content_if_readable() for s in scans if s.identity not in places})
    for stem, record in failures.items():
        namesake, gone = by_name.get(_plain(stem)), not os.path.exists(record["source"])
        known = record.get("scan_sha256")
        if namesake is None:
            moved = bool(gone and known) and known in new()
        elif gone and (not known or _move(record, namesake) in moves):
            moved = True  # with its neighbours, and perhaps mended since
        else:
            moved = bool(known) and known == namesake.content_if_readable()
        # Several series may share a folder, and one of them says nothing of another's failure.
        own_series = record["series_uid"] and os.path.isdir(record["source"])
        if moved or (PurePath(record["source"]) in above and not own_series):
            folder.forget(stem)


def _lost_sources(scans: Sequence[Found], folder: Folder) -> set[str]:
    """The identities of paths that give no scan now, and gave some of the results."""
    results = [record for record in folder.records.values() if has_result(record)]
    above = {path for record in results for path in _with_parents(record["source"])}
    series = {PurePath(record["source"]) for record in results if record["series_uid"]}

    def is_lost(scan: Found) -> bool:
        path, pattern = PurePath(scan.source), glob.escape(scan.name) != scan.name
        return path in above or (not os.path.lexists(path) and (pattern or path.parent in series))

    return {s.identity for s in scans if results and s.error and not s.series and is_lost(s)}


def _superseded(scan: Found, parts: dict[tuple[str, str], list[str]]) -> Iterator[str]:
    if not scan.series or not parts:
        return
    folders = {os.path.realpath(folder) for folder in {f.location.parent for f in scan.files}}
    sources = folders | {scan.source} if scan.series.distinction else folders - {scan.source}
    for source in sources:
        yield from parts.get((scan.series.uid, source), ())
