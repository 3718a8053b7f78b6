"""The cases under review, kept in step with a folder that a run or an editor may be changing."""

import os
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_triton.cohort.record import verdicts
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.records import stated_reference
from monai_triton.cohort.record.scores import Scores
from monai_triton.cohort.record.verdicts import Judgement, Verdict
from monai_triton.cohort.review import listing
from monai_triton.cohort.review.keeper import TableKeeper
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
        self.records, self.scores = folder.all_records, Scores.read(folder)
        self.outliers = listing.outliers(
            self.records, self.scores.lowest_dice if self.scores else {}
        )
        self.identify = is_identified(folder)
        self.mixed = Provenance.of(self.records).mixed
        self.checked: set[str] = set()  # the stems whose masks' digests are at hand


class Cohort:
    """Threads may share it. `tell` gets the notices for the user."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self.path, self._lock, self._viewing = path, threading.RLock(), threading.Lock()
        self._snapshot, self._keeper = _Snapshot(path), TableKeeper(path, tell)
        self._histories: dict[str, list[verdicts.Entry]] = {}
        self._verdicts_read: object = None
        self._said: dict[str, tuple[str, bool, str]] = {}  # of verdicts and edits, as last written
        self._checksums: dict[tuple[str, str], str | None] = {}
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
            now, entries = self._now(), []
            until = time.monotonic() + _CHECKING_S
            for stem, record in now.records.items():
                if stem in now.checked or time.monotonic() < until:
                    now.checked.add(stem)
                    masks = now.folder.masks(stem)
                else:
                    masks = MaskFiles.as_recorded(stem, record)
                entries.append(self._entry(now, stem, masks))
            checking = not now.checked >= now.records.keys()
            worked_on = (e for e in entries if e["id"] in self._histories or e["edited"])
            said = {e["id"]: (e["time"], e["stale"], e["state"]) for e in worked_on}
            if said != self._said and not checking:
                self._said = said
                self._keeper.update()
            notices = [
                now.mixed,
                self._keeper.problem,
                *self._keeper.notices,
                *dict.fromkeys(now.folder.notices),
            ]
        return {
            "folder": self.path.resolve().name,
            "cases": entries,
            "checking": checking,
            "notices": list(filter(None, notices)),
        }

    def _entry(self, now: _Snapshot, stem: str, masks: MaskFiles) -> dict[str, Any]:
        judgement, scores = Judgement.of(self._histories.get(stem, []), masks), now.scores
        dice = scores.lowest_dice.get(stem) if scores and scores.hold_for(stem, masks) else None
        return listing.entry(
            stem, masks, judgement, now.outliers.get(stem), dice, identify=now.identify
        )

    def _masks(self, stem: str, state: str | None) -> MaskFiles:
        if (record := self._now().records.get(stem)) is None:
            raise UnknownCaseError("the folder has no such case")
        masks = MaskFiles.of(self.path, stem, record)
        if state not in (None, masks.state):
            raise UnknownCaseError("the mask has changed since it was shown", "changed")
        return masks

    def thumbnail(self, stem: str) -> Path:
        """Where it would be."""
        self._masks(stem, None)
        return self._snapshot.folder.thumbnail(stem)

    def view(self, stem: str, state: str) -> View:
        """Of the mask that the list gave that `state` for."""
        case, scores = StoredCase(self.path, stem, self._masks(stem, state)), self._snapshot.scores
        reference = scores.references.get(stem) if scores and scores.by_pattern else None
        reference = reference or stated_reference(case.record)
        reference = reference and case.relocated(reference)
        inputs = case.relocated(case.record["source"]), reference or "", f"{self.path}/{EVALUATION}"
        with self._viewing:  # one at a time, which bounds the memory
            return self._views(stem, state, reference, *map(_changed_at, inputs))

    def _new_view(self, stem: str, state: str, reference: str | None, *_: object) -> View:
        case, scores = StoredCase(self.path, stem, self._masks(stem, state)), self._snapshot.scores
        view = view_of(case, reference, scores.matches if scores else {})
        self._masks(stem, state)  # it may have been saved while it was read
        aliases = {} if self._snapshot.identify else case.record.get("aliases", {})
        view.facts["problems"] = [hide(text, aliases) for text in view.facts["problems"]]
        for key in (key for key in ("source", "reference") if view.facts.get(key)):
            view.facts[key] = hide(view.facts[key], aliases)
        view.facts["volumes"] = list(view.volumes)
        view.facts["thumbnail"] = bool(case.record["report"]) and self.thumbnail(stem).is_file()
        view.facts["as_in_thumbnail"] = bool(case.files.sha256) and not case.files.changed
        self._checksums[stem, state] = view.checksum
        return view

    def judge(
        self, stem: str, state: str, verdict: Verdict | None, note: str | None, old_note: str
    ) -> dict[str, Any]:
        """Store a verdict, a note or both, and give the case's new entry.

        A verdict is refused if the mask is no longer the one of `state`. A note never is.
        """
        if verdict and self._masks(stem, state).changed and (stem, state) not in self._checksums:
            self.view(stem, state)  # for the checksum of the edit
        with self._lock:
            masks = self._masks(stem, None if verdict is None else state)
            entry = verdicts.new_entry(masks.seen(self._checksums.get((stem, masks.state))))
            unseen = not masks.sha256 or (masks.changed and not entry["mask_checksum"])
            if verdict == "accepted" and (unseen or "outdated" in masks.record):
                raise UnknownCaseError("it has no mask of its scan that can be shown", "changed")
            if verdict is not None:
                entry["verdict"] = verdict
            if note is not None:
                entry["note"] = note
            now = self._snapshot
            self._histories[stem] = verdicts.add_entry(now.folder, stem, entry, old_note)
            self._keeper.update()
            return self._entry(now, stem, masks)


def _stamp(path: Path) -> list[int | None]:
    """Files are replaced by renaming, which changes their folder's time."""
    return [_changed_at(path / name) for name in (REPORTS, f"{HIDDEN}/records", EVALUATION)]


def _changed_at(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
