"""The cases under review, kept in step with a folder that a run or an editor may be changing."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_triton.cohort import overview
from monai_triton.cohort.record import ranking, verdicts
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.records import Record, in_cohort
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.verdicts import Judgement, Verdict
from monai_triton.cohort.review import listing
from monai_triton.cohort.review.table_writer import TableKeeper
from monai_triton.cohort.review.view import View, view_of
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import MonaiTritonError
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, REPORTS, VERDICTS

_CHECKING_S = 0.3  # of one listing, for reading masks' files; the next one goes on from there
_VIEWS_KEPT = 3  # this case, the next, and the last


class UnknownCaseError(MonaiTritonError):
    """The folder has no such case, or not with that mask."""

    code = "unknown_case"


class _Snapshot:
    """The folder's records, as they were read at one time."""

    def __init__(self, path: Path) -> None:
        self.stamp = _stamp(path)
        self.folder = folder = Folder.read(path)
        self.records, self.scores = in_cohort(folder.all_records), StoredScores.read(folder)
        self.identify = is_identified(folder)
        self.mixed = Provenance.of(self.records).mixed
        self.checked: set[str] = set()  # the stems whose masks' digests are at hand
        self._shown: dict[tuple[str, str], Record] = {}

    def shown(self, stem: str, masks: MaskFiles) -> Record:
        """A case's record as the page may have it, with the measures of these masks."""
        if (key := (stem, masks.state)) not in self._shown:
            record = overview.record_now(self.folder.path, masks)
            self._shown[key] = record.shown(identify=self.identify)
        return self._shown[key]


