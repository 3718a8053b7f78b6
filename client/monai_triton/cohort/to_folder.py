"""Bring one scan's result in a results folder up to date, doing no more than that takes."""

import os
from dataclasses import replace
from functools import cached_property, partial

from monai_triton.cohort.memory import FolderMemory, OtherModelError
from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import NOT_RUN, UNUSABLE_EDIT, Record
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels
from monai_triton.cohort.steps.decide import Facts, Need, decide, mask_stays, why_set_aside
from monai_triton.cohort.steps.find import Job, stem_for
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Outcome, Sender, is_fatal
from monai_triton.cohort.steps.write import ENDINGS, MaskResult, Outputs, kinds_among
from monai_triton.core.errors import OutputError, ScanError, cause_of
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.replacing import may_replace

_SOURCES_KEPT = 5
_READ_OTHERWISE = "this result is of the scan as it was read earlier"
_OTHER_LABELS = (
    "its mask was made with {} and then edited, so it is kept as it is. For other labels choose "
    "another -o, or pass --overwrite to replace it"
)


def to_folder(sender: Sender, folder: Folder, job: Job, memory: FolderMemory) -> Outcome:
    """Read, send, write and record one scan. An error of any type becomes the outcome."""
    found = job.found
    if job.stem is None:
        assert found.error
        record = Record.of(found, stem_for(found, sender.settings.identify))
        return Outcome(record.failed(found, found.error))
    update = _Update(sender, folder, job, memory)
    try:
        outcome = update.run()
        for stem in job.supersedes if outcome.record.has_result else ():
            folder.forget(stem, "their scan is now read in another way")
        return outcome
    except Exception as error:
        outcome = sender.outcome_of(found, error, job.stem)
        try:
            # With no server, a file may only seem to be no scan of this model's.
            if not (sender.unreachable and found.error):
                update.record_failure(error)
        except Exception as second:  # the first cause is the one to show
            return replace(outcome, fatal=outcome.fatal or is_fatal(second))
        return outcome


def enrol(sender: Sender, folder: Folder, job: Job, memory: FolderMemory) -> None:
    """Give a manifest's case its row before any work, so that no run, however it ends, omits it."""
    found, waiting = job.found, ScanError("it has not been run yet", NOT_RUN)
    if not (found.case and job.stem) or job.stem in folder.damaged:
        return
    if (record := folder.records.get(job.stem)) is None:
        folder.commit(_Update(sender, folder, job, memory).new_record().failed(found, waiting))
        return
    record = record.replace(case=Record.of(found).case)
    if not record.has_result:
        other_scan = False
    elif found.error:
        other_scan = found.source != record.source
    else:
        other_scan = compare(record, found) is not Likeness.SAME_FILES
    if other_scan:  # its turn may never come
        outdated = "this result is of the scan that its case had earlier"
        record = record.failed(found, waiting).replace(superseded=True, outdated=outdated)
    folder.commit(record)


