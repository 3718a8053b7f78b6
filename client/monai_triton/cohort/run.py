"""One run into a results folder: a few scans at a time, with the table and the page kept in step.

Other runs may be at work there too. Each plans its cases and claims them in one turn, then writes
them without waiting for anyone, and in a last turn writes the table from all the records.
"""

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial

from monai_triton.cohort import edits, merged, overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import adopt_table, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.records import NOT_RUN, in_cohort
from monai_triton.cohort.settings import CohortSettings, Shard
from monai_triton.cohort.steps.find import Job, plan_jobs, refuse_shared_stems, stem_for
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.steps.share import Shares
from monai_triton.cohort.steps.withdraw import follow_manifest, withdraw_unlisted
from monai_triton.cohort.to_folder import enrol, to_folder
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.formats.outputs.ours import TABLE

_REST_FACTOR = 20  # so that rewriting the table of a large cohort takes a twentieth of the time


@contextlib.contextmanager
def cohort_run(
    sender: Sender,
    memory: FolderMemory,
    scans: Sequence[FoundScan],
    at_once: int,
    tell: Callable[[str], None],
) -> Iterator[tuple[list[FoundScan], Iterator[list[Outcome]]]]:
    """Give the scans that are this job's, and their outcomes as they come.

    However the run ends, its table and notices are given too.
    """
    settings, stop = sender.settings, threading.Event()
    checked: set[str] = set()  # the stems whose masks this run has looked at
    folder = Folder(
        memory.path, overwrite=settings.overwrite, inputs=settings.inputs, access=settings.access
    )

    def rewrite_table() -> None:
        with folder.turn(), folder.changing:
            write_table(folder, folder.records, settings.identify)

    def noted(outcome: Outcome) -> Outcome:
        if (record := outcome.record).has_result and not outcome.merged:
            checked.add(record.name)
            if listed.get(record.name, record).report != record.report:
                writer.ask()  # its row is wrong now, and the run may be killed
                # With no server, an edit is taken in before its case has its turn.
                outcome = replace(outcome, reused=outcome.reused and not record.is_edited)
        return replace(outcome, record=record.shown(identify=settings.identify))

    def outcomes(jobs: list[Job]) -> Iterator[list[Outcome]]:
        do = partial(to_folder, sender, folder, memory=memory)
        for of_scan in _overlapped(do, jobs, min(at_once, len(jobs)), stop):
            yield list(map(noted, of_scan))

    def end() -> None:
        stop.set()
        folder.close_to_results()
        try:
            sender.stop()
        finally:  # after a second Ctrl-C too
            writer.stop()
            _publish(folder, settings, checked, elsewhere)
        if error := sender.unreachable:
            folder.notices.append(f"only what needs no server was done: {error}")
        for notice in (*folder.all_notices(), *_repeated_scans(folder, settings.identify)):
            tell(notice)

    what = f"shard {settings.shard}" if settings.shard else "a run without --shard"
    with folder.joined(what, tell), contextlib.ExitStack() as ending:
        with folder.turn(patient=bool(settings.shard)):
            memory = memory.renewed(folder)
            sender.take([m.held_to(s) for m, s in zip(memory.models, sender.models, strict=True)])
            way, shards = _way(sender, memory), _other_shards(folder, scans, settings.shard)
            own = {scan.identity for scan in scans} - shards.keys()
            folder.roster.refuse_other_ways(way)
            folder.roster.refuse_busy([s.stem for s in scans if s.case and s.identity in own], own)
            listed = dict(folder.records)  # as the table has them at the start
            adopt_table(folder)
            writer = overview.BackgroundWriter(rewrite_table, _REST_FACTOR)
            elsewhere: list[tuple[Job, Shard]] = []
            ending.callback(end)
            jobs = _enrolled(sender, folder, memory, scans, own)
            elsewhere += [(j, shards[j.found.identity]) for j in jobs if j.found.identity in shards]
            jobs = [job for job in jobs if job.found.identity in own]
            folder.roster.claim(way, _stems(jobs, memory), own)
        yield [job.found for job in jobs], outcomes(jobs)


def _other_shards(
    folder: Folder, scans: Sequence[FoundScan], shard: Shard | None
) -> dict[str, Shard]:
    """Deal out the scans, and return by identity the shard of each that is not this job's."""
    if not shard:
        return {}
    (shares := Shares(scans, folder.path)).write(folder)
    return {s.identity: its for s in scans if (its := shares.shard_of(s, shard.total)) != shard}


def _way(sender: Sender, memory: FolderMemory) -> str:
    """Describe all in which jobs must agree, if their results are to be those of one job."""
    models = sorted(
        f"{each.pinned} with --mode {each.mode} --{'no-' * (not each.keep_largest)}keep-largest "
        f"--labels {','.join(each.labels or ['all'])}"
        for each in sender.models
    )
    merged = [f"merged as {', '.join(memory.merged)}"] * bool(memory.merged)
    return " and ".join([*models, *merged, *["--identify"] * sender.settings.identify])


