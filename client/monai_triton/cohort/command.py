"""`monai-triton segment`, from the user's arguments to the exit status."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.client import Client
from monai_triton.cohort.inputs import find_scans
from monai_triton.cohort.page import write_page
from monai_triton.cohort.progress import Reporter, printable
from monai_triton.cohort.records import Folder
from monai_triton.cohort.run import overlapped
from monai_triton.cohort.table import write_table
from monai_triton.cohort.work import Outcome, Settings, Worker
from monai_triton.contract import Limits
from monai_triton.formats.found import Found
from monai_triton.formats.selection import Rules
from monai_triton.formats.writing import split_name

if TYPE_CHECKING:
    from monai_triton.formats.pacs import Pacs


class UsageError(ValueError):
    """The call is wrong, whatever the scans hold."""


@dataclass(frozen=True)
class Inputs:
    typed: list[str]
    listed: list[list[str]]
    rules: Rules
    pacs: "Pacs | None" = None

    def find(self, limits: Limits, channels: int = 1) -> list[Found]:
        if self.pacs:
            uids = [*self.typed, *(Path(row[0]).name for row in self.listed)]
            return [self.pacs.find(uid) for uid in dict.fromkeys(uids)]
        joined = channels > 1 and len(self.typed) == channels
        groups = [self.typed] if joined else [[text] for text in self.typed]
        return find_scans(groups + self.listed, self.rules, limits)


def dry_run(inputs: Inputs, *, as_json: bool) -> int:
    scans = inputs.find(Limits())
    for scan in scans:
        if as_json:
            uid = scan.series.uid if scan.series and not scan.error else None
            print(
                json.dumps(
                    {
                        "source": scan.source,
                        "series_uid": uid,
                        "error": scan.error and str(scan.error),
                    }
                )
            )
        elif scan.error:
            print(printable(f"error: {scan.error}"), file=sys.stderr)
        else:
            print(printable(f"take {scan.name}" + (f": {scan.series}" if scan.series else "")))
            for series in scan.passed_over:
                print(printable(f"  leave {series}"))
    return int(any(scan.error for scan in scans))


def segment(
    client: Client, inputs: Inputs, out: Path, settings: Settings, *, jobs: int, as_json: bool
) -> int:
    model = client._describe(version=settings.version)
    model.require_task("segmentation")
    scans = inputs.find(model.limits, len(model.channels))
    if 1 < len(model.channels) == len(inputs.typed):
        pairs = zip(model.channels, inputs.typed, strict=True)
        print(
            printable("channels: " + ", ".join(f"{c} = {path}" for c, path in pairs)),
            file=sys.stderr,
        )
    near = {out.resolve(), out.resolve().parent}
    sources = {p.resolve() for scan in scans for p in scan.paths if p.resolve().parent in near}
    worker = Worker(client, settings, model.limits, sources)
    if names_a_file(out):
        if len(scans) > 1:
            raise UsageError(f"there are {len(scans)} scans, so -o must name a folder, not {out}")
        return _run([partial(worker.to_file, scans[0], out)], 1, as_json=as_json)
    if any(path.is_dir() and path.resolve() == out.resolve() for path in map(Path, inputs.typed)):
        raise UsageError(f"{out} is an input; give the results a folder of their own")
    identity = client._identify(version=settings.version)
    with Folder(out) as folder:
        stems = folder.assign_stems(scans)
        tasks = [
            partial(worker.to_folder, s, folder, stem, identity)
            for s, stem in zip(scans, stems, strict=True)
        ]
        status = _run(list(tasks), jobs, as_json=as_json)
        write_table(folder, identify=settings.identify)
        write_page(folder, identify=settings.identify)
    print(f"See {out / 'results.csv'} and {out / 'index.html'}", file=sys.stderr)
    return status


def names_a_file(out: Path) -> bool:
    return split_name(out)[1] is not None and not out.is_dir()


def formats_for(out: Path, given: list[str]) -> tuple[str, ...]:
    if not names_a_file(out):
        return tuple(dict.fromkeys(given or ["nifti"]))
    by_name = str(split_name(out)[1])
    if len(set(given)) > 1 or (given and given[0].replace("rtstruct", "dicom-seg") != by_name):
        raise UsageError(f"{out} cannot hold {' and '.join(given)}; give -o a folder")
    return (given[0] if given else by_name,)


def _run(tasks: list[Callable[[], Outcome]], jobs: int, *, as_json: bool) -> int:
    with Reporter(len(tasks), as_json=as_json) as reporter:
        for outcome in overlapped(tasks, jobs):
            reporter.show(outcome)
    if len(tasks) > 1:
        left = len(tasks) - reporter.done
        stopped = f" Stopped with {left} to go; run it again to go on." if left else ""
        print(
            f"{reporter.done - reporter.failed} done, {reporter.failed} failed.{stopped}",
            file=sys.stderr,
        )
    return int(reporter.failed > 0)
