"""The cases under review, kept in step with a folder that a run or an editor may be changing."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import UUID

from numpy.typing import NDArray

from monai_triton.cohort import edits
from monai_triton.cohort.record.added import adopt_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.ranking import ranked
from monai_triton.cohort.record.verdicts import (
    Verdict,
    VerdictFile,
    add_entry,
    agreement,
    known_as,
    verdict_files,
)
from monai_triton.cohort.review.listing import list_entry, what_was_said
from monai_triton.cohort.review.snapshot import Snapshot, changed_at
from monai_triton.cohort.review.strokes import Drafts, Strokes, mask_token, origin_of
from monai_triton.cohort.review.view import CaseView, view_of, with_room_for_labels
from monai_triton.cohort.review.writing import TableWriter
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.summary import some
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.ours import EVALUATION, VERDICTS

_CHECKING_S = 0.3  # of one listing, for reading masks' files; the next listing goes on from there
_VIEWS_KEPT = 3  # this case, the next, and the last


class CohortReview:
    """One review of a results folder. Threads may share it. `tell` gets the user's notices.

    A case's `state` is two tokens with a dot between them: one for its mask, and one for the
    reader's verdict. The page sends it back, to say what the user saw.
    """

    def __init__(self, path: Path, tell: Callable[[str], None], *, blind: bool = False) -> None:
        """If `blind`, no reader gets another's verdicts, a score, a reference or a column."""
        self.path, self._lock, self._viewing = path, threading.RLock(), threading.Lock()
        self._snapshot, self._tell = Snapshot(path, blind=blind), tell
        self.blind, self._drafts = blind, Drafts(path)
        self._checked: set[str] = set()  # the stems whose masks' digests are at hand
        self._verdicts: dict[str, VerdictFile] = {}
        self._verdicts_read: object = None  # when their folder had last changed; None reads anew
        self._in_table: dict[str, object] = {}  # states, verdicts and scores, as last written
        self._checksums: dict[tuple[str, str], str | None] = {}  # of the masks that could be shown
        self._views = lru_cache(_VIEWS_KEPT)(self._new_view)
        self._now()
        self._writer = TableWriter(path, tell)
        self._writer.ask()  # a mask may have been edited, or the last review killed

    def close(self) -> None:
        """Write the table a last time, and name the cases that have unsaved strokes."""
        self._writer.close()
        if stems := self._drafts.by_case(self._snapshot.records, None):
            self._tell(f"unsaved strokes are kept for the next review of {some(sorted(stems))}")

    def _now(self) -> Snapshot:
        with self._lock:
            if not self._snapshot.is_current:
                self._snapshot, self._verdicts_read = Snapshot(self.path, blind=self.blind), None
            if self._verdicts_read != (stamp := [changed_at(self.path / VERDICTS)]):
                self._verdicts_read, self._verdicts = stamp, verdict_files(self._snapshot.folder)
            return self._snapshot

    def listing(self, reader: str = "") -> dict[str, Any]:
        """Return a reader's list of cases. While `checking`, some masks' files have yet to be read."""
        with self._lock:
            now = self._now()
            masks, until = {}, time.monotonic() + _CHECKING_S
            for stem, record in now.records.items():
                if stem in self._checked or time.monotonic() < until:
                    self._checked.add(stem)
                    masks[stem] = now.folder.masks(stem)
                else:
                    masks[stem] = MaskFiles(None, record)
            checking = not self._checked >= masks.keys()
            verdicts = {stem: self._verdicts.get(stem) or VerdictFile() for stem in masks}
            scored = masks.keys() & now.scores.lowest_dice.keys()
            outdated = {stem for stem in scored if not now.scores.hold_for(self.path, masks[stem])}
            records = {stem: now.shown(masks[stem]) for stem in masks}
            reviews = {stem: verdicts[stem].status(masks[stem]) for stem in masks}
            seen = {s: status.of(reader) if self.blind else status for s, status in reviews.items()}
            cases = ranked(records, seen, now.scores, outdated)
            drafts = self._drafts.by_case(now.records, reader)
            entries = {
                stem: list_entry(StoredCase(self.path, masks[stem]), cases[stem], blind=self.blind)
                | what_was_said(
                    masks[stem], verdicts[stem], reviews[stem], reader, blind=self.blind
                )
                | {"drafts": drafts.get(stem, [])}
                for stem in masks
            }
            for_table: dict[str, object] = {
                stem: (masks[stem].state, verdicts[stem].revision, entry["score"])
                for stem, entry in entries.items()
                if stem in self._verdicts or entry["edited"] or stem in outdated
            }
            if for_table != self._in_table and not checking:
                self._in_table = for_table
                self._writer.ask()
            notices = [now.mixed, *self._writer.notices, *now.folder.notices]
        return {
            "folder": self.path.resolve().name,
            "reader": known_as(reader, verdicts),
            "cases": list(entries.values()),
            "worst_first": list(cases),
            "agreement": [] if self.blind else list(map(asdict, agreement(verdicts))),
            "checking": checking,
            "notices": list(dict.fromkeys(filter(None, notices))),
        }

    def _masks(self, stem: str, state: str | None) -> MaskFiles:
        """Return a case's masks. Raises if a `state` is given, and is no longer theirs."""
        if (record := self._now().records.get(stem)) is None:
            raise MonaiTritonError("the folder has no such case", "unknown_case")
        masks = MaskFiles(self.path, record)
        if state is not None and state.partition(".")[0] != masks.state:
            raise MonaiTritonError("the mask has changed since it was shown", "changed")
        return masks

    def thumbnail(self, stem: str) -> Path:
        """Return the path of a case's thumbnail, whether or not it has one."""
        self._masks(stem, None)
        return self._snapshot.folder.thumbnail(stem)

    def view(self, stem: str, state: str) -> CaseView:
        """Return what the viewer draws of a case, if its mask still has that `state`."""
        case, scores = StoredCase(self.path, self._masks(stem, state)), self._snapshot.scores
        _, reference = scores.to_show(case.record)
        reference = case.relocated(reference) if reference and not self.blind else None
        inputs = case.relocated(case.record.source), reference or "", f"{self.path}/{EVALUATION}"
        with self._viewing:  # one at a time, which bounds the memory
            stamps = case.scan_is_missing, *map(changed_at, inputs)  # only for the cache's key
            return self._views(stem, case.files.state, reference, *stamps)

    def _new_view(self, stem: str, state: str, reference: str | None, *_: object) -> CaseView:
        case = StoredCase(self.path, self._masks(stem, state))
        view = view_of(case, reference, self._snapshot.scores)
        self._masks(stem, state)  # it may have been saved while it was read
        facts, aliases = view.facts, {} if self._snapshot.identify else case.record.aliases
        facts["problems"] = [hide(text, aliases) for text in facts["problems"]]
        facts |= {k: hide(facts[k], aliases) for k in ("source", "reference") if facts.get(k)}
        facts["rater"] = reference and self._snapshot.scores.to_show(case.record)[0]
        facts["source"] *= not self.blind  # a path may name the scan's site or group
        if not os.access(self.path, os.W_OK):
            facts["uneditable"] = "the results folder is read-only"
        facts["thumbnail"] = bool(case.record.report) and self.thumbnail(stem).is_file()
        # A review cannot read a PACS, so the thumbnail is all that it will ever show of such a case.
        as_drawn = facts["thumbnail"] and case.files.sha256 and not case.files.changed
        is_visible = "mask" in view.volumes or ("://" in case.record.source and as_drawn)
        facts["acceptable"] = bool(is_visible) and not case.record.outdated
        if facts["acceptable"]:
            self._checksums[stem, state] = view.checksum
        return view

    def models_mask(self, stem: str, state: str) -> NDArray[Any]:
        """Return the voxels that the model gave, in the type of the view's mask."""
        case = StoredCase(self.path, self._masks(stem, state))
        with self._viewing:
            return with_room_for_labels(case.exact_mask(corrected=False), case.mask)

    def judge(
        self,
        stem: str,
        state: str,
        verdict: Verdict | None,
        note: str | None,
        old_note: str,
        *,
        reader: str = "",
        settles: bool = False,
    ) -> dict[str, Any]:
        """Store a verdict, a note or both, and return the case's new state and verdicts.

        A verdict is refused if the mask or the verdict in `state` has changed. A note never is.
        A verdict that `settles` the case has `all_verdicts` as the second token of its `state`.
        """
        if settles and self.blind:
            raise MonaiTritonError("a blind review cannot settle a case", "parameter")
        mask_state, _, old_revision = state.partition(".")
        key = stem, mask_state
        if verdict and key not in self._checksums:
            self.view(stem, state)
        with self._lock:
            masks = self._masks(stem, state if verdict else None)
            if verdict == "accepted" and key not in self._checksums:
                raise MonaiTritonError("it has no mask that can be shown on its scan", "changed")
            mask = masks.identity(self._checksums.get((stem, masks.state)))
            self._verdicts_read = None  # a folder's time is too coarse to tell of every write
            said = mask, verdict, note, old_revision, old_note
            file = add_entry(self._snapshot.folder, stem, *said, reader=reader, settles=settles)
            self._writer.ask()
        return {"id": stem} | what_was_said(
            masks, file, file.status(masks), reader, blind=self.blind
        )

    def drafts(self, stem: str, reader: str) -> list[dict[str, Any]]:
        """Return a reader's unsaved strokes on a case, each draft with its `name`, the newest first."""
        names = self._drafts.by_case(self._now().records, reader).get(stem, [])
        found = [s.as_json() | {"name": name} for name in names if (s := self._drafts.read(name))]
        return sorted(found, key=lambda draft: draft.get("time", ""), reverse=True)

    def keep(self, strokes: Strokes, name: UUID, replaces: Sequence[UUID]) -> None:
        """Keep any strokes as a draft, in place of the drafts that they grew from."""
        if strokes.runs:
            self._drafts.write(self._snapshot.folder, name, strokes)
        self._drafts.remove(replaces)

    def save(self, strokes: Strokes, replaces: Sequence[UUID]) -> dict[str, Any]:
        """Save strokes into their mask, unless that has changed. Return its new state and token."""
        self._masks(stem := strokes.case, None)
        with Folder(self.path, briefly=True) as folder:
            with self._viewing:
                case = StoredCase(self.path, folder.masks(stem))
                case.grid = case.scan
                if (origin_of(case.record), mask_token(case.mask)) != (
                    strokes.origin,
                    strokes.mask,
                ):
                    raise MonaiTritonError("the mask has changed since it was shown", "changed")
                adopt_table(folder)
                edits.save(folder, case, strokes.drawn_on(case.mask), strokes.reader)
            self._drafts.remove(replaces)
            masks = folder.masks(stem)
            self._writer.write_edit(folder)
        return {"state": masks.state, "mask": masks.record.mask_checksum}
