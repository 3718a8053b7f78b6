"""Bring one scan's results in a results folder up to date, doing no more than that takes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TypeVar

from monai_triton.cohort import merged
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.memory.model import OtherModelError
from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import NOT_RUN, UNUSABLE_EDIT, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels
from monai_triton.cohort.steps.decide import Facts, Need, decide, mask_stays, why_set_aside
from monai_triton.cohort.steps.find import Job, stem_for
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Outcome, Sender, is_fatal
from monai_triton.cohort.steps.write import ENDINGS, MaskResult, Outputs, kinds_among
from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError, cause_of
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.replacing import may_replace
from monai_triton.result import Segmentation

_T = TypeVar("_T")
_Rest = Callable[[MaskResult], Outcome]  # what is left to do once the model has answered
_SOURCES_KEPT = 5
_READ_OTHERWISE = "this result is of the scan as it was read earlier"
_OF_EARLIER_SCAN = "this result is of the scan that its case had earlier"
_OTHER_LABELS = (
    "its mask was made with {} and then edited, so it is kept as it is. For other labels choose "
    "another -o, or pass --overwrite to replace it"
)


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
            folder.commit(_followed(record, found, read, folder))
        for stem in job.supersedes if any(each.record.has_result for each in outcomes) else ():
            folder.forget(stem, "their scan is now read in another way")
        fresh = {update.before.name: update.made for update in updates if update.made}
        stems = {record.name for record in (*job.records, *(update.before for update in updates))}
        return [*outcomes, *merged.update(folder, memory.merged, stems, read, fresh)]
    except Exception as error:
        return [*outcomes, sender.outcome_of(found, error, updates[0].before)]


def enrol(sender: Sender, folder: Folder, job: Job, memory: FolderMemory) -> None:
    """Give a manifest's case its rows before any work, so that no run, however it ends, omits it."""
    found, waiting = job.found, ScanError("it has not been run yet", NOT_RUN)
    if not (found.case and job.stem):
        return
    for record in (folder.records[earlier.name] for earlier in job.records):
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
) -> list["_Update"]:
    updates = []
    for model, usual in zip(memory.models, sender.models, strict=True):
        before = memory.record_of(job, model.name)
        before = folder.records.get(before.name, before)
        settings = model.settings_for(usual, before, job.found)
        updates.append(_Update(sender, folder, job.found, read, before, settings))
    return updates


def _others(folder: Folder, job: Job, updates: Sequence["_Update"]) -> list[Record]:
    """Return the case's records of the models that this run leaves alone."""
    run = {update.before.name for update in updates}
    return [folder.records[record.name] for record in job.records if record.name not in run]


def _followed(record: Record, found: FoundScan, read: Callable[[], Scan], folder: Folder) -> Record:
    """Return a record with where its scan is now, or marked as outdated if that has changed."""
    if found.error:
        return record
    if not record.has_result:
        return _moved(record, found, folder)
    try:
        likeness = _likeness(record, found, read)
    except MonaiTritonError:
        likeness = compare(record, found)
    if likeness is Likeness.CHANGED:
        return record.replace(superseded=True, outdated=_OF_EARLIER_SCAN)
    if likeness is Likeness.UNKNOWN:
        return record
    record = record.without_error() if record.error_code == NOT_RUN else record
    return _moved(record, found, folder).replace(outdated=None, superseded=None)


def _likeness(record: Record, found: FoundScan, read: Callable[[], Scan]) -> Likeness:
    if record.is_refused:  # the same files may be read rightly now
        return compare_voxels(record, read())
    if record.series_uid or found.series:  # DICOM outputs repeat what its headers say
        return compare(record, found)
    return compare(record, found, read)


def _moved(record: Record, found: FoundScan, folder: Folder) -> Record:
    """Return the record with where its scan and its folder are now."""
    was_at = [source for source in (record.source, *record.was_at) if source != found.source]
    return record.located(found).replace(
        home=os.path.realpath(folder.path),
        other_channels=[channel.source for channel in found.channels[1:]] or None,
        was_at=was_at[:_SOURCES_KEPT] or None,
    )


