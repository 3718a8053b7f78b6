"""Bring one scan's result in a results folder up to date, doing no more than that takes."""

import os
from dataclasses import replace
from functools import cached_property

from monai_triton.cohort.memory import FolderMemory, OtherModelError
from monai_triton.cohort.record import upgrade
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import NOT_RUN, UNUSABLE_EDIT, Record
from monai_triton.cohort.steps.compare import Likeness, compare, compare_voxels
from monai_triton.cohort.steps.decide import Facts, Need, decide, mask_stays
from monai_triton.cohort.steps.find import Job, stem_for
from monai_triton.cohort.steps.read import EarlierResult
from monai_triton.cohort.steps.send import Outcome, Sender, is_fatal
from monai_triton.cohort.steps.write import ENDINGS, MaskResult, Outputs, kinds_among
from monai_triton.core.errors import OutputError, ScanError, cause_of
from monai_triton.core.report import ReportWarning
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.replacing import digest_at, is_as_written

_SOURCES_KEPT = 5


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
        folder.commit(_Update(sender, folder, job, memory).updated().failed(found, waiting))
        return
    record = record.replace(case=Record.of(found).case)
    if record.has_result and not _may_be_of(record, job):  # its turn may never come
        outdated = "this result is of the scan that its case had earlier"
        record = record.failed(found, waiting).replace(superseded=True, outdated=outdated)
    folder.commit(record)