def _stems(jobs: Sequence[Job], memory: FolderMemory) -> Iterator[str]:
    """Yield the stem of each case and each record that these jobs may change."""
    for job in jobs:
        if job.stem:
            yield from (job.stem, *job.supersedes, *(record.name for record in job.records))
            yield from (memory.record_of(job, name).name for name in memory.names)


def _enrolled(
    sender: Sender,
    folder: Folder,
    memory: FolderMemory,
    scans: Sequence[FoundScan],
    own: Container[str],
) -> list[Job]:
    """Bring the folder's records in step with the scans and the model, and return all the jobs."""
    settings, stamps = sender.settings, {record.stamp for record in folder.records.values()}
    if any(scan.stamp not in stamps for scan in scans):
        folder.restrict()
    for stem in memory.abandoned:
        if stem in folder.records and not folder.records[stem].has_result:
            folder.forget(stem)
    methods = {model.pinned: model.method for model in sender.models}
    for record in folder.unclaimed.values():
        if method := methods.get(record.model):
            folder.commit(record.with_method(method))  # it may now name its regions
    follow_manifest(folder, scans)
    jobs, renamed = plan_jobs(scans, own, folder, sender)
    if renamed:
        write_table(folder, folder.records, settings.identify, renamed)
        folder.history = list(folder.records.items())
    wanted = [memory.record_of(job, name) for job in jobs if job.stem for name in memory.names]
    refuse_shared_stems([*folder.records.values(), *wanted])
    stems, cases = {record.name for record in wanted}, {job.stem for job in jobs}
    MergeOrder(models=memory.merged).write(folder)
    if not folder.overwrite:  # with no server, a case's turn may never come
        edits.take_edits(folder, skip=() if sender.unreachable else stems)
    for job in jobs:
        enrol(sender, folder, job, memory, own=job.found.identity in own)
    withdraw_unlisted(folder)
    merged.follow(folder, () if sender.unreachable else cases, identify=settings.identify)
    others = {r.case_name for r in in_cohort(folder.records).values() if r.case_stem not in cases}
    if others and any(scan.case for scan in scans):
        folder.notices.append(
            f"the folder also has {some(sorted(others))}, from another manifest or from none, "
            "and they count in the cohort too; to drop a case, take it off its own manifest, or "
            "delete its masks and its report"
        )
    return jobs


def _publish(
    folder: Folder,
    settings: CohortSettings,
    checked: Container[str],
    elsewhere: Sequence[tuple[Job, Shard]],
) -> None:
    """Write the table and the page, and say what they still lack. `elsewhere` are others' cases."""
    folder.roster.end()
    with folder.turn():
        if not folder.roster.is_in_table:  # of many jobs that end together, one writes for all
            folder.notices += overview.publish(folder, identify=settings.identify, checked=checked)
            folder.roster.table_was_written()
    begun = {r.case_stem for r in folder.records.values() if r.error_code != NOT_RUN}
    lacking = [
        shard
        for job, shard in elsewhere
        # With its inputs in another place, a case's results do not have the stem that we planned.
        if job.stem and begun.isdisjoint([job.stem, stem_for(job.found, settings.identify)])
    ]
    if running := len(folder.roster.others):
        folder.notices.append(f"{running} other job(s) are at work, so {TABLE} is not yet whole")
    elif lacking:
        folder.notices.append(
            f"{TABLE} is not yet whole: {len(lacking)} case(s) wait for --shard "
            f"{some([str(shard) for shard in sorted(set(lacking))], 20)}"
        )


def _overlapped(
    do: Callable[[Job], list[Outcome]], jobs: list[Job], running: int, stop: threading.Event
) -> Iterator[list[Outcome]]:
    """Do the jobs in `running` threads, until an outcome is fatal or `stop` is set."""
    waiting = deque([*jobs, *[None] * running])  # a None ends a thread
    finished: queue.SimpleQueue[list[Outcome] | BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            while not stop.is_set() and (job := waiting.popleft()):
                outcomes = do(job)
                if any(outcome.fatal for outcome in outcomes):
                    stop.set()
                finished.put(outcomes)
        except BaseException as error:
            finished.put(error)
        finished.put(None)

    for _ in range(running):
        # Daemons, unlike a ThreadPoolExecutor's threads, do not hold up Ctrl-C.
        threading.Thread(target=work, daemon=True).start()
    for _ in range(running):
        while (item := finished.get()) is not None:  # each thread ends with a None
            if isinstance(item, BaseException):
                raise item
            yield item


def _repeated_scans(folder: Folder, identify: bool) -> Iterator[str]:
    sources = defaultdict(list)
    for record in (record for record in folder.first_records().values() if record.has_result):
        series = record.series_uid and record.series_uid + record.distinction
        what = "series UID" if series else "content"
        sources[what, series or record.scan_sha256].append(record.shown(identify=identify).source)
    for (what, key), same in sources.items():
        if key and len(same) > 1:
            yield f"{len(same)} scans have the same {what}, and a row each: {', '.join(sorted(same)[:4])}"