class _Update:
    """One scan and one model: the record that it had before this run, and what the run wants of it.

    `begin` does all that needs no model. It gives the outcome, or the rest of the work for `finish`.
    """

    def __init__(
        self,
        sender: Sender,
        folder: Folder,
        found: FoundScan,
        read: Callable[[], Scan],
        before: Record,
        settings: CohortSettings,
    ) -> None:
        self._sender, self._folder, self._found, self._read = sender, folder, found, read
        self.before, self.settings, self._stem = before, settings, before.name
        self._wanted = settings.made_from(found)
        self._thumbnail = folder.thumbnail(before.name)
        self.made: MaskResult | None = (
            None  # what the model has given in this run, once it is written
        )

    @property
    def _scan(self) -> Scan:
        return self._read()

    @cached_property
    def _earlier(self) -> EarlierResult:
        return EarlierResult(self._folder.path, self.before, self.settings.limits)

    def attempt(self, step: Callable[[], _T]) -> _T | Outcome:
        """Take a step. An error of any type becomes the outcome."""
        try:
            return step()
        except Exception as error:
            return self._failed(error)

    def _failed(self, error: Exception) -> Outcome:
        outcome = self._sender.outcome_of(self._found, error, self.before)
        try:
            # With no server, a file may only seem to be no scan of this model's.
            if not (self._sender.unreachable and self._found.error):
                self._record_failure(error)
        except Exception as second:  # the first cause is the one to show
            return replace(outcome, fatal=outcome.fatal or is_fatal(second))
        return outcome

    def begin(self) -> Outcome | _Rest:
        if self._found.error:
            raise self._found.error
        facts = self._facts()
        need = decide(self.before, self._wanted, self.settings, facts)
        if need is Need.KEEP_FAILURE:
            return Outcome(self.before, reused=True)
        if need is Need.FAIL:
            raise OtherModelError(
                f"its result is of {self.before.model}, and is kept; --switch-model would set it "
                "aside"
            )
        # The digest is taken before the scan is read, so that the next run notices a change.
        known = None if facts.touched else self.before.scan_sha256
        record = self.new_record().replace(scan_sha256=known or self._found.content)
        if facts.reusable:
            record = self._with_acceptances(record)
        record = self._with_patient(record, facts)
        settings = self.before.made_from.settings
        with_same_mask = record.replace(made_from=self._wanted.replace(settings=settings))
        if need is Need.KEEP:
            self._folder.commit(with_same_mask)
            return Outcome(with_same_mask, reused=True)
        if not (need is Need.REWRITE and (result := self._recover())):
            return partial(self._segment, record, facts)
        if not self._lacks_probabilities(result):
            return self._rewrite(with_same_mask, result)
        # Only the model has them. The mask stays as it is, since it may have been edited.
        return lambda new: self._rewrite(
            with_same_mask, replace(result, probabilities=new.probabilities)
        )

    def finish(self, rest: _Rest, answer: Segmentation | Exception) -> Outcome:
        if isinstance(answer, Exception):
            return self._failed(answer)
        return self.attempt(lambda: rest(MaskResult.of(answer, self._scan)))

    def _facts(self) -> Facts:
        before, touched = self.before, self.before.stamp != self._found.stamp
        if not (before.has_result and before.model == self._wanted.model and self._is_same_scan()):
            return Facts(touched)
        earlier = self._earlier
        complete = earlier.is_complete(self.settings, earlier.digests) and self._thumbnail.exists()
        return Facts(touched, reusable=True, whole=earlier.whole, complete=complete)

    def _is_same_scan(self) -> bool:
        likeness = _likeness(self.before, self._found, self._read)
        if likeness is Likeness.UNKNOWN:
            return self._earlier.has_measures_of(self._scan, self._sender)
        return likeness is not Likeness.CHANGED

    def new_record(self) -> Record:
        """Return the record with where its scan is now and what is wanted, and with no error."""
        record = _moved(self.before, self._found, self._folder).without_error()
        return record.replace(
            made_from=self._wanted, stamp=self._found.stamp, outdated=None, superseded=None
        )

    def _with_acceptances(self, record: Record) -> Record:
        """Go on accepting what was accepted for this scan, and judge a refused result anew."""
        accept = (*self.settings.accept, *self._earlier.report.get("accepted", ()))
        self.settings = replace(self.settings, accept=accept)
        if not record.is_refused:
            return record
        repeat = partial(self._sender.repeat, self.before.made_from, self._scan, accept)
        ask = None if self._sender.unreachable else repeat
        record = upgrade.judged_anew(record, self._scan, accept, ask)
        self._earlier = EarlierResult(self._folder.path, record, self.settings.limits)
        return record

    def _with_patient(self, record: Record, facts: Facts) -> Record:
        if not (self.settings.identify and self._found.series):
            return record.replace(patient=None)
        if record.patient and facts.reusable:
            return record
        scan = self._scan
        return record.replace(patient=scan.source.patient if isinstance(scan, DicomScan) else {})

    def _recover(self) -> MaskResult | None:
        """Return the result that the files hold, if it is to stay and can give what is asked for."""
        earlier, settings = self._earlier, self.settings
        try:
            result = earlier.recover(self._scan)
        except ScanError as error:
            if settings.overwrite and error.code == UNUSABLE_EDIT:
                return None
            raise
        if not (result and mask_stays(self.before, self._wanted, settings, bool(result.unedited))):
            return None
        enough = result.voxels is not None or earlier.is_complete(settings, result.in_place)
        return result if enough else None

    def _lacks_probabilities(self, result: MaskResult) -> bool:
        same_labels = self.before.made_from.settings.labels == self._wanted.settings.labels
        lacking = self._stem + ours.PROBABILITIES_ENDING not in result.in_place
        return self.settings.probabilities and lacking and same_labels

    def _rewrite(self, record: Record, result: MaskResult) -> Outcome:
        labels = self.before.made_from.settings.labels
        outputs = self._outputs(record, result)
        if labels != self._wanted.settings.labels:
            was = f"--labels {','.join(labels)}" if labels else "all labels"
            outputs.problems.append(OutputError(_OTHER_LABELS.format(was)))
        record = self._recorded(record, outputs)
        drawn = result.voxels is None or (not result.changed and self._thumbnail.exists())
        self._folder.commit(record, outputs.files, None if drawn else outputs.thumbnail())
        return Outcome(record, reused=not (result.changed or outputs.files or outputs.problems))

    def _segment(self, record: Record, facts: Facts, result: MaskResult) -> Outcome:
        before = self.before
        record = record.replace(versions=self._sender.versions, method=None)
        if not before.has_result and self._thumbnail.exists() and not self.settings.overwrite:
            record, result = self._with_lost_edits(record, result)
        outputs = self._outputs(record, result)
        if not any(self._stem + ENDINGS[f] in outputs.names for f in self.settings.mask_formats):
            raise outputs.problems[0]
        reason = why_set_aside(before, self._wanted, facts, all_written=not outputs.problems)
        record = self._recorded(record, outputs)
        self._folder.commit(record, outputs.files, outputs.thumbnail(), reason, outputs.strays())
        self.made = result
        return Outcome(record)

    def _with_lost_edits(self, record: Record, new: MaskResult) -> tuple[Record, MaskResult]:
        """Compare the files of a scan whose record is gone with the model's new result.

        Return a record that lists those that may be edited, and the result with any edit in them.
        """
        paths = (self._folder.path / name for name in sorted(ours.output_names(self._stem)))
        record = record.replace(outputs=[path.name for path in paths if not may_replace(path)])
        drawn_at = self._thumbnail.stat().st_mtime_ns
        if any(path.stat().st_mtime_ns > drawn_at for path in self._found.paths):
            return record, new  # they may be of another scan, and are set aside
        masks = [name for name in record.outputs if not name.endswith(ours.PROBABILITIES_ENDING)]
        stand_in = record.replace(outputs=masks, report=new.report, mask_checksum=new.checksum)
        earlier = EarlierResult(self._folder.path, stand_in, self.settings.limits)
        result = earlier.recover(self._scan) or new
        voxels = new.voxels if result.voxels is None else result.voxels
        return record, replace(result, voxels=voxels, probabilities=new.probabilities)

    def _outputs(self, record: Record, result: MaskResult) -> Outputs:
        """Encode the kinds of file that are asked for, and those that this model's result has."""
        same_model = self.before.has_result and self.before.model == self._wanted.model
        kinds = [*self.settings.kinds, *kinds_among(self._earlier.digests if same_model else ())]
        return Outputs(self.settings, self._folder.path, record, self._scan, result).add(kinds)

    def _recorded(self, record: Record, outputs: Outputs) -> Record:
        """Return the record with the result, its scan's checksum, and any problem in writing it."""
        checksums = upgrade.scan_checksums(self._scan, record)
        # One that still holds stays, since verdicts refer to it.
        checksum = record.scan_checksum if record.scan_checksum in checksums else checksums[0]
        record = outputs.finish().replace(scan_checksum=checksum)
        causes = "; ".join(dict.fromkeys(map(cause_of, outputs.problems)))
        return record.failed(self._found, OutputError(causes)) if causes else record

    def _record_failure(self, error: Exception) -> None:
        """Record an error. It never removes an earlier result, but may mark that as outdated."""
        found, before = self._found, self.before
        if not before.has_result:
            record = self.new_record().replace(report=None, scan_sha256=found.content_if_readable())
            self._folder.commit(record.failed(found, error))
        elif found.files and all(path.exists() for path in found.paths):
            record, likeness = before.failed(found, error), compare(before, found)
            if likeness is Likeness.CHANGED:
                record = record.replace(superseded=True)
            if found.error or likeness is not Likeness.SAME_FILES:
                record = record.replace(outdated=_READ_OTHERWISE)
            elif record.error_code != UNUSABLE_EDIT and not before.is_refused:
                return
            self._folder.commit(record)