def _may_be_of(record: Record, job: Job) -> bool:
    if job.found.error:
        return job.found.source == record.source
    return compare(record, job.found) is Likeness.SAME_FILES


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

    def run(self) -> Outcome:
        found, before = self._found, self._before
        if found.error:
            raise found.error
        earlier = self._read(before) if before.has_result else None
        facts = self._facts(earlier)
        need = decide(before, self._wanted, self._settings, facts)
        if need is Need.KEEP_FAILURE:
            return Outcome(before, reused=True)
        if need is Need.FAIL:
            raise OtherModelError(
                f"its result is of {before.model}, and is kept; --switch-model would set it aside"
            )
        # Taken before the scan is read, so that the next run notices a change meanwhile.
        content = (before.stamp == found.stamp and before.scan_sha256) or found.content
        if earlier and facts.reusable:
            earlier = self._with_acceptances(earlier)
        record = self.updated(earlier).replace(scan_sha256=content)
        if need is Need.KEEP:
            return self._keep(record)
        if need is Need.REWRITE and earlier and (result := self._recover(earlier)):
            return self._rewrite(record, earlier, result)
        return self._segment(record, earlier, facts)

    def _read(self, record: Record) -> EarlierResult:
        return EarlierResult(self._folder.path, record, self._settings.limits)

    def _facts(self, earlier: EarlierResult | None) -> Facts:
        touched = self._before.stamp != self._found.stamp
        if (
            not earlier
            or self._before.model != self._wanted.model
            or not self._is_same_scan(earlier)
        ):
            return Facts(touched)
        complete = earlier.is_complete(self._settings, earlier.digests) and self._thumbnail.exists()
        return Facts(touched, reusable=True, whole=earlier.whole, complete=complete)

    def _is_same_scan(self, earlier: EarlierResult) -> bool:
        record, found = earlier.record, self._found
        if record.is_refused:  # the same files may be read rightly now
            likeness = compare_voxels(record, self._scan)
        elif record.series_uid or found.series:  # DICOM outputs repeat what its headers say
            likeness = compare(record, found)
        else:
            likeness = compare(record, found, lambda: self._scan)
        if likeness is Likeness.UNKNOWN:
            return earlier.has_measures_of(self._scan, self._sender)
        return likeness is not Likeness.CHANGED

    def _with_acceptances(self, earlier: EarlierResult) -> EarlierResult:
        """Keep the codes that were accepted for this scan, and judge a refused result anew."""
        accept = (*self._settings.accept, *earlier.report.get("accepted", ()))
        self._settings = replace(self._settings, accept=accept)
        if not (record := earlier.record).is_refused:
            return earlier

        def ask_server() -> list[ReportWarning]:
            return self._sender.repeat(record.made_from, self._scan, accept).report["warnings"]

        asking = None if self._sender.unreachable else ask_server
        return self._read(upgrade.judged_anew(record, self._found.name, self._scan, accept, asking))

    def updated(self, earlier: EarlierResult | None = None) -> Record:
        """Return the record with where its scan is now and what is wanted, and with no error."""
        found, record = self._found, earlier.record if earlier else self._before
        was_at = [source for source in (record.source, *record.was_at) if source != found.source]
        return (
            record.located(found)
            .without_error()
            .replace(
                made_from=self._wanted,
                stamp=found.stamp,
                home=os.path.realpath(self._folder.path),
                other_channels=[channel.source for channel in found.channels[1:]] or None,
                was_at=was_at[:_SOURCES_KEPT] or None,
                outdated=None,
                superseded=None,
            )
        )

    def _patient(self, known: dict[str, str]) -> dict[str, str] | None:
        if not (self._settings.identify and self._found.series):
            return None
        return known or (
            dict(self._scan.source.patient) if isinstance(self._scan, DicomScan) else {}
        )

    def _with_same_mask(self, record: Record) -> Record:
        """Return the record with the settings that made its mask, whatever this run's are."""
        made_from = self._wanted.replace(settings=self._before.made_from.settings)
        return record.replace(made_from=made_from, patient=self._patient(record.patient))

    def _keep(self, record: Record) -> Outcome:
        self._folder.commit(record := self._with_same_mask(record))
        return Outcome(record, reused=True)

    def _recover(self, earlier: EarlierResult) -> MaskResult | None:
        """Return the result that the files hold, if it is to stay and can give what is asked for."""
        try:
            result = earlier.recover(self._scan)
        except ScanError as error:
            if self._settings.overwrite and error.code == UNUSABLE_EDIT:
                return None
            raise
        if not result or not mask_stays(
            self._before, self._wanted, self._settings, edited=result.unedited is not None
        ):
            return None
        enough = result.voxels is not None or earlier.is_complete(self._settings, result.in_place)
        return result if enough else None

    def _rewrite(self, record: Record, earlier: EarlierResult, result: MaskResult) -> Outcome:
        labels = self._before.made_from.settings.labels
        other_labels = labels != self._wanted.settings.labels
        lacking = self._stem + ours.PROBABILITIES_ENDING not in result.in_place
        if self._settings.probabilities and lacking and not other_labels:
            # Only the model has them. The mask stays as it is, since it may have been edited.
            result = replace(result, probabilities=self._ask_model().probabilities)
        outputs = self._outputs(result, self._before.outputs, kinds_among(earlier.digests))
        if other_labels:
            outputs.problems.append(_edited_with_other_labels(labels))
        stored = [] if result.changed else record.stored
        record = self._recorded(self._with_same_mask(record), outputs, earlier, stored)
        drawn = result.voxels is None or (not result.changed and self._thumbnail.exists())
        self._folder.commit(record, outputs.files, None if drawn else outputs.thumbnail())
        return Outcome(record, reused=not (result.changed or outputs.files or outputs.problems))

    def _segment(self, record: Record, earlier: EarlierResult | None, facts: Facts) -> Outcome:
        before, result = self._before, self._ask_model()
        patient = self._patient(record.patient if facts.reusable else {})
        record = record.replace(versions=self._sender.versions, method=None, patient=patient)
        listed, same_model = before.outputs, before.model == self._wanted.model
        if not earlier and self._thumbnail.exists() and not self._settings.overwrite:
            result, listed = self._with_lost_edits(record, result)
        kinds = kinds_among(earlier.digests) if earlier and same_model else []
        outputs = self._outputs(result, listed, kinds)
        if not any(self._stem + ENDINGS[f] in outputs.names for f in self._settings.mask_formats):
            raise outputs.problems[0]
        record, reason = self._recorded(record, outputs, earlier, []), None
        if earlier and not facts.reusable:
            reason = (
                "their scan has changed"
                if same_model
                else f"they are of another model: {before.model}"
            )
        elif earlier and (before.is_edited or outputs.problems):
            reason = "they could not all be made again as they were"
        self._folder.commit(record, outputs.files, outputs.thumbnail(), reason, outputs.strays())
        return Outcome(record)

    def _ask_model(self) -> MaskResult:
        return MaskResult.of(self._sender.segment(self._scan, self._settings), self._scan)

    def _with_lost_edits(self, record: Record, new: MaskResult) -> tuple[MaskResult, list[str]]:
        """Compare the files of a scan whose record is gone with the model's new result.

        Return the result with any edit that they hold, and the names of those that may be edited.
        """
        paths = (self._folder.path / name for name in sorted(ours.output_names(self._stem)))
        listed = [path.name for path in paths if digest_at(path) and not is_as_written(path)]
        drawn_at = self._thumbnail.stat().st_mtime_ns
        if any(path.stat().st_mtime_ns > drawn_at for path in self._found.paths):
            return new, listed  # they may be of another scan, and are set aside
        masks = [name for name in listed if not name.endswith(ours.PROBABILITIES_ENDING)]
        stand_in = record.replace(outputs=masks, report=new.report, mask_checksum=new.checksum)
        result = self._read(stand_in).recover(self._scan) or new
        voxels = new.voxels if result.voxels is None else result.voxels
        return replace(result, voxels=voxels, probabilities=new.probabilities), listed

    def _outputs(self, result: MaskResult, listed: list[str], kinds: list[str]) -> Outputs:
        """Encode the kinds of file that are asked for, and those that the result had before."""
        outputs = Outputs(
            self._settings, self._folder.path / self._stem, self._scan, result, listed
        )
        outputs.add([*self._settings.kinds, *kinds])
        return outputs

    def _recorded(
        self, record: Record, outputs: Outputs, earlier: EarlierResult | None, stored: list[str]
    ) -> Record:
        """Store the result in any archive, and return the record with its files and problems."""
        checksums = upgrade.scan_checksums(self._scan, record)
        if record.scan_checksum not in checksums:  # else it stays, since verdicts refer to it
            record = record.replace(scan_checksum=checksums[0])
        record = outputs.recorded_in(record, earlier.digests if earlier else {})
        record = record.replace(stored=outputs.store(stored))
        causes = "; ".join(dict.fromkeys(map(cause_of, outputs.problems)))
        return record.failed(self._found, OutputError(causes)) if causes else record

    def record_failure(self, error: Exception) -> None:
        """Record an error. It never removes an earlier result, but may mark that as outdated."""
        found, before = self._found, self._before
        if not before.has_result:
            record = self.updated().replace(scan_sha256=found.content_if_readable())
            self._folder.commit(record.failed(found, error))
        elif found.files and all(path.exists() for path in found.paths):
            record, likeness = before.failed(found, error), compare(before, found)
            if likeness is Likeness.CHANGED:
                record = record.replace(superseded=True)
            if found.error or likeness is not Likeness.SAME_FILES:
                record = record.replace(
                    outdated="this result is of the scan as it was read earlier"
                )
            elif record.error_code != UNUSABLE_EDIT and not before.is_refused:
                return
            self._folder.commit(record)


def _edited_with_other_labels(labels: list[str] | None) -> OutputError:
    was = f"--labels {','.join(labels)}" if labels else "all labels"
    return OutputError(
        f"its mask was made with {was} and then edited, so it is kept as it is. For other labels "
        "choose another -o, or pass --overwrite to replace it"
    )
