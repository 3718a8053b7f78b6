"""One run into a results folder: a few scans at a time, with the table and the page kept in step.

Other runs may be at work there too. Each plans its cases and claims them in one turn, then writes
them without waiting for anyone, and in a last turn writes the table from all the records.
"""

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from monai_triton.cohort import overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import adopt_table, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.steps.find import Job
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.to_folder import to_folder
from monai_triton.cohort.to_folder.planning import Planning
from monai_triton.finding.found import FoundScan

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
    folder = Folder(
        memory.path, overwrite=settings.overwrite, inputs=settings.inputs, access=settings.access
    )

    def rewrite_table() -> None:
        with folder.turn(), folder.changing:
            write_table(folder, folder.records, settings.identify)

    def noted(outcome: Outcome) -> Outcome:
        record = outcome.record
        differs = listed.get(record.name, record).report != record.report
        if differs and record.has_result and not outcome.merged:
            writer.ask()  # its row is wrong now, and the run may be killed
            # With no server, an edit is taken in before its case has its turn.
            outcome = replace(outcome, reused=outcome.reused and not record.is_edited)
        return replace(outcome, record=record.shown(identify=settings.identify))

    def outcomes(jobs: list[Job]) -> Iterator[list[Outcome]]:
        do = partial(to_folder, sender, folder, memory=planning.memory)
        for of_scan in _overlapped(do, jobs, min(at_once, len(jobs)), stop):
            yield list(map(noted, of_scan))

    def end() -> None:
        stop.set()
        folder.close_to_results()
        try:
            sender.stop()
        finally:  # after a second Ctrl-C too
            writer.stop()
            _publish(folder, settings.identify)
        folder.notices += planning.what_is_left()
        if error := sender.unreachable:
            folder.notices.append(f"only what needs no server was done: {error}")
        for notice in (*folder.all_notices(), *_repeated_scans(folder, settings.identify)):
            tell(notice)

    for scan in scans:
        _ = scan.stamp  # now, so that no other job waits while all the files are looked up
    what = f"shard {settings.shard}" if settings.shard else "a run without --shard"
    with folder.joined(what, tell), contextlib.ExitStack() as ending:
        with folder.turn(patient=bool(settings.shard)):
            planning = Planning(sender, folder, memory, scans)
            # As the table has them. Shards fill in no row meanwhile, since that takes a turn.
            listed = {s: r for s, r in folder.records.items() if r.report or not settings.shard}
            adopt_table(folder)
            writer = overview.BackgroundWriter(rewrite_table, _REST_FACTOR)
            ending.callback(end)
            jobs = planning.claim()
        yield [job.found for job in jobs], outcomes(jobs)


def _publish(folder: Folder, identify: bool) -> None:
    """Write the table and the page. Of many jobs that end together, one does that for all."""
    folder.roster.end()
    with folder.turn():
        if not folder.roster.is_in_table:
            notices = overview.publish(folder, identify=identify)
            folder.notices += notices
            folder.roster.table_was_written()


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
