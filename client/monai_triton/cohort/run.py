"""One run into a results folder: a few scans at a time, with the table and the page kept in step."""

import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from monai_triton.client import Client
from monai_triton.cohort import edits, overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import write_table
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
    """Check the options against the model, and find the scans if need be. Nothing is written."""
    try:
        model = client._describe(version=settings.version)
    except ServerUnavailableError:
        if inputs.manifest and not inputs.manifest.names_channels:  # it can be mended meanwhile
            inputs.manifest.cases((), in_pacs=bool(inputs.pacs))
        raise
    model.require_task("segmentation")
    if settings.labels is not None or settings.probabilities:
        settings = settings.with_labels_of(card := client._version_card(settings.version))
        SegmentOptions(settings.mode, probabilities=settings.probabilities).check(model, card)
    findings = _found(inputs, out, findings or inputs.find(model.limits, model.channels))
    settings = replace(settings, channels=tuple(model.channels))
    return Sender(client, settings.completed(model.limits, findings.scans, out)), findings


def prepare_study(
    client: Client,
    inputs: Inputs,
    study: FolderMemory,
    findings: Findings | None = None,
    waiting: OnProgress | None = None,
) -> tuple[Sender, Findings]:
    """As `prepare`, and pinned to the folder's model. A folder with results needs no server."""
    out, settings = study.path, replace(study.stated, version=study.version)
    try:
        sender, findings = prepare(client, inputs, out, settings, findings)
        served = client._identify(version=study.version, progress=waiting)
        return Sender(client, study.pin(sender.settings, served)), findings
    except UnknownModelError as error:
        if not study.is_bound:
            raise
        raise study.refusal(f"but {error}") from error
    except ServerUnavailableError as error:
        if not study.is_bound:
            raise
        if inputs.manifest and inputs.manifest.names_channels:  # only the model knows its columns
            with Folder(out) as folder:
                overview.refresh(folder)
            raise
        limits, channels = study.takes
        findings = _found(inputs, out, findings or inputs.find(limits, channels))
        settings = settings.with_labels_of(study.card).completed(limits, findings.scans, out)
        return Sender(client, study.pin(settings, None), error), findings


def _found(inputs: Inputs, out: Path, findings: Findings) -> Findings:
    ours = {os.path.realpath(out / name) for name in (TABLE, PAGE, PROVENANCE, EVALUATION)}
    if inputs.manifest and os.path.realpath(file := inputs.manifest.file) in ours:
        raise OutputError(f"{file} is an input, and the results need its name; rename it")
    return findings


def open_folder(out: Path, settings: CohortSettings) -> Folder:
    """For a `CohortRun`. The settings are the sender's."""
    return Folder(out, overwrite=settings.overwrite, inputs=settings.inputs, access=settings.access)


def is_an_input(out: Path, typed: list[str]) -> bool:
    """Whether the results would go into a folder that was given as a scan."""
    if len(typed) > 1 and os.path.isdir(out / HIDDEN):
        return False  # `segment * -o results` names that folder too, from its second run on
    return os.path.isdir(out) and any(os.path.isdir(text) and out.samefile(text) for text in typed)


class CohortRun:
    """Call `start`, take the outcomes, and call `finish` however that ends."""

    def __init__(self, sender: Sender, folder: Folder, study: FolderMemory) -> None:
        self._sender, self._folder, self._study = sender, folder, study
        self._identify, self._stop = sender.settings.identify, threading.Event()
        self._listed = dict(folder.records)  # as the table has them at the start
        self._checked: set[str] = set()  # the stems whose masks this run has looked at
        self._rest_until, self._behind = 0.0, False
        overview.recognise(folder)

    def start(self, scans: Sequence[FoundScan], at_once: int) -> Iterator[Outcome]:
        """Outcomes as they come, until one is fatal. Memory holds only `at_once` scans."""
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
            own = () if self._sender.unreachable else {job.stem for job in jobs}
            edits.take_edits(self._folder, skip=own)
        for job in jobs:
            enrol(self._sender, self._folder, job, self._study)
        withdraw_unlisted(self._folder)
        if any(scan.case for scan in scans):
            self._name_other_cases({job.stem for job in jobs})
        return self._overlapped(jobs, min(at_once, len(jobs)))

    def _describe_earlier_results(self) -> None:
        """A model that was added again may have more to say, such as its regions."""
        settings = self._sender.settings
        for record in list(self._folder.records.values()):
            if settings.method and record.model == settings.pinned:
                self._folder.commit(record.with_method(settings.method))

    def _name_other_cases(self, listed: Container[str | None]) -> None:
        records = self._folder.records.items()
        if others := [r.case_name for s, r in records if s not in listed and not r.is_withdrawn]:
            self._folder.notices.append(
                f"the folder also has {some(sorted(others))}, from another manifest or from none, "
                "and they count in the study too; to drop a case, take it off its own manifest, or "
                "delete its masks and its report"
            )

    def _overlapped(self, jobs: list[Job], running: int) -> Iterator[Outcome]:
        waiting, lock = iter(jobs), threading.Lock()
        finished: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()

        def next_job() -> Job | None:
            with lock:
                return None if self._stop.is_set() else next(waiting, None)

        def work() -> None:
            try:
                while job := next_job():
                    outcome = to_folder(self._sender, self._folder, job, self._study)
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
        """A row that has become wrong is rewritten at once, in case the run is killed."""
        stem = record.name
        if not record.has_result:
            return
        self._checked.add(stem)
        self._behind |= stem in self._listed and self._listed[stem].report != record.report
        if self._behind and (started := time.monotonic()) >= self._rest_until:
            with self._folder.changing:
                write_table(self._folder, self._folder.records, self._identify)
            self._behind = False
            self._rest_until = started + _REST_FACTOR * (time.monotonic() - started)

    def finish(self) -> list[str]:
        """Stop, write the table and the page, and give the notices for the user."""
        self._stop.set()
        self._folder.close_to_results()
        try:
            self._sender.stop()
        finally:  # after a second Ctrl-C too
            overview.publish(self._folder, identify=self._identify, checked=self._checked)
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
