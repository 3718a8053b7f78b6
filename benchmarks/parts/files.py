"""Reading a scan and writing its mask, beside MONAI's own; and how soon the command answers."""

import statistics
import subprocess
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from monai.transforms import LoadImage, SaveImage

from benchmarks.serve import BIN
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton import Client
from monai_triton.finding.reading import read_scan


def medians(rounds: int, *tasks: Callable[[], Any]) -> list[float]:
    """In turns, after one round to warm up."""
    seconds = np.zeros((rounds + 1, len(tasks)))
    for turn, task in np.ndindex(seconds.shape):
        started = time.perf_counter()
        tasks[task]()
        seconds[turn, task] = time.perf_counter() - started
    return [statistics.median(column) for column in seconds[1:].T]


def file_table(subject: Subject, rounds: int) -> str:
    """Reading the scan and writing its mask, against MONAI's own transforms for that."""
    with subject.serve() as server, Client(server.grpc_url) as client:
        result = client.segment(subject.file)
    warnings.filterwarnings("ignore", module="monai")  # about decoders that it lacks
    load = LoadImage(ensure_channel_first=True)
    save = SaveImage(subject.work, output_dtype=np.uint8, resample=False, print_log=False)
    theirs = load(subject.file).byte()
    theirs[0] = theirs.new_tensor(result.mask)
    their_read, our_read, their_write, our_write, usage = medians(
        rounds,
        partial(load, subject.file),
        partial(read_scan, subject.file),
        partial(save, theirs),
        partial(result.save, subject.work / "mask.nii.gz"),
        partial(subprocess.run, [BIN / "monai-triton", "--help"], check=True, capture_output=True),
    )
    sides = {
        "MONAI's `LoadImage` and `SaveImage`": (their_read, their_write),
        "The client": (our_read, our_write),
    }
    rows = [
        [
            name,
            duration(read),
            duration(write),
            f"{(read + write) / (their_read + their_write):.2f}",
        ]
        for name, (read, write) in sides.items()
    ]
    header = ["", "Reading the scan", "Writing the mask as `.nii.gz`", "Share of MONAI's time"]
    return f"{table(header, rows)}\n\n`monai-triton --help` answers in {duration(usage)}."
