"""Stock MONAI and the served model, in turns, array in and mask out."""

import contextlib
import importlib.util
import pkgutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import SECOND_SCAN
from benchmarks.stock import StockBundle
from benchmarks.subject import Subject, as_array, data_folder, resized, stock_mask
from benchmarks.tables import duration, table
from monai_triton import Client, MonaiTritonError
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import AddOptions
from monai_triton_server.engine.mask.agreement import dice
from monai_triton_server.repository import layout
from monai_triton_server.runtimes import RUNTIMES

STOCK = "Stock MONAI"
_TUNED = "Tuned MONAI"
_MODES = {"exact": "Exact", "focused": "Focused", "fast": "Fast"}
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
    models = {"fp32": AddOptions(), "int16": AddOptions(input_type="int16")}
    if importlib.util.find_spec("onnxruntime"):
        models["onnx"] = AddOptions(runtime="onnx")
    with contextlib.suppress(MonaiTritonError):  # no compiler, and so no row
        pkgutil.resolve_name(RUNTIMES["aoti"].exporter).check_tools()
        models["aoti"] = AddOptions(runtime="aoti")
    if torch.cuda.is_available():
        models["host"] = AddOptions()
    folder = subject.repository("speed", **models)
    if "host" in models:  # its transforms run on the CPU, and its network on the GPU
        config = layout.read_config(folder / "host")
        config.instance_group[0].kind = config.instance_group[0].KIND_CPU
        (folder / "host" / layout.CONFIG).write_text(layout.config_text(config))
    return folder


def monai_side(name: str, bundle: StockBundle, scan: Scan) -> Side:
    """MONAI, in this process."""
    return Side(name, lambda: (stock_mask(bundle, scan), dict(bundle.seconds)))


def our_side(name: str, client: Client, scan: Scan, model: str, mode: str = "exact") -> Side:
    """Through Triton. Only focused mode keeps the largest part alone."""

    def run() -> Run:
        options = {"model": model, "mode": mode, "keep_largest": mode == "focused"}
        result = client.segment(scan.voxels, affine=scan.affine, **options)  # type: ignore[arg-type]
        gave_way = model in RUNTIMES and result.report["form"] != model
        if gave_way or result.report["mode"] != mode:
            side.name = f"{name} (fell back)"
        return result.mask, result.report["seconds"]

    side = Side(name, run)
    return side


def _variants(scan: Scan, client: Client) -> list[Side]:
    served = {model["name"] for model in client.models()}
    whole = Scan(np.rint(scan.voxels).astype(np.int16), scan.affine)
    sides = [our_side("Exact, int16 input", client, whole, "int16")]
    if "onnx" in served:
        sides += [
            our_side(f"{name}, ONNX Runtime", client, scan, "onnx", mode)
            for mode, name in _MODES.items()
        ]
    if "aoti" in served:  # it has no fast mode
        modes = ("exact", "focused") if torch.cuda.is_available() else ("exact",)
        sides += [our_side(f"{_MODES[m]}, AOTInductor", client, scan, "aoti", m) for m in modes]
    if "host" in served:
        on_gpu: Any = SimpleNamespace(
            voxels=torch.from_numpy(scan.voxels).cuda(), affine=scan.affine
        )
        sides += [
            our_side(f"{name}, CUDA shared memory", client, on_gpu, "fp32", mode)
            for mode, name in _MODES.items()
        ]
        sides.append(our_side("Exact, transforms on the CPU", client, scan, "host"))
    return sides


def in_turns(sides: list[Side], rounds: int, warm_ups: int = 2) -> list[Side]:
    """Time each side, and compare its mask with the first's."""
    expected, _ = sides[0].run()
    for side in sides[1:]:
        for _warm_up in range(warm_ups):
            side.agreement = dice(side.run()[0], expected)
    for _round in range(rounds):
        for side in sides:
            started = time.perf_counter()
            _, seconds = side.run()
            side.seconds.append(seconds | {"wall": time.perf_counter() - started})
    return sides


def race(subject: Subject, rounds: int, *, one_scan: bool) -> tuple[dict[str, list[Side]], str]:
    """On the scan, on the same in many more slices, and on a second; and how MONAI was tuned."""
    scans = {"speed": subject.scan}
    if not one_scan:
        scans["long"] = resized(subject.scan, (*subject.scan.shape[:2], _LONG_SLICES))
        if (data := data_folder()) and subject.source != "demo":
            scans["second"] = as_array(data / SECOND_SCAN)
    stock, tuned, races = subject.stock(), subject.tuned(), {}
    assert subject.scan.affine is not None
    tuning = tuned.tune(subject.scan.voxels[None], subject.scan.affine)
    with subject.serve(_repository(subject)) as server, Client(server.grpc_url) as client:
        for key, scan in scans.items():
            sides = [monai_side(STOCK, stock, scan), monai_side(_TUNED, tuned, scan)]
            sides += [our_side(name, client, scan, "fp32", mode) for mode, name in _MODES.items()]
            if key == "speed":
                races[key] = in_turns(sides + _variants(scan, client), rounds)
            else:
                races[key] = in_turns(sides, rounds // 2 + 1, warm_ups=1)
    return races, tuning


def speed_table(sides: list[Side]) -> str:
    """Each side against the first two, which are stock and tuned MONAI."""
    stock, tuned = sides[:2]

    def row(side: Side) -> list[str]:
        walls = [run["wall"] for run in side.seconds]
        return [
            side.name,
            duration(side.median("wall")),
            f"{min(walls):.2f} to {max(walls):.2f} s",
            f"**{stock.median('wall') / side.median('wall'):.1f}x**",
            f"{tuned.median('wall') / side.median('wall'):.1f}x",
            *(duration(side.median(stage)) for stage in ("pre", "network", "post")),
            f"{side.agreement:.5f}",
        ]

    header = [
        f"Median of {len(stock.seconds)}",
        "Wall time",
        "Range",
        "Against stock",
        "Against tuned",
        "`pre`",
        "`network`",
    ]
    return table([*header, "`post`", "Dice with stock"], map(row, sides))


def flops(network: torch.nn.Module, batch: torch.Tensor | None = None) -> int:
    """Its multiplications and additions for a batch; by default, for one window."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 1, 96, 96, 96) if batch is None else batch)
    return int(counter.get_total_flops())


def floor(subject: Subject) -> str:
    """The time that the original network's sums would take at the best rate that torch reaches."""
    with subject.serve() as server, Client(server.grpc_url) as client:
        windows = client.segment(subject.scan).report["windows"]
    layer, times = torch.nn.Conv3d(64, 64, 3, padding=1).requires_grad_(False), []
    batch = torch.rand(2, 64, 32, 32, 32).to(memory_format=torch.channels_last_3d)
    for _ in range(20):
        started = time.perf_counter()
        layer(batch)
        times.append(time.perf_counter() - started)
    window, rate = flops(subject.network()[1]), flops(layer, batch) / min(times)
    return (
        f"Exact mode runs {windows['run']} windows of {window / 1e9:.1f} GFLOP, and skips "
        f"{windows['skipped']} as air. A wide float32 convolution reaches {rate / 1e9:.0f} "
        f"GFLOP/s on this CPU; at that rate the windows would take {duration(windows['run'] * window / rate)}."
    )
