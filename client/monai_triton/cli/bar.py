"""Progress bars on a terminal. Elsewhere, a long scan gets a line now and then."""

import contextlib
import datetime
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import cache

from rich import progress as rich
from rich.console import Console
from rich.table import Column

from monai_triton.cli.console import note
from monai_triton.core.scan import Scan
from monai_triton.rpc.monitor import OnProgress, Progress

_FIRST_LINE_S = 30.0
_LINE_GROWTH = 1.5  # a scan of an hour gets a dozen lines
_WAITING_S = 5.0
_NAME_WIDTH = 32


@dataclass
class _InFlight:
    """A scan that is on the server, with its own bar or the count of lines printed for it."""

    row: rich.TaskID | None = None
    done: float = 0.0
    started: float = field(default_factory=time.monotonic)
    lines: int = 0


class Bar(contextlib.ExitStack):
    """A bar for the run in its `with` block. Of several scans, each slow one gets a bar too."""

    def __init__(self, title: str, total: int) -> None:
        super().__init__()
        self._total, self._done, self._reused = total, 0, 0
        self._started, self._lock = time.monotonic(), threading.Lock()
        self._scans: dict[int, _InFlight] = {}  # by the thread that sent each
        self._furthest = 0.0
        self._on_terminal = sys.stderr.isatty()
        self._bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            rich.BarColumn(),
            rich.TaskProgressColumn(),
            rich.TextColumn("{task.fields[text]}", "progress.remaining"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
        )
        # A bar without a total pulses, which suits a server that reports no progress.
        self._row = self._bars.add_task(title, total=None, text="")
        self._show_cohort()
        if self._on_terminal:
            self.enter_context(self._bars)

    def advance(self, *, reused: bool = False) -> None:
        """Count a finished scan. A `reused` result took no time, so it is left out of the pace."""
        with self._lock:
            self._done, self._reused = self._done + 1, self._reused + reused
            self._show_cohort()

    def counter(self) -> str:
        """Return the count and time left that start a scan's line where there is no bar."""
        if self._total == 1 or self._on_terminal:
            return ""
        return f"[{self._done}/{self._total}, ETA {_clock(self._cohort_left_s() or 0)}] "

    def follow(self, scan: Scan, progress: Progress | None) -> None:
        """Show the progress of the calling thread's scan. None means that it left the server."""
        with self._lock:
            if progress is None:
                gone = self._scans.pop(threading.get_ident(), None)
                if gone and gone.row is not None:
                    self._bars.remove_task(gone.row)
            elif progress.done < 1:
                self._show_scan(scan.name, progress)
                self._show_cohort()

    def _show_scan(self, name: str, progress: Progress) -> None:
        flight = self._scans.setdefault(threading.get_ident(), _InFlight())
        flight.done, age_s = progress.done, time.monotonic() - flight.started
        known = progress.seconds_left is not None
        text = _left(progress.seconds_left) or f"waiting {_clock(age_s)}"
        if not self._on_terminal:
            if age_s >= _FIRST_LINE_S * _LINE_GROWTH**flight.lines:
                flight.lines += 1
                note(f"{name}: {f'{progress.done:.0%}, ' * known}{text}")
            return
        if self._total > 1 and flight.row is None:
            flight.row = self._bars.add_task(f"  {_short(name)}", total=None, text="")
        row = self._row if flight.row is None else flight.row
        self._bars.update(row, total=1 if known else None, completed=progress.done, text=text)

    def _show_cohort(self) -> None:
        if self._total > 1:
            # A scan that is being written is neither in flight nor done, and the bar must not drop.
            partly = sum(flight.done for flight in self._scans.values())
            self._furthest = max(self._furthest, self._done + partly)
            text = f"{self._done}/{self._total} {_left(self._cohort_left_s())}"
            self._bars.update(self._row, total=self._total, completed=self._furthest, text=text)

    def _cohort_left_s(self) -> float | None:
        if (worked := self._furthest - self._reused) <= 0:
            return None
        return (time.monotonic() - self._started) / worked * max(self._total - self._furthest, 0)


def tell_of_waiting() -> OnProgress:
    """Return a callback that says, once, that a run's first call is waiting for a busy model."""
    since = cache(
        time.monotonic
    )  # the first callback: finding scans or starting a server is no wait
    once = cache(note)

    def tell(_: Progress) -> None:
        if time.monotonic() - since() > _WAITING_S:
            once("Waiting for the model, which is at work...")

    return tell


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _left(seconds: float | None) -> str:
    return "" if seconds is None else f"{_clock(seconds)} left"


def _short(name: str) -> str:
    safe = "".join(letter if letter.isprintable() else "?" for letter in name)
    return safe if len(safe) <= _NAME_WIDTH else "..." + safe[3 - _NAME_WIDTH :]
