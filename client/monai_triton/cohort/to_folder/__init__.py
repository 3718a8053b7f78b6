"""One scan in a results folder: it is read and sent once, however many models need it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from monai_triton.cohort import merged
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import NOT_RUN, Record
from monai_triton.cohort.steps.compare import Likeness, compare
from monai_triton.cohort.steps.find import Job, stem_for
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.to_folder.update import ModelUpdate, likeness_of, moved
from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.result import Segmentation

_OF_EARLIER_SCAN = "this result is of the scan that its case had earlier"


def to_folder(sender: Sender, folder: Folder, job: Job, memory: FolderMemory) -> list[Outcome]:
    """Read and send one scan, and write and record what each model makes of it.

    An error of any type becomes the outcome of the models that it concerns.
    """
    found = job.found
    if job.stem is None:
        assert found.error
        record = Record.of(found, stem_for(found, sender.settings.identify))
        return [Outcome(record.failed(found, found.error))]
    read = _read_once(found, sender.settings.limits)
    updates = _updates(sender, folder, job, memory, read)
    begun = [update.attempt(update.begin) for update in updates]
    waiting = [u.settings for u, step in zip(updates, begun, strict=True) if callable(step)]
    answers: list[Segmentation | Exception] = []
    try:
        answers += sender.segment(read(), waiting) if waiting else ()
    except Exception as error:
        answers += [error.with_traceback(None)] * len(waiting)  # or a cycle would hold the scan
    outcomes = [
        update.finish(step, answers.pop(0)) if callable(step) else step
        for update, step in zip(updates, begun, strict=True)
    ]
    if memory.several:
        outcomes = [replace(o, model=name) for o, name in zip(outcomes, memory.names, strict=True)]
    try:
        for record in _others(folder, job, updates):
            followed = _followed(record, found, read, folder)
            folder.commit(_identified_like(followed, outcomes[0].record, sender.settings.identify))
        for stem in job.supersedes if any(each.record.has_result for each in outcomes) else ():
            folder.forget(stem, "their scan is now read in another way")
        fresh = {update.before.name: update.made for update in updates if update.made}
        stems = {record.name for record in (*job.records, *(update.before for update in updates))}
        return [*outcomes, *merged.update(folder, memory.merged, stems, read, fresh)]
    except Exception as error:
        return [*outcomes, sender.outcome_of(found, error, updates[0].before)]


def enrol(sender: Sender, folder: Folder, job: Job, memory: FolderMemory, *, own: bool) -> None:
    """Give a case its rows before any work, so that no run, however it ends, omits it.

    A case of another share only gets the rows that it lacks.
    """
    found, waiting = job.found, ScanError("it has not been run yet", NOT_RUN)
    if not job.stem or folder.roster.is_busy(job.stem):
        return
    for record in (folder.records[earlier.name] for earlier in job.records if own and found.case):
        record = record.replace(case=Record.of(found).case)
        if not record.has_result:
            other_scan = False
        elif found.error:
            other_scan = found.source != record.source
        else:
            other_scan = compare(record, found) is not Likeness.SAME_FILES
        if other_scan:  # its turn may never come
            record = record.failed(found, waiting).replace(
                superseded=True, outdated=_OF_EARLIER_SCAN
            )
        folder.commit(record)
    for update in _updates(
        sender, folder, job, memory, partial(found.read, sender.settings.limits)
    ):
        if not (update.before.name in folder.records or update.before.name in folder.damaged):
            folder.commit(update.new_record().failed(found, waiting))


def _read_once(found: FoundScan, limits: Limits) -> Callable[[], Scan]:
    """Return a function that gives the scan, or raises its error, however often it is called."""

    @cache
    def attempt() -> Scan | Exception:
        found.content_if_readable()  # before the voxels, so that the next run notices a change
        try:
            return found.read(limits)
        except Exception as error:
            return error

    def read() -> Scan:
        if isinstance(scan := attempt(), Exception):
            raise scan
        return scan

    return read


def _updates(
    sender: Sender, folder: Folder, job: Job, memory: FolderMemory, read: Callable[[], Scan]
) -> list[ModelUpdate]:
    updates = []
    for model, usual in zip(memory.models, sender.models, strict=True):
        before = memory.record_of(job, model.name)
        before = folder.records.get(before.name, before)
        settings = model.settings_for(usual, before, job.found)
        updates.append(ModelUpdate(sender, folder, job.found, read, before, settings))
    return updates


def _others(folder: Folder, job: Job, updates: Sequence[ModelUpdate]) -> list[Record]:
    """Return the case's records of the models that this run leaves alone."""
    run = {update.before.name for update in updates}
    return [folder.records[record.name] for record in job.records if record.name not in run]


def _followed(record: Record, found: FoundScan, read: Callable[[], Scan], folder: Folder) -> Record:
    """Return a record with where its scan is now, or marked as outdated if that has changed."""
    if found.error and not (record.has_result and found.files):
        return record
    if not record.has_result:
        return moved(record, found, folder)
    try:
        likeness = likeness_of(record, found, read)
    except MonaiTritonError:
        likeness = compare(record, found)
    if likeness is Likeness.CHANGED:
        return record.replace(superseded=True, outdated=_OF_EARLIER_SCAN)
    if found.error or likeness is Likeness.UNKNOWN:
        return record
    record = record.without_error() if record.error_code == NOT_RUN else record
    return moved(record, found, folder).replace(outdated=None, superseded=None)


def _identified_like(record: Record, ran: Record, identify: bool) -> Record:
    """Return another model's record, which names its patient only if this run's does."""
    wanted = [name for name in record.made_from.wanted if name != "identify"]
    patient = record.patient if record.superseded else ran.patient or record.patient
    return record.replace(
        made_from=record.made_from.replace(wanted=wanted + ["identify"] * identify),
        patient=patient if identify and patient else None,
    )
