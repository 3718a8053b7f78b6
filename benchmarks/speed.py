"""Stock MONAI and the served model, in turns, array in and mask out."""

import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import PeakMemory
from benchmarks.subject import Subject, resized, stock_mask
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import Options
from monai_triton_server.engine.mask.agreement import dice
from monai_triton_server.repository import layout

STOCK = "Stock MONAI"
_WARM_UPS = 3
_LONG_SLICES = 400

Run = tuple[NDArray[Any], dict[str, float]]  # the mask, and the seconds of each stage


@dataclass
class Side:
    """One way to make the mask, and its times in each round."""

    name: str
    run: Callable[[], Run]
    seconds: list[dict[str, float]] = field(default_factory=list)
    agreement: float = 1.0

    def median(self, *stages: str) -> float:
        """Of the sum of these stages."""
        return statistics.median(sum(run[stage] for stage in stages) for run in self.seconds)


def _repository(subject: Subject) -> Path:
    models = {"fp32": Options(), "int16": Options(input_type="int16")}
    if importlib.util.find_spec("onnxruntime"):
        models["onnx"] = Options(runtime="onnx")
    if torch.cuda.is_available():
        models["host"] = Options()
    folder = subject.repository("speed", **models)
    if "host" in models:  # its transforms run on the CPU, and its network on the GPU
        config = layout.read_config(folder / "host")
        config.instance_group[0].kind = config.instance_group[0].KIND_CPU
        (folder / "host" / layout.CONFIG).write_text(layout.config_text(config))
    return folder


def _sides(subject: Subject, scan: Scan, client: Client, *, variants: bool) -> list[Side]:
    stock = subject.stock()

    def baseline() -> Run:
        return stock_mask(stock, scan), dict(stock.seconds)

    def ours(name: str, model: str, mode: str = "exact", voxels: Any = scan.voxels) -> Side:
        def run() -> Run:
            result = client.segment(voxels, affine=scan.affine, model=model, mode=mode)
            if result.report["mode"] != mode:
                side.name = f"{name} (fell back)"
            return result.mask, result.report["seconds"]

        side = Side(name, run)
        return side

    sides = [Side(STOCK, baseline), ours("Exact", "fp32"), ours("Fast", "fp32", "fast")]
    if not variants:
        return sides
    served, whole = (
        {model["name"] for model in client.models()},
        np.rint(scan.voxels).astype(np.int16),
    )
    sides += [
        ours(f"{mode.title()}, int16 input", "int16", mode, whole) for mode in ("exact", "fast")
    ]
    if "onnx" in served:
        sides += [ours(f"{mode.title()}, ONNX Runtime", "onnx", mode) for mode in ("exact", "fast")]
    if "host" in served:
        on_gpu = torch.from_numpy(scan.voxels).cuda()
        sides.append(ours("Exact, CUDA shared memory", "fp32", voxels=on_gpu))
        sides.append(ours("Exact, transforms on the CPU", "host"))
    return sides


def _race(sides: list[Side], rounds: int) -> list[Side]:
    expected, _ = sides[0].run()
    for side in sides[1:]:
        for _warm_up in range(_WARM_UPS):
            side.agreement = dice(side.run()[0], expected)
    for _round in range(rounds):
        for side in sides:
            started = time.perf_counter()
            _, seconds = side.run()
            side.seconds.append(seconds | {"wall": time.perf_counter() - started})
    return sides


def race(subject: Subject, rounds: int) -> tuple[list[Side], list[Side]]:
    """On the scan, and on the same anatomy in many more slices."""
    long = resized(subject.scan, (*subject.scan.shape[:2], _LONG_SLICES))
    with subject.serve(_repository(subject)) as server, Client(server.grpc_url) as client:
        return (
            _race(_sides(subject, subject.scan, client, variants=True), rounds),
            _race(_sides(subject, long, client, variants=False), max(rounds // 2 + 1, 1)),
        )


def speed_table(sides: list[Side]) -> str:
    """Each side against the first, which is stock MONAI."""
    stock = sides[0]

    def row(side: Side) -> list[str]:
        walls = [run["wall"] for run in side.seconds]
        return [
            side.name,
            duration(side.median("wall")),
            f"{min(walls):.2f} to {max(walls):.2f} s",
            f"**{stock.median('wall') / side.median('wall'):.1f}x**",
            *(duration(side.median(stage)) for stage in ("pre", "network", "post")),
            f"{stock.median('pre', 'post') / side.median('pre', 'post'):.0f}x",
            f"{side.agreement:.5f}",
        ]

    header = [
        f"Median of {len(stock.seconds)}",
        "Wall time",
        "Range",
        "Ratio",
        "`pre`",
        "`network`",
    ]
    return table([*header, "`post`", "`pre` + `post` ratio", "Dice with stock"], map(row, sides))


def floor(subject: Subject) -> str:
    """The time that the original network's sums would take at the rate of a matrix product."""
    with subject.serve() as server, Client(server.grpc_url) as client:
        windows = client.segment(subject.scan).report["windows"]
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        subject.network()[1](torch.zeros(1, 1, 96, 96, 96))
    matrix, times = torch.rand(4096, 4096), []
    for _ in range(4):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    window, rate = counter.get_total_flops(), 2 * len(matrix) ** 3 / min(times)
    return (
        f"Exact mode runs {windows['run']} windows of {window / 1e9:.1f} GFLOP, and skips "
        f"{windows['skipped']} as air. A large float32 matrix product reaches {rate / 1e9:.0f} "
        f"GFLOP/s on this CPU; at that rate the windows would take {duration(windows['run'] * window / rate)}."
    )


def memory_table(subject: Subject) -> str:
    """Each mode gets a fresh server, and the scan three times."""

    def row(
        name: str, processes: Callable[[], list[psutil.Process]], run: Callable[[], object]
    ) -> list[str]:
        with PeakMemory(processes) as memory:
            for _ in range(3):
                run()
        return [name, gigabytes(memory.idle), gigabytes(memory.peak - memory.idle)]

    rows = [
        row(STOCK, lambda: [psutil.Process()], partial(stock_mask, subject.stock(), subject.scan))
    ]
    for mode in ("exact", "fast"):
        with subject.serve() as server, Client(server.grpc_url) as client:
            rows.append(
                row(mode.title(), server.family, partial(client.segment, subject.scan, mode=mode))
            )
    return table(["", "Idle", "Added at the peak"], rows)
