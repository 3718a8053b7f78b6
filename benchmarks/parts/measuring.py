"""`measure` on a scan with 117 labels, beside TotalSegmentator's `--statistics`."""

import csv
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, spatial

from benchmarks.nnunet import programs
from benchmarks.nnunet.comparing import saved
from benchmarks.parts.review import multiply
from benchmarks.serve import BIN
from benchmarks.subject import Subject, resized
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client, segment_cohort
from monai_triton.core.report import CardLabel
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti

_SHAPE, _LABELS, _CASES = (512, 512, 300), 117, 10
_EVERYTHING = ("--hu", "-29:150", "--hu", "-190:-30", "--level", "1", "--parts", "--slices")
# A child's peak counts what its parent held when it began, so a small parent comes between.
_WATCH = (
    "import resource, subprocess, sys, time; started = time.perf_counter(); "
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def body_labels(ct: NDArray[Any]) -> NDArray[np.uint8]:
    """Ragged regions that together fill the whole body. The first lies in its middle."""
    draw, coarse = np.random.default_rng(0), ct[::2, ::2, ::2]
    places = np.argwhere(inside := ndimage.gaussian_filter(coarse, 1) > -400)
    centres = [np.median(places, axis=0), *draw.choice(places, _LABELS - 1)]
    waves = [ndimage.gaussian_filter(draw.normal(size=coarse.shape), 4)[inside] for _ in range(3)]
    labels = np.zeros(coarse.shape, np.uint8)
    labels[inside] = 1 + spatial.KDTree(centres).query(places + 4 * (waves / np.std(waves)).T)[1]
    return np.asfortranarray(labels.repeat(2, 0).repeat(2, 1).repeat(2, 2))


def results_folder(subject: Subject, top: Path) -> Path:
    """A results folder of one case. Its 117 labels come as a correction, which a run then records."""
    file = saved(scan := resized(subject.scan, _SHAPE), top / "ct.nii.gz")
    with subject.serve() as server, Client(server.grpc_url) as client:
        rows = segment_cohort(client, file, out=top / "out", mode="focused")
        own = {row["label_value"]: row["label"] for row in rows}  # so that no value is renumbered
        values = range(1, _LABELS + 1)
        names = [CardLabel(value=n, name=own.get(n, f"part_{n}"), channel=0) for n in values]
        labels = body_labels(scan.voxels)
        mask = nifti.encode(labels, Scan(labels, scan.affine), packed=True, labels=names)
        (top / "out/ct_mask.nii.gz").write_bytes(mask)
        list(segment_cohort(client, file, out=top / "out"))
    return top / "out"


def _cost(
    arguments: Sequence[object], rounds: int, env: dict[str, str] | None = None
) -> list[float]:
    """The medians of a command's wall time and of its peak memory in bytes."""
    command = [sys.executable, "-c", _WATCH, *map(str, arguments)]
    runs = [subprocess.check_output(command, env=env).split() for _ in range(rounds)]
    return [
        statistics.median(float(run[n]) * unit for run in runs) for n, unit in enumerate((1, 1024))
    ]


def measuring_table(subject: Subject, rounds: int) -> str:
    """Whole commands, from their start to their files."""
    results = results_folder(subject, top := subject.work / "measuring")
    ours, costs = [BIN / "monai-triton", "measure", results], {}
    theirs = programs.totalsegmentator_statistics(
        top / "ct.nii.gz", results / "ct_mask.nii.gz", top
    )
    if has_theirs := (programs.ORACLES / "totalsegmentator").is_dir():
        costs["TotalSegmentator's `--statistics`: volumes and means"] = _cost(
            theirs.arguments, 1, theirs.env
        )
    costs["`measure`"] = _cost(ours, rounds)
    with (results / "measures.csv").open(newline="") as file:
        found = list(csv.DictReader(file))
    costs["With two ranges, a level, parts and slices"] = _cost([*ours, *_EVERYTHING], rounds)
    multiply(results, "ct", _CASES - 1)
    costs[f"`measure`, {_CASES} cases"] = _cost(ours, 1)
    costs[f"With those options, {_CASES} cases"] = _cost([*ours, *_EVERYTHING], 1)
    once = costs["`measure`"][0]
    rows = (
        [name, duration(s), f"{s / once:.1f}x", gigabytes(peak)]
        for name, (s, peak) in costs.items()
    )
    share = sum(int(row["voxels"]) for row in found) / np.prod(_SHAPE)
    remark = f"The {len(found)} labels fill {share:.0%} of the scan."
    if has_theirs:
        pairs = zip(found, json.loads(theirs.mask.read_text()).values(), strict=True)
        apart = np.abs(
            [
                (
                    float(a["volume_ml"]) - b["volume"] / 1000,
                    float(a["mean_intensity"]) - b["intensity"],
                )
                for a, b in pairs
            ]
        ).max(0)
        remark += f" The two programs differ by at most {apart[0]:.1g} ml and {apart[1]:.1g} HU."
    return f"{table(['', 'Wall time', 'Beside `measure`', 'Peak memory'], rows)}\n\n{remark}"
