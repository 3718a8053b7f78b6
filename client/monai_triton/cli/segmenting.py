"""`monai-triton segment`, from the user's arguments to what it prints and its exit status."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from typer import BadParameter

from monai_triton.allowance import scans_at_once
from monai_triton.cli.bar import Bar, tell_of_waiting
from monai_triton.cli.console import ErrorPrinter, note, say
from monai_triton.cli.options import new_client
from monai_triton.client import DEFAULT_MODEL, Client
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.preparing import is_an_input, prepare_file, prepare_folder
from monai_triton.cohort.run import cohort_run
from monai_triton.cohort.settings import CohortSettings, Shard
from monai_triton.cohort.steps.send import Outcome, Sender
from monai_triton.cohort.steps.share import Shares
from monai_triton.cohort.to_file import to_file
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ServerError
from monai_triton.core.report import FORMAT_VERSION, has_warning
from monai_triton.core.summary import briefly, some, summary
from monai_triton.finding.channels import as_numbered
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import Findings, FoundScan, NotRead
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.selection import NOT_CHOSEN
from monai_triton.formats.outputs.ours import PAGE, TABLE
from monai_triton.formats.outputs.writing import split_name

_MOST_NAMED = 30  # for each reason and type of file
_OTHER_FILE = re.compile(
    r"\.(mha|mhd|nhdr|hdr|img|mg[hz]|mnc|gipl|vt[kip]|stl|obj|np[yz]|h5|mat|tiff?|png|jpe?g|csv|json|"
    r"zip|gz|bz2|zst)$",
    re.I,
)


@dataclass(frozen=True)
class SegmentCall:
    """All that the user asks of `segment` or of `run`, except for which server is to do it."""

    inputs: Inputs
    out: Path | None  # only a dry run may have none
    settings: CohortSettings
    sending: dict[str, Any]  # the client's options
    dry_run: bool
    jobs: int | None
    as_json: bool

    def memory(self) -> FolderMemory | None:
        """Return what the results folder remembers of earlier runs, if -o names a folder."""
        return _memory_of(self.out, self.settings) if self.out else None

    def on_servers(self, urls: list[str] | None) -> int:
        """Carry out the call on these running servers, and return the exit status."""
        memory = self.memory()
        name = (memory.names if memory else self.settings.models or [DEFAULT_MODEL])[0]
        with new_client(urls, model=name, **self.sending) as client:
            return self.carry_out(client, memory, servers=len(urls or [""]))

    def carry_out(
        self,
        client: Client,
        memory: FolderMemory | None,
        findings: Findings | None = None,
        servers: int = 1,
    ) -> int:
        """Segment or list the scans, which may have been found already. Return the exit status."""
        inputs, out, settings, as_json = self.inputs, self.out, self.settings, self.as_json
        if self.dry_run or out is None:
            version = memory.models[0].version if memory else settings.version
            return show_dry_run(client, inputs, version, settings.shard, out, as_json=as_json)
        jobs = self.jobs or scans_at_once(servers)
        return run(
            client, inputs, out, settings, memory, jobs=jobs, as_json=as_json, findings=findings
        )


def _names_a_file(out: Path) -> bool:
    return split_name(out)[1] is not None and not os.path.isdir(out)


def formats_for(out: Path, given: list[str]) -> tuple[str, ...] | None:
    """Return the formats to write, from --format and from the name that -o gives, if either says."""
    if not _names_a_file(out):
        if not os.path.isdir(out) and (_OTHER_FILE.search(out.name) or os.path.isfile(out)):
            raise BadParameter(
                f"no mask is written as {out.name}; give -o a folder, or a .nii.gz, .nii, "
                ".seg.nrrd or .dcm file"
            )
        return tuple(dict.fromkeys(given)) or None
    by_name = str(split_name(out)[1])
    if len(set(given)) > 1 or (given and given[0].replace("rtstruct", "dicom-seg") != by_name):
        raise BadParameter(f"{out} cannot hold {' and '.join(given)}; give -o a folder")
    return (given[0] if given else by_name,)


def _memory_of(out: Path, settings: CohortSettings) -> FolderMemory | None:
    if not _names_a_file(out):
        return FolderMemory(out, settings, DEFAULT_MODEL)
    several = len(settings.models) > 1
    if settings.shard:
        raise BadParameter(f"with --shard, -o must name a folder, not {out}")
    if several and not settings.merge:
        raise BadParameter(f"{out} holds one mask; give -o a folder, or pass --merge")
    if settings.merge and not several:
        raise BadParameter("--merge needs two or more models; name each with --model")
    if several and settings.probabilities:
        raise BadParameter("a merged mask has no probabilities; give -o a folder")
    return None


def run(
    client: Client,
    inputs: Inputs,
    out: Path,
    settings: CohortSettings,
    memory: FolderMemory | None,
    *,
    jobs: int,
    as_json: bool,
    findings: Findings | None = None,
) -> int:
    """Segment the scans into a file or a folder, and return the exit status."""
    if not memory:
        if inputs.manifest:
            raise BadParameter(f"with a manifest, -o must name a folder, not {out}")
        models = settings.for_each(settings.models or [DEFAULT_MODEL])
        sender, findings = prepare_file(client, inputs, out, models, findings)
        _tell_channels(inputs, findings, sender.settings.channels)
        if len(scans := findings.scans) > 1:
            raise BadParameter(f"there are {len(scans)} scans, so -o must name a folder, not {out}")
        written = ([to_file(sender, scan, out)] for scan in scans)
        return _show_run(sender, written, findings, out.parent, as_json)
    if is_an_input(out, inputs.typed):
        raise BadParameter(f"{out} is an input; give the results a folder of their own")
    sender, findings = prepare_folder(client, inputs, memory, findings, tell_of_waiting())
    _tell_channels(inputs, findings, sender.settings.channels)
    running = cohort_run(sender, memory, findings.scans, jobs, lambda n: note(f"note: {n}"))
    with running as (share, outcomes):
        findings = _narrowed(findings, share, settings.shard)
        status = _show_run(sender, outcomes, findings, out, as_json)
    note(f"See {out / TABLE} and {out / PAGE}")
    return status


def _narrowed(findings: Findings, share: list[FoundScan], shard: Shard | None) -> Findings:
    """Say how many scans a shard has, and return the findings with only those."""
    if shard:
        note(f"shard {shard} has {len(share)} of the {len(findings.scans)} case(s)")
    return Findings(share, findings.not_read, findings.unused_globs)


def _tell_channels(inputs: Inputs, findings: Findings, channels: Sequence[str]) -> None:
    """Say which file went to which channel, for the first scan that has several files."""
    scan = next((scan for scan in findings.scans if scan.channels and not scan.error), None)
    if scan and inputs.typed:
        pairs = zip(channels, scan.channels, strict=False)
        note("channels: " + ", ".join(f"{channel} = {part.name}" for channel, part in pairs))


def _show_run(
    sender: Sender,
    outcomes: Iterable[list[Outcome]],
    findings: Findings,
    folder: Path,
    as_json: bool,
) -> int:
    """Show each outcome as it comes, with a bar on a terminal. Return the exit status."""
    total, scans, done, failed = len(findings.scans), 0, 0, 0
    errors, once = ErrorPrinter(), cache(note)
    with Bar("Segmenting", total) as bar:
        sender.on_progress = bar.follow
        for of_scan in outcomes:
            scans += 1
            bar.advance(reused=all(outcome.reused for outcome in of_scan))
            for outcome in of_scan:
                record, model = outcome.record, "merged" if outcome.merged else outcome.model
                done += not (record.error or outcome.merged)
                failed += bool(record.error)
                case = f"{record.case_name}: " * bool(record.case) + f"{model}: " * bool(model)
                if record.error:
                    again = " (from an earlier run; --retry-failed tries again)" * outcome.reused
                    errors.tell(f"{bar.counter()}error: {case}{record.error}{again}")
                _show_result(outcome, folder, bar.counter() + case, as_json)
                _tell_remarks(outcome, once)
    not_read = _tell_not_read(findings)
    if total > 1 or done + failed > 1 or not_read:
        of = f"{scans} scan(s), {len(sender.models)} models: " * (len(sender.models) > 1)
        stopped = f" Stopped with {total - scans} to go; run it again to go on." * (scans < total)
        unread = f" {not_read} not read." if not_read else ""
        note(f"{of}{done} done, {failed} failed.{unread}{stopped}")
    return int(failed > 0)


def _show_result(outcome: Outcome, folder: Path, prefix: str, as_json: bool) -> None:
    record, report = outcome.record, outcome.record.report
    if as_json:
        outputs = [str(folder / name) for name in record.outputs]
        extra = {"source": record.source, "outputs": outputs, "error": record.error}
        extra |= {"case": record.case_name} if record.name else {}
        extra |= {"model": outcome.model} if outcome.model else {}
        print(json.dumps({"format_version": FORMAT_VERSION, **(report or {}), **extra}), flush=True)
    elif report and record.outputs:
        state = " (edited)" * has_warning(report, "edited") + " (done earlier)" * outcome.reused
        names = record.outputs if outcome.merged else record.brief_outputs
        written = ", ".join(str(folder / name) for name in names)
        say(f"{prefix}{record.source}: {summary(report)}{state} -> {written}")


def _tell_remarks(outcome: Outcome, once: Callable[[str], None]) -> None:
    """Print a scan's warnings and notices. What is true of every scan goes to `once`."""
    fresh = None if outcome.reused or outcome.merged else outcome.record.report
    for warning in briefly(fresh["warnings"]) if fresh else ():
        tell = once if warning["code"] == "demo_weights" else note
        tell(f"  warning: {f'{outcome.model}: ' * bool(outcome.model)}{warning['message']}")
    for notice in outcome.notices:
        note(f"note: {notice}")
    if fresh and (reason := fresh.get("transport_reason")):
        once(f"  sent by {fresh['transport']}, because {reason}")


