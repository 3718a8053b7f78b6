"""The processes that are writing to one results folder: whose turn it is, and whose each case is.

A job changes the cases that it has claimed at any time, and all else only in its turn.

All rests on renaming a folder, which the file server itself decides, on NFS and Lustre too. A
process takes the turn by renaming a folder that holds its name to `turn`, which fails while another
name is in there. It stages every change in a folder of its own. The others take that folder away
from a process that seems dead, so one that was only suspended can change nothing when it wakes.
The lock files of libraries either let such a process go on, or are never taken back.
"""

import contextlib
import errno
import json
import os
import random
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from monai_triton.cohort.record.changes import Changes, GivenUpError, has_ready_changes
from monai_triton.cohort.record.folder.presence import (
    FORMAT_VERSION,
    Life,
    Presence,
    ProcessNote,
    Watch,
    make_like_parent,
)
from monai_triton.cohort.record.storage import StoredModel
from monai_triton.core.errors import OutputError
from monai_triton.formats.files import folded
from monai_triton.formats.outputs.ours import HIDDEN

_LIVE, _LEFT, _TURN = "process-", "left-", "turn"  # in the hidden folder
_CLAIM, _ENDED = "claim.json", "ended"  # in a process's own folder
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE)
_GONE = (errno.ENOENT, errno.ESTALE)
_POLL_S, _TELL_AFTER_S = 0.1, 10.0


class JobClaim(StoredModel):
    """The cases that one job is at work on."""

    format_version: int
    who: str
    way: str  # its models and settings, which all jobs that run at once must share
    stems: frozenset[str]  # folded
    scans: frozenset[str]  # their identities


