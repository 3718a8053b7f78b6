"""Give each scan a stem, which starts its files' names: that of its earlier results, or a new one."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePath

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import NOT_RUN, Record
from monai_triton.cohort.steps.claims import Claims, plain_stem
from monai_triton.cohort.steps.send import Sender
from monai_triton.core.errors import OutputError
from monai_triton.core.summary import some
from monai_triton.finding.channels import as_numbered
from monai_triton.finding.found import FoundScan
from monai_triton.finding.names import hide
from monai_triton.formats.files import folded


@dataclass(frozen=True)
class Job:
    """A scan, and its place in the results folder."""

    found: FoundScan
    stem: str | None  # None for a path that is not there now, and has results from when it was
    supersedes: tuple[str, ...] = ()  # earlier results that took its files together in another way
    records: tuple[Record, ...] = ()  # those of its case before any work, one for each model


# The jobs; by its old stem, each renamed case's new stem and its scan; and the displaced cases.
_Plan = tuple[list[Job], dict[str, tuple[str, FoundScan]], list[str]]


def plan_jobs(
    scans: Sequence[FoundScan], own: Container[str], folder: Folder, sender: Sender
) -> tuple[list[Job], dict[str, str]]:
    """Return a job for each scan, and the new stems, by the old, of results that were renamed.

    `own` has the identities of the scans that this run will do. The others are of other shares.
    """
    plan = _plan_cases if scans and scans[0].case else _plan_scans
    jobs, moved, displaced = plan(scans, own, folder, sender)
    cases = folder.cases()
    renamed = {r.name: r.renamed(*to) for stem, to in moved.items() for r in cases[stem]}
    staying = (r for stem in cases.keys() - {*moved, *displaced} for r in cases[stem])
    refuse_shared_stems([*staying, *renamed.values()])
    gone = [record for stem in displaced for record in cases[stem]]
    folder.roster.refuse_busy([*moved, *displaced, *(stem for stem, _ in moved.values())])
    for record in gone:
        folder.forget(record.name, "other scans have taken their names" * record.has_result or None)
    if renamed:
        folder.rename(renamed)
        pairs = some([f"{stem} to {to}" for stem, (to, _) in moved.items()])
        folder.notices.append(f"earlier results were renamed after their scans: {pairs}")
    now = folder.cases()
    jobs = [
        replace(
            job,
            records=tuple(now.get(job.stem or "", ())),
            supersedes=tuple(record.name for stem in job.supersedes for record in cases[stem]),
        )
        for job in jobs
    ]
    return jobs, {r.name: "" for r in gone} | {stem: r.name for stem, r in renamed.items()}


def refuse_shared_stems(records: Iterable[Record]) -> None:
    """Raise if a case is named like another with its model."""
    first: dict[str, Record] = {}
    for record in records:
        if (other := first.setdefault(folded(record.name), record)).tag != record.tag:
            raise OutputError(
                f"the cases {other.case_stem} and {record.case_stem} would both have files called "
                f"{record.name}; give one of them another name in a manifest"
            )


def _plan_scans(
    scans: Sequence[FoundScan], own: Container[str], folder: Folder, sender: Sender
) -> _Plan:
    """Name new results after their scans. If scans have swapped names, their results follow."""
    share = [scan for scan in scans if scan.identity in own]
    _forget_failed_channels(share, folder)
    claims, records = Claims(scans, own, folder, sender), folder.first_records()
    places = {r.identity: stem for stem, r in records.items() if not r.has_result}
    stems = {s.identity: places[s.identity] for s in scans if s.identity in places} | claims.stems
    claiming = (scan for scan in scans if scan.identity in claims.stems)
    moves = {_move(records[claims.stems[scan.identity]], scan) for scan in claiming}
    _forget_waiting(scans, folder, set(stems.values()), sender.settings.identify)
    _forget_settled(share, folder, set(stems.values()), moves)

    displaced, misnamed = claims.displaced(), claims.misnamed()
    settled = stems.keys() | _lost_sources(scans, folder)
    new = [scan for scan in scans if scan.identity in misnamed or scan.identity not in settled]
    taken = folder.cases().keys() - {*displaced, *misnamed.values()}
    wanted = [stem_for(scan, sender.settings.identify) for scan in new]
    # A namesake counts though it has its results already, so that it does not matter which is first.
    staying = (scan for scan in scans if scan.identity in stems and scan.identity not in misnamed)
    earlier = ((stem_for(scan, sender.settings.identify), stems[scan.identity]) for scan in staying)
    suffixed = [name for name, stem in earlier if stem != name and plain_stem(stem) == name]
    uses = Counter(folded(stem) for stem in (*taken, *wanted, *suffixed))
    for scan, name in zip(new, wanted, strict=True):
        stem = name if uses[folded(name)] == 1 else f"{name}_{scan.identity[:8]}"
        while stem in taken:  # of a scan that was here before it moved
            stem += "_"
        stems[scan.identity] = stem

    parts = defaultdict(list)
    for stem, record in claims.free.items():
        if folder.roster.is_busy(stem):  # the job that has another part of it will drop it
            continue
        if record.series_uid and not record.distinction and stem in taken:
            parts[record.series_uid, record.source].append(stem)
        elif record.other_channels and stem in taken:
            parts["", record.source].append(stem)
    jobs = [Job(scan, stems.get(scan.identity), tuple(_superseded(scan, parts))) for scan in scans]
    moved = ((misnamed[scan.identity], scan) for scan in scans if scan.identity in misnamed)
    return jobs, {old: (stems[scan.identity], scan) for old, scan in moved}, displaced


def stem_for(scan: FoundScan, identify: bool) -> str:
    """Return what a new scan's files are called, unless another scan's are called so too."""
    return scan.stem if identify else hide(scan.stem, scan.aliases)


def _plan_cases(
    scans: Sequence[FoundScan], own: Container[str], folder: Folder, sender: Sender
) -> _Plan:
    """Take the stems from the manifest. A result that has another is renamed."""
    share = [scan for scan in scans if scan.identity in own]
    _forget_settled(share, folder, {scan.stem for scan in scans}, set())
    stems = Claims(scans, own, folder, sender).stems
    moved = {stems[s.identity]: s for s in scans if stems.get(s.identity, s.stem) != s.stem}
    renamed, cases = {stem: (scan.stem, scan) for stem, scan in moved.items()}, folder.cases()
    taken = (scan.stem for scan in moved.values() if scan.stem in cases)
    return [Job(scan, scan.stem) for scan in scans], renamed, [s for s in taken if s not in moved]


def _with_parents(source: str) -> tuple[PurePath, ...]:
    return PurePath(source), *PurePath(source).parents


def _move(record: Record, scan: FoundScan) -> tuple[str, str]:
    """Return the folder that a record's scan was in, and the one that it is in now."""
    return os.path.dirname(record.source), os.path.dirname(scan.source)


