"""`monai-triton segment`, from the user's arguments to the exit status."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from monai_triton.client import Client
from monai_triton.cohort.folder import Folder
from monai_triton.cohort.naming import plan_jobs
from monai_triton.cohort.overview import Overview
from monai_triton.cohort.progress import Reporter, note, printable, tell_not_read
from monai_triton.cohort.run import overlapped
from monai_triton.cohort.single import to_file
from monai_triton.cohort.update import update
from monai_triton.cohort.work import Outcome, Settings, Worker
from monai_triton.core.contract import Limits
from monai_triton.finding.found import Findings
from monai_triton.finding.inputs import Inputs
from monai_triton.formats.outputs.ours import HIDDEN, PAGE, TABLE
from monai_triton.formats.outputs.writing import split_name

_OTHER_FILE = re.compile(
    r"\.(mha|mhd|nhdr|hdr|img|mg[hz]|mnc|gipl|vt[kip]|stl|obj|np[yz]|h5|mat|tiff?|png|jpe?g|csv|json|"
    r"zip|gz|bz2|zst)$",
    re.I,
)


class UsageError(ValueError):
    """The call is wrong, whatever the scans hold."""


def dry_run(inputs: Inputs, *, as_json: bool) -> int:
    findings = inputs.find(Limits(), thorough=True)
    for scan in findings.scans:
        series = None if scan.error else scan.series
        if as_json:
            line = {
                "source": scan.source,
                "series_uid": series.uid if series else None,
                "volume": (series.volume or None) if series else None,
                "error": scan.error and str(scan.error),
            }
            print(json.dumps(line))
            continue
        if scan.error:
            note(f"error: {scan.error}")
        else:
            print(printable(f"take {scan.name}" + (f": {series}" if series else "")))
        for other in scan.passed_over:
            print(printable(f"  leave {other}"))
    tell_not_read(findings, in_full=True, with_series=as_json)
    return int(any(scan.error for scan in findings.scans))


def segment(
    client: Client, inputs: Inputs, out: Path, settings: Settings, *, jobs: int, as_json: bool
) -> int:
    model = client._describe(version=settings.version)
    model.require_task("segmentation")
    findings = inputs.find(model.limits, len(model.channels))
    scans = findings.scans
    if 1 < len(model.channels) == len(inputs.typed):
        pairs = zip(model.channels, inputs.typed, strict=True)
        note("channels: " + ", ".join(f"{channel} = {path}" for channel, path in pairs))
    real_out = Path(os.path.realpath(out))
    sources = (Path(os.path.realpath(path)) for scan in scans for path in scan.paths)
    near = {path for path in sources if path.parent in (real_out, real_out.parent)}
    worker = Worker(client, settings, model.limits, near)
    if names_a_file(out):
        if len(scans) > 1:
            raise UsageError(f"there are {len(scans)} scans, so -o must name a folder, not {out}")
        return _run([partial(to_file, worker, scans[0], out)], findings, 1, as_json=as_json)
    if _is_an_input(out, inputs.typed):
        raise UsageError(f"{out} is an input; give the results a folder of their own")
    identity = client._identify(version=settings.version)
    with Folder(out, overwrite=settings.overwrite) as folder:
        overview = Overview(folder, identify=settings.identify)
        try:
            plan = plan_jobs(scans, folder, worker)
            overview.rename(plan)
            tasks = [partial(update, worker, folder, job, identity) for job in plan.jobs]
            status = _run(tasks, findings, jobs, as_json=as_json, follow=overview.follow)
        finally:  # after Ctrl-C or a closed pipe too
            overview.finish()
            for notice in overview.notices():
                note(f"note: {notice}")
    note(f"See {out / TABLE} and {out / PAGE}")
    return status


def _is_an_input(out: Path, typed: list[str]) -> bool:
    if len(typed) > 1 and os.path.isdir(out / HIDDEN):
        return False  # `segment * -o results` names that folder too, from its second run on
    return os.path.isdir(out) and any(os.path.isdir(text) and out.samefile(text) for text in typed)


def names_a_file(out: Path) -> bool:
    return split_name(out)[1] is not None and not os.path.isdir(out)


def formats_for(out: Path, given: list[str]) -> tuple[str, ...]:
    if not names_a_file(out):
        if not os.path.isdir(out) and (_OTHER_FILE.search(out.name) or os.path.isfile(out)):
            raise UsageError(
                f"no mask is written as {out.name}; give -o a folder, or a .nii.gz, .nii, "
                ".seg.nrrd or .dcm file"
            )
        return tuple(dict.fromkeys(given or ["nifti"]))
    by_name = str(split_name(out)[1])
    if len(set(given)) > 1 or (given and given[0].replace("rtstruct", "dicom-seg") != by_name):
        raise UsageError(f"{out} cannot hold {' and '.join(given)}; give -o a folder")
    return (given[0] if given else by_name,)


def _run(
    tasks: Sequence[Callable[[], Outcome]],
    findings: Findings,
    jobs: int,
    *,
    as_json: bool,
    follow: Callable[[Outcome], None] = lambda _: None,
) -> int:
    with Reporter(len(tasks), as_json=as_json) as reporter:
        for outcome in overlapped(tasks, jobs):
            follow(outcome)
            reporter.show(outcome)
    not_read = tell_not_read(findings)
    if len(tasks) > 1 or not_read:
        left = len(tasks) - reporter.done
        stopped = f" Stopped with {left} to go; run it again to go on." if left else ""
        unread = f" {not_read} not read." if not_read else ""
        note(f"{reporter.done - reporter.failed} done, {reporter.failed} failed.{unread}{stopped}")
    return int(reporter.failed > 0)
