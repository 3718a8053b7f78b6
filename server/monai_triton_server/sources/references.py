"""A reference is a model as its makers' own code runs it, in another process, for `add`'s proof."""

import importlib.metadata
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
    """The makers' code has failed. `failure` says whose code, and `cause` why."""

    def __init__(self, failure: str, cause: str) -> None:
        super().__init__(
            f"{failure} ({cause}), so the model was not added. Pass a scan that suits it with "
            "--check-scan, or add it unproved with --no-check."
        )
        self.cause = cause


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
    reduced_runs: Sequence[ReducedRun | None] = ()  # for each plan of the chain, or for none
    affine: Affine | None = None  # of the scan, to the last digit as the makers' reader has it


# Takes a NIfTI file for each channel, and an empty folder to work in.
RunReference = Callable[[Sequence[Path], Path], ReferenceResult]


def run_python(failure: str, arguments: Sequence[Any], folder: Path, env: dict[str, str]) -> None:
    """Run Python in `folder`, with `env` added to the environment. An error begins with `failure`."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        # Python prints the innermost cause first, and MONAI wraps it in several errors of its own.
        raised = re.search(r"^[\w.]*(Error|Exception)\b.*", done.stderr, re.M)
        ending = [f"it ended with status {done.returncode}", *done.stderr.strip().splitlines()[-1:]]
        raise ReferenceRunError(failure, (raised[0] if raised else ", after: ".join(ending))[:300])


def installed_version(distribution: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    return next((d.version for d in importlib.metadata.distributions(name=distribution)), None)


def search_path(folders: Sequence[str]) -> str:
    """Return the folders as a variable's value that holds in any working directory."""
    return os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)
