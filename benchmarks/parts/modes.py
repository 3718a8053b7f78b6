"""How near focused and fast mode come to exact mode, and what they save, on scans of many kinds."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from benchmarks import cases
from benchmarks.subject import Subject, data_folder
from benchmarks.tables import table
from monai_triton import Client
from monai_triton.core.report import MODES, SegmentationReport
from monai_triton_server.adding.add import add_spleen
from monai_triton_server.engine.mask.agreement import dice


@dataclass(frozen=True)
class _Outcome:
    """One mode on one scan, against exact mode."""

    report: SegmentationReport
    ratio: float  # of the wall times
    share: float  # of the windows
    agreement: float
    gain: float | None  # in Dice with the scan's labels


_Group = list[dict[str, _Outcome]]  # each scan's, by mode


def _compare(client: Client, scans: Iterable[cases.Case]) -> _Group:
    group: _Group = []
    for scan, truth in scans:
        results, walls = {}, {}
        for mode in MODES if group else (*MODES, *MODES):  # the first scan also warms up
            started = time.perf_counter()
            results[mode] = client.segment(scan, mode=mode)
            walls[mode] = time.perf_counter() - started
        exact, labelled = results["exact"], truth is not None and truth.any()
        group.append(
            {
                mode: _Outcome(
                    result.report,
                    walls["exact"] / walls[mode],
                    result.report["windows"]["run"] / exact.report["windows"]["run"],
                    1.0
                    if np.array_equal(exact.mask, result.mask)
                    else dice(exact.mask, result.mask),
                    dice(result.mask, truth) - dice(exact.mask, truth)
                    if labelled and truth is not None
                    else None,
                )
                for mode, result in results.items()
            }
        )
    return group


def _focused_row(name: str, group: _Group) -> list[object]:
    runs = [scan["focused"] for scan in group]
    ratios = [run.ratio for run in runs]
    return [
        name,
        len(runs),
        sum(run.share >= 1 for run in runs),
        f"{statistics.median(run.share for run in runs):.0%}",
        f"**{statistics.median(ratios):.1f}x**",
        f"{min(ratios):.1f} to {max(ratios):.1f}x",
        f"{min(run.agreement for run in runs):.5f}",
    ]


def _fast_row(name: str, group: _Group) -> list[object]:
    runs = [scan["fast"] for scan in group]
    gains = [run.gain for run in runs if run.gain is not None]
    return [
        name,
        *(sum(run.report["mode"] == mode for run in runs) for mode in ("fast", "focused", "exact")),
        f"{statistics.median(run.ratio for run in runs):.1f}x",
        f"{min(run.agreement for run in runs):.3f}",
        *(f"{f(gains):+.4f}" if gains else "no labels" for f in (np.mean, np.min)),
    ]


def mode_tables(subject: Subject) -> tuple[str, str]:
    """Focused mode's and fast mode's, both with the largest part kept."""
    add_spleen(subject.work / "phantoms", "demo", lambda _: None, check=False)
    with subject.serve(subject.work / "phantoms") as server, Client(server.grpc_url) as client:
        made = {
            "Phantoms: tiny, huge and cut": _compare(client, cases.phantoms()),
            "Phantoms: no spleen, and two": _compare(client, cases.odd_phantoms()),
        }
    scans = {"The scan, varied": cases.variations(subject.scan)}
    if (data := data_folder()) and subject.source != "demo":
        scans |= cases.other_scans(data)
    with subject.serve() as server, Client(server.grpc_url) as client:
        real = {name: _compare(client, each) for name, each in scans.items()}
    if len(real) > 1:
        real["All these real scans"] = [scan for group in real.values() for scan in group]
    groups = (real | made).items()
    focused = ["Scans", "Ran all windows", "Windows run, median", "Against exact, median", "Range"]
    fast = ["Stayed fast", "Fell back to focused", "To all windows", "Against exact, median"]
    labels = ["Dice with labels, fast less exact: mean", "worst"]
    return (
        table(["", *focused, "Lowest Dice with exact"], (_focused_row(*g) for g in groups)),
        table(["", *fast, "Lowest Dice with exact", *labels], (_fast_row(*g) for g in groups)),
    )
