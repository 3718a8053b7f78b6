"""Time and memory at ten times the slices."""

import statistics
import time
from pathlib import Path

from benchmarks.memory import PeakMemory
from benchmarks.serve import Serve
from benchmarks.soak import require
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client
from monai_triton_server.demo.phantom import centred_affine, make_phantom

_FACTOR = 10
# Slices, and the millimetres between them.
_SCANS = {
    "The usual scan": (150, 2.0),
    "Ten times as finely sliced": (1500, 0.2),
    "Ten times as long": (1500, 2.0),
}


def _measure(repository: Path, slices: int, step_mm: float) -> tuple[int, float, int]:
    """Windows, seconds and added bytes, on a fresh server."""
    shape = (512, 512, slices)
    phantom = make_phantom(0, shape, centred_affine(shape, (0.78, 0.78, step_mm)))
    seconds = []
    with (
        Serve(repository, repository.with_name("growth.log")) as server,
        Client(server.grpc_url) as client,
        PeakMemory(server.family, every_s=0.02) as memory,
    ):
        for _ in range(4):
            started = time.perf_counter()
            report = client.segment(phantom.voxels, affine=phantom.affine).report
            seconds.append(time.perf_counter() - started)
    return report["windows"]["run"], statistics.median(seconds[1:]), memory.peak - memory.idle


def growth(repository: Path) -> str:
    """Time and memory for a scan, and for two with ten times the slices."""
    found = {name: _measure(repository, *scan) for name, scan in _SCANS.items()}
    _, usual_s, usual_bytes = next(iter(found.values()))
    rows = [
        [
            name,
            f"512 x 512 x {_SCANS[name][0]}",
            windows,
            duration(seconds),
            f"{seconds / usual_s:.1f}x",
            gigabytes(size),
            f"{size / usual_bytes:.1f}x",
        ]
        for name, (windows, seconds, size) in found.items()
    ]
    text = table(["", "Voxels", "Windows", "Time", "Ratio", "Added memory", "Ratio"], rows)
    for _, _, size in found.values():
        require(size <= _FACTOR * usual_bytes, f"memory grows no faster than the voxels\n{text}")
    return text
