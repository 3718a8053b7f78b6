"""Several of TotalSegmentator's tasks: their speed in one run, and their memory while idle."""

import csv
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.memory import PeakMemory, shm_bytes
from benchmarks.nnunet import programs, seeded
from benchmarks.nnunet.comparing import agreement, labels_in, saved, timed
from benchmarks.serve import BIN, Serve
from benchmarks.subject import Subject
from benchmarks.tables import duration, gigabytes, table
from monai_triton import Client
from monai_triton.core.report import has_warning
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.embedded.dormancy import IDLE_S

_THREE = ("liver_segments", "liver_vessels", "lung_vessels")
_TEN = (
    *("liver_segments", "liver_vessels", "lung_nodules", "kidney_cysts", "cerebral_bleed"),
    *("hip_implant", "head_muscles", "head_glands_cavities", "headneck_bones_vessels"),
    "pleural_pericard_effusion",
)
_SETTLING_S = 20  # for the idle processes to be replaced, one after another


def _add(names: Sequence[str], folder: Path, side: int, features: Sequence[int]) -> None:
    for name in names:
        weights = seeded.write_task(folder / "weights", name, [side] * 3, features)
        add(name, folder / "models", AddOptions(weights=weights, check=False), lambda _: None)


def tasks_table(
    subject: Subject, side: int = 128, features: Sequence[int] = seeded.FULL_SIZE
) -> str:
    """Three cropped tasks in one run, beside three of TotalSegmentator's commands."""
    folder, device = subject.work / "tasks", "gpu" if torch.cuda.is_available() else "cpu"
    _add(_THREE, folder, side, features)
    organs = ["liver", "lung_upper_lobe_left"]
    scan = seeded.with_blob(subject.scan, organs, (70, 60, 80), (0.5, 0.5, 0.5))
    given = [saved(scan, folder / "ct.nii.gz"), *(f"--model={name}" for name in _THREE), "-o"]
    with Serve(folder / "models", folder / "server.log") as server:
        segment = [BIN / "monai-triton", "segment", "--url", server.grpc_url, *given]
        first, warm = (timed([*segment, folder / name])[0] for name in ("first", "warm"))
    run = [BIN / "monai-triton-server", "run", "--repository", folder / "models", *given]
    ours = {
        "`segment`, with the tasks started": warm,
        "`segment`, as the server's first request": first,
        "`run`, with the server's start": timed([*run, folder / "run"])[0],
    }
    with (folder / "warm/results.csv").open(newline="", encoding="utf-8-sig") as file:
        masks = {row["model"]: folder / "warm" / row["outputs"] for row in csv.DictReader(file)}
    theirs, lines = 0.0, []
    for name in _THREE:
        flags = ("--ml", "-d", device, "--task", name)
        command = programs.totalsegmentator(
            folder / "weights", folder / "ct.nii.gz", folder / name, *flags
        )
        theirs += timed(command.arguments, command.env)[0]
        lines.append(f"{agreement(labels_in(masks[name]), labels_in(command.mask))} for `{name}`")
    rows = [["Three commands of TotalSegmentator", duration(theirs), "**1.0x**"]]
    rows += [[name, duration(wall), f"**{theirs / wall:.1f}x**"] for name, wall in ours.items()]
    return table(["", "Wall time", "Ratio"], rows) + f"\n\nThe lowest Dice is {', '.join(lines)}."


def idle_table(
    subject: Subject, side: int = 128, features: Sequence[int] = seeded.FULL_SIZE
) -> str:
    """A server's memory with more and more tasks: at its start, and when each has had a scan."""
    folder, scan, rows = subject.work / "idle", seeded.with_blob(subject.scan), []
    for before, count in ((0, 1), (1, 3), (3, len(_TEN))):
        _add(_TEN[before:count], folder, side, features)
        others = shm_bytes()
        with Serve(folder / "models", folder / "server.log") as server:
            fresh = PeakMemory(server.family).idle - others
            with Client(server.grpc_url) as client:
                for name in _TEN[:count]:
                    if has_warning(client.segment(scan, model=name).report, "organ_not_found"):
                        raise RuntimeError(f"the network of {name} has not run")
            time.sleep(IDLE_S + _SETTLING_S)
            rested = PeakMemory(server.family).idle - others
        weights = sum(file.stat().st_size for file in folder.glob("models/*/*/model.pt"))
        rows.append([count, *map(gigabytes, (weights, fresh, rested))])
    return table(["Tasks", "Their weights", "Idle at the start", "Idle after each has run"], rows)
