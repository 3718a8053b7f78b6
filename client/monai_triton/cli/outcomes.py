"""What `segment` prints about each scan. Results go to stdout, and the rest to stderr."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from monai_triton.cli.bar import Bar
from monai_triton.cli.console import ErrorPrinter, note, say
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.core.contract import Limits
from monai_triton.core.report import FORMAT_VERSION, has_warning
from monai_triton.core.summary import briefly, some, summary
from monai_triton.finding.channels import is_numbered
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import Findings, NotRead
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.selection import NOT_CHOSEN

_MOST_NAMED = 30  # for each reason and type of file


def show_dry_run(inputs: Inputs, channels: Callable[[], list[str]], *, as_json: bool) -> int:
    """List the scans that were found, and return the exit status. `channels` asks the model."""
    named = bool(inputs.manifest and inputs.manifest.names_channels)
    findings = inputs.find(Limits(), channels() if named else (), thorough=True)
    if not inputs.manifest and any(map(is_numbered, findings.scans)) and (known := channels()):
        findings = inputs.find(Limits(), known, thorough=True)
    errors = ErrorPrinter()
    for scan in findings.scans:
        series = None if scan.error else scan.series
        if as_json:
            line: dict[str, object] = {
                "source": scan.source,
                "series_uid": series.uid if series else None,
                "volume": (series.volume or None) if series else None,
                "error": scan.error and str(scan.error),
            }
            if case := scan.case:
                line |= {"case": case.name, "reference": case.reference, "columns": case.columns}
            print(json.dumps(line))
            continue
        case_text = f"{scan.case.name}: " if scan.case else ""
        if scan.error:
            errors.tell(f"error: {case_text}{scan.error}")
        else:
            paths = " + ".join(part.name for part in scan.channels or [scan])
            say(f"take {case_text}{paths}" + (f": {series}" if series else ""))
        for other in scan.passed_over:
            say(f"  leave {other}")
    _tell_not_read(findings, in_full=True, with_series=as_json)
    return int(any(scan.error for scan in findings.scans))


def show_run(
    sender: Sender, outcomes: Iterable[Outcome], findings: Findings, folder: Path, as_json: bool
) -> int:
    """Show each outcome as it comes, with a bar on a terminal. Return the exit status."""
    total = len(findings.scans)
    with Bar("Segmenting", total) as bar:
        reporter, sender.on_progress = _Reporter(bar, folder, as_json), bar.follow
        for outcome in outcomes:
            reporter.show(outcome)
    not_read = _tell_not_read(findings)
    if total > 1 or not_read:
        left = total - reporter.done
        stopped = f" Stopped with {left} to go; run it again to go on." if left else ""
        unread = f" {not_read} not read." if not_read else ""
        note(f"{reporter.done - reporter.failed} done, {reporter.failed} failed.{unread}{stopped}")
    return int(reporter.failed > 0)


class _Reporter:
    """Prints each scan's result, error and warnings, and counts the scans."""

    def __init__(self, bar: Bar, folder: Path, as_json: bool) -> None:
        self._bar, self._folder, self._as_json = bar, folder, as_json
        self._printed: set[str] = set()
        self._errors = ErrorPrinter()
        self.done = self.failed = 0

    def show(self, outcome: Outcome) -> None:
        record, report = outcome.record, outcome.record.report
        self.done += 1
        self.failed += bool(record.error)
        self._bar.advance(reused=outcome.reused)
        outputs = [str(self._folder / name) for name in record.outputs]
        if self._as_json:
            extra = {"source": record.source, "outputs": outputs, "error": record.error}
            extra |= {"case": record.case_name} if record.name else {}
            line = {"format_version": FORMAT_VERSION, **(report or {}), **extra}
            print(json.dumps(line), flush=True)
        case = f"{record.case_name}: " if record.case else ""
        if record.error:
            again = " (from an earlier run; --retry-failed tries again)" if outcome.reused else ""
            self._errors.tell(f"{self._bar.counter()}error: {case}{record.error}{again}")
        if report and outputs and not self._as_json:
            state = " (edited)" * has_warning(report, "edited") + " (done earlier)" * outcome.reused
            done = f"{summary(report)}{state}"
            written = ", ".join(str(self._folder / name) for name in record.brief_outputs)
            say(f"{self._bar.counter()}{case}{record.source}: {done} -> {written}")
        fresh = None if outcome.reused else report
        for warning in briefly(fresh["warnings"]) if fresh else ():
            tell = self._once if warning["code"] == "demo_weights" else note
            tell(f"  warning: {warning['message']}")
        for notice in outcome.notices:
            note(f"note: {notice}")
        if fresh and (reason := fresh.get("transport_reason")):
            self._once(f"  sent by {fresh['transport']}, because {reason}")

    def _once(self, text: str) -> None:
        if text not in self._printed:
            self._printed.add(text)
            note(text)


def _tell_not_read(findings: Findings, *, in_full: bool = False, with_series: bool = True) -> int:
    """Name what was given and not read, and return its count without our own outputs."""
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
