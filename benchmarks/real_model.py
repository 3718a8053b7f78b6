"""TAPS, a published model of the prostate: its makers' own command beside ours, from file to file."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.nnunet.programs import ORACLES, Command
from benchmarks.serve import BIN, Serve
from benchmarks.tables import ROOT, duration, machine, table
from monai_triton.finding.reading import read_scan
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine.mask.agreement import dice

MODEL = ROOT / "examples/prostate.yaml"
WEIGHTS = ORACLES / "taps/resources/model_v1.pth"  # `make oracles` installs its makers' package
_MAIN = "from taps.cli import main; main()"


def as_nifti(series: Path, file: Path) -> Path:
    """Their command reads no DICOM, so SimpleITK converts the series."""
    import SimpleITK

    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(series)
    SimpleITK.WriteImage(SimpleITK.ReadImage(names), file)
    return file


def taps_segment(scan: Path, mask: Path) -> Command:
    """Under MONAI 1.6 the prostate's value in its mask is not 1, so compare with `> 0`."""
    arguments = [sys.executable, "-c", _MAIN, "segment", str(scan), str(mask)]
    return Command(arguments, os.environ | {"PYTHONPATH": str(ORACLES)}, mask)


def real_model_table(series: Path, work: Path, rounds: int) -> str:
    """In turns, after one round that is not counted."""
    (folder := work / "real").mkdir()
    scan, models = as_nifti(series, folder / "t2.nii.gz"), folder / "models"
    add(str(MODEL), models, AddOptions(weights=WEIGHTS, check=False), lambda _: None)

    def ours(name: str, program: str, *arguments: str | Path) -> Command:
        mask = folder / f"{name}.nii.gz"
        given = [BIN / program, *arguments, scan, "-o", mask, "--model=prostate"]
        return Command([*map(str, given)], dict(os.environ), mask)

    with Serve(models, folder / "log") as server:
        commands = {
            "`taps segment`": taps_segment(scan, folder / "theirs.nii.gz"),
            "`monai-triton-server run`, with its server's start": ours(
                "run", "monai-triton-server", "run", "--repository", models
            ),
            "`monai-triton segment`, with a running server": ours(
                "segment", "monai-triton", "segment", "--url", server.grpc_url
            ),
        }
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _round in range(rounds + 1):
            for name, command in commands.items():
                started = time.perf_counter()
                subprocess.run(command.arguments, env=command.env, check=True, capture_output=True)
                seconds[name].append(time.perf_counter() - started)
    masks = [read_scan(command.mask).voxels > 0 for command in commands.values()]
    walls = [statistics.median(each[1:]) for each in seconds.values()]
    rows = (
        [name, duration(wall), f"**{walls[0] / wall:.1f}x**", f"{dice(mask, masks[0]):.5f}"]
        for name, wall, mask in zip(commands, walls, masks, strict=True)
    )
    header = [f"Median of {rounds}", "Wall time", "Ratio", "Dice with its makers' mask"]
    return f"{table(header, rows)}\n\n{machine()}"
