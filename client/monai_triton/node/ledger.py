"""Every change of a series' state, and the queue of waiting series. The node's threads share it."""

import contextlib
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from monai_triton.core.errors import OutputError
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.node.associations import IncomingAssociation, Transfer, comes_singly, doubts_after
from monai_triton.node.entries import UNNAMED, ResultEntry, SpoolEntry
from monai_triton.node.settings import NodeSettings
from monai_triton.node.shortfall import shortfall
from monai_triton.node.spool import ImageKey, Spool

Log = Callable[[str], None]  # writes a line of the log, which must hold no patient data
_CONNECTED = "its sender is still connected"
_NOT_TAKEN = "not_taken"
# A series that has been worked on is neither arriving nor the cause of crashes.
_QUIET = {"cause": "", "code": "", "crashes": 0, "unfinished": False}


class ResultKey(NamedTuple):
    """A series' ID, and the name of one of its results."""

    id: str
    name: str


@dataclass(frozen=True)
class IncomingImage:
    """What a received image's header says about where the image belongs."""

    id: str  # of its series; the part before the hyphen stands for its study
    key: ImageKey
    number: str
    series_uid: str
    sender: str


@dataclass(frozen=True, eq=False)
class Ticket:
    """A series' place in the queue. Each new image gives it a new ticket, and so voids the last."""

    id: str
    due: float  # by `time.monotonic`
    since: float = field(default_factory=time.monotonic)


