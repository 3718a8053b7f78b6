"""The review page in Chromium, and how soon a large cohort or a large scan can be used there."""

import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import nibabel
import numpy as np

from benchmarks.serve import BIN
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton import Client, segment_cohort
from monai_triton.core.contract import format_shape
from monai_triton_server.demo.phantom import centred_affine, make_phantom

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page

_CASES, _READER = 2000, "--reader=benchmark"
_BASELINE = "SimpleITK reads the scan"
_READING_MS = 3000  # how long a case is looked at before the next is asked for
_NEXT_FRAME = "async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }"
_QUIET = (
    *("--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--enable-unsafe-swiftshader"),
)


@contextmanager
def chromium(program: str) -> Iterator["Browser"]:
    """Headless, and drawing on the CPU."""
    from playwright.sync_api import sync_playwright  # the other parts run without it

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=list(_QUIET))


@contextmanager
def reviewing(
    results: Path, port: int = 0, *options: str
) -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    """`monai-triton review`: its URL, and its process."""
    command = [str(BIN / "monai-triton"), "review", str(results), f"--port={port}", *options]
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
        copy |= {key: {own: record[key][mask]} for key in ("digests", "kept") if record.get(key)}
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

        with reviewing(top / "out", 0, _READER) as (url, _):
            marks.append(time.perf_counter())
            page.goto(url, wait_until="commit")
            reached(f"#cases li:nth-child({_CASES})")
            reached("#cover[hidden]")
            page.wait_for_selector("#accept:enabled")  # the page gives the user time to look
            marks[:] = np.add(marks, time.perf_counter() - marks[-1])
            page.keyboard.press("a")
            reached("body:has([data-case=copy0000][aria-selected]) #cover[hidden]")
            page.fill("#search", "copy1234")
            reached("#cases li:only-child")
    steps = [
        "The command listens",
        "The whole list is shown",
        "The first case is drawn",
        "A verdict is stored, and the next case drawn",
        "The list is filtered",
    ]
    return table(["Step", "Time"], zip(steps, map(duration, np.diff(marks)), strict=True))


def _until_drawn(page: "Page", action: Callable[[], object], selector: str) -> float:
    """The time from an action until the page fits `selector`, and that is on the screen."""
    started = time.perf_counter()
    action()
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
    page.evaluate(_NEXT_FRAME)
    return time.perf_counter() - started


def _one_sitting(browser: "Browser", results: Path, tool: str) -> dict[str, float]:
    """A command that has read no scan yet, and a new tab."""
    page, times = browser.new_page(viewport={"width": 1600, "height": 900}), {}
    drawn = "body:has(#cover[hidden]):has([data-case={}][aria-selected])".format
    with reviewing(results, 0, _READER) as (url, _), page.context:
        first = _until_drawn(
            page,
            lambda: page.goto(f"{url}#case=copy0000&order=name", wait_until="commit"),
            drawn("copy0000"),
        )
        times["The page opens, until its first slices"] = first
        times["Until all slices are there"] = first + _until_drawn(page, str, "#planes.whole")
        page.wait_for_timeout(_READING_MS)
        times["The next case, with all slices"] = _until_drawn(
            page, lambda: page.keyboard.press("j"), drawn("copy0001") + ":has(#planes.whole)"
        )
        page.wait_for_timeout(_READING_MS)
        times["Another window"] = _until_drawn(page, lambda: page.keyboard.press("3"), "body")
        page.keyboard.press(tool)
        page.hover("#axial canvas")
        page.mouse.down()
        page.mouse.up()
        page.wait_for_selector("[data-strokes=kept]")
        times["A stroke is saved"] = _until_drawn(
            page, lambda: page.keyboard.press("Control+s"), "[data-strokes='']"
        )
    return times


def _simpleitk_reads(source: str) -> float:
    """The time that another program takes to read a scan's files, and to show nothing."""
    import SimpleITK as sitk  # the other parts run without it

    started, itk = time.perf_counter(), cast(Any, sitk)
    series = Path(source).is_dir() and itk.ImageSeriesReader.GetGDCMSeriesFileNames(source)
    itk.ReadImage(series or source)
    return time.perf_counter() - started


def _timed_column(browser: "Browser", results: Path, rounds: int) -> tuple[str, dict[str, str]]:
    """The heading and the cells for a folder of one case, which gains two copies of it."""
    (file,) = (results / "reports").glob("*.json")
    record = json.loads(file.read_text())
    labels = len(record["report"]["labels"])
    shape = nibabel.Nifti1Image.from_filename(results / record["outputs"][0]).shape
    multiply(results, file.stem, 2)
    # The brush and the eraser take turns on one spot, so that each round has a change to save.
    tools = ("bx" if labels == 1 else "xb") * rounds
    runs = [
        {_BASELINE: _simpleitk_reads(record["source"])} | _one_sitting(browser, results, tool)
        for tool in tools[:rounds]
    ]
    times = {step: statistics.median(run[step] for run in runs) for step in runs[0]}
    cells = {step: f"{duration(t)} ({t / times[_BASELINE]:.1f})" for step, t in times.items()}
    return f"{format_shape(shape)}, {labels} label{'s' * (labels > 1)}", cells


def large_scan_table(subject: Subject, many_labels: Path, rounds: int) -> str:
    """The subject's scan as it is stored, and the one case of the folder `many_labels`."""
    if not (program := shutil.which("chromium")):
        return "Not run: Chromium is not installed."
    out = subject.work / "review-large"
    with subject.serve() as server, Client(server.grpc_url) as client:
        list(segment_cohort(client, subject.file, out=out, mode="focused"))
    with chromium(program) as browser:
        columns = dict(_timed_column(browser, results, rounds) for results in (out, many_labels))
    steps = next(iter(columns.values()))
    return table(
        ["Step", *columns], [[s, *(cells[s] for cells in columns.values())] for s in steps]
    )
