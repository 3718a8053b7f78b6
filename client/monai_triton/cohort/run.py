"""One run into a results folder: a few scans at a time, with the table and the page kept in step."""

import contextlib
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from monai_triton.client import Client
from monai_triton.cohort import edits, overview
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import adopt_table, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import in_cohort
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.find import Job, plan_jobs
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.steps.withdraw import follow_manifest, withdraw_unlisted
from monai_triton.cohort.to_folder import enrol, to_folder
from monai_triton.core.errors import OutputError, ServerUnavailableError, UnknownModelError
from monai_triton.core.summary import some
from monai_triton.finding.found import Findings, FoundScan
from monai_triton.finding.inputs import Inputs
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, PAGE, PROVENANCE, TABLE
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
    ours = {os.path.realpath(out / name) for name in (TABLE, PAGE, PROVENANCE, EVALUATION)}
    if inputs.manifest and os.path.realpath(file := inputs.manifest.file) in ours:
        raise OutputError(f"{file} is an input, and the results need its name; rename it")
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
        settings = settings.with_labels_of(memory.card).completed(limits, findings.scans, out)
        return Sender(client, memory.pin(settings, None), error), findings


def is_an_input(out: Path, typed: list[str]) -> bool:
    """Whether the results would go into a folder that was given as a scan."""
    if len(typed) > 1 and os.path.isdir(out / HIDDEN):
        return False  # `segment * -o results` names that folder too, from its second run on
    return os.path.isdir(out) and any(os.path.isdir(text) and out.samefile(text) for text in typed)


@contextlib.contextmanager
def cohort_run(
    sender: Sender,
    memory: FolderMemory,
    scans: Sequence[FoundScan],
    at_once: int,
    tell: Callable[[str], None],
) -> Iterator[Iterator[Outcome]]:
    """Give the outcomes as they come. However the run ends, its table and notices are given too."""
    settings, stop = sender.settings, threading.Event()
    checked: set[str] = set()  # the stems whose masks this run has looked at

    def rewrite_table() -> None:
        with folder.changing:
            write_table(folder, folder.records, settings.identify)

    def outcomes(jobs: list[Job]) -> Iterator[Outcome]:
        do = partial(to_folder, sender, folder, memory=memory)
        for outcome in _overlapped(do, jobs, min(at_once, len(jobs)), stop):
            if (record := outcome.record).has_result:
                checked.add(record.name)
                if listed.get(record.name, record).report != record.report:
                    writer.ask()  # its row is wrong now, and the run may be killed
                    # With no server, an edit is taken in before its case has its turn.
                    outcome = replace(outcome, reused=outcome.reused and not record.is_edited)
            yield replace(outcome, record=record.shown(identify=settings.identify))

    with Folder(
        memory.path, overwrite=settings.overwrite, inputs=settings.inputs, access=settings.access
    ) as folder:
        listed = dict(folder.records)  # as the table has them at the start
        adopt_table(folder)
        writer = overview.BackgroundWriter(rewrite_table, _REST_FACTOR)
        try:
            yield outcomes(_enrolled(sender, folder, memory, scans))
        finally:
            stop.set()
            folder.close_to_results()
            try:
                sender.stop()
            finally:  # after a second Ctrl-C too
                writer.stop()
                notices = overview.publish(folder, identify=settings.identify, checked=checked)
            folder.notices += notices
            if error := sender.unreachable:
                folder.notices.append(f"only what needs no server was done: {error}")
            for notice in (*folder.all_notices(), *_repeated_scans(folder, settings.identify)):
                tell(notice)


def _enrolled(
    sender: Sender, folder: Folder, memory: FolderMemory, scans: Sequence[FoundScan]
) -> list[Job]:
    """Bring the folder's records in step with the scans and the model, and return the jobs."""
    settings, stamps = sender.settings, {record.stamp for record in folder.records.values()}
    if any(scan.stamp not in stamps for scan in scans):
        folder.restrict()
    for record in list(folder.records.values()):
        if settings.method and record.model == settings.pinned:
            folder.commit(record.with_method(settings.method))  # it may now name its regions
    follow_manifest(folder, scans)
    jobs, renamed = plan_jobs(scans, folder, sender)
    if renamed:
        write_table(folder, folder.records, settings.identify, renamed)
        folder.history = list(folder.records.items())
    stems = {job.stem for job in jobs}
    if not folder.overwrite:  # with no server, a case's turn may never come
        edits.take_edits(folder, skip=() if sender.unreachable else stems)
    for job in jobs:
        enrol(sender, folder, job, memory)
    withdraw_unlisted(folder)
    others = [r.case_name for stem, r in in_cohort(folder.records).items() if stem not in stems]
    if others and any(scan.case for scan in scans):
        folder.notices.append(
            f"the folder also has {some(sorted(others))}, from another manifest or from none, "
            "and they count in the cohort too; to drop a case, take it off its own manifest, or "
            "delete its masks and its report"
        )
    return jobs


def _overlapped(
    do: Callable[[Job], Outcome], jobs: list[Job], running: int, stop: threading.Event
) -> Iterator[Outcome]:
    """Do the jobs in `running` threads, until an outcome is fatal or `stop` is set."""
    waiting = deque([*jobs, *[None] * running])  # a None ends a thread
    finished: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            while not stop.is_set() and (job := waiting.popleft()):
                if (outcome := do(job)).fatal:
                    stop.set()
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
            yield item


def _repeated_scans(folder: Folder, identify: bool) -> Iterator[str]:
    sources = defaultdict(list)
    for record in (record for record in folder.records.values() if record.has_result):
        series = record.series_uid and record.series_uid + record.distinction
        what = "series UID" if series else "content"
        sources[what, series or record.scan_sha256].append(record.shown(identify=identify).source)
    for (what, key), same in sources.items():
        if key and len(same) > 1:
            yield f"{len(same)} scans have the same {what}, and a row each: {', '.join(sorted(same)[:4])}"