class Ledger:
    """The spool behind a lock, with the timers that need not outlive the node."""

    def __init__(self, spool: Spool, settings: NodeSettings, log: Log) -> None:
        self.spool, self.settings, self.log = spool, settings, log
        self._lock = threading.RLock()
        self._entries = spool.entries()
        self._tickets: dict[str, Ticket] = {}
        self._taken: set[str] = set()
        self._refused: dict[str, set[str]] = defaultdict(set)  # UIDs yet to be noted on a full disk
        self._associations: set[IncomingAssociation] = set()  # the open ones
        self._transfers: dict[str, list[Transfer]] = {}  # the ended ones of each waiting series
        for id, entry in self._entries.items():
            if entry.unfinished:  # the next change of its state records this
                self._entries[id] = entry.model_copy(update={"unfinished": False, "cut": True})

    def resume(self) -> None:
        """Queue the waiting series once the node listens, each with its full quiet time."""
        with self._lock:
            for id, entry in list(self._entries.items()):
                if entry.outcome == "waiting":
                    self._wait(id)
                elif entry.outcome == "held" and entry.code in self.settings.accept:
                    self._requeue(id)
        self._take_requests()  # now, so that a release is not taken to cover images yet to come

    def entry(self, id: str) -> SpoolEntry:
        """Return a series' present state."""
        return self._entries.get(id) or SpoolEntry()

    def study_folders(self, id: str) -> list[Path]:
        """Return the image folders of all the series in this series' study."""
        with self._lock:
            ids = list(self._entries)
        return [self.spool.images(other) for other in ids if _study(other) == _study(id)]

    def shortfall(self, id: str, *, by_numbers: bool = True) -> str | None:
        """Return why the series may be only a part, or None if nothing suggests that."""
        folder, study = self.spool.images(id), self.study_folders(id)
        return shortfall(self.entry(id), folder, study, by_numbers=by_numbers)

    def begin(self, association: IncomingAssociation) -> None:
        """Note a new association. Until it brings an image, it may continue its sender's last series."""
        with self._lock:
            self._associations.add(association)
            latest = {id: transfers[-1] for id, transfers in self._transfers.items()}
            of_sender = (id for id in latest if latest[id].caller == association.caller)
            last = max(of_sender, key=lambda id: latest[id].last_at, default=None)
            if last and last in self._tickets:
                association.expected = last
                self._wait(last)

    def receive(
        self, association: IncomingAssociation, image: IncomingImage, content: bytes
    ) -> bool:
        """Store an image. Return True once it is safe on the disk, or False if there is no space."""
        id, key, spool = image.id, image.key, self.spool
        with self._lock:
            transfer = association.brings(id, key, image.number)
            if id in self._tickets:  # also for a copy, since the rest of the series may follow it
                self._wait(id)
            if key.uid not in self._refused.get(id, ()) and spool.has_image(id, key, content):
                if (entry := self.entry(id)).cut or entry.awaited:
                    self._requeue(id)  # all of it may be coming again
                return True
        if shutil.disk_usage(spool.path).free - len(content) < self.settings.min_free_bytes:
            return False
        with spool.staged(content) as staged, self._lock:
            self._reopen(image)  # first, so that no kill can leave a new image unnoticed
            transfer.changed = True
            transfer.added += spool.place(id, key, staged)
        return True

    def refuse(self, association: IncomingAssociation, image: IncomingImage) -> None:
        """Remember that a series lacks this image, so that the rest is not taken for the whole."""
        with self._lock, contextlib.suppress(OSError, OutputError):
            transfer = association.brings(image.id, image.key, image.number)
            transfer.changed, transfer.stored = True, False
            self._refused[image.id].add(image.key.uid)
            self._reopen(image)

    def end(self, association: IncomingAssociation, *, released: bool) -> None:
        """Note an association's end, `released` if in good order. Its series' quiet time starts now."""
        with self._lock:
            self._associations.discard(association)
            association.end(released=released)
            for id, transfer in association.transfers.items():
                if self._is_there(id) and id in self._tickets:
                    self._end_transfer(id, transfer)
            # Other series' numbers and counts may explain those of one that is held.
            studies = {_study(id) for id, new in association.transfers.items() if new.added}
            for id, entry in list(self._entries.items()):
                if entry.outcome == "held" and not entry.cut and _study(id) in studies:
                    self._requeue(id)

    def _end_transfer(self, id: str, transfer: Transfer) -> None:
        entry, transfers = self.entry(id), self._transfers.setdefault(id, [])
        transfers.append(transfer)
        cut, awaited = doubts_after(transfers, entry, partial(self.spool.count, id))
        unfinished = entry.unfinished and (comes_singly(transfers) or id in self._connected())
        self._wait(id)
        self._change_if_possible(id, cut=cut, awaited=awaited, unfinished=unfinished, cause="")

    def _connected(self) -> set[str]:
        return {id for association in self._associations for id in association.series}

    def _requeue(self, id: str) -> None:
        if self._is_there(id) and id not in self._tickets:
            self._change_if_possible(id, **_anew(self.entry(id)))
            self._wait(id)

    def count_refused(self, id: str) -> int:
        """Return how many of a series' images were refused, and have not come since."""
        with self._lock:
            return self.spool.count_refused(id) + len(self._refused.get(id, ()))

    def _reopen(self, image: IncomingImage) -> None:
        id = image.id
        if not (known := id in self._entries and self.spool.has(id)):
            self._entries[id] = self.spool.remembered(id).retried()
        waits = known and id in self._tickets
        if not (waits and self._entries[id].unfinished) or self._entries[id].accepted:
            whose = {"series_uid": image.series_uid, "sender": image.sender}
            self._change(id, unfinished=True, accepted=(), **_anew(self.entry(id)), **whose)
        if not waits:
            self.log(f"{id}: receiving from {image.sender}")
        self._wait(id)
        if id in self._refused:
            self.spool.note_refused(id, self._refused[id])
            del self._refused[id]

    def _wait(self, id: str, seconds: float | None = None) -> None:
        seconds = self.settings.quiet_s if seconds is None else seconds
        self._tickets[id] = Ticket(id, time.monotonic() + seconds)

    def _change(self, id: str, **changes: Any) -> None:
        entry = self._entries[id].model_copy(update=changes | {"changed_at": time.time()})
        self.spool.save(id, entry)
        self._entries[id] = entry

    def _change_if_possible(self, id: str, **changes: Any) -> None:
        """Change a series' state, if it exists. On a full disk, that lasts only while the node runs."""
        entry = self.entry(id).model_copy(update=changes)
        if self._is_there(id) and entry != self._entries[id]:
            self._entries[id] = entry
            with contextlib.suppress(OSError, OutputError):
                self._change(id)

    def _is_there(self, id: str) -> bool:
        """Return whether the series exists, and forget it if a user has deleted its folder."""
        if not (there := id in self._entries and self.spool.has(id)):
            self._entries.pop(id, None)
            self._tickets.pop(id, None)
            self._transfers.pop(id, None)
        return there

    @contextlib.contextmanager
    def take(self) -> Iterator[Ticket | None]:
        """Lend this thread the ticket of the series that has been due for longest, if any is due."""
        with self._lock:
            now, tickets, connected = time.monotonic(), self._tickets.values(), self._connected()
            lively = {t.id for t in tickets if now < t.since + self.settings.quiet_s} | connected
            studies = set(map(_study, lively)) if self.settings.compares else set()
            due = [t for t in tickets if t.due <= now and t.id not in connected]
            due = [t for t in due if _study(t.id) not in studies]
            free = [t for t in due if t.id not in self._taken and self._is_there(t.id)]
            ticket = min(free, key=lambda t: (self._entries[t.id].crashes, t.due), default=None)
            taken = {ticket.id} if ticket else set()
            self._taken |= taken
        try:
            yield ticket
        finally:
            with self._lock:
                self._taken -= taken

    def is_current(self, ticket: Ticket) -> bool:
        """Return False once another image of the ticket's series has come."""
        with self._lock:
            return self._is_there(ticket.id) and self._tickets.get(ticket.id) is ticket

    @contextlib.contextmanager
    def at_risk(self, id: str) -> Iterator[None]:
        """Count a crash against the series if the process dies in this block."""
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

    def pending(self, id: str) -> list[str]:
        """Give the series an entry for each of the node's results, and name those yet to be made."""
        with self._lock:
            had = self.entry(id).results
            results = {
                n: had.get(n) or had.get(UNNAMED) or ResultEntry() for n in self.settings.results
            }
            pending = [name for name, own in results.items() if own.outcome == "waiting"]
            # A model that the node no longer has may come back, and its runs must count on then.
            others = {n: own for n, own in had.items() if own.run and n != UNNAMED}
            self._change_if_possible(id, results=results | others)
            return pending

    def hold(self, ticket: Ticket, cause: str, code: str) -> None:
        """Hold a series back until more of it comes, unless its ticket is void."""
        with self._lock:
            if self.is_current(ticket):
                self._change(ticket.id, **_QUIET | {"cause": cause, "code": code}, outcome="held")
                self._close(ticket.id)
                self.log(f"{ticket.id}: held ({code})")

    def note_waiting(self, ticket: Ticket, name: str, cause: str) -> None:
        """Note why a result is not made yet, for `monai-triton spool`."""
        with self._lock:
            if self.is_current(ticket):
                self._change_result(ticket.id, name, cause=cause)

    def put_back(self, ticket: Ticket, seconds: float) -> None:
        """Keep a series waiting, behind the others, if any of its results is yet to be made."""
        with self._lock:
            if self.is_current(ticket) and self.pending(ticket.id):
                self._tickets[ticket.id] = replace(ticket, due=time.monotonic() + seconds)
            elif self.is_current(ticket):
                self._change(ticket.id, **_QUIET, outcome="settled")
                self._close(ticket.id)

    def settle(
        self,
        ticket: Ticket,
        name: str,
        line: str,
        files: Mapping[str, bytes] | None = None,
        **changes: Any,
    ) -> None:
        """Record a result's outcome, unless the ticket is void. New `files` replace any unsent ones."""
        with self._lock:
            if not self.is_current(ticket):
                return
            id = ticket.id
            if files:
                self.spool.put_results(id, files)
                changes |= {"unsent": tuple(files), "resend": False}
            blank = {"cause": "", "code": "", "warnings": ()}
            last = self.pending(id) == [name]
            results = self.entry(id).changed([name], **blank | changes)
            self._change(id, **_QUIET, results=results, outcome="settled" if last else "waiting")
            if last:
                self._close(id)
            self.tell(id, name, line)

    def _close(self, id: str) -> None:
        del self._tickets[id]
        self._transfers.pop(id, None)

    def _change_result(self, id: str, name: str, **changes: Any) -> None:
        self._change_if_possible(id, results=self.entry(id).changed([name], **changes))

    def tell(self, id: str, name: str, line: str) -> None:
        """Log a line about a result, with its name if the series has several."""
        self.log(f"{id}: {f'{name}: ' * (len(self.entry(id).results) > 1)}{line}")

    def unsent(self) -> dict[ResultKey, tuple[str, ...]]:
        """Return the files to send, by result. A result whose series has changed since has none."""
        with self._lock:
            return {
                ResultKey(id, name): _ready(own.unsent)
                for id, entry in self._entries.items()
                for name, own in entry.results.items()
                if own.state == "sending"
            }

    def _result(self, key: ResultKey) -> ResultEntry:
        results = self.entry(key.id).results if self._is_there(key.id) else {}
        return results.get(key.name) or ResultEntry()

    def sent(self, key: ResultKey, file: str) -> None:
        """Note that the PACS has confirmed a file."""
        with self._lock:
            if file in (own := self._result(key)).unsent:
                left = tuple(other for other in own.unsent if other != file)
                self._change_result(*key, unsent=left, cause=own.cause if left else "")
                if not left:
                    self.tell(*key, f"delivered run {own.run}")

    def not_sent(self, key: ResultKey, cause: str) -> None:
        """Note why a result is not delivered yet, for `monai-triton spool`."""
        with self._lock:
            if (own := self._result(key)).state == "sending" and own.cause != cause:
                self._change_result(*key, cause=cause)
                self.tell(*key, f"not delivered yet: {cause}")

    def not_taken(
        self, key: ResultKey, files: tuple[str, ...], cause: str, *, needs_seg: bool
    ) -> None:
        """Note that the receiver will never take these files, which are all that was left to send.

        The result fails, unless no SEG is needed and an RTSTRUCT has arrived in its place.
        """
        with self._lock:
            own = self._result(key)
            if own.state != "sending" or _ready(own.unsent) != files:
                return
            rtstructs = (file.replace("dicom-seg", "rtstruct") for file in own.unsent)
            if not needs_seg and all(
                file not in own.unsent and self.spool.result(key.id, file).exists()
                for file in rtstructs
            ):
                cause += ", so it has only the RTSTRUCT"
                self._change_result(*key, unsent=(), cause=cause)
                self.tell(*key, f"delivered run {own.run}; {cause}")
            else:
                cause += "; have it set up for that, or change --format, and use `spool --retry`"
                self._change_result(*key, outcome="failed", code=_NOT_TAKEN, cause=cause)
                self.tell(*key, f"set aside ({_NOT_TAKEN})")

    def redo(self, id: str, accept: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        """Make results again, accepting those codes, as `SpoolEntry.retried` chooses them."""
        with self._lock:
            if not self._is_there(id):
                return
            entry = self.entry(id)
            accepted = tuple(sorted({*entry.accepted, *accept}))
            self._change_if_possible(id, **dict(entry.retried(names)) | {"accepted": accepted})
            if id not in self._tickets:
                self._wait(id, 0)

    def _take_requests(self) -> None:
        for request in self.spool.retries():
            self.redo(*request)
            self.spool.end_retry(*request)

    def tidy(self) -> None:
        """Take up the requests to retry, note what has gone quiet, and delete what has expired."""
        self._take_requests()
        with self._lock:
            now, connected = time.monotonic(), self._connected()
            for id in [id for id, ticket in self._tickets.items() if ticket.due <= now]:
                changes = {"cause": _CONNECTED} if id in connected else {"unfinished": False}
                self._change_if_possible(id, **changes)
            last = time.time() - self.settings.keep_s
            for id, entry in [pair for pair in self._entries.items() if pair[1].changed_at < last]:
                empty = entry.state == "failed" and self.spool.is_empty(id)  # all were refused
                if (empty or entry.state in ("delivered", "passed_over")) and self._is_there(id):
                    self.spool.expire(id, entry)
                    del self._entries[id]
                    self.log(f"{id}: expired")
        self.spool.empty_trash()


def _anew(entry: SpoolEntry) -> dict[str, Any]:
    """Return the changes for a series all of whose results are to be made again."""
    return {"outcome": "waiting", "cause": "", "code": "", "results": entry.voided(entry.results)}


def _ready(unsent: tuple[str, ...]) -> tuple[str, ...]:
    """Return the files that may go now. An SR waits until the PACS has the SEG that it refers to."""
    waiting = {name.replace("dicom-seg", DICOM_SR) for name in unsent if "dicom-seg" in name}
    return tuple(name for name in unsent if name not in waiting)


def _study(id: str) -> str:
    return id.partition("-")[0]