def _forget_failed_channels(scans: Sequence[FoundScan], folder: Folder) -> None:
    """Drop the row of a file that failed alone, as CASE_0000, and is now a channel of its case."""
    parts = ((part, scan) for scan in scans for part in scan.channels or [scan])
    own = {part.source: scan for part, scan in parts if as_numbered(part)}
    for record in _failures(folder):
        scan, name = own.get(record.source), re.search(r"_00\d\d$", plain_stem(record.case_stem))
        if scan and name and not scan.stem.endswith(name[0]):
            folder.forget(record.name)


def _failures(folder: Folder) -> list[Record]:
    """Return the records of the cases for which no model has a result, and no job is at work."""
    cases = (own for stem, own in folder.cases().items() if not folder.roster.is_busy(stem))
    return [record for own in cases if not own[0].has_result for record in own]


def _forget_waiting(
    scans: Sequence[FoundScan], folder: Folder, claimed: set[str], identify: bool
) -> None:
    """Drop the row of a scan that waited for its shard, and is now gone or in another place."""
    names = {stem_for(scan, identify) for scan in scans}
    for record in _failures(folder):
        if record.error_code == NOT_RUN and not (record.case or record.case_stem in claimed):
            moved = not names.isdisjoint([record.case_stem, plain_stem(record.case_stem)])
            if moved or not os.path.exists(record.source):
                folder.forget(record.name)


def _forget_settled(
    scans: Sequence[FoundScan], folder: Folder, claimed: set[str], moves: set[tuple[str, str]]
) -> None:
    """Drop an unclaimed failure's row once its path gives scans, or its scan is found elsewhere."""
    failures = [record for record in _failures(folder) if record.case_stem not in claimed]
    if not failures:
        return
    real = [scan for scan in scans if scan.series or not scan.error]
    above = {p for scan in real for p in _with_parents(scan.source)}
    above |= {PurePath(os.path.abspath(path)) for scan in real for path in scan.paths}
    by_name = {scan.stem: scan for scan in scans}
    places = {r.identity for r in folder.records.values() if r.error_code != NOT_RUN}
    new = cache(lambda: {s.content_if_readable() for s in scans if s.identity not in places})
    for record in failures:
        namesake, gone = (
            by_name.get(plain_stem(record.case_stem)),
            not os.path.exists(record.source),
        )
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
            folder.forget(record.name)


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
    """Yield the results of this scan's files among `parts`, which are by series UID and source."""
    for channel in filter(as_numbered, scan.channels[1:]):  # it was given first
        yield from parts.get(("", channel.source), ())
    if not scan.series or not parts:
        return
    folders = {os.path.realpath(folder) for folder in {f.location.parent for f in scan.files}}
    sources = folders | {scan.source} if scan.series.distinction else folders - {scan.source}
    for source in sources:
        yield from parts.get((scan.series.uid, source), ())
