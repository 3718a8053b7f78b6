"""What fast mode costs in accuracy, on scans of many kinds."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.serve import Serve
from benchmarks.subject import Subject, data_folder, resized
from benchmarks.tables import table
from monai_triton import Client
from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_scan
from monai_triton_server.adding.add import add_spleen
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.engine.mask.agreement import dice

Case = tuple[Scan, NDArray[Any] | None]  # a scan, and its labels if it has any

_ZOOMS = ((1, 1, 1), (0.7, 0.7, 0.5), (1.3, 1.3, 1.6))
# Shares of each axis: all of it, a narrow field of view, and either end of the slices cut off.
_FIELDS = (
    ((0, 1), (0, 1), (0, 1)),
    ((0.12, 0.88), (0.15, 0.85), (0, 1)),
    ((0, 1), (0, 1), (0.4, 1)),
    ((0, 1), (0, 1), (0, 0.8)),
)


def _phantoms() -> Iterator[Case]:
    """Tiny, usual and huge spleens, whole and cut by either end of the scan."""
    shape = (240, 190, 60)
    for seed, (scale, centre_mm) in enumerate(itertools.product((0.4, 0.7, 1, 1.7), (0, -75, 125))):
        affine = centred_affine(shape, (1.6, 1.65, 3.5), (0, 0, centre_mm))
        phantom = make_phantom(1000 + seed, shape, affine, scale)
        yield Scan(phantom.voxels, affine), phantom.spleen


def _variants(scan: Scan, labels: Scan | None = None) -> Iterator[Case]:
    for zoom, field in itertools.product(_ZOOMS, _FIELDS):
        shape = tuple(round(n * z) for n, z in zip(scan.shape, zoom, strict=True))
        box = tuple(
            slice(round(a * n), round(b * n)) for (a, b), n in zip(field, shape, strict=True)
        )
        zoomed, shift = resized(scan, shape), np.eye(4)
        shift[:3, 3] = [side.start for side in box]
        truth = resized(labels, shape, "nearest-exact").voxels[box] if labels else None
        yield Scan(zoomed.voxels[box], np.asarray(zoomed.affine) @ shift), truth


def _row(name: str, client: Client, cases: Iterable[Case]) -> list[object]:
    agreements, changes, fallbacks = [], [], 0
    for scan, truth in cases:
        exact, fast = (client.segment(scan, mode=mode) for mode in ("exact", "fast"))
        fallbacks += fast.report["mode"] != "fast"
        agreements.append(dice(exact.mask, fast.mask))
        if truth is not None and truth.any():
            changes.append(dice(fast.mask, truth) - dice(exact.mask, truth))
    labelled = [f"{f(changes):+.4f}" if changes else "no labels" for f in (np.mean, np.min)]
    return [name, len(agreements), fallbacks, f"{np.nanmin(agreements):.3f}", *labelled]


def _labelled(data: Path) -> Iterator[Case]:
    yield from _variants(
        *(read_scan(data / f"data/scans/abdomen_3mm{end}.nii.gz") for end in ("", "_spleen"))
    )


def accuracy_table(subject: Subject) -> str:
    """How often fast mode falls back, and how near it comes to exact mode and to the labels."""
    add_spleen(subject.work / "phantoms", "demo", lambda _: None, check=False)
    with (
        Serve(subject.work / "phantoms", subject.work / "server.log") as server,
        Client(server.grpc_url) as client,
    ):
        rows = [_row("Phantoms, demo network", client, _phantoms())]
    with subject.serve() as server, Client(server.grpc_url) as client:
        rows.append(_row("The scan, varied", client, _variants(subject.scan)))
        if (data := data_folder()) and subject.source != "demo":
            rows.append(_row("A model-labelled CT, varied", client, _labelled(data)))
    header = ["", "Scans", "Fell back", "Lowest Dice with exact"]
    return table([*header, "Dice with labels, fast less exact: mean", "worst"], rows)
