"""What the user sees during a run."""

import datetime
import json
import re
import sys
import time
from collections import defaultdict
from pathlib import PurePath

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from monai_triton.cohort.work import Outcome
from monai_triton.core.report import FORMAT_VERSION as REPORT_FORMAT_VERSION
from monai_triton.core.report import has_warning
from monai_triton.core.summary import some, summary
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import Findings, NotRead
from monai_triton.finding.selection import NOT_CHOSEN

_MOST_NAMED = 30  # for each reason and type of file


def printable(text: str) -> str:
    """File names and DICOM text may hold anything; a terminal must not act on it."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


class Reporter:
    """A bar on a terminal, plain lines elsewhere. Results go to stdout and the rest to stderr."""

    def __init__(self, total: int, *, as_json: bool) -> None:
        self._total, self._as_json = total, as_json
        self._started = time.monotonic()
        self._said: set[str] = set()
        self.done = self.failed = self.reused = 0
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task("Segmenting", total=total)

    def __enter__(self) -> "Reporter":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, outcome: Outcome) -> None:
        record, report = outcome.record, outcome.record["report"] or {}
        self.done += 1
        self.failed += bool(record["error"])
        self.reused += outcome.reused
        self._bar.advance(self._task)
        outputs = [str(outcome.folder / name) for name in record["outputs"]]
        if self._as_json:
            extra = {"source": record["source"], "outputs": outputs, "error": record["error"]}
            print(
                json.dumps({"format_version": REPORT_FORMAT_VERSION, **report, **extra}), flush=True
            )
        if record["error"]:
            again = " (from an earlier run; --retry-failed tries again)" if outcome.reused else ""
            note(f"{self._counter()}error: {record['error']}{again}")
        if outputs and not self._as_json:
            state = " (edited)" * has_warning(report, "edited") + " (done earlier)" * outcome.reused
            done = f"{summary(report)}{state}"
            print(
                printable(f"{self._counter()}{record['source']}: {done} -> {', '.join(outputs)}"),
                flush=True,
            )
        for warning in () if outcome.reused else report.get("warnings", ()):
            self._once(f"  warning: {warning['message']}", repeat=warning["code"] != "demo_weights")
        for notice in outcome.notices:
            note(f"note: {notice}")
        if "transport_reason" in report and not outcome.reused:
            self._once(f"  sent by {report['transport']}, because {report['transport_reason']}")

    def _once(self, text: str, *, repeat: bool = False) -> None:
        if text not in self._said:
            note(text)
        if not repeat:
            self._said.add(text)

    def _counter(self) -> str:
        if self._total == 1 or not self._bar.disable:
            return ""
        each_s = (time.monotonic() - self._started) / max(self.done - self.reused, 1)
        left = datetime.timedelta(seconds=round(each_s * (self._total - self.done)))
        return f"[{self.done}/{self._total}, ETA {left}] "


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def tell_not_read(findings: Findings, *, in_full: bool = False, with_series: bool = True) -> int:
    """Names what was given and not read, and returns how much that is, our own outputs aside."""
    left = [
        NotRead(f"{series.place or scan.name}: {series}", NOT_CHOSEN)
        for scan in findings.scans
        for series in scan.passed_over
        if with_series and not (scan.error and not scan.files)
    ]
    groups = defaultdict(list)
    for item in (*findings.not_read, *left):
        suffix = PurePath(item.name).suffix.lower()
        groups[item.reason, suffix if suffix[1:].isalpha() else ""].append(item.name)
    ours = sum(len(names) for (reason, _), names in groups.items() if reason == OURS)
    for (reason, _), names in groups.items():
        if in_full:
            for name in names:
                note(f"not read ({reason}): {name}")
        elif reason != OURS:
            where = ", which --dry-run lists" * (len(names) > _MOST_NAMED)
            note(f"not read ({reason}): {some(names, _MOST_NAMED)}{where}")
    if ours and not in_full:
        note(f"passed over: {ours} file(s) and folder(s) {OURS}")
    for text in findings.unused_globs:
        note(f"note: --exclude {text} matches nothing")
    return sum(map(len, groups.values())) - ours
