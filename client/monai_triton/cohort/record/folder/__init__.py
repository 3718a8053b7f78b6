"""A results folder: its records, and the changes to each scan's files."""

import contextlib
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change, Changes
from monai_triton.cohort.record.folder import reports
from monai_triton.cohort.record.folder.reports import copy_name, report_name
from monai_triton.cohort.record.folder.roster import Roster
from monai_triton.cohort.record.folder.shared import SharedFiles
from monai_triton.cohort.record.grouping import by_case
from monai_triton.cohort.record.masks import MaskFiles, copy_changes, models_masks, possible_copies
from monai_triton.cohort.record.records import Record
from monai_triton.core.digests import sha256
from monai_triton.core.errors import OutputError
from monai_triton.core.summary import some
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.access import OPEN
from monai_triton.formats.outputs.ours import HIDDEN
from monai_triton.formats.outputs.replacing import digest_at

_thumbnail_name = (HIDDEN + "/{}.jpg").format
_verdicts_name = (ours.VERDICTS + "/{}.json").format


class Folder:
    """A results folder, as a context manager that has it alone. Threads may share it.

    Entering fails while a job is at work there. Others wait for one that has entered `briefly`.
    A job does not enter: it is `joined`, and takes a `turn` for all but its own cases.
    """

    _entered: contextlib.ExitStack

    def __init__(
        self,
        path: Path,
        *,
        overwrite: bool = False,
        briefly: bool = False,
        inputs: Container[Path] = (),
        access: int = OPEN,
    ) -> None:
        """`access` is the most that a new folder may allow, as a folder's mode."""
        self._access = access
        self.path, self.overwrite, self._briefly = path, overwrite, briefly
        self.records: dict[str, Record] = {}  # by stem
        self.history: list[tuple[str, Record]] = []  # every version, which a table may still show
        self.damaged: set[str] = set()  # stems whose record is beyond repair
        self.notices: list[str] = []
        self._reports: dict[str, str] = {}  # by stem, the digest of each report as we wrote it
        self.changes, self._closed = Changes(path, inputs, overwrite), False
        self.changing = threading.RLock()
        self.shared = SharedFiles(path, self.changes, self.changing)
        self.roster = Roster(path, self.changes)

    @classmethod
    def read(cls, path: Path, *, during_run: bool = False) -> "Folder":
        """Return an existing results folder as it is now, to be read and not changed.

        Unless `during_run`, raise if a job is at work there, since the cohort is not yet whole.
        """
        folder = cls(path)
        if not during_run:
            folder.roster.refuse_live_jobs()
        folder.load()
        if not folder.records and not folder.damaged:
            raise OutputError(
                f"{path} is not a results folder; `monai-triton segment -o` makes one"
            )
        return folder

    def __enter__(self) -> "Folder":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.joined("a command", alone=not self._briefly))
            stack.enter_context(self.turn(patient=False))
            for job in self.roster.others:
                raise self.roster.refusal(job.who)
            self._entered = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    @contextlib.contextmanager
    def joined(
        self, what: str, tell: Callable[[str], None] | None = None, *, alone: bool = False
    ) -> Iterator[None]:
        """Make the folder if it is new, and be on its roster as `what`."""
        with contextlib.ExitStack() as stack:
            try:
                self._refuse_foreign_files()
                for folder in (self.path, self.path / HIDDEN):
                    folder.mkdir(self._access, parents=True, exist_ok=True)
                stack.enter_context(self.roster.joined(what, tell, alone))
            except OSError as error:
                raise OutputError.of(self.path, error) from error
            yield

    @contextlib.contextmanager
    def turn(self, *, patient: bool = True) -> Iterator[None]:
        """Have the records as they are now, and the right to change all that no job has claimed."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.roster.turn(patient=patient))
                with self.changing:
                    self.roster.recover()
                    self.load()
                    for record in [r for s, r in self.unclaimed.items() if s not in self._reports]:
                        self._write(record, [])  # its report was damaged or deleted
            except OSError as error:
                raise self.roster.error_of(error) from error
            yield

    @property
    def unclaimed(self) -> dict[str, Record]:
        """The records, without those that another job is at work on."""
        return {stem: r for stem, r in self.records.items() if not self.roster.is_busy(stem)}

    def restrict(self) -> None:
        """Make the files that are written from now on no more open than this run's scans."""
        if self.changes.access & ~self._access:
            self.changes.restrict(self._access)
            self.notices.append(
                f"fewer accounts can read these scans than {self.path}, so its new files are "
                "closed to the others; chmod -R shares it again"
            )

    def close_to_results(self) -> None:
        """Take no more results. After Ctrl-C, they would change what the table is about to say."""
        with self.changing:
            self._closed = True

    def _refuse_foreign_files(self) -> None:
        for folder in (self.path / name for name in (ours.REPORTS, *ours.PRIVATE_FOLDERS)):
            if os.path.lexists(folder) and not folder.is_dir():
                message = f"{folder} is not a folder, and the results need one; move it away"
                raise OutputError(message)
        if self.overwrite or (self.path / HIDDEN).is_dir():
            return
        foreign = [name for name in ours.RUN_FILES if digest_at(self.path / name)]
        if foreign and not any(reports.load_record(self.path, s)[0] for s in self._stems()):
            raise OutputError(
                f"{self.path} holds {' and '.join(foreign)}, which monai-triton did not write; "
                "choose another -o, or pass --overwrite"
            )

    def _stems(self) -> list[str]:
        """Return the shortest first, so that "p1" wins over a user's "p1 copy"."""
        stems = {f.stem for name in (report_name, copy_name) for f in self.path.glob(name("*"))}
        return sorted(stems, key=lambda stem: (len(stem), stem))

    def load(self) -> None:
        """Read whatever records the folder has now. This needs no turn, and repairs nothing."""
        records, digests, damaged = dict[str, Record](), dict[str, str](), set[str]()
        places: set[tuple[str, str]] = set()
        self.shared.load()
        for stem in self._stems():
            record, digest = reports.load_record(self.path, stem)
            if record and ((record.identity, record.tag) not in places or record.has_result):
                places.add((record.identity, record.tag))
                records[stem] = record
                if digest:
                    digests[stem] = digest
            elif os.path.lexists(report := self.path / report_name(stem)):
                if not record and self.thumbnail(stem).exists():
                    damaged.add(stem)
                elif not self.roster.is_busy(stem):
                    self.notices.append(f"{report} is not a scan's own record, and is not used")
        # What another job has changed may have been renamed, and then its past would mislead.
        same = {s for s in records.keys() & self.records if digests.get(s) == self._reports.get(s)}
        self.history = [
            entry for entry in self.history if entry[0] in same or entry[0] not in records
        ]
        self.history += [
            (s, r) for s, r in records.items() if s not in same or r != self.records[s]
        ]
        self.records, self._reports, self.damaged = records, digests, damaged

    @property
    def all_records(self) -> dict[str, Record]:
        """The records, with a stand-in for each that is damaged."""
        return self.records | {stem: _stand_in(stem) for stem in self.damaged}

    def cases(self) -> dict[str, list[Record]]:
        """Return each case's records as they are now, as `by_case` does."""
        return by_case(self.records.values())

    def first_records(self) -> dict[str, Record]:
        """Return by each case's stem the record that speaks for its scan."""
        return {stem: records[0] for stem, records in self.cases().items()}

    def masks(self, stem: str) -> MaskFiles:
        """Return a scan's mask files as they are now."""
        return MaskFiles(self.path, self.records.get(stem) or _stand_in(stem))

    def thumbnail(self, stem: str) -> Path:
        """Return the path of a scan's picture for the page, whether or not it has one."""
        return self.path / _thumbnail_name(stem)

    def verdict_file(self, stem: str) -> Path:
        """Return the path of a scan's verdicts and notes, whether or not it has any."""
        return self.path / _verdicts_name(stem)

    def keep_models_mask(self, stem: str) -> None:
        """Copy a scan's unedited mask into the reserve, unless the folder has a copy."""
        with self.changing:
            if not models_masks(self.path, stem):
                self.changes.make(copy_changes(self.path, self.records[stem], {}))

    def commit(
        self,
        record: Record,
        files: Mapping[str, bytes] = {},
        thumbnail: bytes | None = None,
        set_aside_because: str | None = None,
        strays: Iterable[str] = (),
    ) -> None:
        """Write a scan's files and its record, and remove the files that the record no longer has.

        With `set_aside_because`, the whole earlier result is set aside, changed or not. So are
        `strays`, the files of no record that must not stay beside the new ones.
        """
        with self.changing:
            if self._closed:
                raise OutputError("the run was interrupted")
            earlier = self.records.get(stem := record.name) or Record.blank(stem)
            if record == earlier and not files and not thumbnail:
                return
            dropped = [name for name in earlier.outputs if name not in record.outputs]
            names = dict.fromkeys((*files, *dropped))
            changes = [Change(n, files.get(n), earlier.digests.get(n, UNKNOWN)) for n in names]
            changes += [Change(name, None, None) for name in strays if name not in names]
            if thumbnail:
                changes.append(Change(_thumbnail_name(stem), thumbnail, ANYTHING))
            same_report = not changes and reports.differ_only_in_bookkeeping(earlier, record)
            aside = self._announce_aside(None if self.overwrite else set_aside_because)
            voxels = {(each.mask_checksum, each.scan_checksum) for each in (earlier, record)}
            if aside or len(voxels) > 1 or not models_masks(self.path, stem):
                changes += copy_changes(self.path, record, files)
            self._write(record, changes, same_report=same_report, aside=aside)

    def commit_files(self, changes: list[Change]) -> None:
        """Change files that are made from the records, and that no record lists."""
        with self.changing:
            if self._closed and any(change.content for change in changes):
                raise OutputError("the run was interrupted")
            self.changes.make(changes)

    def _write(
        self, record: Record, changes: list[Change], same_report: bool = False, aside: bool = False
    ) -> None:
        """Make these changes together with the record. With `aside`, none destroys a file."""
        self.roster.refuse_busy([stem := record.name])
        digest = self._reports.get(stem, UNKNOWN)
        if not same_report:
            report = reports.encode_report(record)
            changes = [*changes, Change(report_name(stem), report, digest)]
            digest = sha256(report)
        changes = [*changes, Change(copy_name(stem), reports.encode_copy(record, digest), ANYTHING)]
        self.changes.make([replace(c, disposable=None) if aside else c for c in changes])
        self.records[stem], self._reports[stem] = record, digest
        self.history.append((stem, record))
        self.damaged.discard(stem)

    def forget(self, stem: str, set_aside_because: str | None = None) -> None:
        """Drop a scan's row. Its outputs and verdicts, and with a reason all else, are set aside."""
        with self.changing:
            if stem not in self.records or self._closed:
                return
            self.roster.refuse_busy([stem])
            aside = self._announce_aside(set_aside_because)
            verdicts = [_verdicts_name(stem)] * self.verdict_file(stem).is_file()
            changes = [Change(n, None, None) for n in (*self.records[stem].outputs, *verdicts)]
            hidden = [_thumbnail_name(stem), copy_name(stem), *models_masks(self.path, stem)]
            changes += [Change(name, None, None if aside else ANYTHING) for name in hidden]
            changes.append(Change(report_name(stem), None, None if aside else self._reports[stem]))
            self.changes.make(changes)
            del self.records[stem]

    def rename(self, renamed: Mapping[str, Record]) -> None:
        """Give results the names of these records, all at once. The keys are their old stems."""
        self.roster.refuse_busy([*renamed, *(record.name for record in renamed.values())])
        old: dict[str, str | None] = {}  # the digests of the files that are left
        new: dict[str, bytes | Path] = {}
        digests = {}
        for stem, record in renamed.items():
            to = record.name
            for name, target in zip(_files(self.records[stem]), _files(record), strict=True):
                if digest := digest_at(self.path / name):
                    old[name], new[target] = digest, self.path / name
            old |= {report_name(stem): self._reports[stem], copy_name(stem): ANYTHING}
            new[report_name(to)] = report = reports.encode_report(record)
            digests[to] = sha256(report)
            new[copy_name(to)] = reports.encode_copy(record, digests[to])
        self.changes.make([Change(name, new.get(name), old.get(name)) for name in old | new])
        others = (record for stem, record in self.records.items() if stem not in renamed)
        self.records = {record.name: record for record in (*others, *renamed.values())}
        self._reports |= digests

    def _announce_aside(self, reason: str | None) -> bool:
        """If there is a reason to set a result aside, tell the user and keep the table with it."""
        if reason:
            self.notices.append(f"earlier results were set aside, because {reason}")
            self.changes.copy_aside(ours.TABLE)
        return bool(reason)

    def all_notices(self) -> list[str]:
        """Return the notices for the user, and last a list of what was set aside."""
        notices = list(dict.fromkeys(self.notices))
        if names := list(dict.fromkeys(self.changes.set_aside)):
            notices.append(
                f"earlier files were set aside in {self.changes.aside}: {some(names, 20)}"
            )
        return notices


def _files(record: Record) -> list[str]:
    """Return the names of all the files that a scan may have, but for its record."""
    stem = record.name
    return [*record.outputs, _thumbnail_name(stem), _verdicts_name(stem), *possible_copies(stem)]


def _stand_in(stem: str) -> Record:
    error = f"{report_name(stem)} is damaged; its masks are kept. Run its scan again"
    return Record.blank(stem).replace(error=error)
