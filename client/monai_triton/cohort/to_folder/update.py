"""Bring one model's result for one scan up to date, doing no more than that takes."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from monai_triton.cohort.memory.model import OtherModelError
from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import UNUSABLE_EDIT, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels
from monai_triton.cohort.steps.decide import Facts, Need, decide, mask_stays, why_set_aside
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Outcome, Sender, is_fatal
from monai_triton.cohort.steps.write import ENDINGS, MaskResult, Outputs, kinds_among
from monai_triton.core.errors import OutputError, ScanError, cause_of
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
_OTHER_LABELS = (
    "its mask was made with {} and then edited, so it is kept as it is. For other labels choose "
    "another -o, or pass --overwrite to replace it"
)


def likeness_of(record: Record, found: FoundScan, read: Callable[[], Scan]) -> Likeness:
    """Compare a scan with the one that a result is of, as strictly as that result needs."""
    if record.is_refused:  # the same files may be read rightly now
        return compare_voxels(record, read())
    if record.series_uid or found.series:  # DICOM outputs repeat what its headers say
        return compare(record, found)
    return compare(record, found, read)


def moved(record: Record, found: FoundScan, folder: Folder) -> Record:
    """Return the record with where its scan and its folder are now."""
    was_at = [source for source in (record.source, *record.was_at) if source != found.source]
    return record.located(found).replace(
        home=os.path.realpath(folder.path),
        other_channels=[channel.source for channel in found.channels[1:]] or None,
        was_at=was_at[:_SOURCES_KEPT] or None,
    )


class ModelUpdate:
    """One scan and one model: the record that it had before this run, and what is wanted."""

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
        """Do all that needs no model. Return the outcome, or the rest of the work for `finish`."""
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
        """Write and record the model's answer."""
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
        likeness = likeness_of(self.before, self._found, self._read)
        if likeness is Likeness.UNKNOWN:
            return self._earlier.has_measures_of(self._scan, self._sender)
        return likeness is not Likeness.CHANGED

    def new_record(self) -> Record:
        """Return the record with where its scan is now and what is wanted, and with no error."""
        record = moved(self.before, self._found, self._folder).without_error()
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
        if "study_date" in record.patient and facts.reusable:  # earlier releases kept no date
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
