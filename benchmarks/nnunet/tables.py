"""The served models beside the two commands, each from the scan's file to the mask's."""

import json
import math
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.memory import PeakMemory, private_bytes
from benchmarks.nnunet import programs, seeded
from benchmarks.nnunet.comparing import agreement, labels_in, saved, timed
from benchmarks.serve import BIN, Serve
from benchmarks.subject import Subject, resized
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client
from monai_triton.core.findings import REFUSED
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine.mask.agreement import dice
from monai_triton_server.sources.totalsegmentator.tasks import TASKS

_ON_GPU = torch.cuda.is_available()
# In its own process, which for one scan is no slower than with workers.
_FLAGS = ("-device", "cuda" if _ON_GPU else "cpu", "-npp", "0", "-nps", "0")
_READER = "NibabelIO"
_STOP_AT = 3.1  # times our peak; going on would only take more of the machine's memory
_STOP_AFTER_S = 240  # it needs half an hour to get that far on two cores


def _served(source: object, folder: Path, **options: Any) -> Serve:
    given = AddOptions(
        "ours", check=False, axis_order="as-stored", **options
    )  # as nnU-Net takes it
    add(str(source), folder / "models", given, lambda _: None)
    return Serve(folder / "models", folder / "server.log")


def _warm_up(client: Client, scan: Scan, labels: list[str] | None = None) -> None:
    """A CPU needs no more than one window for that."""
    middle = tuple(
        slice(size // 2, size // 2 + n) for size, n in zip(scan.shape, (64, 64, 16), strict=True)
    )
    piece = scan if _ON_GPU else Scan(scan.voxels[middle], scan.affine)
    client.segment(piece, labels=labels, accept=REFUSED)  # so small a piece need not look like a CT


def nnunet_table(subject: Subject) -> str:
    """A full-size plain network of 25 classes with two folds. A CPU gets fewer windows and flips."""
    folder, mirror_axes = subject.work / "nnunet", (0, 1, 2) if _ON_GPU else (2,)
    plans = seeded.plans(
        [128] * 3, (1.5, 1.5, 1.5) if _ON_GPU else (2.2, 3.2, 2.2), seeded.FULL_SIZE, reader=_READER
    )
    model = seeded.write_results(
        folder / "results", plans, seeded.dataset(24), None, (0, 1), mirror_axes
    )
    file = saved(subject.scan, folder / "ct.nii.gz")
    with _served(model, folder) as server, Client(server.grpc_url, model="ours") as client:
        _warm_up(client, subject.scan)
        started = time.perf_counter()
        (result := client.segment(file)).save(folder / "ours.nii.gz")
        wall, network = time.perf_counter() - started, result.report["seconds"]["network"]
    command = programs.nnunet_predict(model, [file], folder, *_FLAGS, "-f", "0", "1")
    their_wall, said = timed(command.arguments, command.env)
    theirs = json.loads(said.splitlines()[-1])
    pairs = {
        "The whole command, and a warm scan": (their_wall, wall),
        "Without its start and its loading": (theirs["warm"], wall),
        "The windows, with their blending": (theirs["network"], network),
        "All around them, with the files": (theirs["warm"] - theirs["network"], wall - network),
    }
    rows = ([n, duration(a), duration(b), f"**{a / b:.1f}x**"] for n, (a, b) in pairs.items())
    return table(["", "`nnUNetv2_predict`", "Ours", "Ratio"], rows) + (
        f"\n\n{result.report['windows']['run']} windows, each with 2 folds and {2 ** len(mirror_axes)} "
        f"flips. The lowest Dice is {agreement(result.mask, labels_in(command.mask))}."
    )


def classes_table(subject: Subject) -> str:
    """The peak memory for 118 classes, on the scan in 400 slices."""
    folder = subject.work / "classes"
    plans = seeded.plans((128, 112, 112), [3] * 3, seeded.FULL_SIZE[:5], reader=_READER)
    model = seeded.write_results(folder / "results", plans, seeded.dataset(117))
    file = saved(resized(subject.scan, (*subject.scan.shape[:2], 400)), folder / "ct.nii.gz")
    before = PeakMemory(list).idle
    with _served(model, folder) as server, PeakMemory(server.family) as memory:
        ours = [BIN / "monai-triton", "segment", file, "--url", server.grpc_url, "--model", "ours"]
        client_peak, seconds, _ = _peak([*ours, "-o", folder / "ours.nii.gz"], None)
    peak = memory.peak - before + client_peak
    command = programs.nnunet_predict(model, [file], folder, *_FLAGS, "-f", "0")
    limits = _STOP_AT * peak, _STOP_AFTER_S
    their_peak, their_seconds, ended = _peak(command.arguments, command.env, *limits)
    over = "" if ended else "over "
    rows = [
        [
            "`nnUNetv2_predict`",
            over + gigabytes(their_peak),
            duration(their_seconds) + (", when it was stopped" * (not ended)),
        ],
        ["Ours: the server, the client and `/dev/shm`", gigabytes(peak), duration(seconds)],
    ]
    return table(["", "Peak memory", "Time"], rows) + (
        f"\n\nnnU-Net's command is stopped at {_STOP_AT:g} times our peak, or after {_STOP_AFTER_S} s."
    )


def _peak(
    arguments: Sequence[object],
    env: dict[str, str] | None,
    most: float = math.inf,
    most_s: float = math.inf,
) -> tuple[int, float, bool]:
    """A process's peak, its time, and whether it ended before it held `most` bytes or took `most_s`."""
    started, peak = time.perf_counter(), 0
    most = min(most, 0.9 * psutil.virtual_memory().available)
    with psutil.Popen([*map(str, arguments)], env=env, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and peak < most and time.perf_counter() < started + most_s:
            peak = max(peak, private_bytes([process]))
            time.sleep(0.02)
        if not (ended := process.poll() is not None):
            process.kill()
        elif process.returncode:
            raise RuntimeError(f"{arguments[:3]} failed")
    return peak, time.perf_counter() - started, ended


def totalsegmentator_table(
    subject: Subject, side: int = 128, features: Sequence[int] = seeded.FULL_SIZE
) -> str:
    """The five parts of `total`, with windows of this `side`, beside TotalSegmentator's command."""
    folder = subject.work / "total"
    weights = seeded.write_task(folder / "weights", "total", [side] * 3, features)
    scan = seeded.with_organ(subject.scan)
    seeded.teach_organ(weights / next(iter(TASKS["total"].parts)))
    file = saved(scan, folder / "ct.nii.gz")
    requests = {
        "All labels": [],
        "`--mode focused`": ["--mode", "focused"],
        "`--labels spleen`": ["--labels", "spleen"],
        "`--labels spleen --mode focused`": ["--labels", "spleen", "--mode", "focused"],
    }
    starting, started = _served("total", folder, weights=weights), time.perf_counter()
    with starting as server:
        with Client(server.grpc_url, model="ours") as client:
            _warm_up(client, scan, labels=None if _ON_GPU else ["spleen"])
        start_s = time.perf_counter() - started
        ours = [BIN / "monai-triton", "segment", file, "--url", server.grpc_url, "--model", "ours"]
        runs = [
            timed([*ours, "--json", *flags, "-o", folder / f"{number}.nii.gz"])
            for number, flags in enumerate(requests.values())
        ]
    device = "gpu" if _ON_GPU else "cpu"
    command = programs.totalsegmentator(weights, file, folder / "home", "--ml", "-d", device)
    their_wall, _ = timed(command.arguments, command.env)
    masks = [labels_in(folder / f"{number}.nii.gz") for number in range(len(runs))]
    theirs, reports = labels_in(command.mask), [json.loads(said) for _, said in runs]
    rows: list[list[object]] = [
        [f"`TotalSegmentator --ml -d {device}`", duration(their_wall), "**1.0x**", *[""] * 4]
    ]
    for name, (wall, _), mask, report in zip(requests, runs, masks, reports, strict=True):
        same_work = "--labels" not in requests[name]
        rows.append(
            [
                name,
                duration(wall),
                f"**{their_wall / wall:.1f}x**" if same_work else "",
                duration(report["seconds"]["total"]),
                report["windows"]["run"],
                report["windows"].get("scout", 0),
                agreement(mask, theirs) if same_work else "",
            ]
        )
    header = ["", "Wall time", "Ratio", "In the server", "Windows", "Scout's", "Lowest Dice"]
    return table(header, rows) + (
        f"\n\nOur networks ran in their {reports[0]['form']} form. The server's start and its "
        f"warm-up take {duration(start_s)}; with those, the ratio for all labels is "
        f"{their_wall / (runs[0][0] + start_s):.1f}x. The focused masks' lowest Dice with the exact "
        f"ones is {agreement(masks[1], masks[0])} for all labels, and "
        f"{dice(masks[3], masks[2]):.5f} for the spleen."
    )
