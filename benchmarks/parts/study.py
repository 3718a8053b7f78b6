"""Scoring a pair of masks, beside MONAI's metrics; and how soon a large cohort can be reviewed."""

import json
import shutil
import subprocess
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice
from monai.transforms import LoadImage
from playwright.sync_api import Browser, sync_playwright
from scipy import ndimage

from benchmarks.parts.files import medians
from benchmarks.serve import BIN
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton import Client, evaluate, segment_cohort
from monai_triton.cohort.evaluation.metrics import compare
from monai_triton.cohort.regions import regions_by_value
from monai_triton_server.demo.phantom import centred_affine, make_phantom

_SHAPE, _TOLERANCE_MM, _CASES = (512, 512, 300), 2.0, 2000
_QUIET = (
    *("--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--enable-unsafe-swiftshader"),
)


def monai_scores(mask: Path, reference: Path, tolerance_mm: float) -> list[float]:
    """Dice, HD95 and surface Dice, from the files."""
    first, second = (LoadImage(ensure_channel_first=True)(file) for file in (mask, reference))
    spacing_mm = first.meta["pixdim"][1:4].tolist()
    return _monai(
        first.as_tensor()[None] > 0, second.as_tensor()[None] > 0, spacing_mm, tolerance_mm
    )


def _monai(first: Any, second: Any, spacing_mm: list[float], tolerance_mm: float) -> list[float]:
    shared: dict[str, Any] = {"include_background": True, "spacing": spacing_mm}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        scores = (
            compute_dice(first, second),
            compute_hausdorff_distance(first, second, percentile=95, **shared),
            compute_surface_dice(first, second, [tolerance_mm], **shared),
        )
    return [float(score) for score in scores]


def scoring_table(subject: Subject, rounds: int) -> str:
    """The model's mask of the scan at 512 x 512 x 300, against the same mask moved and smoothed."""
    top, image = subject.work / "scoring", nibabel.Nifti1Image.from_filename(subject.file)
    zoom = np.divide(_SHAPE, image.shape)
    affine = image.affine * (*1 / zoom, 1)
    top.mkdir()
    voxels = ndimage.zoom(np.asarray(image.dataobj), zoom, order=1)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), top / "scan.nii")
    with subject.serve() as server, Client(server.grpc_url) as client:
        list(segment_cohort(client, top / "scan.nii", out=top / "out"))
    files = top / "out/scan_mask.nii.gz", top / "reference.nii.gz"
    mask = np.asarray(nibabel.Nifti1Image.from_filename(files[0]).dataobj)
    moved = ndimage.uniform_filter(np.roll(mask, (3, -2, 2), (0, 1, 2)) * np.float32(1), 7) > 0.4
    reference = np.asfortranarray(moved, np.uint8)
    nibabel.save(nibabel.Nifti1Image(reference, affine), files[1])
    tensors = [
        torch.from_numpy(np.ascontiguousarray(own) > 0)[None, None] for own in (mask, reference)
    ]
    spacing_mm = nibabel.affines.voxel_sizes(affine).tolist()

    def ours() -> object:
        first, second = (regions_by_value(own)[1] for own in (mask, reference))
        return compare(first, second, _SHAPE, affine, _TOLERANCE_MM)

    from_files = partial(evaluate, top / "out", reference=files[1], tolerance_mm=_TOLERANCE_MM)
    seconds = medians(
        rounds,
        partial(_monai, tensors[0], tensors[1], spacing_mm, _TOLERANCE_MM),
        partial(monai_scores, *files, _TOLERANCE_MM),
        ours,
        from_files,
    )
    (row,) = from_files()
    sides = {
        "MONAI's metrics": (seconds[:2], monai_scores(*files, _TOLERANCE_MM)),
        "`evaluate`": (seconds[2:], [row[key] for key in ("dice", "hd95_mm", "surface_dice")]),
    }
    rows = [
        [
            name,
            *(
                f"{duration(s)} ({theirs / s:.1f}x)"
                for s, theirs in zip(own, seconds[:2], strict=True)
            ),
            *(f"{score:.5f}" for score in scores),
        ]
        for name, (own, scores) in sides.items()
    ]
    return table(["", "In memory", "From the files", "Dice", "HD95 (mm)", "Surface Dice"], rows)


@contextmanager
def chromium(program: str) -> Iterator[Browser]:
    """Headless, and drawing on the CPU."""
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=list(_QUIET))


@contextmanager
def reviewing(results: Path, port: int = 0) -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    """`monai-triton review`: its URL, and its process."""
    command = [str(BIN / "monai-triton"), "review", str(results), f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().rpartition(" at ")[2].split()[0], process
        finally:
            process.terminate()


def multiply(results: Path, stem: str, count: int) -> None:
    """Copies of one case's mask and record, under other names, as if each had been run."""
    record = json.loads((results / f"reports/{stem}.json").read_text())
    (mask,) = record["outputs"]
    for name in (f"copy{number:04}" for number in range(count)):
        own = mask.replace(stem, name, 1)
        shutil.copy(results / mask, results / own)
        copy = record | {"name": name, "identity": name, "outputs": [own]}
        copy |= {"digests": {own: record["digests"][mask]}}
        copy.pop("case", None)
        (results / f"reports/{name}.json").write_text(json.dumps(copy))


def review_table(subject: Subject) -> str:
    """A cohort of 2,000 copies of one small case, opened in Chromium."""
    if not (program := shutil.which("chromium")):
        return "Not run: Chromium is not installed."
    top, shape = subject.work / "review", (32, 32, 16)
    top.mkdir()
    phantom = make_phantom(0, shape, centred_affine(shape, (3, 3, 5), (-85, -28, 20)))
    nibabel.save(nibabel.Nifti1Image(phantom.voxels, phantom.affine), top / "case.nii")
    with subject.serve() as server, Client(server.grpc_url) as client:
        list(segment_cohort(client, top / "case.nii", out=top / "out"))
    multiply(top / "out", "case", _CASES - 1)
    with chromium(program) as browser:
        page, marks = browser.new_page(), [time.perf_counter()]

        def reached(selector: str) -> None:
            page.wait_for_selector(selector, state="attached")
            marks.append(time.perf_counter())

        with reviewing(top / "out") as (url, _):
            marks.append(time.perf_counter())
            page.goto(url, wait_until="commit")
            reached(f"#cases li:nth-child({_CASES})")
            reached("body[data-shown=case]")
            page.keyboard.press("a")
            reached("body[data-shown=copy0000]")
            page.fill("#search", "copy1999")
            reached("#cases li:only-child")
    steps = [
        "The command listens",
        "The whole list is shown",
        "The first case is drawn",
        "A verdict is stored, and the next case drawn",
        "The list is filtered",
    ]
    return table(["Step", "Time"], zip(steps, map(duration, np.diff(marks)), strict=True))