class Cohort:
    """Threads may share it. `tell` gets the notices for the user."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self.path, self._lock, self._viewing = path, threading.RLock(), threading.Lock()
        self._snapshot, self._keeper = _Snapshot(path), TableKeeper(path, tell)
        self._histories: dict[str, list[verdicts.VerdictEntry]] = {}
        self._verdicts_read: object = None
        self._said: dict[str, tuple[str, str]] = {}  # verdicts, edits and scores, as last written
        self._checksums: dict[tuple[str, str], str | None] = {}  # of the masks that could be shown
        self._views = lru_cache(_VIEWS_KEPT)(self._new_view)
        self._now()
        self._keeper.update()  # a mask may have been edited, or the last review killed

    def close(self) -> None:
        """Bring the table up to date, if it is not."""
        self._keeper.update()  # a spreadsheet may have saved an older table meanwhile
        self._keeper.close()

    def _now(self) -> _Snapshot:
        with self._lock:
            if self._snapshot.stamp != _stamp(self.path):
                checked, self._snapshot = self._snapshot.checked, _Snapshot(self.path)
                self._snapshot.checked, self._verdicts_read = checked, None
            if self._verdicts_read != (stamp := [_changed_at(self.path / VERDICTS)]):
                self._verdicts_read = stamp
                self._histories = verdicts.histories(self._snapshot.folder)
            return self._snapshot

    def listing(self) -> dict[str, Any]:
        """Every case. While `checking`, some masks were taken to be as their records say."""
        with self._lock:
            now = self._now()
            masks, until = {}, time.monotonic() + _CHECKING_S
            for stem, record in now.records.items():
                if stem in now.checked or time.monotonic() < until:
                    now.checked.add(stem)
                    masks[stem] = now.folder.masks(stem)
                else:
                    masks[stem] = MaskFiles.as_recorded(record)
            checking = not now.checked >= now.records.keys()
            records = {stem: now.shown(stem, own) for stem, own in masks.items()}
            histories = {stem: self._histories.get(stem, []) for stem in records}
            judged = {stem: Judgement.of(own, masks[stem]) for stem, own in histories.items()}
            dice = ranking.dice_now(now.scores, records, masks.__getitem__)
            cases = ranking.ranked(records, judged, dice)
            entries = [
                listing.entry(StoredCase(self.path, masks[stem]), record, cases[stem])
                | {"state": f"{masks[stem].state}.{verdicts.revision(histories[stem])}"}
                for stem, record in records.items()
            ]
            said = {
                entry["id"]: (entry["state"], entry["score"])
                for entry in entries
                if histories[entry["id"]]
                or entry["edited"]
                or dice.lowest.get(entry["id"], 0) is None
            }
            if said != self._said and not checking:
                self._said = said
                self._keeper.update()
            notices = [now.mixed, self._keeper.problem, *self._keeper.notices, *now.folder.notices]
        return {
            "folder": self.path.resolve().name,
            "cases": entries,
            "worst_first": list(cases),
            "checking": checking,
            "notices": list(dict.fromkeys(filter(None, notices))),
        }

    def _masks(self, stem: str, state: str | None) -> MaskFiles:
        if (record := self._now().records.get(stem)) is None:
            raise UnknownCaseError("the folder has no such case")
        masks = MaskFiles.of(self.path, record)
        if state is not None and state.partition(".")[0] != masks.state:
            raise UnknownCaseError("the mask has changed since it was shown", "changed")
        return masks

    def thumbnail(self, stem: str) -> Path:
        """Where it would be."""
        self._masks(stem, None)
        return self._snapshot.folder.thumbnail(stem)

    def view(self, stem: str, state: str) -> View:
        """Of the mask that the list gave that `state` for."""
        case, scores = StoredCase(self.path, self._masks(stem, state)), self._snapshot.scores
        reference = scores.references.get(stem) if scores and scores.by_pattern else None
        reference = reference or case.record.stated_reference
        reference = reference and case.relocated(reference)
        inputs = case.relocated(case.record.source), reference or "", f"{self.path}/{EVALUATION}"
        with self._viewing:  # one at a time, which bounds the memory
            stamps = case.scan_is_missing, *map(_changed_at, inputs)
            return self._views(stem, case.files.state, reference, *stamps)

    def _new_view(self, stem: str, state: str, reference: str | None, *_: object) -> View:
        case, scores = StoredCase(self.path, self._masks(stem, state)), self._snapshot.scores
        view = view_of(case, reference, scores)
        self._masks(stem, state)  # it may have been saved while it was read
        aliases = {} if self._snapshot.identify else case.record.aliases
        view.facts["problems"] = [hide(text, aliases) for text in view.facts["problems"]]
        for key in (key for key in ("source", "reference") if view.facts.get(key)):
            view.facts[key] = hide(view.facts[key], aliases)
        view.facts["volumes"] = list(view.volumes)
        view.facts["thumbnail"] = bool(case.record.report) and self.thumbnail(stem).is_file()
        # A review cannot read a PACS, so the thumbnail is all that it will ever show of such a case.
        as_drawn = view.facts["thumbnail"] and case.files.sha256 and not case.files.changed
        seen = "overlay" in view.volumes or ("://" in case.record.source and as_drawn)
        view.facts["acceptable"] = bool(seen) and not case.record.outdated
        if view.facts["acceptable"]:
            self._checksums[stem, state] = view.checksum
        return view

    def judge(
        self, stem: str, state: str, verdict: Verdict | None, note: str | None, old_note: str
    ) -> dict[str, Any]:
        """Store a verdict, a note or both, and give what holds of the case now.

        `state` is the list's, and stands for the mask and the verdict that the user saw. A verdict
        is refused if either has changed. A note never is.
        """
        mask_state, _, old_revision = state.partition(".")
        key = stem, mask_state
        if verdict and key not in self._checksums:
            self.view(stem, state)
        with self._lock:
            masks = self._masks(stem, state if verdict else None)
            if verdict == "accepted" and key not in self._checksums:
                raise UnknownCaseError("it has no mask that can be shown on its scan", "changed")
            entry = verdicts.new_entry(masks.identity(self._checksums.get((stem, masks.state))))
            if verdict is not None:
                entry["verdict"] = verdict
            if note is not None:
                entry["note"] = note
            self._verdicts_read = None  # a folder's time is too coarse to tell of every write
            history = verdicts.add_entry(self._snapshot.folder, stem, entry, old_revision, old_note)
            self._keeper.update()
        now = {"id": stem, "state": f"{masks.state}.{verdicts.revision(history)}"}
        return now | asdict(Judgement.of(history, masks))


def _stamp(path: Path) -> list[int | None]:
    """Files are replaced by renaming, which changes their folder's time."""
    return [_changed_at(path / name) for name in (REPORTS, f"{HIDDEN}/records", EVALUATION)]


def _changed_at(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
