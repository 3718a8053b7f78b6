"""What it takes to compare two commands from file to file."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from benchmarks.nnunet import programs
from monai_triton.core.scan import Scan


def saved(scan: Scan, file: Path) -> Path:
    """In whole numbers, as a CT has them."""
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.rint(scan.voxels).astype(np.int16), scan.affine), file)
    return file


def timed(arguments: Sequence[object], env: dict[str, str] | None = None) -> tuple[float, str]:
    """A command's wall time, and what it printed."""
    started = time.perf_counter()
    done = subprocess.run([*map(str, arguments)], env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - started, done.stdout


def labels_in(file: Path) -> NDArray[Any]:
    """The voxels of a mask's file."""
    return np.asarray(nibabel.load(file).dataobj)  # type: ignore[attr-defined]


def agreement(found: NDArray[Any], expected: NDArray[Any]) -> str:
    """The lowest Dice, and of how many labels."""
    scores = programs.dice_by_label(found, expected)
    return f"{scores.min():.4f} ({len(scores)} labels)"
