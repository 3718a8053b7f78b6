"""The results folder. Its rule: only what we wrote, and nobody has changed since, is destroyed."""

import json
import os
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import filelock

from monai_triton.cohort.record.changes import ANYTHING, Change, Changes, digest_at
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import (
    BOOKKEEPING,
    FORMAT_VERSION,
    Record,
    as_record,
    as_shown,
    blank_record,
    has_result,
    last_seen,
    parse_json,
    sha256,
)
from monai_triton.core.atomic import PARTIAL_PREFIX
from monai_triton.core.errors import OutputError
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.formats.outputs.access import OPEN
from monai_triton.formats.outputs.ours import (
    ENDINGS,
    HIDDEN,
    MODEL_MASKS,
    PAGE,
    PROVENANCE,
    REPORTS,
    SET_ASIDE,
    TABLE,
    VERDICTS,
)

# A scan's own files, from its stem. The copy is a second record, with the digest of the first.
_report = (REPORTS + "/{}.json").format
_copy = (HIDDEN + "/records/{}.json").format
_thumbnail = (HIDDEN + "/{}.jpg").format
# From a mask's name, its copy as the model gave it. No glob for masks may find one of those that
# are held in reserve; it comes out once the mask is corrected.
_reserve, _models = (HIDDEN + "/masks/{}.copy").format, (MODEL_MASKS + "/{}").format
_verdict = (VERDICTS + "/{}.json").format
_WRITTEN = f"{HIDDEN}/written.json"  # the digests of the files that speak of all scans
_IDENTIFIED, _COLUMNS = "identified", "columns"  # keys in that file, about the table
_DOOR_S = 300


