"""Every change of a series' state, and whose turn it is. The node's threads share it."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from monai_triton.core.errors import OutputError
from monai_triton.finding.found import digest_of
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.node.calls import IncomingAssociation, Visit, comes_singly, is_resent, is_resumed
from monai_triton.node.settings import NodeSettings
from monai_triton.node.spool import Key, Outcome, Spool, SpoolEntry

Tell = Callable[[str], None]  # writes a line of the log, which must hold no patient data
_CONNECTED = "its sender is still connected"
_NOT_TAKEN = "not_taken"


@dataclass(frozen=True)
class Arrival:
    """What an image's header says of where it belongs."""

    patient_id: str  # since anonymisers reuse UIDs
    study_uid: str
    series_uid: str
    uid: str
    number: str
    position: str
    sender: str

    @property
    def id(self) -> str:
        """Of its series. The part before the hyphen stands for its study."""
        study = ascii([self.patient_id, self.study_uid])
        return f"{digest_of(study)[:10]}-{digest_of(study + self.series_uid)[:10]}"

    @property
    def key(self) -> Key:
        """Of the image."""
        parts = (self.uid, self.number or self.position, self.position or self.number)
        uid, number, position = (digest_of(ascii(part)) for part in parts)
        return Key(uid[:16], number[:8], position[:8])


@dataclass(frozen=True, eq=False)
class Turn:
    """A waiting series. Each image that comes gives it a new turn, and so ends the earlier one."""

    id: str
    due: float  # by `time.monotonic`
    since: float = field(default_factory=time.monotonic)


