"""One scan from the shell, from its file to its mask's: `monai.bundle run` beside `run`."""

import os
import shutil
import statistics
import subprocess
import sys
import time

import torch

from benchmarks.serve import BIN
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton.finding.reading import read_scan
from monai_triton.formats import nifti
from monai_triton_server.engine.mask.agreement import dice

_THEIRS = "`python -m monai.bundle run`"


def shell_table(subject: Subject, rounds: int) -> str:
    """In turns, on the scan as a NIfTI file. The first round warms the disk, and fills our cache."""
    (folder := subject.work / "shell").mkdir()
    scan, file, bundle = read_scan(subject.file), folder / "ct.nii.gz", folder / "bundle"
    file.write_bytes(nifti.encode(scan.voxels, scan, packed=True))
    source, network = subject.network()
    shutil.copytree(source.bundle.folder, bundle)
    (bundle / "models").mkdir(exist_ok=True)
    torch.save(network.state_dict(), bundle / "models/model.pt")
    config = next((bundle / "configs").glob("inference.*"))
    theirs = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config]
    theirs += ["--bundle_root", bundle, "--datalist", f"['{file}']", "--output_dir", folder / "0"]
    ours = [BIN / "monai-triton-server", "run", file, "--weights", bundle, "--overwrite"]
    commands = {
        _THEIRS: theirs,
        "`run`, exact": [*ours, "--keep-all", "-o", folder / "1/mask.nii.gz"],
        "`run --mode focused`": [*ours, "--mode", "focused", "-o", folder / "2/mask.nii.gz"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    for _round in range(rounds + 1):
        for name, command in commands.items():
            started = time.perf_counter()
            subprocess.run([*map(str, command)], env=environment, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - started)
    masks = [read_scan(next((folder / str(n)).rglob("*.nii.gz"))).voxels for n in range(3)]
    walls = [statistics.median(each[1:]) for each in seconds.values()]
    rows = (
        [name, duration(wall), f"**{walls[0] / wall:.1f}x**", f"{dice(mask, masks[0]):.5f}"]
        for name, wall, mask in zip(commands, walls, masks, strict=True)
    )
    first = duration(seconds["`run`, exact"][0])
    return (
        table([f"Median of {rounds}", "Wall time", "Ratio", "Dice with MONAI's file"], rows)
        + f"\n\nThe first `run`, which exports and proves the model, takes {first}."
    )
