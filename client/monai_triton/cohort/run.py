"""One run into a results folder: a few scans at a time, with the table and the page kept in step."""

import contextlib
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_triton.client import Client
from monai_triton.cohort import edits, overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import adopt_table, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.find import Job, plan_jobs
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.steps.withdraw import follow_manifest, withdraw_unlisted
from monai_triton.cohort.to_folder import enrol, to_folder
from monai_triton.core.errors import OutputError, ServerUnavailableError
from monai_triton.core.summary import some
from monai_triton.finding.found import Findings, FoundScan
from monai_triton.finding.inputs import Inputs
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, PAGE, PROVENANCE, TABLE
from monai_triton.rpc.connection import UnknownModelError
from monai_triton.rpc.monitor import OnProgress
from monai_triton.rpc.options import SegmentOptions

_REST_FACTOR = 20  # so that rewriting the table of a large cohort takes a twentieth of the time


def prepare(
    client: Client,
    inputs: Inputs,
    out: Path,
    settings: CohortSettings,
    findings: Findings | None = None,
) -> tuple[Sender, Findings]:
    """Check the options against the model, and find the scans unless given. Nothing is written."""
    try:
        model = client._describe(version=settings.version)
    except ServerUnavailableError:
        if inputs.manifest and not inputs.manifest.names_channels:  # name its faults too
            inputs.manifest.cases((), in_pacs=bool(inputs.pacs))
        raise
    model.require_task("segmentation")
    if settings.labels is not None or settings.probabilities:
        settings = settings.with_labels_of(card := client._version_card(settings.version))
        SegmentOptions(settings.mode, probabilities=settings.probabilities).check(model, card)
    findings = findings or inputs.find(model.limits, model.channels)
    _spare_manifest(inputs, out)
    settings = replace(settings, channels=tuple(model.channels))
    return Sender(client, settings.completed(model.limits, findings.scans, out)), findings


def prepare_folder(
    client: Client,
    inputs: Inputs,
    memory: FolderMemory,
    findings: Findings | None = None,
    waiting: OnProgress | None = None,
) -> tuple[Sender, Findings]:
    """Do as `prepare`, and keep to the folder's model. A folder with results needs no server."""
    out, settings = memory.path, replace(memory.stated, version=memory.version)
    try:
        sender, findings = prepare(client, inputs, out, settings, findings)
        served = client._identify(version=memory.version, progress=waiting)
        return Sender(client, memory.pin(sender.settings, served)), findings
    except UnknownModelError as error:
        if not memory.is_bound:
            raise
        raise memory.refusal(f"but {error}") from error
    except ServerUnavailableError as error:
        if not memory.is_bound:
            raise
        if inputs.manifest and inputs.manifest.names_channels:  # only the model knows its columns
            with Folder(out) as folder:
                overview.refresh(folder)
            raise
        limits, channels = memory.takes
        findings = findings or inputs.find(limits, channels)
        _spare_manifest(inputs, out)
        settings = settings.with_labels_of(memory.card).completed(limits, findings.scans, out)
        return Sender(client, memory.pin(settings, None), error), findings


def _spare_manifest(inputs: Inputs, out: Path) -> None:
    ours = {os.path.realpath(out / name) for name in (TABLE, PAGE, PROVENANCE, EVALUATION)}
    if inputs.manifest and os.path.realpath(file := inputs.manifest.file) in ours:
        raise OutputError(f"{file} is an input, and the results need its name; rename it")


def is_an_input(out: Path, typed: list[str]) -> bool:
    """Whether the results would go into a folder that was given as a scan."""
    if len(typed) > 1 and os.path.isdir(out / HIDDEN):
        return False  # `segment * -o results` names that folder too, from its second run on
    return os.path.isdir(out) and any(os.path.isdir(text) and out.samefile(text) for text in typed)


@contextlib.contextmanager
def cohort_run(
    sender: Sender, memory: FolderMemory, tell: Callable[[str], None]
) -> Iterator["CohortRun"]:
    """Open the folder for a run. However that ends, the table is written and notices are told."""
    out, settings = memory.path, sender.settings
    with Folder(
        out, overwrite=settings.overwrite, inputs=settings.inputs, access=settings.access
    ) as folder:
        run = CohortRun(sender, folder, memory)
        try:
            yield run
        finally:
            for notice in run.finish():
                tell(notice)