class Ledger:
    """The spool, with a lock, and with the clocks that need not outlive the node."""

    def __init__(self, spool: Spool, settings: NodeSettings, tell: Tell) -> None:
        self.spool, self._settings, self._tell = spool, settings, tell
        self._lock = threading.RLock()
        self._entries = spool.entries()
        self._turns: dict[str, Turn] = {}
        self._taken: set[str] = set()
        self._refused: dict[str, set[str]] = defaultdict(set)  # that a full disk did not take
        self._calls: set[IncomingAssociation] = set()  # that are open
        self._visits: dict[str, list[Visit]] = {}  # to each waiting series, that are over
        for id, entry in self._entries.items():
            if entry.unfinished:  # the next change of its state records this
                self._entries[id] = entry.model_copy(update={"unfinished": False, "cut": True})

    def resume(self) -> None:
        """Call it once the node listens: what was half received gets its full quiet time again."""
        with self._lock:
            for id, entry in list(self._entries.items()):
                if entry.outcome == "waiting":
                    self._wait(id)
                elif entry.outcome == "held" and entry.code in self._settings.accept:
                    self._look_again(id)
        self._take_requests()  # now, so that a release is not taken to cover images yet to come

    def entry(self, id: str) -> SpoolEntry:
        """As it is now."""
        return self._entries.get(id) or SpoolEntry()

    def study_of(self, id: str) -> list[str]:
        """The series of its study, itself among them."""
        with self._lock:
            return [other for other in self._entries if _study(other) == _study(id)]

    def begin(self, call: IncomingAssociation) -> None:
        """A sender has connected. Until it brings an image, it may be going on with its last series."""
        with self._lock:
            self._calls.add(call)
            own = {id: v for id, v in self._visits.items() if v[-1].caller == call.caller}
            last = max(own, key=lambda id: own[id][-1].last_at, default=None)
            if last and last in self._turns:
                call.expected = last
                self._wait(last)

    def receive(self, call: IncomingAssociation, arrival: Arrival, content: bytes) -> bool:
        """True once the image is safe on the disk; False if there is too little space."""
        id, key, spool = arrival.id, arrival.key, self.spool
        with self._lock:
            visit = call.brings(id, key, arrival.number)
            if id in self._turns:  # also for a copy, since the rest of the series may follow it
                self._wait(id)
            if key.uid not in self._refused.get(id, ()) and spool.holds(id, key, content):
                if (entry := self.entry(id)).cut or entry.awaited:
                    self._look_again(id)  # all of it may be coming again
                return True
        if spool.free_bytes() - len(content) < self._settings.min_free_bytes:
            return False
        with spool.staged(content) as staged, self._lock:
            self._reopen(arrival)  # first, so that no kill can leave a new image unnoticed
            visit.changed = True
            visit.added += spool.place(id, key, staged)
        return True

    def refuse(self, call: IncomingAssociation, arrival: Arrival) -> None:
        """Remember that its series lacks it, so that the rest is not taken for the whole."""
        with self._lock, contextlib.suppress(OSError, OutputError):
            visit = call.brings(arrival.id, arrival.key, arrival.number)
            visit.changed, visit.stored = True, False
            self._refused[arrival.id].add(arrival.key.uid)
            self._reopen(arrival)

    def end(self, call: IncomingAssociation, *, released: bool) -> None:
        """A sender has gone; `released`: in good order. The quiet time of its series starts now."""
        with self._lock:
            self._calls.discard(call)
            call.end(released=released)
            for id, visit in call.visits.items():
                if self._is_there(id) and id in self._turns:
                    self._visits.setdefault(id, []).append(visit)
                    self._wait(id)
                    self._change_if_possible(id, **self._after_visit(id))
            # Other series' numbers and counts may explain those of one that is held.
            studies = {_study(id) for id, visit in call.visits.items() if visit.added}
            for id, entry in list(self._entries.items()):
                if entry.outcome == "held" and not entry.cut and _study(id) in studies:
                    self._look_again(id)

    def _after_visit(self, id: str) -> dict[str, Any]:
        entry, visits = self.entry(id), self._visits[id]
        cut, awaited = entry.cut or visits[-1].broken, entry.awaited
        if visits[-1].broken and (number := visits[-1].next_number):
            awaited = (*awaited, number)
        if (cut or awaited) and is_resent(visits, self.spool.count(id)):
            cut, awaited = False, ()
        more = comes_singly(visits) or id in self._connected()
        changes = {"awaited": awaited, "unfinished": entry.unfinished and more, "cause": ""}
        return changes | {"cut": cut and not is_resumed(visits)}

    def _connected(self) -> set[str]:
        return {id for call in self._calls for id in call.series}

    def _look_again(self, id: str) -> None:
        if self._is_there(id) and id not in self._turns:
            self._change_if_possible(id, outcome="waiting", cause="", code="")
            self._wait(id)

    def count_refused(self, id: str) -> int:
        """How many of its images were refused, and have not come since."""
        with self._lock:
            return self.spool.count_refused(id) + len(self._refused.get(id, ()))

    def _reopen(self, arrival: Arrival) -> None:
        id = arrival.id
        if not (known := id in self._entries and self.spool.has(id)):
            self._entries[id] = self.spool.remembered(id).model_copy(update={"resend": True})
        waits = known and id in self._turns
        if not (waits and self._entries[id].unfinished) or self._entries[id].accepted:
            whose = {"series_uid": arrival.series_uid, "sender": arrival.sender}
            anew = {"outcome": "waiting", "cause": "", "code": "", "accepted": ()}
            self._change(id, unfinished=True, **anew, **whose)
        if not waits:
            self._tell(f"{id}: receiving from {arrival.sender}")
        self._wait(id)
        if id in self._refused:
            self.spool.note_refused(id, self._refused[id])
            del self._refused[id]

    def _wait(self, id: str, seconds: float | None = None) -> None:
        seconds = self._settings.quiet_s if seconds is None else seconds
        self._turns[id] = Turn(id, time.monotonic() + seconds)

    def _change(self, id: str, **changes: Any) -> None:
        entry = self._entries[id].model_copy(update=changes | {"changed_at": time.time()})
        self.spool.save(id, entry)
        self._entries[id] = entry

    def _change_if_possible(self, id: str, **changes: Any) -> None:
        """On a full disk it still holds for as long as the node runs."""
        if (entry := self._entries[id].model_copy(update=changes)) != self._entries[id]:
            self._entries[id] = entry
            with contextlib.suppress(OSError, OutputError):
                self._change(id)

    def _is_there(self, id: str) -> bool:
        """Deleting a series' folder is the way to drop it."""
        if not (there := id in self._entries and self.spool.has(id)):
            self._entries.pop(id, None)
            self._turns.pop(id, None)
            self._visits.pop(id, None)
        return there

    @contextlib.contextmanager
    def take(self) -> Iterator[Turn | None]:
        """The series that has been due for longest, if there is one, for this thread alone."""
        with self._lock:
            now, turns, connected = time.monotonic(), list(self._turns.values()), self._connected()
            lively = {t.id for t in turns if now < t.since + self._settings.quiet_s} | connected
            studies = set(map(_study, lively)) if self._settings.rules.compares else set()
            due = (t for t in turns if t.due <= now and t.id not in connected)
            due = (t for t in due if _study(t.id) not in studies)
            free = [t for t in due if t.id not in self._taken and self._is_there(t.id)]
            turn = min(free, key=lambda t: (self._entries[t.id].crashes, t.due), default=None)
            taken = {turn.id} if turn else set()
            self._taken |= taken
        try:
            yield turn
        finally:
            with self._lock:
                self._taken -= taken

    def is_current(self, turn: Turn) -> bool:
        """False once another image of its series has come."""
        with self._lock:
            return self._is_there(turn.id) and self._turns.get(turn.id) is turn

    @contextlib.contextmanager
    def at_risk(self, id: str) -> Iterator[None]:
        """If the process dies in this block, it counts against the series."""
        before = self.entry(id).crashes
        self._count_crashes(id, before + 1)
        try:
            yield
        finally:
            self._count_crashes(id, before)

    def _count_crashes(self, id: str, crashes: int) -> None:
        with self._lock:
            if self._is_there(id):
                self._change(id, crashes=crashes)

    def postpone(self, turn: Turn, cause: str, seconds: float) -> None:
        """It keeps waiting, behind the others."""
        with self._lock:
            if self.is_current(turn):
                self._turns[turn.id] = Turn(turn.id, time.monotonic() + seconds, turn.since)
                if self.entry(turn.id).cause != cause:
                    self._change(turn.id, cause=cause)

    def settle(
        self,
        turn: Turn,
        outcome: Outcome,
        said: str,
        files: Mapping[str, bytes] | None = None,
        **changes: Any,
    ) -> None:
        """Record what came of a turn, unless it is over. New `files` replace any that are unsent."""
        with self._lock:
            if not self.is_current(turn):
                return
            if files:
                self.spool.put_results(turn.id, files)
                changes |= {"unsent": tuple(files), "resend": False, "checked": True}
            blank = {"cause": "", "code": "", "warnings": (), "crashes": 0, "unfinished": False}
            self._change(turn.id, **blank | changes, outcome=outcome)
            del self._turns[turn.id]
            self._visits.pop(turn.id, None)
            self._tell(f"{turn.id}: {said}")

    def unsent(self) -> dict[str, tuple[str, ...]]:
        """The files that are to be sent, by series. Those of one that has changed since are not."""
        with self._lock:
            return {id: _ready(e.unsent) for id, e in self._entries.items() if e.state == "sending"}

    def sent(self, id: str, name: str) -> None:
        """The PACS has confirmed that file."""
        with self._lock:
            if self._is_there(id) and name in (entry := self.entry(id)).unsent:
                left = tuple(other for other in entry.unsent if other != name)
                self._change_if_possible(id, unsent=left, cause=entry.cause if left else "")
                if not left:
                    self._tell(f"{id}: delivered run {entry.run}")

    def not_sent(self, id: str, cause: str) -> None:
        """Note why, for `monai-triton spool`."""
        with self._lock:
            entry = self.entry(id)
            if self._is_there(id) and entry.state == "sending" and entry.cause != cause:
                self._change(id, cause=cause)
                self._tell(f"{id}: not delivered yet: {cause}")

    def not_taken(self, id: str, names: tuple[str, ...], cause: str, *, needs_seg: bool) -> None:
        """The receiver will never take these files, which are all that was left to send.

        Unless it `needs_seg`, an RTSTRUCT that has arrived stands for it.
        """
        with self._lock:
            if not self._is_there(id) or self.unsent().get(id) != names:
                return
            entry = self.entry(id)
            rtstructs = (name.replace("dicom-seg", "rtstruct") for name in entry.unsent)
            if not needs_seg and all(
                name not in entry.unsent and self.spool.result(id, name).exists()
                for name in rtstructs
            ):
                cause += ", so it has only the RTSTRUCT"
                self._change_if_possible(id, unsent=(), cause=cause)
                self._tell(f"{id}: delivered run {entry.run}; {cause}")
            else:
                cause += "; have it set up for that, or change --format, and use `spool --retry`"
                self._change_if_possible(id, outcome="failed", code=_NOT_TAKEN, cause=cause)
                self._tell(f"{id}: set aside ({_NOT_TAKEN})")

    def redo(self, id: str, accept: Iterable[str] = ()) -> None:
        """Segment it again now, despite those codes, and send the result even if it is the same."""
        with self._lock:
            if accept and self._is_there(id):
                accepted = tuple(sorted({*self.entry(id).accepted, *accept}))
                self._change_if_possible(id, accepted=accepted)
            if self._is_there(id) and id not in self._turns:
                self._change_if_possible(id, outcome="waiting", cause="", code="", resend=True)
                self._wait(id, 0)

    def _take_requests(self) -> None:
        for request in self.spool.retries():
            self.redo(*request)
            self.spool.end_retry(*request)

    def _note_silence(self) -> None:
        now, connected = time.monotonic(), self._connected()
        for id in [id for id, turn in self._turns.items() if turn.due <= now]:
            if self._is_there(id):
                changes = {"cause": _CONNECTED} if id in connected else {"unfinished": False}
                self._change_if_possible(id, **changes)

    def tidy(self) -> None:
        """Take up the requests to retry, note what has gone quiet, and delete what has expired."""
        self._take_requests()
        with self._lock:
            self._note_silence()
            last = time.time() - self._settings.keep_s
            for id, entry in [pair for pair in self._entries.items() if pair[1].changed_at < last]:
                empty = entry.state == "failed" and self.spool.is_empty(id)  # all were refused
                if (empty or entry.state in ("delivered", "passed_over")) and self._is_there(id):
                    self.spool.expire(id, entry)
                    del self._entries[id]
                    self._tell(f"{id}: expired")
        self.spool.empty_trash()


def _ready(unsent: tuple[str, ...]) -> tuple[str, ...]:
    """An SR waits until the PACS has the SEG that it refers to."""
    waiting = {name.replace("dicom-seg", DICOM_SR) for name in unsent if "dicom-seg" in name}
    return tuple(name for name in unsent if name not in waiting)


def _study(id: str) -> str:
    return id.partition("-")[0]
