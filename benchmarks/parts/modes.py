"""How near focused and fast mode come to exact mode, and what they save, on scans of many kinds."""

import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import cases, real_model
from benchmarks.subject import Subject, as_array, data_folder
from benchmarks.tables import table
from monai_triton import Client
from monai_triton.core.findings import REFUSED
from monai_triton.core.report import MODES, Mode, SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import AddOptions, add, add_spleen
from monai_triton_server.engine.mask.agreement import dice

_FIELDS: tuple[cases.Field, ...] = ("whole", "whole", "long", "short") * 2 + ("whole", "no organ")
_SLAB_FIELDS: tuple[cases.Field, ...] = ("whole",) * 3
_STRANGERS = ("data/dicom/head_tilted_uneven", "data/scans/abdomen_mr.nii.gz")


@dataclass(frozen=True)
class _Outcome:
    """One mode on one scan, against exact mode."""

    report: SegmentationReport
    ratio: float  # of the wall times
    windows: int  # that exact mode ran
    agreement: float
    lost: bool  # the mask lacks over half of exact mode's


_Group = list[dict[Mode, _Outcome]]  # each scan's, by mode


def _compare(
    client: Client, scans: Iterable[Scan], rounds: int, modes: Sequence[Mode] = MODES
) -> _Group:
    """The modes take turns, and each one's best time counts. The first scan has a round to warm up."""
    group: _Group = []
    for scan in scans:
        results, walls = {}, dict.fromkeys(modes, np.inf)
        for mode in [*modes] * (rounds if group else max(rounds, 2)):
            started = time.perf_counter()
            results[mode] = client.segment(scan, mode=mode, accept=REFUSED)  # such as the MR
            walls[mode] = min(walls[mode], time.perf_counter() - started)
        exact = results["exact"]
        group.append(
            {
                mode: _Outcome(
                    result.report,
                    walls["exact"] / walls[mode],
                    exact.report["windows"]["run"],
                    1.0
                    if np.array_equal(exact.mask, result.mask)
                    else dice(exact.mask, result.mask),
                    2 * np.count_nonzero(result.mask[exact.mask > 0])
                    < np.count_nonzero(exact.mask),
                )
                for mode, result in results.items()
            }
        )
    return group


def _focused_row(name: str, group: _Group) -> list[object]:
    runs = [scan["focused"] for scan in group]
    ratios, windows = [run.ratio for run in runs], [run.windows for run in runs]
    shares = [run.report["windows"]["run"] / run.windows for run in runs]
    return [
        name,
        len(runs),
        f"{min(windows)} to {max(windows)}",
        sum(share >= 1 for share in shares),
        f"{statistics.median(shares):.0%}",
        f"**{statistics.median(ratios):.1f}x**",
        f"{min(ratios):.2f}x",
        f"{max(ratios):.1f}x",
        f"{min(run.agreement for run in runs):.5f}",
    ]


def _fast_row(name: str, group: _Group) -> list[object]:
    runs = [scan["fast"] for scan in group]
    return [
        name,
        *(sum(run.report["mode"] == mode for run in runs) for mode in ("fast", "focused", "exact")),
        f"{statistics.median(run.ratio for run in runs):.1f}x",
        f"{min(run.agreement for run in runs):.3f}",
        sum(run.lost for run in runs),
    ]


def _spleens(subject: Subject, data: Path | None) -> dict[str, _Group]:
    bases = {"The scan, varied": (subject.scan, _FIELDS)}
    if data:
        slab = as_array(data / "data/dicom/abdomen_slab_jpeg2000")
        bases["A CT without contrast, varied"] = (as_array(data / cases.SECOND_SCAN), _FIELDS)
        bases["A CT of 20 slices, varied"] = (slab, _SLAB_FIELDS)
    groups = {}
    with subject.serve() as server, Client(server.grpc_url) as client:
        for number, (name, (scan, fields)) in enumerate(bases.items(), 1):
            scans = cases.variations(scan, client.segment(scan).mask, fields, 1000 * number)
            groups[name] = _compare(client, scans, 2)
        if data:
            groups["All these CTs"] = [scan for group in groups.values() for scan in group]
            strangers = (as_array(data / name) for name in _STRANGERS)
            groups["A head CT and an MR"] = _compare(client, strangers, 2)
    return groups


def _phantoms(subject: Subject) -> dict[str, _Group]:
    add_spleen(subject.work / "phantoms", "demo", lambda _: None, check=False)
    with subject.serve(subject.work / "phantoms") as server, Client(server.grpc_url) as client:
        return {
            "Phantoms: tiny, huge and cut": _compare(client, cases.phantoms(), 1),
            "Phantoms: no spleen, and two": _compare(client, cases.odd_phantoms(), 1),
        }


def _prostates(subject: Subject, data: Path) -> dict[str, _Group]:
    """The model has no fast mode, and keeps all parts."""
    models, options = subject.work / "prostate", AddOptions(weights=real_model.WEIGHTS, check=False)
    add(str(real_model.MODEL), models, options, lambda _: None)
    scans = map(as_array, sorted(data.glob("real-model/ProstateX-*")))
    with subject.serve(models) as server, Client(server.grpc_url, model="prostate") as client:
        return {"The real prostate model": _compare(client, scans, 1, ("exact", "focused"))}


def mode_tables(subject: Subject) -> tuple[str, str]:
    """Focused mode's and fast mode's."""
    data = data_folder()
    groups = _spleens(subject, data if subject.source != "demo" else None) | _phantoms(subject)
    real = _prostates(subject, data) if data else {}
    focused = ["Scans", "Windows", "Ran all windows", "Windows run, median"]
    focused += ["Against exact, median", "Worst", "Best", "Lowest Dice with exact"]
    fast = ["Stayed fast", "Fell back to focused", "To all windows", "Against exact, median"]
    fast += ["Lowest Dice with exact", "Lost the organ"]
    return (
        table(["", *focused], (_focused_row(*group) for group in (groups | real).items())),
        table(["", *fast], (_fast_row(*group) for group in groups.items())),
    )