def show_dry_run(
    client: Client,
    inputs: Inputs,
    version: int | None,
    shard: Shard | None,
    out: Path | None,
    *,
    as_json: bool,
) -> int:
    """List the scans that were found, and return the exit status. This needs no server."""

    def channels() -> list[str]:
        with contextlib.suppress(ServerError):
            return client._describe(version=version).channels
        return []

    named = bool(inputs.manifest and inputs.manifest.names_channels)
    findings = inputs.find(Limits(), channels() if named else (), thorough=True)
    if not inputs.manifest and any(map(as_numbered, findings.scans)) and (known := channels()):
        findings = inputs.find(Limits(), known, thorough=True)
    if shard:
        findings = _narrowed(findings, Shares(findings.scans, out).of(shard), shard)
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
                line |= {"raters": case.raters} if case.raters else {}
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


def _tell_not_read(findings: Findings, *, in_full: bool = False, with_series: bool = True) -> int:
    """Name what was given and not read, and return its count without our own outputs."""
    left = [
        NotRead(f"{series.place or scan.name}: {series}", NOT_CHOSEN)
        for scan in findings.scans
        for series in scan.passed_over
        if with_series
        and not (scan.error and not scan.files)
        and (in_full or not scan.case)  # a manifest's case is one scan, so nothing is lost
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
