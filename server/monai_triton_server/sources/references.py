"""A reference is a model as its makers' own code runs it, in another process, for `add`'s proof."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine


class ReferenceRunError(MonaiTritonError):
    """The makers' code has failed. The message is only the cause."""


@dataclass(frozen=True)
class ReducedRun:
    """The folds and flips that a reference has run, where all of them would take too long."""

    folds: int  # the first so many
    mirror_axes: tuple[int, ...]


@dataclass(frozen=True)
class ScoreSample:
    """A sample of what the networks gave, before any post-processing."""

    values: NDArray[np.float32]  # by fold, by class, and then every `step`th voxel along each axis
    shape: tuple[int, ...]  # of the network's whole grid
    step: int

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "ScoreSample":
        """Return the sample in the `scores.npz` that a runner has written."""
        return cls(saved["values"], tuple(saved["shape"].tolist()), int(saved["step"]))


@dataclass(frozen=True)
class ReferenceResult:
    """What a model's makers' own code made of one scan."""

    runner: str  # such as "the bundle's own MONAI workflow"
    result: Path | NDArray[np.float32]  # the mask's NIfTI file, or a classifier's output
    scores: ScoreSample | None
    caveats: tuple[str, ...] = ()  # all that was changed to run the code, beyond paths and device
    reduced_run: ReducedRun | None = None
    affine: Affine | None = None  # of the scan, to the last digit as the makers' reader has it


# Takes a NIfTI file for each channel, and an empty folder to work in.
RunReference = Callable[[Sequence[Path], Path], ReferenceResult]


def run_python(arguments: Sequence[str | Path], folder: Path, variables: Mapping[str, str]) -> None:
    """Run Python in `folder`, with these further environment variables. Raise if it fails."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        # Python prints the innermost cause first, and MONAI wraps it in several errors of its own.
        raised = re.search(r"^[\w.]*(Error|Exception)\b.*", done.stderr, re.M)
        ending = [f"it ended with status {done.returncode}", *done.stderr.strip().splitlines()[-1:]]
        raise ReferenceRunError((raised[0] if raised else ", after: ".join(ending))[:300])
