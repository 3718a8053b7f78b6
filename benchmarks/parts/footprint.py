"""The memory that an idle server holds, and what a scan adds in each mode."""

import time
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks.memory import PeakMemory
from benchmarks.parts.speed import STOCK
from benchmarks.subject import Subject, stock_mask
from benchmarks.tables import gigabytes, table
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions
from monai_triton_server.backend.heap import REST_S

_MODELS = 10


def _row(
    name: str, processes: Callable[[], list[psutil.Process]], run: Callable[[], object]
) -> list[str]:
    with PeakMemory(processes) as memory:
        for _ in range(3):
            run()
    return [name, gigabytes(memory.idle), gigabytes(memory.peak - memory.idle)]


def memory_table(subject: Subject) -> str:
    """Each mode gets a fresh server, and the scan three times."""
    rows = [
        _row(STOCK, lambda: [psutil.Process()], partial(stock_mask, subject.stock(), subject.scan))
    ]
    for mode in ("exact", "focused", "fast"):
        with subject.serve() as server, Client(server.grpc_url) as client:
            rows.append(
                _row(mode.title(), server.family, partial(client.segment, subject.scan, mode=mode))
            )
    many = subject.repository("many", **{f"model_{n}": AddOptions() for n in range(_MODELS)})
    with subject.serve(many) as server, Client(server.grpc_url) as client:
        idle = PeakMemory(server.family).idle
        for number in range(_MODELS):
            client.segment(subject.scan, model=f"model_{number}")
        time.sleep(REST_S + 2)
        rested = PeakMemory(server.family).idle
    return table(["", "Idle", "Added at the peak"], rows) + (
        f"\n\nA server with {_MODELS} such models idles at {gigabytes(idle)}, and at "
        f"{gigabytes(rested)} a minute after each has had the scan."
    )