class Roster:
    """One process's place among those that write to a folder.

    Attributes:
        others: The other jobs that were at work when this process last took its turn.
    """

    def __init__(self, path: Path, changes: Changes) -> None:
        self._path, self._hidden, self._changes = path, path / HIDDEN, changes
        self._home = self._hidden / f"{_LIVE}{secrets.token_hex(8)}"
        self._tell: Callable[[str], None] | None = None
        self.others: list[JobClaim] = []
        self._owners: dict[str, JobClaim] = {}  # by folded stem
        self._ended: list[Path] = []  # the marks of the jobs that only wait to write the table

    @contextlib.contextmanager
    def joined(self, what: str, tell: Callable[[str], None] | None, alone: bool) -> Iterator[None]:
        """Be on the roster, as `what`. `tell` is told of any long wait."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave)
            stack.callback(Presence(self._home, what, alone=alone).stop)
            self._changes.staging, self._tell = self._home, tell
            yield

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if has_ready_changes(self._home):
                self._give_up(self._home)
            else:
                (self._home / _CLAIM).unlink(missing_ok=True)
                shutil.rmtree(self._home)

    def error_of(self, error: OSError) -> OutputError:
        """Return the error to raise for a failure on the roster."""
        lost = self._changes.staging == self._home and not os.path.isdir(self._home)
        return GivenUpError.at(self._path) if lost else OutputError.of(self._path, error)

    @contextlib.contextmanager
    def turn(self, *, patient: bool) -> Iterator[None]:
        """Wait for the turn, and clear up after the dead. Unless `patient`, wait only for jobs."""
        dead = self._roll_call(self._homes(_LIVE))
        try:
            self._take_turn(patient)
            _look_anew(self._hidden)
            for home in self._homes(_LIVE):
                if home in dead or Watch(home).life() is Life.DEAD:
                    self._give_up(home)
            self._read_claims()
            yield
        finally:
            self._end_turn_of(self._home)

    def recover(self) -> None:
        """Finish the changes that dead processes had ready, and drop the rest."""
        self._changes.recover(self._hidden)  # where earlier releases staged them
        for home in self._homes(_LEFT):
            self._changes.recover(home)
            shutil.rmtree(home, ignore_errors=True)

    def _homes(self, prefix: str) -> list[Path]:
        names = sorted(name for name in os.listdir(self._hidden) if name.startswith(prefix))
        return [self._hidden / name for name in names if name != self._home.name]

    def refuse_live_jobs(self) -> None:
        """Raise if any job is at work. This needs no turn, and writes nothing."""
        with contextlib.suppress(OSError):  # the folder may be none of ours, or closed to us
            homes = [home for home in self._homes(_LIVE) if _CLAIM in _names_in(home)]
            for home in sorted(set(homes) - self._roll_call(homes)):
                if _CLAIM in _names_in(home):
                    raise self.refusal(ProcessNote.read(home).who)

    def _roll_call(self, homes: Iterable[Path]) -> set[Path]:
        """Wait until each of these processes is known to be alive or dead, and return the dead."""
        unsure, dead = list(map(Watch, homes)), set()
        for wait in self._waits():
            lives = {watch: watch.life() for watch in unsure if os.path.isdir(watch.home)}
            dead |= {watch.home for watch, life in lives.items() if life is Life.DEAD}
            if not (unsure := [watch for watch, life in lives.items() if life is Life.UNSURE]):
                break
            wait("a sign of life from", unsure[0].home)
        return dead

    def _take_turn(self, patient: bool) -> None:
        key, turn, watch = self._home / _TURN, self._hidden / _TURN, None
        shutil.rmtree(key, ignore_errors=True)
        make_like_parent(key)
        (key / self._home.name).touch()
        for wait in self._waits():
            try:
                key.rename(turn)
                return
            except OSError as error:
                # NFS may send a request twice, and then reports the failure of the second.
                if self._home.name in (holders := _names_in(turn)):
                    return
                if not (holders or error.errno in _TAKEN) or not os.path.isdir(self._home):
                    raise
            holder = self._hidden / holders[0] if holders else self._home
            watch = watch if watch and watch.home == holder else Watch(holder)
            if not holders:
                self._end_turn_of(holder)  # not every system renames onto an empty folder
            elif (life := watch.life()) is Life.DEAD:
                self._give_up(holder)
                self._end_turn_of(holder)
            elif life is Life.ALIVE and not patient and (note := ProcessNote.read(holder)).alone:
                raise self.refusal(note.who)
            wait("the turn of", holder)

    def _waits(self) -> Iterator[Callable[[str, Path], None]]:
        """Yield for ever a function that waits a moment, and once says what for."""
        started, told = time.monotonic(), False

        def wait(what: str, home: Path) -> None:
            nonlocal told
            if self._tell and not told and time.monotonic() - started > _TELL_AFTER_S:
                told = True
                self._tell(f"waiting for {what} {ProcessNote.read(home).who} in {self._path}")
            time.sleep(random.uniform(0, 2 * _POLL_S))

        while True:
            yield wait

    def _end_turn_of(self, home: Path) -> None:
        """This names the holder, so it can never end the turn of another that came after."""
        with contextlib.suppress(OSError):
            (self._hidden / _TURN / home.name).unlink()
        with contextlib.suppress(OSError):
            (self._hidden / _TURN).rmdir()

    def _give_up(self, home: Path) -> None:
        if home.name.startswith(_LIVE):
            try:
                home.rename(home.with_name(_LEFT + home.name.removeprefix(_LIVE)))
            except OSError as error:
                if error.errno not in _GONE:  # it has left, or another has done this
                    raise

    def _read_claims(self) -> None:
        self.others, self._ended = [], []
        for home in self._homes(_LIVE):
            names = _names_in(home)
            self._ended += [home / _ENDED] * (_ENDED in names)
            if _CLAIM in names:
                try:
                    self.others.append(JobClaim.model_validate_json((home / _CLAIM).read_bytes()))
                except ValueError:
                    raise self.refusal(ProcessNote.read(home).who) from None
                except OSError:
                    if _CLAIM in _names_in(home):  # or else the job has just ended
                        raise
        self._owners = {stem: job for job in self.others for stem in job.stems}

    def refusal(self, who: str, cause: str = "Wait until it has ended") -> OutputError:
        """Return the error for a process that cannot work beside another."""
        return OutputError(f"another run is writing to {self._path} ({who}). {cause}")

    def is_busy(self, stem: str) -> bool:
        """Return whether another job has claimed the case or the record of this stem."""
        return bool(self._owners) and folded(stem) in self._owners

    def refuse_busy(self, stems: Iterable[str], scans: Iterable[str] = ()) -> None:
        """Raise if another job has claimed any of these stems, or of these scans' identities."""
        wanted = set(scans)
        by_stem = (self._owners[folded(stem)] for stem in stems if self.is_busy(stem))
        for job in (*by_stem, *(job for job in self.others if not wanted.isdisjoint(job.scans))):
            raise self.refusal(
                job.who,
                "It has some of the same cases. Wait until it has ended, or give each job "
                "--shard I/N, with the same N and an I of its own",
            )

    def refuse_other_ways(self, way: str) -> None:
        """Raise if another job has other models or settings."""
        for job in self.others:
            if job.way != way:
                cause = f"It runs {job.way}, but this one would run {way}"
                raise self.refusal(job.who, f"{cause}. Jobs that run at once must agree")

    def claim(self, way: str, stems: Iterable[str], scans: Iterable[str]) -> None:
        """Make these cases this job's own until `end`. Call this in its turn."""
        self.refuse_busy(stems := sorted(set(map(folded, stems))), scans := sorted(scans))
        claim = {"who": ProcessNote.read(self._home).who, "way": way, "stems": stems}
        try:
            text = json.dumps({"format_version": FORMAT_VERSION, **claim, "scans": scans})
            (self._home / _CLAIM).write_text(text)
        except OSError as error:
            raise self.error_of(error) from error

    def end(self) -> None:
        """Give up the claim, and say that the table does not yet have this job's work."""
        try:
            (self._home / _CLAIM).unlink(missing_ok=True)
            (self._home / _ENDED).touch()
        except OSError as error:
            raise self.error_of(error) from error

    @property
    def is_in_table(self) -> bool:
        """Whether another job has written the table since `end`."""
        return _ENDED not in _names_in(self._home)

    def table_was_written(self) -> None:
        """Spare the jobs that had ended before this turn from writing the table again."""
        for mark in self._ended:
            with contextlib.suppress(OSError):
                mark.unlink()


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        if error.errno in _GONE:
            return []
        raise


def _look_anew(hidden: Path) -> None:
    """Open the results' folders, which makes NFS check what it remembers of the names in them."""
    for top in (hidden.parent, hidden):
        with os.scandir(top) as entries:
            for folder in (entry.path for entry in entries if entry.is_dir()):
                with contextlib.suppress(OSError):
                    os.scandir(folder).close()
