"""One run into a results folder: a few scans at a time, with the table and the page kept in step."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from monai_triton.cohort.record.added import write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.page import render_page
from monai_triton.cohort.record.records import FORMAT_VERSION, Record, has_digests, has_result
from monai_triton.cohort.record.table import render_table
from monai_triton.cohort.steps.find import Job, plan_jobs
from monai_triton.cohort.steps.read import Earlier
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.to_folder import to_folder
from monai_triton.core.report import ProbeReport, warning
from monai_triton.core.summary import some
from monai_triton.finding.found import Found
from monai_triton.formats.outputs.ours import PAGE, REPORTS, TABLE

_REST_FACTOR = 20  # so that rewriting the table of a large cohort takes a twentieth of the time


class Run:
    """Call `start`, take the outcomes, and call `finish` however that ends."""

    def __init__(self, sender: Sender, folder: Folder, model: ProbeReport) -> None:
        self._sender, self._folder, self._model = sender, folder, model
        self._identify, self._stop = sender.settings.identify, threading.Event()
        self._listed = listed = dict(folder.records)  # as the table has them at the start
        self._checked: set[str] = set()  # the stems whose masks this run has looked at
        self._rest_until, self._behind = 0.0, False
        folder.recognise(TABLE, (render_table(listed, identify=i) for i in (False, True)))
        folder.recognise(PAGE, (render_page(folder, listed, identify=i) for i in (False, True)))

    def start(self, scans: Sequence[Found], at_once: int) -> Iterator[Outcome]:
        """Outcomes as they come, until one is fatal. Memory holds only `at_once` scans."""
        jobs, renamed = plan_jobs(scans, self._folder, self._sender)
        if renamed:
            write_table(self._folder, self._folder.records, self._identify, renamed)
            self._folder.history = list(self._folder.records.items())
        return self._overlapped(jobs, min(at_once, len(jobs)))

    def _overlapped(self, jobs: list[Job], running: int) -> Iterator[Outcome]:
        waiting, lock = iter(jobs), threading.Lock()
        finished: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()

        def next_job() -> Job | None:
            with lock:
                return None if self._stop.is_set() else next(waiting, None)

        def work() -> None:
            try:
                while job := next_job():
                    outcome = to_folder(self._sender, self._folder, job, self._model)
                    if outcome.fatal:
                        self._stop.set()
                    finished.put(outcome)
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
                self._mend_table(item.record)
                yield item

    def _mend_table(self, record: Record) -> None:
        """A row that has become wrong is rewritten at once, in case the run is killed."""
        stem = record.get("name")
        if stem is None or not has_result(record):
            return
        self._checked.add(stem)
        self._behind |= stem in self._listed and self._listed[stem]["report"] != record["report"]
        if self._behind and (started := time.monotonic()) >= self._rest_until:
            with self._folder.changing:
                write_table(self._folder, self._folder.records, self._identify)
            self._behind = False
            self._rest_until = started + _REST_FACTOR * (time.monotonic() - started)

    def finish(self) -> list[str]:
        """Stop, write the table and the page, and give the notices for the user."""
        folder = self._folder
        self._stop.set()
        folder.close_to_results()
        records = {stem: self._as_on_disk(stem, record) for stem, record in folder.records.items()}
        records |= {stem: _damaged(stem) for stem in folder.damaged}
        write_table(folder, records, self._identify)
        page = render_page(folder, records, identify=self._identify)
        folder.publish(PAGE, page, identified=self._identify)
        if names := list(dict.fromkeys(folder.changes.set_aside)):
            folder.notices.append(
                f"set aside in {folder.changes.aside}, not replaced: {some(names, 20)}"
            )
        return [*dict.fromkeys(folder.notices), *_repeated_scans(folder)]

    def _as_on_disk(self, stem: str, record: Record) -> Record:
        """Flags a result whose mask has changed, and which this run did not measure again."""
        if stem in self._checked or not has_result(record):
            return record
        now = Earlier(self._folder.path, stem, record, self._sender.settings.limits)
        changed = now.changed if has_digests(record) else []
        if not changed and now.masks:
            return record
        state = f"{' and '.join(changed)} changed" if changed else "its mask is gone"
        message = f"{state} after these measures were taken; run its scan again"
        edited = [warning("edited", f"{name} was edited, and is kept") for name in changed]
        report = now.report | {"warnings": [*now.report["warnings"], *edited]}
        return record | {"report": report, "outdated": message}


def _repeated_scans(folder: Folder) -> Iterator[str]:
    sources = defaultdict(list)
    for record in filter(has_result, folder.records.values()):
        series = record["series_uid"] and record["series_uid"] + record.get("distinction", "")
        what = "series UID" if series else "content"
        sources[what, series or record.get("scan_sha256")].append(record["source"])
    for (what, key), same in sources.items():
        if key and len(same) > 1:
            yield f"{len(same)} scans have the same {what}, and a row each: {', '.join(sorted(same)[:4])}"


def _damaged(stem: str) -> Record:
    """A stand-in, with just enough for a row and for the page."""
    blank = dict.fromkeys(("source", "study_uid", "series_uid", "series_description"), "")
    error = f"{REPORTS}/{stem}.json is damaged; its masks are kept. Run its scan again"
    own = {"format_version": FORMAT_VERSION, "outputs": [], "report": None, "error": error}
    return cast(Record, blank | own)