class _Update:
    """One scan, the record that it had before this run, and what the run wants of it."""

    def __init__(self, sender: Sender, folder: Folder, job: Job, memory: FolderMemory) -> None:
        assert job.stem
        self._sender, self._folder, self._found, self._stem = sender, folder, job.found, job.stem
        self._before = folder.records.get(job.stem) or Record.of(job.found, job.stem)
        self._settings = memory.settings_for(sender.settings, self._before, job.found)
        self._wanted = self._settings.made_from(job.found)
        self._thumbnail = folder.thumbnail(job.stem)

    @cached_property
    def _scan(self) -> Scan:
        return self._found.read(self._settings.limits)

    @cached_property
    def _earlier(self) -> EarlierResult:
        return EarlierResult(self._folder.path, self._before, self._settings.limits)

    def run(self) -> Outcome:
        if self._found.error:
            raise self._found.error
        facts = self._facts()
        need = decide(self._before, self._wanted, self._settings, facts)
        if need is Need.KEEP_FAILURE:
            return Outcome(self._before, reused=True)
        if need is Need.FAIL:
            raise OtherModelError(
                f"its result is of {self._before.model}, and is kept; --switch-model would set it "
                "aside"
            )
        # The digest is taken before the scan is read, so that the next run notices a change.
        known = None if facts.touched else self._before.scan_sha256
        record = self.new_record().replace(scan_sha256=known or self._found.content)
        if facts.reusable:
            record = self._with_acceptances(record)
        record = self._with_patient(record, facts)
        settings = self._before.made_from.settings
        with_same_mask = record.replace(made_from=self._wanted.replace(settings=settings))
        if need is Need.KEEP:
            self._folder.commit(with_same_mask)
            return Outcome(with_same_mask, reused=True)
        if need is Need.REWRITE and (result := self._recover()):
            return self._rewrite(with_same_mask, result)
        return self._segment(record, facts)

    def _facts(self) -> Facts:
        before, touched = self._before, self._before.stamp != self._found.stamp
        if not (before.has_result and before.model == self._wanted.model and self._is_same_scan()):
            return Facts(touched)
        earlier = self._earlier
        complete = earlier.is_complete(self._settings, earlier.digests) and self._thumbnail.exists()
        return Facts(touched, reusable=True, whole=earlier.whole, complete=complete)

    def _is_same_scan(self) -> bool:
        record, found = self._before, self._found
        if record.is_refused:  # the same files may be read rightly now
            likeness = compare_voxels(record, self._scan)
        elif record.series_uid or found.series:  # DICOM outputs repeat what its headers say
            likeness = compare(record, found)
        else:
            likeness = compare(record, found, lambda: self._scan)
        if likeness is Likeness.UNKNOWN:
            return self._earlier.has_measures_of(self._scan, self._sender)
        return likeness is not Likeness.CHANGED

    def new_record(self) -> Record:
        """Return the record with where its scan is now and what is wanted, and with no error."""
        found, before = self._found, self._before
        was_at = [source for source in (before.source, *before.was_at) if source != found.source]
        record = before.located(found).without_error()
        return record.replace(
            made_from=self._wanted,
            stamp=found.stamp,
            home=os.path.realpath(self._folder.path),
            other_channels=[channel.source for channel in found.channels[1:]] or None,
            was_at=was_at[:_SOURCES_KEPT] or None,
            outdated=None,
            superseded=None,
        )

    def _with_acceptances(self, record: Record) -> Record:
        """Go on accepting what was accepted for this scan, and judge a refused result anew."""
        accept = (*self._settings.accept, *self._earlier.report.get("accepted", ()))
        self._settings = replace(self._settings, accept=accept)
        if not record.is_refused:
            return record
        repeat = partial(self._sender.repeat, self._before.made_from, self._scan, accept)
        ask = None if self._sender.unreachable else repeat
        record = upgrade.judged_anew(record, self._scan, accept, ask)
        self._earlier = EarlierResult(self._folder.path, record, self._settings.limits)
        return record

    def _with_patient(self, record: Record, facts: Facts) -> Record:
        if not (self._settings.identify and self._found.series):
            return record.replace(patient=None)
        if record.patient and facts.reusable:
            return record
        scan = self._scan
        return record.replace(patient=scan.source.patient if isinstance(scan, DicomScan) else {})

    def _recover(self) -> MaskResult | None:
        """Return the result that the files hold, if it is to stay and can give what is asked for."""
        earlier, settings = self._earlier, self._settings
        try:
            result = earlier.recover(self._scan)
        except ScanError as error:
            if settings.overwrite and error.code == UNUSABLE_EDIT:
                return None
            raise
        if not (result and mask_stays(self._before, self._wanted, settings, bool(result.unedited))):
            return None
        enough = result.voxels is not None or earlier.is_complete(settings, result.in_place)
        return result if enough else None

    def _rewrite(self, record: Record, result: MaskResult) -> Outcome:
        labels = self._before.made_from.settings.labels
        other_labels = labels != self._wanted.settings.labels
        lacking = self._stem + ours.PROBABILITIES_ENDING not in result.in_place
        if self._settings.probabilities and lacking and not other_labels:
            # Only the model has them. The mask stays as it is, since it may have been edited.
            result = replace(result, probabilities=self._ask_model().probabilities)
        outputs = self._outputs(record, result)
        if other_labels:
            was = f"--labels {','.join(labels)}" if labels else "all labels"
            outputs.problems.append(OutputError(_OTHER_LABELS.format(was)))
        record = self._recorded(record, outputs)
        drawn = result.voxels is None or (not result.changed and self._thumbnail.exists())
        self._folder.commit(record, outputs.files, None if drawn else outputs.thumbnail())
        return Outcome(record, reused=not (result.changed or outputs.files or outputs.problems))

    def _segment(self, record: Record, facts: Facts) -> Outcome:
        before, result = self._before, self._ask_model()
        record = record.replace(versions=self._sender.versions, method=None)
        if not before.has_result and self._thumbnail.exists() and not self._settings.overwrite:
            record, result = self._with_lost_edits(record, result)
        outputs = self._outputs(record, result)
        if not any(self._stem + ENDINGS[f] in outputs.names for f in self._settings.mask_formats):
            raise outputs.problems[0]
        reason = why_set_aside(before, self._wanted, facts, all_written=not outputs.problems)
        record = self._recorded(record, outputs)
        self._folder.commit(record, outputs.files, outputs.thumbnail(), reason, outputs.strays())
        return Outcome(record)

    def _ask_model(self) -> MaskResult:
        return MaskResult.of(self._sender.segment(self._scan, self._settings), self._scan)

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
        earlier = EarlierResult(self._folder.path, stand_in, self._settings.limits)
        result = earlier.recover(self._scan) or new
        voxels = new.voxels if result.voxels is None else result.voxels
        return record, replace(result, voxels=voxels, probabilities=new.probabilities)

    def _outputs(self, record: Record, result: MaskResult) -> Outputs:
        """Encode the kinds of file that are asked for, and those that this model's result has."""
        same_model = self._before.has_result and self._before.model == self._wanted.model
        kinds = [*self._settings.kinds, *kinds_among(self._earlier.digests if same_model else ())]
        return Outputs(self._settings, self._folder.path, record, self._scan, result).add(kinds)

    def _recorded(self, record: Record, outputs: Outputs) -> Record:
        """Return the record with the result, its scan's checksum, and any problem in writing it."""
        checksums = upgrade.scan_checksums(self._scan, record)
        # One that still holds stays, since verdicts refer to it.
        checksum = record.scan_checksum if record.scan_checksum in checksums else checksums[0]
        record = outputs.finish().replace(scan_checksum=checksum)
        causes = "; ".join(dict.fromkeys(map(cause_of, outputs.problems)))
        return record.failed(self._found, OutputError(causes)) if causes else record

    def record_failure(self, error: Exception) -> None:
        """Record an error. It never removes an earlier result, but may mark that as outdated."""
        found, before = self._found, self._before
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
