"""Which record is which scan's, and what a new scan's files are called.

A scan is known by its place, or else by its content, so that one that has moved counts once.
"""

import contextlib
import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from monai_triton.cohort.earlier import Earlier
from monai_triton.cohort.folder import Folder
from monai_triton.cohort.records import Record, has_result
from monai_triton.contract import Limits
from monai_triton.errors import MonaiTritonError
from monai_triton.formats.found import Found


@dataclass(frozen=True)
class Job:
    found: Found
    stem: str | None  # None for a path that is not there now, and has results from when it was
    supersedes: tuple[str, ...] = ()  # results of a part of its series, or of its volumes merged


def plan_jobs(scans: Sequence[Found], folder: Folder, limits: Limits) -> list[Job]:
    results = {stem: record for stem, record in folder.records.items() if has_result(record)}
    stems = _by_place(scans, results)
    free = _unclaimed(results, stems)
    _follow_moves([s for s in scans if s.identity not in stems], free, stems, folder, limits)
    failures = {stem: record for stem, record in folder.records.items() if stem not in results}
    stems = _by_place(scans, failures) | stems
    _forget_settled(scans, _unclaimed(failures, stems), folder)

    above = {str(p) for record in results.values() for p in _with_parents(record["source"])}
    series_folders = {record["source"] for record in results.values() if record["series_uid"]}
    new = [
        scan
        for scan in scans
        if scan.identity not in stems and not _is_lost_source(scan, above, series_folders)
    ]
    # Case-blind, as macOS and Windows are.
    uses = Counter(stem.casefold() for stem in (*folder.records, *(scan.stem for scan in new)))
    for scan in new:
        stem = scan.stem if uses[scan.stem.casefold()] == 1 else f"{scan.stem}_{scan.identity[:8]}"
        while stem in folder.records:  # of a scan that was here before it moved
            stem += "_"
        stems[scan.identity] = stem
    parts = defaultdict(list)
    for stem, record in free.items():
        if record["series_uid"] and not record.get("distinction"):
            parts[record["series_uid"], record["source"]].append(stem)
    return [Job(scan, stems.get(scan.identity), tuple(_superseded(scan, parts))) for scan in scans]


def _by_place(scans: Sequence[Found], records: dict[str, Record]) -> dict[str, str]:
    places = {record["identity"]: stem for stem, record in records.items()}
    return {scan.identity: places[scan.identity] for scan in scans if scan.identity in places}


def _unclaimed(records: dict[str, Record], stems: dict[str, str]) -> dict[str, Record]:
    claimed = set(stems.values())
    return {stem: record for stem, record in records.items() if stem not in claimed}


def _follow_moves(
    scans: list[Found],
    free: dict[str, Record],
    stems: dict[str, str],
    folder: Folder,
    limits: Limits,
) -> None:
    """Moves the records that these scans claim from `free` to `stems`."""
    known: dict[tuple[str | None, str | None], list[str]] = defaultdict(list)
    for stem, record in free.items():
        mark = record.get("scan_sha256") or record["made_from"]["input"]
        known[mark, _plain(stem)].append(stem)
        known[mark, None].append(stem)
        if "scan_sha256" not in record:
            known[None, _plain(stem)].append(stem)
    hashed = any("scan_sha256" in record for record in free.values())
    # Namesakes first, in case two scans have the same content.
    for by_name in (True, False):
        for scan in (scan for scan in scans if free and scan.identity not in stems):
            with contextlib.suppress(MonaiTritonError):
                marks = [scan.content] if hashed else []
                marks += [scan.fingerprint()] if scan.files else []
                same = (
                    s
                    for mark in marks
                    for s in known.get((mark, scan.stem if by_name else None), ())
                )
                claimed = next((s for s in same if s in free and _has_moved(free[s], scan)), None)
                if not claimed and not by_name:
                    unproven = (s for s in known.get((None, scan.stem), ()) if s in free)
                    claimed = next((s for s in unproven if _may_be(folder, s, scan, limits)), None)
                if claimed:
                    stems[scan.identity] = claimed
                    del free[claimed]


def _plain(stem: str) -> str:
    return re.sub(r"_[0-9a-f]{8}_*$", "", stem)


def _has_moved(record: Record, scan: Found) -> bool:
    """A copy of a file under another name, beside the original, is a scan of its own."""
    same_name = PurePath(record["source"]).name == PurePath(scan.source).name
    return bool(scan.series) or same_name or not os.path.exists(record["source"])


def _may_be(folder: Folder, stem: str, scan: Found, limits: Limits) -> bool:
    """A record with no digest of its scan has only its mask to go by."""
    record = folder.records[stem]
    if record["series_uid"] != (scan.series.uid if scan.series else ""):
        return False
    fits = Earlier(folder.path, stem, record, limits).fits(scan.read(limits))
    return bool(fits) or (fits is not None and not os.path.exists(record["source"]))


def _with_parents(source: str) -> tuple[PurePath, ...]:
    return PurePath(source), *PurePath(source).parents


def _forget_settled(scans: Sequence[Found], failures: dict[str, Record], folder: Folder) -> None:
    """A failure is no row any more once its path gives scans, or its scan is found elsewhere."""
    if not failures:
        return
    real = [scan for scan in scans if scan.series or not scan.error]
    above = {p for scan in real for p in _with_parents(scan.source)}
    above |= {PurePath(os.path.abspath(path)) for scan in real for path in scan.paths}
    names = {scan.stem for scan in scans}
    for stem, record in failures.items():
        moved = _plain(stem) in names and not os.path.exists(record["source"])
        # Several series may share a folder, and one of them says nothing of another's failure.
        own_series = record["series_uid"] and os.path.isdir(record["source"])
        if moved or (PurePath(record["source"]) in above and not own_series):
            folder.forget(stem)


def _is_lost_source(scan: Found, above: set[str], series_folders: set[str]) -> bool:
    if not scan.error or scan.series or not above:
        return False
    path = PurePath(scan.source)
    gone = not os.path.lexists(path)
    return str(path) in above or (
        gone and (str(path.parent) in series_folders or glob.escape(scan.name) != scan.name)
    )


def _superseded(scan: Found, parts: dict[tuple[str, str], list[str]]) -> Iterator[str]:
    if not scan.series or not parts:
        return
    folders = {os.path.realpath(folder) for folder in {f.location.parent for f in scan.files}}
    sources = folders | {scan.source} if scan.series.distinction else folders - {scan.source}
    for source in sources:
        yield from parts.get((scan.series.uid, source), ())