class Folder:
    """A context manager, which keeps a second run out of the folder. Threads may share it.

    One that enters `briefly` also holds the door, so that a run waits for it and does not fail.
    """

    def __init__(
        self,
        path: Path,
        *,
        overwrite: bool = False,
        briefly: bool = False,
        inputs: Container[Path] = (),
        access: int = OPEN,
    ) -> None:
        """`access` is the most that it may allow if it is new, as a folder's mode."""
        self._access = access
        self.path, self.overwrite, self._briefly = path, overwrite, briefly
        self.records: dict[str, Record] = {}  # by stem
        self.history: list[tuple[str, Record]] = []  # every version, for tables that are older
        self.damaged: set[str] = set()  # stems whose record is beyond repair
        self.notices: list[str] = []
        self._reports: dict[str, str] = {}  # the digest of each report that is ours to replace
        self._written: dict[str, Any] = {}
        self.changes, self._closed = Changes(path, inputs), False
        self._lock = filelock.FileLock(path / HIDDEN / "lock", timeout=0, thread_local=False)
        self._door = filelock.FileLock(path / HIDDEN / "door", timeout=_DOOR_S, thread_local=False)
        self.changing = threading.RLock()

    @classmethod
    def read(cls, path: Path) -> "Folder":
        """An existing folder as it is now, with no lock and no repair. Not for changing it."""
        folder = cls(path)
        folder.look()
        if not folder.records and not folder.damaged:
            raise OutputError(
                f"{path} is not a results folder; `monai-triton segment -o` makes one"
            )
        return folder

    def look(self) -> None:
        """Read whatever records it has, with no lock and no repair."""
        self._load(repair=False)

    def __enter__(self) -> "Folder":
        try:
            self._open()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _open(self) -> None:
        try:
            self._refuse_foreign_files()
            for folder in (self.path, self.path / HIDDEN):
                folder.mkdir(self._access, parents=True, exist_ok=True)
            self._door.acquire()
            self._lock.acquire()
            if not self._briefly:
                self._door.release()
            for folder in (self.path, self.path / REPORTS):
                for leftover in folder.glob(PARTIAL_PREFIX + "[0-9a-f]" * 12 + "*"):
                    leftover.unlink()  # of a run that was killed
            self.changes.recover()
            self._load(repair=True)
        except filelock.Timeout as error:
            raise OutputError(f"another run is writing to {self.path}") from error
        except OSError as error:
            raise OutputError.of(self.path, error) from error

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self._door.release()

    def restrict(self) -> None:
        """For scans that are new to it: what is written from now on is no more open than they."""
        if self.changes.access & ~self._access:
            self.changes.restrict(self._access)
            self.notices.append(
                f"fewer accounts can read these scans than {self.path}, so its new files are "
                "closed to the others; chmod -R shares it again"
            )

    def close_to_results(self) -> None:
        """After Ctrl-C, scans in flight must not change what the table is about to say."""
        with self.changing:
            self._closed = True

    def _refuse_foreign_files(self) -> None:
        for folder in (self.path / name for name in (HIDDEN, REPORTS, SET_ASIDE, MODEL_MASKS)):
            if os.path.lexists(folder) and not folder.is_dir():
                message = f"{folder} is not a folder, and the results need one; move it away"
                raise OutputError(message)
        if self.overwrite or (self.path / HIDDEN).is_dir():
            return
        theirs = [name for name in (TABLE, PAGE, PROVENANCE) if digest_at(self.path / name)]
        reports = (self.path / REPORTS).glob("*.json")
        if theirs and not any(as_record(parse_json(_read(f)), f.stem, f) for f in reports):
            raise OutputError(
                f"{self.path} holds {' and '.join(theirs)}, which monai-triton did not write; "
                "choose another -o, or pass --overwrite"
            )

    def _load(self, *, repair: bool) -> None:
        written = parse_json(_read(self.path / _WRITTEN))
        self._written = written if isinstance(written, dict) else {}
        stems = {file.stem for name in (_report, _copy) for file in self.path.glob(name("*"))}
        places: set[str] = set()
        # The shortest name first, so that "p1" wins over a user's "p1 copy".
        for stem in sorted(stems, key=lambda stem: (len(stem), stem)):
            record, whole = self._load_one(stem)
            if record and (record["identity"] not in places or has_result(record)):
                places.add(record["identity"])
                self.records[stem] = record
                self.history.append((stem, record))
                if repair and not whole:
                    self._commit(stem, record, [], stays=None, retiring=False)
            elif os.path.lexists(report := self.path / _report(stem)):
                if not record and self.thumbnail(stem).exists():
                    self.damaged.add(stem)
                else:
                    self.notices.append(f"{report} is not a scan's own record, and is not used")

    def _load_one(self, stem: str) -> tuple[Record | None, bool]:
        """The record, and whether its report is still there and sound."""
        file = self.path / _report(stem)
        content, copy = _read(file), parse_json(_read(self.path / _copy(stem)))
        shown = as_record(parse_json(content), stem, file)
        own = as_record(copy.get("record"), stem, file) if isinstance(copy, dict) else None
        if content and own and copy.get("sha256") == sha256(content):
            self._reports[stem] = sha256(content)
            return own, True
        # With no sound copy the report counts, as it does once 0.1.0 (no `name`) has rewritten it.
        if content and shown and not (own and shown.get("name")):
            self._reports[stem] = "" if own else sha256(content)
            return shown, True
        masks = (self.path / f"{stem}{ending}" for ending in ENDINGS.values())
        deleted = content is None and not any(map(os.path.exists, masks))
        return None if deleted else own, False

    @property
    def all_records(self) -> dict[str, Record]:
        """With a stand-in for each that is damaged."""
        return self.records | {stem: _damaged(stem) for stem in self.damaged}

    def masks(self, stem: str) -> MaskFiles:
        """A scan's, as they are now."""
        return MaskFiles.of(self.path, stem, self.records.get(stem) or _damaged(stem))

    def thumbnail(self, stem: str) -> Path:
        """Where a scan's picture for the page is, if it has one."""
        return self.path / _thumbnail(stem)

    def keep_models_mask(self, stem: str) -> None:
        """For a result of an earlier release, which kept no copy."""
        with self.changing:
            record = self.records[stem]
            if not models_masks(self.path, stem) and (copy := self._copying(stem, record, {})):
                self.changes.make(copy)

    def _copying(
        self, stem: str, record: Record, files: Mapping[str, bytes], retiring: bool = False
    ) -> list[Change]:
        """A copy of one file of an unedited mask, which the user may then correct in its place."""
        names, there = [stem + end for end in ENDINGS.values()], models_masks(self.path, stem)
        changes = []
        if "unedited" in record:
            for name in (name for name in names if _reserve(name) in there):
                changes.append(Change(_models(name), self.path / _reserve(name), None))
                changes.append(Change(_reserve(name), None, ANYTHING))
            return changes
        copies: dict[str, bytes | None] = dict.fromkeys(there)
        digests, same = last_seen(record), None
        for name in (name for name in names if name in digests):
            content = files.get(name) or _read(self.path / name)
            if content and sha256(content) == digests[name]:
                copies[_reserve(name)], same = content, digests[name]
                break
        for name, content in copies.items():
            ours = ANYTHING if name.startswith(HIDDEN) else self._disposable(same)
            changes.append(Change(name, content, None if retiring else ours))
        return changes

    def verdict_file(self, stem: str) -> Path:
        """Where a scan's verdicts and notes are, if it has any."""
        return self.path / _verdict(stem)

    def commit(
        self,
        stem: str,
        record: Record,
        files: Mapping[str, bytes] | None = None,
        thumbnail: bytes | None = None,
        retire: str | None = None,
        strays: Iterable[str] = (),
    ) -> None:
        """Write a scan's files and its record, and remove the files that the record no longer has.

        `retire` is a reason to set the whole earlier result aside, changed or not. `strays` are
        files of no record that must not stay beside the new ones, and are set aside.
        """
        with self.changing:
            if self._closed:
                raise OutputError("the run was interrupted")
            earlier, files = self.records.get(stem), files or {}
            if record == earlier and not files and not thumbnail:
                return
            retiring = self._begin_retiring(None if self.overwrite else retire)
            ours = earlier.get("digests", {}) if earlier and not retiring else {}
            stale = [n for n in earlier["outputs"] if n not in record["outputs"]] if earlier else []
            names = dict.fromkeys((*files, *stale))
            changes = [Change(n, files.get(n), self._disposable(ours.get(n))) for n in names]
            changes += [Change(name, None, None) for name in strays if name not in names]
            if thumbnail:
                changes.append(Change(_thumbnail(stem), thumbnail, None if retiring else ANYTHING))
            same = earlier and not changes and _shown(record) == _shown(earlier)
            copied = earlier and _voxels(earlier) == _voxels(record) and not retiring
            if not (copied and models_masks(self.path, stem)):
                changes += self._copying(stem, record, files, retiring)
            self._commit(stem, record, changes, self._reports.get(stem) if same else None, retiring)

    def _commit(
        self, stem: str, record: Record, changes: list[Change], stays: str | None, retiring: bool
    ) -> None:
        """`stays` is the digest of the report, if only the hidden copy needs to be written."""
        report, copy = _encoded(record, stays)
        changes = [*changes, Change(_copy(stem), copy, None if retiring else ANYTHING)]
        if not stays:
            ours = None if retiring else self._disposable(self._reports.get(stem))
            changes.append(Change(_report(stem), report, ours))
        self.changes.make(changes)
        self.records[stem], self._reports[stem] = record, stays or sha256(report)
        self.history.append((stem, record))
        self.damaged.discard(stem)

    def forget(self, stem: str, reason: str | None = None) -> None:
        """Drop a scan's row. With a `reason`, its result is set aside."""
        with self.changing:
            if stem not in self.records or self._closed:
                return
            hidden = None if self._begin_retiring(reason) else ANYTHING
            theirs = [*self.records[stem]["outputs"], *self._verdicts(stem)]
            changes = [Change(name, None, None) for name in theirs]
            ours = [_thumbnail(stem), _copy(stem), *models_masks(self.path, stem)]
            changes += [Change(name, None, hidden) for name in ours]
            changes.append(Change(_report(stem), None, None if reason else self._reports.get(stem)))
            self.changes.make(changes)
            del self.records[stem]

    def _verdicts(self, stem: str) -> list[str]:
        return [_verdict(stem)] * self.verdict_file(stem).is_file()

    def rename(self, stems: Mapping[str, str], scans: Mapping[str, FoundScan]) -> None:
        """Give results other stems and their scans' new places, all at once. Keys are old stems."""
        old: dict[str, str | None] = {}  # the digests of the files that are left
        new: dict[str, bytes | Path] = {}
        renamed, reports = {}, {}
        for stem, to in stems.items():
            record, scan = self.records[stem], scans[stem]
            names = {name: to + name.removeprefix(stem) for name in record["outputs"]}
            record = renamed[to] = record | {"name": to, "outputs": list(names.values())}
            record["identity"], record["source"] = scan.identity, scan.source
            record["digests"] = {names[n]: sha for n, sha in record.get("digests", {}).items()}
            record["kept"] = {names[n]: sha for n, sha in record.get("kept", {}).items()}
            if scan.aliases:
                record["aliases"] = scan.aliases | record.get("aliases", {})
            if "case" in (fresh := blank_record(scan)):
                record["case"] = fresh["case"]
            names |= {own(stem): own(to) for own in (_thumbnail, _verdict)}
            names |= dict(zip(_copies(stem), _copies(to), strict=True))
            for name, target in names.items():
                if digest := digest_at(self.path / name):
                    old[name], new[target] = digest, self.path / name
            old |= {_report(stem): self._reports.get(stem), _copy(stem): ANYTHING}
            report, copy = _encoded(record)
            new[_report(to)], new[_copy(to)], reports[to] = report, copy, sha256(report)
        self.changes.make([Change(name, new.get(name), old.get(name)) for name in old | new])
        self.records = {s: r for s, r in self.records.items() if s not in stems} | renamed
        self._reports |= reports

    def _begin_retiring(self, reason: str | None) -> bool:
        if reason:
            self.notices.append(f"earlier results were set aside, because {reason}")
            self.changes.copy_aside(TABLE)
        return bool(reason)

    def _disposable(self, digest: str | None) -> str | None:
        return ANYTHING if self.overwrite else digest

    def recognise(self, name: str, possible: Iterable[bytes], columns: Sequence[str] = ()) -> None:
        """Where a file's digest is not known, it is ours if we would write it so."""
        now = None if self.has_published(name) else digest_at(self.path / name)
        if now and now in map(sha256, possible):
            self._written |= {name: now} | ({_COLUMNS: list(columns)} if columns else {})

    @property
    def identified(self) -> bool | None:
        """Whether we last wrote the table with the patients' columns, if that is known."""
        return bool(self._written[_IDENTIFIED]) if _IDENTIFIED in self._written else None

    @property
    def further_columns(self) -> list[str]:
        """Those of ours that the table was last written with, beyond the ones of 0.1.0."""
        return list(self._written.get(_COLUMNS, ()))

    def has_published(self, name: str) -> bool:
        """Whether we know the digest that we last wrote it with."""
        return name in self._written

    def publish(self, name: str, content: bytes, hidden: Mapping[str, bytes] = {}) -> None:
        """Write a file that speaks of all scans, together with any that only we read."""
        beside = [Change(other, own, ANYTHING) for other, own in hidden.items()]
        self._publish(name, content, {}, beside, keep_earlier=False)

    def publish_table(
        self, content: bytes, columns: list[str], *, identified: bool, keep_earlier: bool
    ) -> None:
        """`keep_earlier` sets the table aside even with `overwrite`."""
        facts = {_IDENTIFIED: identified, _COLUMNS: columns}
        self._publish(TABLE, content, facts, [], keep_earlier=keep_earlier)

    def _publish(
        self,
        name: str,
        content: bytes,
        facts: Mapping[str, object],
        changes: list[Change],
        *,
        keep_earlier: bool,
    ) -> None:
        with self.changing:
            written = {**self._written, **facts, name: sha256(content)}
            ours = None if keep_earlier else self._disposable(str(self._written.get(name)))
            if digest_at(self.path / name) != written[name]:
                changes = [Change(name, content, ours), *changes]
            if changes or written != self._written or not (self.path / _WRITTEN).exists():
                listing = json.dumps(written, sort_keys=True).encode()
                self.changes.make([*changes, Change(_WRITTEN, listing, ANYTHING)])
            self._written = written

    def told(self) -> list[str]:
        """The notices for the user, with what was set aside."""
        names = list(dict.fromkeys(self.changes.set_aside))
        aside = (
            [f"set aside in {self.changes.aside}, not replaced: {some(names, 20)}"] if names else []
        )
        return [*dict.fromkeys(self.notices), *aside]


