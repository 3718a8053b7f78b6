"""What the DICOM node adds to the quiet time and the inference."""

import statistics
import time
from pathlib import Path

from benchmarks.peers import Node, Orthanc, program, storescu
from benchmarks.serve import wait_until
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton import Client
from monai_triton.finding.reading import read_scan

_QUIET_S = 2


def _through(node: Node, files: list[Path]) -> tuple[float, float]:
    """The seconds until the last image is acknowledged, and from then until the PACS has the SEG."""
    started = time.perf_counter()
    if storescu(node.port, files) != files:
        raise RuntimeError(f"the node did not take the series: {node.said}")
    sent = time.perf_counter()
    wait_until(lambda: node.count("delivered run 1"), 600)
    return sent - started, time.perf_counter() - sent


def node_table(subject: Subject, rounds: int) -> str:
    """In turns with the inference alone. Each round has a new node and a new PACS."""
    if not (subject.file.is_dir() and program("Orthanc") and program("storescu")):
        return "Not measured: it needs a DICOM folder as the scan, Orthanc and DCMTK."
    scan, seconds = read_scan(subject.file), []
    with subject.serve() as server, Client(server.grpc_url) as client:
        client.segment(scan)
        for turn in range(rounds):
            started, folder = time.perf_counter(), subject.work / f"node{turn}"
            client.segment(scan)
            alone = time.perf_counter() - started
            with (
                Orthanc(folder / "pacs") as pacs,
                Node(folder, server.grpc_url, pacs.address, f"--quiet-seconds={_QUIET_S}") as node,
            ):
                sending, rest = _through(node, list(scan.files))
            seconds.append((sending, alone, rest - _QUIET_S, rest - _QUIET_S - alone))
    sending, alone, whole, added = map(statistics.median, zip(*seconds, strict=True))
    rows = [
        ["The inference alone, from an array", duration(alone), "1.00"],
        [
            "From the end of the quiet time until Orthanc has the SEG",
            duration(whole),
            f"{whole / alone:.2f}",
        ],
        ["What the node adds", duration(added), f"{added / alone:.2f}"],
    ]
    return (
        f"{table(['', 'Time', 'Ratio'], rows)}\n\nThe most that it added in {rounds} rounds was "
        f"{duration(max(row[3] for row in seconds))}. Before that, `storescu` takes "
        f"{duration(sending)} to have the {len(scan.files)} images synced and acknowledged."
    )
