"""Transports and concurrency, measured by NVIDIA's perf_analyzer."""

import csv
import math

import numpy as np

from benchmarks.perf_analyzer import perf_analyzer
from benchmarks.serve import Serve
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton_server.adding.add import AddOptions
from monai_triton_server.repository.configs import ServingOptions

_TRANSPORTS = {
    "HTTP": ("http", "none"),
    "gRPC": ("grpc", "none"),
    "Shared memory": ("grpc", "system"),
}
_INPUTS = ("real voxels", "zeros")


def _measure(
    subject: Subject, server: Serve, transport: str, inputs: str, count: int, concurrency: int = 1
) -> dict[str, float]:
    """perf_analyzer's own figures, in microseconds and requests a second."""
    scan, folder, result = subject.scan, subject.work / "inputs", subject.work / "perf.csv"
    if not folder.exists():
        folder.mkdir()
        scan.voxels.tofile(folder / "INPUT0")
        np.asarray(scan.affine).tofile(folder / "AFFINE")
    protocol, memory = _TRANSPORTS[transport]
    url = server.http_url if protocol == "http" else server.grpc_url
    arguments = {
        "-m": "spleen_seg",
        "-i": protocol,
        "-u": url.split("://")[1],
        "--input-data": "zero" if inputs == "zeros" else folder,
        "--shape": "INPUT0:" + ",".join(map(str, scan.shape)),
        "--shared-memory": memory,
        "--output-shared-memory-size": math.prod(scan.shape),
        "--concurrency-range": concurrency,
        "--request-count": count,
        "-f": result,
    }
    perf_analyzer([str(part) for pair in arguments.items() for part in pair])
    with result.open() as file:
        return {name: float(value) for name, value in next(csv.DictReader(file)).items()}


def transport_table(subject: Subject, rounds: int) -> str:
    """Latency over HTTP, gRPC and shared memory."""
    rows = []
    with subject.serve() as server:
        for inputs in _INPUTS:
            _measure(subject, server, "Shared memory", inputs, 2)  # to warm up
            for transport in _TRANSPORTS:
                found = _measure(subject, server, transport, inputs, rounds)
                model = found.pop("Server Compute Infer")
                rest = sum(
                    us
                    for name, us in found.items()
                    if name.startswith(("Client", "Network", "Server"))
                )
                rows.append(
                    [transport, inputs, *(duration(us / 1e6) for us in (model + rest, model, rest))]
                )
    return table(["Transport", "Input", "Mean latency", "In the model", "Moving the tensors"], rows)


def concurrency_table(subject: Subject, rounds: int) -> str:
    """Throughput and latency with one to four scans at once."""
    shared = AddOptions(
        keep_largest=True, serving=ServingOptions(instances=2, dynamic_batching=True)
    )
    setups = {
        "One instance": (None, _INPUTS),
        "`--instances 2 --dynamic-batching`": (
            subject.repository("shared", spleen_seg=shared),
            _INPUTS[:1],
        ),
    }
    rows, levels = [], (1, 2, 3, 4)
    for name, (repository, all_inputs) in setups.items():
        with subject.serve(repository) as server:
            for inputs in all_inputs:
                _measure(subject, server, "Shared memory", inputs, 4, 2)  # to warm up
                found = [
                    _measure(
                        subject, server, "Shared memory", inputs, n * math.ceil(rounds / n + 1), n
                    )
                    for n in levels
                ]
                cells = [
                    f"{60 * f['Inferences/Second']:.0f}, {duration(f['p50 latency'] / 1e6)}"
                    for f in found
                ]
                rows.append([name, inputs, *cells])
    return table(
        ["Scans a minute, median latency", "Input", *(f"{n} at once" for n in levels)], rows
    )