def models_masks(folder: Path, stem: str) -> list[str]:
    """The name of the copy of a case's mask as the model gave it, if the folder has one."""
    return [name for name in _copies(stem) if os.path.exists(folder / name)]


def _copies(stem: str) -> list[str]:
    return [place(stem + ending) for place in (_models, _reserve) for ending in ENDINGS.values()]


def _voxels(record: Record) -> tuple[str | None, str | None]:
    return record.get("mask_checksum"), record.get("scan_checksum")


def _damaged(stem: str) -> Record:
    """A stand-in, with just enough for a row and for the page."""
    blank = dict.fromkeys(("source", "study_uid", "series_uid", "series_description"), "")
    error = f"{REPORTS}/{stem}.json is damaged; its masks are kept. Run its scan again"
    own = {"format_version": FORMAT_VERSION, "outputs": [], "report": None, "error": error}
    return cast(Record, blank | own)


def _encoded(record: Record, report_sha256: str | None = None) -> tuple[bytes, bytes]:
    """The report, and the second copy."""
    report = json.dumps(_as_report(record), indent=1).encode()
    copy = {"sha256": report_sha256 or sha256(report), "record": record}
    return report, json.dumps(copy).encode()


def _as_report(record: Record) -> Record:
    return as_shown(record, identify="identify" in record["made_from"]["wanted"])


def _shown(record: Record) -> dict[str, object]:
    return {key: value for key, value in _as_report(record).items() if key not in BOOKKEEPING}


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return b""