class CohortRun:
    """A run into an open results folder, as `cohort_run` gives it."""

    def __init__(self, sender: Sender, folder: Folder, memory: FolderMemory) -> None:
        self._sender, self._folder, self._memory = sender, folder, memory
        self._identify, self._stop = sender.settings.identify, threading.Event()
        self._listed = dict(folder.records)  # as the table has them at the start
        self._checked: set[str] = set()  # the stems whose masks this run has looked at
        adopt_table(folder)
        self._writer = overview.BackgroundWriter(self._write_table, _REST_FACTOR)

    def start(self, scans: Sequence[FoundScan], at_once: int) -> Iterator[Outcome]:
        """Yield the outcomes as they come, until one is fatal. Memory holds `at_once` scans."""
        stamps = {record.stamp for record in self._folder.records.values()}
        if any(scan.stamp not in stamps for scan in scans):
            self._folder.restrict()
        self._describe_earlier_results()
        follow_manifest(self._folder, scans)
        jobs, renamed = plan_jobs(scans, self._folder, self._sender)
        if renamed:
            write_table(self._folder, self._folder.records, self._identify, renamed)
            self._folder.history = list(self._folder.records.items())
        if not self._folder.overwrite:  # with no server, a case's turn may never come
            later = () if self._sender.unreachable else {job.stem for job in jobs}
            edits.take_edits(self._folder, skip=later)
        for job in jobs:
            enrol(self._sender, self._folder, job, self._memory)
        withdraw_unlisted(self._folder)
        if any(scan.case for scan in scans):
            self._name_other_cases({job.stem for job in jobs})
        return self._overlapped(jobs, min(at_once, len(jobs)))

    def _describe_earlier_results(self) -> None:
        """Add to each record what its model now says of itself, such as its regions."""
        settings = self._sender.settings
        for record in list(self._folder.records.values()):
            if settings.method and record.model == settings.pinned:
                self._folder.commit(record.with_method(settings.method))

    def _name_other_cases(self, listed: Container[str | None]) -> None:
        records = self._folder.records.items()
        if others := [r.case_name for s, r in records if s not in listed and not r.is_withdrawn]:
            self._folder.notices.append(
                f"the folder also has {some(sorted(others))}, from another manifest or from none, "
                "and they count in the cohort too; to drop a case, take it off its own manifest, or "
                "delete its masks and its report"
            )

    def _overlapped(self, jobs: list[Job], running: int) -> Iterator[Outcome]:
        waiting = deque([*jobs, *[None] * running])  # a None ends a thread
        finished: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                while not self._stop.is_set() and (job := waiting.popleft()):
                    outcome = to_folder(self._sender, self._folder, job, self._memory)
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
                yield replace(item, record=item.record.shown(identify=self._identify))

    def _mend_table(self, record: Record) -> None:
        """Have a row that has become wrong rewritten at once, in case the run is killed."""
        if record.has_result:
            self._checked.add(record.name)
            if self._listed.get(record.name, record).report != record.report:
                self._writer.ask()

    def _write_table(self) -> None:
        with self._folder.changing:
            write_table(self._folder, self._folder.records, self._identify)

    def finish(self) -> list[str]:
        """Stop the run, write the table and the page, and return the notices for the user."""
        self._stop.set()
        self._folder.close_to_results()
        try:
            self._sender.stop()
        finally:  # after a second Ctrl-C too
            self._writer.stop()
            notices = overview.publish(self._folder, identify=self._identify, checked=self._checked)
        self._folder.notices += notices
        if error := self._sender.unreachable:
            self._folder.notices.append(f"only what needs no server was done: {error}")
        return [*self._folder.all_notices(), *_repeated_scans(self._folder, self._identify)]


def _repeated_scans(folder: Folder, identify: bool) -> Iterator[str]:
    sources = defaultdict(list)
    for record in (record for record in folder.records.values() if record.has_result):
        series = record.series_uid and record.series_uid + record.distinction
        what = "series UID" if series else "content"
        sources[what, series or record.scan_sha256].append(record.shown(identify=identify).source)
    for (what, key), same in sources.items():
        if key and len(same) > 1:
            yield f"{len(same)} scans have the same {what}, and a row each: {', '.join(sorted(same)[:4])}"
