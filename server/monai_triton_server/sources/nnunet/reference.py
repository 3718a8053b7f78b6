"""Have nnU-Net, or TotalSegmentator's command, segment a scan in a process of its own."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import STOOD_IN
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.nnunet.network import is_stock
from monai_triton_server.sources.nnunet.steps import NnunetSteps
from monai_triton_server.sources.nnunet.tasks import TotalSegmentatorTask
from monai_triton_server.sources.references import (
    ReducedRun,
    ReferenceResult,
    ReferenceRunError,
    RunReference,
    ScoreSample,
    run_python,
)

# Both sides run on the CPU. With more work than this in a window, a proof would take many minutes.
_MOST_FLOPS = 2e12
_TRAINERS = "nnUNet_extTrainer"
_LINEAR_SINCE = (2, 16)  # earlier releases of TotalSegmentator resample by a spline


def nnunet_reference(
    model: NnunetModel,
    mirror_axes: tuple[int, ...],
    step: float,
    unions: Sequence[Sequence[int]],
    refusal: str | None,
) -> RunReference | str:
    """Return a way to run nnU-Net on the model, or else the reason why there is none.

    If nnU-Net lacks the trainer's class, the `refusal` is raised, or else nnUNetTrainer stands in.
    """
    if not (version := _version("nnunetv2")):
        return "nnunetv2 is not installed here"
    folds, reduced_run, caveats = len(model.folds), None, []
    passes = folds << len(mirror_axes)
    if passes > 2 and passes * model.window_flops > _MOST_FLOPS:
        folds, mirror_axes = 1, mirror_axes[-1:]
        reduced_run = ReducedRun(folds, tuple(NnunetSteps(model).flips(mirror_axes)))
        caveats.append(
            f"to save minutes, both ran only fold {model.folds[0]} and {2 ** len(mirror_axes)} "
            "flip(s); any other fold's network was compared alone"
        )

    def run(files: Sequence[Path], folder: Path) -> ReferenceResult:
        model.write_plain(folder / "model", folds)
        job = {
            "files": [str(file) for file in files],
            "trainer": model.training.trainer,
            "may_stand_in": not refusal,
            "folds": folds,
            "mirror_axes": mirror_axes,
            "step": step,
            "unions": unions,
        }
        (folder / "job.json").write_text(json.dumps(job))
        homes = dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(folder))
        if trainers := os.environ.get(_TRAINERS):  # made absolute for the other process
            homes[_TRAINERS] = _absolute(trainers.split(os.pathsep))
        _run("nnU-Net", [str(Path(__file__).with_name("runner.py"))], folder, homes)
        if (stood_in := (folder / "lacks_trainer").exists()) and refusal:
            raise MonaiTritonError(refusal)
        with np.load(folder / "scores.npz") as kept:
            scores = ScoreSample.of(kept)
        trainer = model.training.trainer
        instead = "whose network nnUNetTrainer builds too" if is_stock(trainer) else STOOD_IN
        lacks = [f"it lacks {trainer}, {instead}"] * stood_in
        mask = folder / "mask.nii.gz"
        return ReferenceResult(f"nnU-Net {version}", mask, scores, (*caveats, *lacks), reduced_run)

    return run


def totalsegmentator_reference(
    task: TotalSegmentatorTask, models: Sequence[NnunetModel]
) -> RunReference | str:
    """Return a way to run TotalSegmentator with its usage reports off, or why there is none."""
    version = _version("TotalSegmentator")
    if not version or tuple(map(int, version.split(".")[:2])) < _LINEAR_SINCE:
        return "TotalSegmentator {}.{} or newer is not installed here".format(*_LINEAR_SINCE)

    def run(files: Sequence[Path], folder: Path) -> ReferenceResult:
        config = {"totalseg_id": "proof", "send_usage_stats": False, "prediction_counter": 0}
        (folder / "config.json").write_text(json.dumps(config))
        for dataset, model in zip(task.parts, models, strict=True):
            model.write_plain(folder / "weights" / dataset / model.results.folder.name, 1)
        homes = {"TOTALSEG_HOME_DIR": str(folder), "TOTALSEG_WEIGHTS_PATH": str(folder / "weights")}
        command = ["-m", "totalsegmentator.bin.TotalSegmentator", *task.flags, "--device", "cpu"]
        mask = folder / "mask.nii.gz"
        command += ["--nr_thr_saving", "1", "--ml", "-i", str(files[0]), "-o", str(mask)]
        _run("TotalSegmentator", command, folder, homes)
        return ReferenceResult(f"TotalSegmentator {version}", mask, None)

    return run


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _absolute(folders: Sequence[str]) -> str:
    return os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)


def _run(name: str, arguments: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
    try:
        run_python(arguments, folder, {**variables, "PYTHONPATH": _absolute(sys.path)})
    except ReferenceRunError as error:
        raise MonaiTritonError(
            f"{name} itself fails on the proof's scan ({error}), so nothing was added; "
            "--no-check adds the model without a proof"
        ) from error
