"""A run's first turn in a results folder: it takes its share, and claims those cases."""

from collections.abc import Iterator, Sequence

from monai_triton.cohort import edits, merged
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.added import write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import in_cohort
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.records import NOT_RUN
from monai_triton.cohort.settings import Shard
from monai_triton.cohort.steps.claims import plain_stem
from monai_triton.cohort.steps.find import Job, plan_jobs, refuse_shared_stems, stem_for
from monai_triton.cohort.steps.send import Sender
from monai_triton.cohort.steps.share import Shares
from monai_triton.cohort.steps.withdraw import follow_manifest, withdraw_unlisted
from monai_triton.cohort.to_folder import enrol
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.formats.outputs.ours import TABLE


class Planning:
    """One run's part in a folder that other runs may be filling too.

    Attributes:
        memory: What the folder remembers by now.
    """

    def __init__(
        self, sender: Sender, folder: Folder, memory: FolderMemory, scans: Sequence[FoundScan]
    ) -> None:
        """Raise if this run does not agree with the folder, or with a job that is at work there."""
        self._sender, self._folder, self._scans = sender, folder, scans
        self.memory = memory = memory.renewed(folder)
        sender.take([m.held_to(own) for m, own in zip(memory.models, sender.models, strict=True)])
        folder.roster.refuse_other_ways(self._way())
        self._elsewhere: dict[str, Shard] = {}  # by identity, the shard of each scan of other jobs
        self._jobs: list[Job] = []  # of all the shares
        if shard := sender.settings.shard:
            (shares := Shares(scans, folder.path)).write(folder)
            dealt = ((scan.identity, shares.shard_of(scan, shard.total)) for scan in scans)
            self._elsewhere = {identity: its for identity, its in dealt if its != shard}
        self._own = {scan.identity for scan in scans} - self._elsewhere.keys()
        cases = (scan.stem for scan in scans if scan.case and scan.identity in self._own)
        folder.roster.refuse_busy(cases, self._own)

    def _way(self) -> str:
        """Describe all in which jobs must agree, if their results are to be those of one job."""
        models = sorted(
            f"{own.pinned} with --mode {own.mode} --{'no-' * (not own.keep_largest)}keep-largest "
            f"--labels {','.join(own.labels or ['all'])}"
            for own in self._sender.models
        )
        order = [f"--merge of {', '.join(self.memory.merged)}"] * bool(self.memory.merged)
        return " and ".join([*models, *order, *["--identify"] * self._sender.settings.identify])

    def claim(self) -> list[Job]:
        """Make the folder ready for this run's jobs, and return them."""
        self._jobs = self._enrolled()
        jobs = [job for job in self._jobs if job.found.identity in self._own]
        self._folder.roster.claim(self._way(), self._stems(jobs), self._own)
        return jobs

    def _stems(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Yield the stem of each case and each record that these jobs may change."""
        for job in jobs:
            if job.stem:
                yield from (job.stem, *job.supersedes, *(record.name for record in job.records))
                yield from (self.memory.record_of(job, name).name for name in self.memory.names)

    def _enrolled(self) -> list[Job]:
        """Bring the folder's records in step with the scans and the model, and return all jobs."""
        sender, folder, memory, scans = self._sender, self._folder, self.memory, self._scans
        settings, stamps = sender.settings, {record.stamp for record in folder.records.values()}
        if any(scan.stamp not in stamps for scan in scans):
            folder.restrict()
        for stem in memory.abandoned:
            if stem in folder.records and not folder.records[stem].has_result:
                folder.forget(stem)
        methods = {model.pinned: model.method for model in sender.models}
        for record in folder.unclaimed.values():
            if method := methods.get(record.model):
                folder.commit(record.with_method(method))  # it may now name its regions
        follow_manifest(folder, scans)
        jobs, renamed = plan_jobs(scans, self._own, folder, sender)
        if renamed:
            write_table(folder, folder.records, settings.identify, renamed)
            folder.history = list(folder.records.items())
        wanted = [memory.record_of(job, name) for job in jobs if job.stem for name in memory.names]
        refuse_shared_stems([*folder.records.values(), *wanted])
        stems, cases = {record.name for record in wanted}, {job.stem for job in jobs}
        MergeOrder(models=memory.merged).write(folder)
        if not folder.overwrite:  # with no server, a case's turn may never come
            edits.take_edits(folder, skip=() if sender.unreachable else stems)
        for job in self._needing_rows(jobs):
            enrol(sender, folder, job, memory, own=job.found.identity in self._own)
        withdraw_unlisted(folder)
        merged.follow(folder, () if sender.unreachable else cases, identify=settings.identify)
        others = {
            r.case_name for r in in_cohort(folder.records).values() if r.case_stem not in cases
        }
        if others and any(scan.case for scan in scans):
            folder.notices.append(
                f"the folder also has {some(sorted(others))}, from another manifest or from none, "
                "and they count in the cohort too; to drop a case, take it off its own manifest, or "
                "delete its masks and its report"
            )
        return jobs

    def _needing_rows(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Yield the jobs whose cases are in the table before they are run.

        These are all of a manifest's and all that are dealt out, so that a missing shard shows.
        """
        settings = self._sender.settings
        # A job that had the scans in another place has given them rows that this one cannot match.
        unmatched = self._folder.cases().keys() - {job.stem for job in jobs}
        names = unmatched | set(map(plain_stem, unmatched))
        claimed = {identity for other in self._folder.roster.others for identity in other.scans}
        for job in (job for job in jobs if job.found.identity not in claimed):
            is_known = job.found.identity in self._own or job.records
            needs_row = is_known or stem_for(job.found, settings.identify) not in names
            if job.found.case or (settings.shard and needs_row):
                yield job

    def what_is_left(self) -> Iterator[str]:
        """Yield a notice if the table, as of the last turn, still waits for other jobs."""
        waiting = {r.case_stem for r in self._folder.records.values() if r.error_code == NOT_RUN}
        identities = (job.found.identity for job in self._jobs if job.stem in waiting)
        left = [self._elsewhere[identity] for identity in identities if identity in self._elsewhere]
        if running := len(self._folder.roster.others):
            yield f"{running} other job(s) are at work, so {TABLE} is not yet whole"
        elif left:
            shards = some([str(shard) for shard in sorted(set(left))], 20)
            yield f"{TABLE} is not yet whole: {len(left)} case(s) wait for --shard {shards}"
